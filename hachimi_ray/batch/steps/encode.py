"""Bringing a store up to date after a few edits, which takes less time than starting Ray."""

import itertools
import os
import time

import numpy as np

from hachimi_ray.actor import EncoderActor
from hachimi_ray.batch.context import Session
from hachimi_ray.batch.stage import pool
from hachimi_ray.batch.stage.tracker import Progress
from hachimi_ray.batch.stage.worker import unpack

FEW_WINDOWS = 32  # one shard, so under a minute's work on any CPU


def encode_few_here(work: pool.Work, session: Session) -> Progress:
    """For the command alone: a library call must not leave an encoder's threads and memory in its caller."""
    options = session.options
    placed = options.actors or options.gpus_per_actor is not None or os.environ.get("HACHIMIMT_GPU_INDICES")
    if work.first or work.missing.sum() > FEW_WINDOWS or placed or not session.embedded:
        return pool.encode_on_ray(work, session)
    work.on_progress(0, int(work.missing.sum()))
    return encode_here(work, EncoderActor(work.spec, shared=False), FEW_WINDOWS)


def encode_here(work: pool.Work, actor: EncoderActor, shard_windows: int) -> Progress:
    progress, total = Progress(started=time.monotonic(), hardware={actor.hardware}), int(work.missing.sum())

    def advance(windows: int) -> None:
        progress.encoded += windows
        work.on_progress(progress.encoded, total)

    parts = (work.plan.work(int(part), shard_windows) for part in np.flatnonzero(work.missing))
    for batch in itertools.chain.from_iterable(parts):
        progress.written += actor.write_shard(work.root, work.storage, *unpack(batch), advance)
    progress.ended = time.monotonic()
    return progress
