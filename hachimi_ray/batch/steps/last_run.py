"""The first step: refuse options that conflict with those of the store's last run, or that leave one of them out."""

import contextlib
import dataclasses
import logging
import os
import shlex
from collections.abc import Collection, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.batch.context import Run
from hachimi_ray.batch.scratch import fixed_width
from hachimi_ray.batch.steps.read import Input, file_input
from hachimi_ray.checkpoint.checkpoint import Checkpoint
from hachimi_ray.encoder.identity import parts_before_calibration
from hachimi_ray.errors import DamageError, StoreError
from hachimi_ray.location import Location, is_uri, redact
from hachimi_ray.options import RunOptions, as_flags, flag_name, non_default
from hachimi_ray.prompts.formats.registry import FORMAT_OPTIONS, FORMATS
from hachimi_ray.store.manifest import IN_MEMORY, WITHOUT_APPEND, Manifest, SourceRecord, list_versions
from hachimi_ray.store.record import Recipe, read_recipe, repeats_an_input
from hachimi_ray.store.tables import read_table
from hachimi_ray.store.write.encoder_record import refuse_other_encoder
from hachimi_ray.text.dialects.registry import dialect_named
from hachimi_ray.text.display import escaped
from hachimi_ray.text.windows import window_keys

logger = logging.getLogger(__name__)

_CHECKED_ROWS = 20_000
_OF_VARIANTS = ("shuffle_tags", "keep_tags", "tag_dropout", "seed")


def check_last_run(run: Run, inputs: list[Input], recipe: Recipe, explicit: Collection[str]) -> list[Input]:
    """`recipe` is that of this run, and `explicit` names the options that it was given. Returns the inputs to read."""
    if not (previous := run.previous):
        return inputs
    if not run.options.overwrite:
        # A quantized encoder's full identity is known only after calibration, so `choose_encoder` checks again.
        parts = parts_before_calibration(run.model, run.checkpoint, previous.encoder.parts)
        refuse_other_encoder(run.root, previous.encoder, parts)
    if run.options.append:
        _check_same_windows(run, previous)
    inputs = _with_first_lines(inputs, previous, run.options)
    _check_left_out(run, previous, recipe, inputs, explicit)
    return inputs


def _check_same_windows(run: Run, previous: Manifest) -> None:
    """`--append` keeps the existing rows, so it must split prompts into windows in the same way as before."""
    if changed := _changed_windows(run, previous):
        raise StoreError(
            f"{run.root} was made with {_shown(changed)}, and --append keeps its rows as they "
            "are. Pass the same value, or run without --append, naming all inputs."
        )
    if previous.tokenizers and not _has_same_tokenizer(run.root, previous, run.checkpoint):
        raise other_tokenizer_error(run.root)


def other_tokenizer_error(root: Location) -> StoreError:
    return StoreError(
        f"The rows of {root} were made with another tokenizer, and --append keeps them as they are. Use the same "
        f"--tokenizer and the same names of --embedding files, or run {WITHOUT_APPEND}."
    )


def _changed_windows(run: Run, previous: Manifest) -> dict[str, Any]:
    """The store's values of the options that divide prompts into windows, where this run has others."""
    dialect = dialect_named(run.model.dialect)
    values = {
        "dialect": (previous.dialect, dialect.name),
        "max_windows": (previous.max_windows, dialect.window_limit(run.model.max_windows)),
        "max_length": (previous.encoder.layout.max_length, run.layout.max_length),
    }
    return {name: then for name, (then, now) in values.items() if then != now}


def _has_same_tokenizer(root: Location, previous: Manifest, checkpoint: Checkpoint) -> bool:
    if previous.tokenizers:
        return checkpoint.has_tokenizer(previous.tokenizers)
    with contextlib.suppress(DamageError):  # format 1 has no fingerprint, but the same tokenizer gives stored keys
        rows = read_table(root, previous.index[0], ["prompts", "prompts_2"]).slice(0, _CHECKED_ROWS).to_pylist()
        prompts = [row["prompts"][0] for row in rows]
        seconds = [(row["prompts_2"] or row["prompts"])[0] for row in rows]
        windower = checkpoint.windower(previous.dialect, previous.max_windows)
        keys: pa.Array = fixed_width(window_keys(windower(prompts, seconds).ids))
        for table in previous.keys:
            keys = keys.filter(pc.invert(pc.is_in(keys, read_table(root, table, ["key"])["key"].combine_chunks())))
        return not len(keys)
    return True


def _with_first_lines(inputs: list[Input], previous: Manifest, options: RunOptions) -> list[Input]:
    """A source keeps `--caption-lines first`, which earlier releases recorded without being asked."""
    first = {source.name for source in previous.sources if source.options.get("caption_lines") == "first"}

    def kept(found: Input) -> Input:
        is_left_out = not found.options.caption_lines and "caption_lines" not in options.without
        if found.source and found.name in first and is_left_out and "caption_lines" in FORMATS[found.kind].options:
            return file_input(found.source, dataclasses.replace(found.options, caption_lines="first"))
        return found

    return list(map(kept, inputs))


