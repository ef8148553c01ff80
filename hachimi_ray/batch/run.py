"""A batch run, from prompts to a new version of a store. The command, the job scripts and `extract()` all call it."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hachimi_ray.batch.context import Run, open_run, store_location
from hachimi_ray.batch.last_run import command_arguments
from hachimi_ray.batch.recipe import Inputs, groups_after, write_recipe
from hachimi_ray.batch.stage.pool import OnProgress
from hachimi_ray.batch.steps.append import append_rows
from hachimi_ray.batch.steps.choose_encoder import choose_encoder
from hachimi_ray.batch.steps.commit import commit
from hachimi_ray.batch.steps.encode import encode_missing
from hachimi_ray.batch.steps.plan import RunPlan, make_plan, update_plan
from hachimi_ray.batch.steps.read import Input, collect_inputs, default_dialect, read_rows, with_input_defaults
from hachimi_ray.batch.steps.tokenize import tokenize
from hachimi_ray.errors import InputError
from hachimi_ray.families.family import length_flag
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions, fill

if TYPE_CHECKING:
    from hachimi_ray.store.read.dataset import Store


def run_extract(
    given: Sequence[Any],
    out: str | os.PathLike[str],
    model: ModelOptions,
    reading: InputOptions,
    options: RunOptions,
    *,
    on_progress: OnProgress = lambda done, total: None,
    edits_in_process: bool = False,
) -> Summary:
    """Bring the store at `out` up to date with the inputs.

    With `edits_in_process`, a few new windows are encoded in this process, which is faster than starting Ray.
    Only the command asks for that: a library call must not leave an encoder's threads and memory in its caller.
    """
    started = time.monotonic()
    root = store_location(out)
    inputs = collect_inputs(given, reading, root)
    reading = with_input_defaults(inputs, reading)
    with open_run(root, model, reading, options, started, default_dialect(inputs)) as run:
        command = command_arguments(given, run.model, reading, options)
        groups = groups_after(root, run.appending_to, given, reading)
        return run_steps(run, inputs, Inputs(groups, options.append), command, on_progress, edits_in_process)


def run_steps(
    run: Run,
    inputs: list[Input],
    recorded: Inputs,
    command: list[str] | None,
    on_progress: OnProgress,
    edits_in_process: bool,
) -> Summary:
    """`recorded` is what `hachimi update` will read, and `command` is what resumes this run if it is interrupted."""
    rows = append_rows(run, run.appending_to, inputs) if run.appending_to else read_rows(run, inputs)
    spec = choose_encoder(run, rows)
    tokens = tokenize(run, rows, spec)
    plan = make_plan(run, spec, tokens)
    summary = _forecast(run, plan)
    if run.options.dry_run:
        return summary
    encoded = encode_missing(run, plan, command, on_progress, edits_in_process)
    manifest = commit(run, update_plan(run, plan), encoded)
    write_recipe(run.root, manifest, recorded, run.model, run.options)
    return dataclasses.replace(
        summary,
        bytes=encoded.stats.bytes,
        seconds=run.seconds(),
        steady_rate=encoded.rate,
        version=manifest.version,
        committed=manifest is not run.previous,
    )


def extract(*inputs: Any, out: str | os.PathLike[str], **options: Any) -> Store:
    """Encode the prompts that are missing from the store at `out`, commit a version, and open it.

    An input is a path, a glob, a URI, a list of prompts or a Ray Dataset. The options are those of
    `hachimi extract`, as keyword arguments: `model=...`, `max_windows=3`, `append=True`.
    If this process is already connected to Ray, the job runs on that cluster.
    """
    model, reading, run = fill(options, ModelOptions, InputOptions, RunOptions)
    if run.dry_run:
        raise InputError("A dry run makes no store to return. Use `hachimi extract --dry-run`.")
    summary = run_extract(inputs, out, model, reading, run)
    from hachimi_ray.store.read.dataset import Store  # it imports torch, which a run does not need

    return Store(out, version=summary.version)


@dataclass(frozen=True)
class Summary:
    """What a run did, or what a dry run found that it would do."""

    out: str
    rows: int
    encoded: int  # windows that the store lacked
    reused: int  # windows that the store already held
    duplicate: int  # windows that repeat an earlier one in the input
    truncated: int  # rows
    skipped: int  # bad records
    bytes: int  # written, or needed in a dry run
    max_tokens: int  # the length at which rows were truncated
    length_flag: str  # the option that raises it
    seconds: float = 0.0
    version: int | None = None  # None in a dry run
    committed: bool = False  # False if nothing changed
    steady_rate: float | None = None  # windows per second, from the first encoder being ready to the last shard


def _forecast(run: Run, plan: RunPlan) -> Summary:
    rows, counts = plan.tokens.rows, plan.counts
    return Summary(
        out=str(run.root),
        rows=rows.count,
        encoded=counts.missing,
        reused=counts.stored,
        duplicate=counts.duplicate,
        truncated=plan.tokens.truncated,
        skipped=rows.skipped,
        bytes=plan.bytes_needed,
        max_tokens=plan.spec.max_tokens,
        length_flag=length_flag(plan.spec.layout.max_length),
    )
