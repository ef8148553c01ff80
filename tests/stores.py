"""Stores made by the real planner and actor, in this process: seconds faster than through Ray."""

import time

import numpy as np
import torch

from hachimi_ray.actor import EncoderActor
from hachimi_ray.batch.ledger import Progress
from hachimi_ray.batch.run import run_extract
from hachimi_ray.batch.worker import unpack
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions, fill


def encode_here(shard_windows=16):
    def encode(work, session):
        actor = EncoderActor(work.spec, gpu_share=0)
        progress = Progress(started=time.monotonic(), hardware={actor.hardware})
        for part in np.flatnonzero(work.missing):
            for batch in work.plan.work(int(part), shard_windows):
                progress.written += actor.write_shard(work.root, work.storage, *unpack(batch))
        progress.ended = time.monotonic()
        return progress

    return encode


def build_store(*inputs, out, shard_windows=16, encode=None, **options):
    """`extract`'s arguments; returns the run's Summary."""
    filled = fill(options, ModelOptions, InputOptions, RunOptions)
    return run_extract(inputs, out, *filled, encode=encode or encode_here(shard_windows))


def assert_same_rows(store, expected):
    """Batches of other sizes round differently, so embeddings agree to fp16's last place, not bit for bit."""
    assert len(store) == len(expected)
    for number in range(len(expected)):
        got, want = store[number], expected[number]
        assert (got["id"], got["prompt"]) == (want["id"], want["prompt"])
        for name in ("text_embeds", "pooled_text_embeds"):
            torch.testing.assert_close(got[name], want[name], rtol=2e-3, atol=1e-4)
