"""Compares a run's options with those of the store's last run, and records them so that a run can be resumed."""

import dataclasses
import logging
import os
import shlex
from collections.abc import Sequence
from typing import Any

from hachimi_ray.checkpoint.checkpoint import Checkpoint
from hachimi_ray.encoder.identity import parts_before_calibration
from hachimi_ray.errors import StoreError
from hachimi_ray.families.family import Layout
from hachimi_ray.location import Location, is_uri
from hachimi_ray.options import DEFAULT_MODEL, InputOptions, ModelOptions, Options, flag_name
from hachimi_ray.store.manifest import EncoderRecord, Manifest
from hachimi_ray.store.write.encoder_record import refuse_other_encoder
from hachimi_ray.text.dialects.registry import dialect_named
from hachimi_ray.text.display import escaped

logger = logging.getLogger(__name__)

WITHOUT_APPEND = "without --append, naming all inputs: only what the store lacks is encoded"


def warn_about_model(root: Location, previous: Manifest, model: ModelOptions) -> None:
    """Point out a forgotten --model, before the default one is downloaded."""
    if model.model == DEFAULT_MODEL and not previous.encoder.model.endswith(DEFAULT_MODEL):
        logger.info(f"{root} was made from {previous.encoder.model}. Without --model, this run uses {DEFAULT_MODEL}.")


def _warn_about_windows(root: Location, previous: Manifest, model: ModelOptions, layout: Layout) -> None:
    """Point out an option that the last run had and that the user may have forgotten."""
    dialect, max_length = dialect_named(model.dialect), previous.encoder.layout.max_length
    if max_length != layout.max_length:
        logger.warning(
            f"{root} was made with --max-length {max_length}, and this run has {layout.max_length}. "
            "Pass the same value to reuse its embeddings."
        )
    if dialect.name != previous.dialect:
        logger.warning(
            f"{root} was made with --dialect {previous.dialect}, and this run reads its prompts as {dialect.name}. "
            "Pass the same value to get the same embeddings."
        )
    elif (max_windows := dialect.window_limit(model.max_windows)) < previous.max_windows:
        logger.warning(
            f"{root} was made with --max-windows {previous.max_windows}, and this run has {max_windows}. "
            "Pass the same value, or long prompts will be truncated sooner."
        )


def warn_about_input_options(previous: Manifest, inputs: Sequence[tuple[str | None, InputOptions]]) -> None:
    """Each input is compared with how it was last read. A new input is compared with the store's last source."""
    known = {source.name: source for source in previous.sources}
    earlier = [(known.get(name or "", previous.sources[-1]), options) for name, options in inputs]
    for field in dataclasses.fields(InputOptions):
        for source, options in earlier:
            then, now = source.options.get(field.name, field.default), getattr(options, field.name)
            then = tuple(then) if isinstance(then, list) else then
            if field.name == "variants":  # only a dataset config tells 1 from not given
                then, now = (None if value == 1 and source.kind != "kohya" else value for value in (then, now))
            if then != now:
                logger.warning(
                    f"The last run to read {source.name} had {_as_flag(field, then)}, and this run has "
                    f"{_as_flag(field, now)}. Pass the same input options to get the same prompts."
                )
                break


def _as_flag(field: dataclasses.Field[Any], value: Any) -> str:
    flag = flag_name(field.name)
    if value == field.default:
        return f"no {flag}"
    values = value if isinstance(value, tuple) else [value]
    return flag if value is True else " ".join(f"{flag} {escaped(shlex.quote(str(each)))}" for each in values)


def check_same_encoder(root: Location, stored: EncoderRecord, model: ModelOptions, checkpoint: Checkpoint) -> None:
    """Refuse an encoder that clearly differs from the store's, before any time is spent on reading or calibrating.

    A quantized encoder's full identity is known only after calibration, so `choose_encoder` checks again.
    """
    refuse_other_encoder(root, stored, parts_before_calibration(model, checkpoint, stored.parts))


def check_same_windows(
    root: Location, previous: Manifest, model: ModelOptions, layout: Layout, fingerprint: str, *, append: bool
) -> None:
    """`--append` keeps the existing rows, so it must split prompts into windows in the same way as before."""
    dialect = dialect_named(model.dialect)
    for flag, then, now in (
        ("--dialect", previous.dialect, dialect.name),
        ("--max-windows", previous.max_windows, dialect.window_limit(model.max_windows)),
        ("--max-length", previous.encoder.layout.max_length, layout.max_length),
    ):
        if append and then != now:
            raise StoreError(
                f"{root} was made with {flag} {then}, and --append keeps its rows as they "
                "are. Pass the same value, or run without --append, naming all inputs."
            )
    _warn_about_windows(root, previous, model, layout)
    if previous.tokenizers not in (None, fingerprint):
        if append:
            raise other_tokenizer_error(root)
        logger.warning(
            f"{root} was made with another tokenizer, so prompts may now get different token ids. To keep them, "
            "pass the same --tokenizer and the same names of --embedding files."
        )


def other_tokenizer_error(root: Location) -> StoreError:
    return StoreError(
        f"The rows of {root} were made with another tokenizer, and --append keeps them as they are. Use the same "
        f"--tokenizer and the same names of --embedding files, or run {WITHOUT_APPEND}."
    )


def command_arguments(inputs: Sequence[Any], *options: Options) -> list[str] | None:
    """The arguments of `hachimi extract` that repeat this run, except for --out.

    Returns None if an input exists only in memory, or if a URI may contain a secret.
    """
    if not all(isinstance(given, str | os.PathLike) for given in inputs):
        return None
    arguments = [str(given) if is_uri(str(given)) else str(Location(given)) for given in inputs]
    for group in options:
        for field in dataclasses.fields(group):
            if (value := getattr(group, field.name)) != field.default:
                values = value if isinstance(value, tuple) else [value]
                arguments += [flag_name(field.name) + ("" if each is True else f"={each}") for each in values]
    return None if any(is_uri(text) and ("@" in text or "?" in text) for text in arguments) else arguments
