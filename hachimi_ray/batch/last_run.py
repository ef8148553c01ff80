"""Comparing a run with the one before it, and spelling it as a command for the one after."""

import dataclasses
import logging
import shlex
from collections.abc import Sequence
from typing import Any

from hachimi_ray.batch.steps.inputs import Input, is_path
from hachimi_ray.location import Location, is_uri
from hachimi_ray.options import DEFAULT_MODEL, InputOptions, ModelOptions, Options, RunOptions, flag_name
from hachimi_ray.store.manifest import Manifest
from hachimi_ray.text.display import escaped

logger = logging.getLogger(__name__)


def note_model_options(root: Location, previous: Manifest, model: ModelOptions, options: RunOptions) -> None:
    if model.model == DEFAULT_MODEL and not previous.encoder.model.endswith(DEFAULT_MODEL):
        logger.info(f"{root} was made from {previous.encoder.model}. Without --model, this run uses {DEFAULT_MODEL}.")
    if model.max_windows < previous.max_windows and not options.append:
        logger.warning(
            f"{root} was made with --max-windows {previous.max_windows}, and this run has {model.max_windows}. "
            "Pass the same value to keep as much of long prompts."
        )


def note_input_options(previous: Manifest, inputs: list[Input], options: InputOptions) -> None:
    """An input is compared with how it was last read, and a new one with the input that was added last."""
    known = {source.name: source for source in previous.sources}
    earlier = [known.get(found.name or "", previous.sources[-1]) for found in inputs]
    for field in dataclasses.fields(options):
        now = getattr(options, field.name)
        for source in earlier:
            if (then := source.options.get(field.name, field.default)) != now:
                logger.warning(
                    f"The last run to read {source.name} had {_spelled(field, then)}, and this run has "
                    f"{_spelled(field, now)}. Pass the same input options to get the same prompts."
                )
                break


def _spelled(field: dataclasses.Field[Any], value: Any) -> str:
    flag = flag_name(field.name)
    if value == field.default:
        return f"no {flag}"
    return flag if value is True else f"{flag} {escaped(shlex.quote(str(value)))}"


def as_arguments(inputs: Sequence[Any], *options: Options) -> list[str] | None:
    """Those of `hachimi extract`, but for --out. None if an input lives in memory or a URI may hold a secret."""
    if not all(map(is_path, inputs)):
        return None
    arguments = [str(given) if is_uri(str(given)) else str(Location(given)) for given in inputs]
    for group in options:
        for field in dataclasses.fields(group):
            if (value := getattr(group, field.name)) != field.default:
                values = value if isinstance(value, tuple) else [value]
                arguments += [flag_name(field.name) + ("" if each is True else f"={each}") for each in values]
    return None if any(is_uri(text) and ("@" in text or "?" in text) for text in arguments) else arguments
