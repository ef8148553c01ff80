"""The encode step: write the missing windows to shards, on Ray or, for a few edits, in this process."""

import functools
import itertools
import os
import time
from dataclasses import dataclass

import numpy as np

from hachimi_ray.actor import EncoderActor
from hachimi_ray.batch.context import Run
from hachimi_ray.batch.stage.pool import OnProgress, Work, encode_on_ray
from hachimi_ray.batch.stage.tracker import EncodeStats
from hachimi_ray.batch.stage.worker import unpack
from hachimi_ray.batch.steps.plan import RunPlan, missing_windows
from hachimi_ray.store.manifest import EncoderRecord
from hachimi_ray.store.unfinished import begin_run
from hachimi_ray.store.write.encoder_record import record_encoder

FEW_WINDOWS = 32  # one shard, which CLIP encodes in under a minute on any CPU


@dataclass(frozen=True)
class EncodeResult:
    encoder: EncoderRecord
    stats: EncodeStats
    rate: float | None  # windows per second, from the first encoder being ready to the last shard


def encode_missing(
    run: Run, plan: RunPlan, command: list[str] | None, on_progress: OnProgress, edits_in_process: bool
) -> EncodeResult:
    """`command` is saved in the store first, so that `hachimi inspect` can show how to resume an interrupted run."""
    encoder, total = record_encoder(run.root, plan.spec), int(plan.missing.sum())
    if not total:
        return EncodeResult(encoder, EncodeStats(), None)
    size = None if plan.spec.layout.trimmed else int(plan.window_bytes)
    begin_run(run.root, run.base.version, plan.spec.identity, total, size, command)
    batches = functools.partial(missing_windows, run.scratch, [part.name for part in plan.tokens.parts], plan.places)
    work = Work(run.root, plan.spec, plan.storage, plan.missing, batches, on_progress, plan.mean_rows)
    if edits_in_process and _is_small_edit(run, total):
        on_progress(0, total)
        stats = encode_in_process(work, EncoderActor(plan.spec, shared=False), FEW_WINDOWS)
    else:
        stats = encode_on_ray(work, run.session)
    return EncodeResult(encoder, stats, total / (stats.ended - stats.started) if stats.ended > stats.started else None)


def _is_small_edit(run: Run, windows: int) -> bool:
    """Whether this is a small change to an existing store, and the user has not said where it should run."""
    options = run.session.options
    placed = options.actors or options.gpus_per_actor is not None or os.environ.get("HACHIMIMT_GPU_INDICES")
    return run.previous is not None and windows <= FEW_WINDOWS and run.session.embedded and not placed


def encode_in_process(work: Work, actor: EncoderActor, shard_windows: int) -> EncodeStats:
    stats, total = EncodeStats(started=time.monotonic(), hardware={actor.hardware}), int(work.missing.sum())

    def advance(windows: int) -> None:
        stats.windows += windows
        work.on_progress(stats.windows, total)

    parts = (work.batches(int(part), shard_windows) for part in np.flatnonzero(work.missing))
    for batch in itertools.chain.from_iterable(parts):
        stats.bytes += actor.write_shard(work.root, work.storage, *unpack(batch, work.spec.layout), advance)
    stats.ended = time.monotonic()
    return stats
