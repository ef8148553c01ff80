"""A batch run, from prompts to a new version of a store and its exports. Every way to extract goes through it."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from hachimi_ray.batch.context import Run, open_run, store_location
from hachimi_ray.batch.export import run_export
from hachimi_ray.batch.steps.append import append_rows
from hachimi_ray.batch.steps.choose_encoder import choose_encoder
from hachimi_ray.batch.steps.commit import commit, store_ids
from hachimi_ray.batch.steps.encode import OnProgress, encode_missing
from hachimi_ray.batch.steps.last_run import check_last_run
from hachimi_ray.batch.steps.plan import RunPlan, make_plan, update_plan
from hachimi_ray.batch.steps.read import (
    Input,
    collect_inputs,
    default_dialect,
    read_rows,
    with_config_windows,
    with_input_defaults,
)
from hachimi_ray.batch.steps.tokenize import tokenize
from hachimi_ray.errors import HachimiError, InputError, OverwriteError
from hachimi_ray.exports.sync import ProgressCallback
from hachimi_ray.families.family import length_flag
from hachimi_ray.location import redact
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions, fill, flag_name, non_default
from hachimi_ray.store.record import (
    ExportRecord,
    Recipe,
    export_records,
    input_group,
    last_groups,
    make_recipe,
    resuming_arguments,
)
from hachimi_ray.text.windows import truncation_notice

logger = logging.getLogger(__name__)

BESIDE_DATA = "the trainer's folders"  # where an export without an --out is

if TYPE_CHECKING:
    from hachimi_ray.store.read.dataset import Store


ExportProgress = Callable[[], contextlib.AbstractContextManager[ProgressCallback | None]]


@dataclass(frozen=True)
class Caller:
    """What the command asks of a run, and a library call does not."""

    on_progress: OnProgress = lambda done, total: None
    export_progress: ExportProgress = contextlib.nullcontext
    # The encoder then runs in this process, unless Ray is worth starting. A library call must not leave an encoder's
    # threads and memory in its caller.
    in_process: bool = False


@dataclass(frozen=True)
class Refreshed:
    """What a run did with one export. `due` is what a dry run finds."""

    format: str
    out: str | None  # None means in the trainer's folders
    status: Literal["refreshed", "due", "skipped", "forgotten", "failed"]
    written: int = 0  # files, as are the next two
    unchanged: int = 0
    removed: int = 0
    bytes: int = 0
    error: str | None = None  # why it failed, and what to do


@dataclass(frozen=True)
class Summary:
    """What a run did, or what a dry run found that it would do."""

    out: str
    family: str
    model: str
    rows: int
    encoded: int  # windows that the store lacked
    reused: int  # windows that the store already held
    duplicate: int  # windows that repeat an earlier one in the input
    truncated: int  # rows
    clip_truncated: int  # those of them that only a CLIP encoder cut, so that no option keeps more
    skipped: int  # bad records
    bytes: int  # written, or needed in a dry run
    max_tokens: int  # the length at which rows were truncated
    length_flag: str  # the option that raises it, or "" if none can
    seconds: float = 0.0
    version: int | None = None  # None in a dry run
    committed: bool = False  # whether the run added that version
    changed: bool = False  # False if the rows are as they were, and a new version only records other arguments
    steady_rate: float | None = None  # windows per second, from the first encoder being ready to the last shard
    exports: list[Refreshed] = dataclasses.field(default_factory=list)


class StaleExportsError(HachimiError):
    """The run has brought the store up to date, but not all of its exports."""

    def __init__(self, summary: Summary) -> None:
        super().__init__(summary)
        self.summary = summary

    def __str__(self) -> str:
        failed = [each for each in self.summary.exports if each.error]
        state = (
            "This dry run found no fault in the store" if self.summary.version is None else "The store is up to date"
        )
        reasons = "".join(f"\nThe {each.format} export: {each.error}" for each in failed)
        return f"{state}, but {len(failed)} export(s) are not up to date.{reasons}"


def extract(*inputs: Any, out: str | os.PathLike[str], **options: Any) -> Store:
    """Encode the prompts that are missing from the store at `out`, commit a version, refresh its exports, and open it.

    An input is a path, a glob, a URI, a list of prompts or a Ray Dataset. The options are those of
    `hachimi extract`, as keyword arguments: `model=...`, `max_windows=3`, `append=True`.
    If this process is already connected to Ray, the job runs on that cluster.
    """
    model, reading, run = fill(options, ModelOptions, InputOptions, RunOptions)
    if run.dry_run:
        raise InputError("A dry run makes no store to return. Use `hachimi extract --dry-run`.")
    explicit = [name for name, value in options.items() if value is not None]
    summary = run_extract(inputs, out, model, reading, run, explicit=explicit)
    option = summary.length_flag[2:].replace("-", "_")
    if notice := truncation_notice(summary.truncated, summary.clip_truncated, summary.max_tokens, option):
        logger.warning(notice)
    from hachimi_ray.store.read.dataset import Store  # it imports torch, which a run does not need

    return Store(out, version=summary.version)


def run_extract(
    given: Sequence[Any],
    out: str | os.PathLike[str],
    model: ModelOptions,
    reading: InputOptions,
    options: RunOptions,
    *,
    explicit: Collection[str] = (),
    **caller: Any,
) -> Summary:
    """Bring the store at `out` and its exports up to date with the inputs.

    `explicit` names the options that the user gave, even if at their defaults. `caller` has the fields of `Caller`.
    """
    started, asked = time.monotonic(), Caller(**caller)
    root = store_location(out)
    values = non_default(vars(model) | vars(reading) | vars(options))
    if both := [name for name in options.without if name in values]:
        raise InputError(f"{flag_name(both[0])} is given, and also named by --without: choose one.")
    named = {*values, *explicit, *options.without}
    inputs = collect_inputs(given, reading, root)
    reading = with_input_defaults(inputs, reading)
    with open_run(root, model, reading, options, started, asked.in_process, default_dialect(inputs)) as run:
        kept = last_groups(root, run.appending_to) if run.appending_to else []
        recipe = make_recipe(root, [*kept, input_group(given, reading)], options.append, run.model, options)
        values = non_default(vars(run.model) | vars(reading) | vars(options))
        without = sorted({*options.without, *named.intersection(vars(reading))} - values.keys())
        command = resuming_arguments(given, values | {"without": without})
        return run_steps(run, inputs, recipe, named, command, asked)


def run_steps(
    run: Run, inputs: list[Input], recipe: Recipe, explicit: Collection[str], command: list[str] | None, caller: Caller
) -> Summary:
    """`recipe` is what `hachimi update` will repeat, and `command` is what resumes this run if it is interrupted."""
    run, explicit = with_config_windows(run, inputs, explicit)
    inputs = check_last_run(run, inputs, recipe, explicit)
    rows = append_rows(run, run.appending_to, inputs) if run.appending_to else read_rows(run, inputs)
    spec = choose_encoder(run, rows)
    tokens = tokenize(run, rows, spec)
    plan = make_plan(run, spec, tokens)
    summary = _forecast(run, plan)
    if run.options.dry_run:
        _, former_ids = store_ids(run, rows, recipe)
    else:
        encoded = encode_missing(run, plan, command, caller.on_progress)
        manifest, changed = commit(run, update_plan(run, plan), encoded, recipe)
        former_ids = manifest.former_ids
        summary = dataclasses.replace(
            summary,
            bytes=encoded.stats.bytes,
            seconds=run.seconds(),
            steady_rate=encoded.rate,
            version=manifest.version,
            committed=manifest is not run.previous,
            changed=changed,
        )
    if not run.options.no_exports:
        run.session.stop()  # an export may run on another cluster
        exports = _refresh_exports(run, former_ids, explicit, caller.export_progress)
        summary = dataclasses.replace(summary, exports=exports)
    if any(each.error for each in summary.exports):
        raise StaleExportsError(summary)
    return summary


def _forecast(run: Run, plan: RunPlan) -> Summary:
    rows, counts = plan.tokens.rows, plan.counts
    return Summary(
        out=str(run.root),
        family=run.checkpoint.family.name,
        model=redact(run.model.model),
        rows=rows.count,
        encoded=counts.missing,
        reused=counts.stored,
        duplicate=counts.duplicate,
        truncated=plan.tokens.truncated,
        clip_truncated=plan.tokens.clip_truncated,
        skipped=rows.skipped,
        bytes=plan.bytes_needed,
        max_tokens=plan.spec.max_tokens,
        length_flag=length_flag(plan.spec.layout.max_length),
    )


def _refresh_exports(
    run: Run, former_ids: list[str], explicit: Collection[str], progress: ExportProgress
) -> list[Refreshed]:
    """One that fails does not stop the others. The run's --overwrite applies to them too."""
    outcomes = []
    for file, record in export_records(run.root).items():
        if not record:
            format = file.name.removeprefix("export-").rpartition("-")[0]
            error = f"Its record is damaged. Delete {file}, and make that export again."
            outcomes.append(Refreshed(format, None, "failed", error=error))
            continue
        if record.address and "address" in explicit:
            record = dataclasses.replace(
                record, address=None if run.options.address == "local" else run.options.address
            )
        try:
            outcomes.append(_refresh(run, former_ids, record, progress))
        except (HachimiError, OSError) as failure:
            command = record.command(run.root, overwrite=isinstance(failure, OverwriteError))
            error = f"{failure}\nTo export it again, run `{command}`. To forget it, delete {file}."
            outcomes.append(Refreshed(record.format, record.folder(run.root), "failed", error=error))
    return outcomes


