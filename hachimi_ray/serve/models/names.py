"""From `--model`, `--checkpoint` and `--model-option` to the options of each model that the server offers."""

import contextlib
import dataclasses
from typing import Any, get_args, get_origin

from hachimi_ray.errors import InputError
from hachimi_ray.location import redact
from hachimi_ray.options import ModelOptions, fill
from hachimi_ray.serve.options import ServeOptions

DEFAULT_NAME = "default"  # of a model that is given as --model

_FIELDS = {field.name: field for field in dataclasses.fields(ModelOptions)}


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
    models = {}
    for name, own in _own_options(options, list(sources)).items():
        try:
            (models[name],) = fill(vars(model) | own | {"model": sources[name]}, ModelOptions)
        except InputError as error:
            raise InputError(f"--model-option for {name}: {error}") from None
    return models


def _own_options(options: ServeOptions, names: list[str]) -> dict[str, dict[str, Any]]:
    own: dict[str, dict[str, Any]] = {name: {} for name in names}
    for given in options.model_option:
        target, equals, text = given.partition("=")
        name, _, option = target.rpartition(":")
        if not name or not equals or "://" in target:
            example = "NAME:OPTION=VALUE, such as flux:max_length=256"
            raise InputError(f"--model-option takes {example}, not {redact(given)!r}.")
        if name not in own:
            raise InputError(f"--model-option: there is no model {name!r}. The models are: {', '.join(names)}.")
        if (option := option.replace("-", "_")) == "model":
            raise InputError("--model-option can't choose a model's files. Give them with --checkpoint NAME=MODEL.")
        own[name][option] = _value(option, text, own[name].get(option, ()))
    return own


def _value(option: str, text: str, earlier: Any) -> Any:
    """An unknown option, or text that is not of the option's type, is left for `fill` to explain."""
    if (field := _FIELDS.get(option)) is None:
        return text
    if not text:
        return field.default
    if get_origin(field.type) is tuple:
        return (*earlier, text)
    kinds: tuple[Any, ...] = get_args(field.type) or (field.type,)
    with contextlib.suppress(ValueError):
        return kinds[0](text)
    return text
