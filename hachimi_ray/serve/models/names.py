"""From `--model` and `--checkpoint NAME=MODEL` to the options of each model that the server offers."""

import dataclasses

from hachimi_ray.errors import InputError
from hachimi_ray.options import ModelOptions
from hachimi_ray.serve.options import ServeOptions

DEFAULT_NAME = "default"  # of a model that is given as --model


def without_model(model: ModelOptions, options: ServeOptions) -> ModelOptions:
    """The options to use if --model was not given: the first checkpoint, if there is one, takes its place."""
    return dataclasses.replace(model, model=next(iter(options.checkpoints()), model.model))


def named_models(model: ModelOptions, options: ServeOptions) -> dict[str, ModelOptions]:
    """The default model comes first. `--model` is either the name of a checkpoint or one more model."""
    sources = options.checkpoints()
    if model.model in sources:
        sources = {model.model: sources[model.model], **sources}
    elif DEFAULT_NAME in sources:
        raise InputError(
            f"--model is served under the name {DEFAULT_NAME!r}, which a --checkpoint also has. Rename that checkpoint."
        )
    else:
        sources = {DEFAULT_NAME: model.model, **sources}
    return {name: dataclasses.replace(model, model=source) for name, source in sources.items()}