def _refresh(run: Run, former_ids: list[str], record: ExportRecord, progress: ExportProgress) -> Refreshed:
    root, file = run.root, record.file(run.root)
    format, out = record.format, record.folder(root)
    name = f"The {format} export in {out or BESIDE_DATA}"
    if record.store_id in former_ids:
        if run.options.dry_run:
            logger.warning(f"{name} would be forgotten, because the store would hold other data. Its files would stay.")
        else:
            logger.warning(f"{name} is no longer refreshed, because the store now holds other data. Its files stay.")
            file.delete()
        return Refreshed(format, out, "forgotten")
    if record.is_of_original(root):
        logger.warning(
            f"{name} was skipped, because it was made from {record.store}, of which this store is a copy. "
            f"To forget it, delete {file}."
        )
        return Refreshed(format, out, "skipped")
    if (folder := record.locate(root)) and not folder.exists():
        logger.warning(
            f"{name} was skipped, because that folder is gone. To export it again, run `{record.command(root)}`. "
            f"To forget it, delete {file}."
        )
        return Refreshed(format, out, "skipped")
    if run.options.dry_run:
        return Refreshed(format, out, "due")
    with progress() as on_progress:
        options = {"overwrite": run.options.overwrite, "progress": on_progress, "check_lock": run.check_lock}
        result, _ = run_export(root, format, folder, address=record.address, **options)
    return Refreshed(format, out, "refreshed", result.written, result.unchanged, result.removed, result.bytes)