def _check_left_out(
    run: Run, previous: Manifest, recipe: Recipe, inputs: list[Input], explicit: Collection[str]
) -> None:
    """Refuse to read the store's own inputs without an option that shaped their captions or windows."""
    root, checkpoint = run.root, run.checkpoint
    last, has_same_pattern = read_recipe(root, previous), repeats_an_input(root, previous, recipe)
    pairs = _counterparts(previous, inputs, recipe.appended, has_same_pattern)
    left_out: dict[str, Any] = {}
    for source, now in pairs or [(previous.sources[-1], each) for each in inputs]:
        left_out = _lost_input_options(source, now, explicit) | left_out
    if checkpoint.family.name == previous.encoder.family_name:
        changed = _changed_windows(run, previous)
        if previous.max_windows == dialect_named(previous.dialect).default_windows:
            changed.pop("max_windows", None)  # it follows the dialect
        left_out |= {name: then for name, then in changed.items() if name not in explicit}
        # An --embedding adds words to the tokenizer, so a change that was asked for also shows in its fingerprint.
        tokenizer = last.model.get("tokenizer") if last else None
        may_have_had_one = not last or tokenizer or "tokenizer" in last.withheld
        if may_have_had_one and "tokenizer" not in explicit and not _has_same_tokenizer(root, previous, checkpoint):
            if not tokenizer and pairs:
                raise StoreError(
                    f"{root} was made with another tokenizer than that of {redact(run.model.model)}, and does not say "
                    "with which. Pass the same --tokenizer once, or `--without tokenizer` to use the model's own."
                )
            left_out["tokenizer"] = tokenizer
    if not left_out:
        return
    problem = f"{root} was made with {_shown(left_out)}, which this run leaves out"
    if not pairs:
        logger.warning(f"{problem} for its new inputs.")
        return
    # `update` would not find an input that has moved, and it stops without a record or at a damaged manifest.
    is_repeat = any(source.name == now.name for source, now in pairs) or has_same_pattern
    can_update = last and is_repeat and previous.version == list_versions(root)[-1]
    update = f"To repeat the last run, use `{shlex.join(['hachimi', 'update', str(root)])}`. " if can_update else ""
    without = " ".join(f"--without {flag_name(name)[2:]}" for name in left_out)
    raise StoreError(f"{problem}. {update}To run this command, add the same options, or add `{without}`.")


def _counterparts(
    previous: Manifest, inputs: Sequence[Input], appended: bool, has_same_pattern: bool
) -> list[tuple[SourceRecord, Input]]:
    """Each input that the store has read before, with its source. Without --append, one may stand in for another."""
    known = {source.name: source for source in previous.sources}
    pairs = [(known[each.name], each) for each in inputs if each.name in known]
    new = [each for each in inputs if each.name not in known]
    if appended or not new:
        return pairs
    names = {each.name for each in inputs}
    dropped = [source for source in previous.sources if source.name not in names]
    by_file_name = {os.path.basename(source.name): source for source in dropped}
    by_kind = {source.kind: source for source in dropped if has_same_pattern or _may_have_moved(source)}
    found = ((by_file_name.get(os.path.basename(each.name or "")) or by_kind.get(each.kind), each) for each in new)
    return pairs + [(source, each) for source, each in found if source]


def _may_have_moved(source: SourceRecord) -> bool:
    return source.kind in IN_MEMORY or not (is_uri(source.name) or os.path.exists(source.name))


def _lost_input_options(source: SourceRecord, now: Input, explicit: Collection[str]) -> dict[str, Any]:
    harmless = {"on_error"}  # without it, a bad record stops the run
    if source.options.get("caption_lines") == "first":  # likewise a caption of several lines
        harmless.add("caption_lines")
    if source.name != now.name:  # a dataset config's folder moves with it
        harmless.add("base_dir")
    if source.options.get("variants") == 1 or (now.options.variants == 1 and "variants" in explicit):
        harmless.update(_OF_VARIANTS)
    if now.kind in FORMATS and now.kind != "text":  # without --column, a table in a .txt file is text
        harmless.update(set(FORMAT_OPTIONS) - set(FORMATS[now.kind].options))
    elif source.kind == "text":
        harmless.update(set(FORMAT_OPTIONS) - set(FORMATS["text"].options))
    values = vars(now.options) | {"base_dir": now.options.base_dir and redact(now.options.base_dir)}
    return {
        name: then
        for name, then in non_default(source.options).items()
        if then != values.get(name) and name not in explicit and name not in harmless
    }


def _shown(values: dict[str, Any]) -> str:
    """As the user would type them."""
    words = (word for flag in as_flags({n: v for n, v in values.items() if v}) for word in flag.split("=", 1))
    unknown = ["another --tokenizer"] if values.get("tokenizer", "") is None else []
    return " and ".join(filter(None, [escaped(shlex.join(words)), *unknown]))
