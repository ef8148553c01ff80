"""Stores made by the real planner and actor, in this process: seconds faster than through Ray."""

from unittest import mock

import torch

from hachimi_ray.actor import EncoderActor
from hachimi_ray.batch.run import run_extract
from hachimi_ray.batch.steps.encode import encode_in_process
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions, fill


def encode_here(shard_windows=16):
    return lambda work, session: encode_in_process(work, EncoderActor(work.spec, gpu_share=0), shard_windows)


def build_store(*inputs, out, shard_windows=16, encode=None, **options):
    """Takes `extract`'s arguments and returns the run's Summary. `encode` stands in for the Ray Data stage."""
    filled = fill(options, ModelOptions, InputOptions, RunOptions)
    with mock.patch("hachimi_ray.batch.steps.encode.encode_on_ray", encode or encode_here(shard_windows)):
        return run_extract(inputs, out, *filled, explicit=[name for name in options if options[name] is not None])


def assert_same_rows(store, expected):
    """Batches of other sizes round differently, so embeddings agree to fp16's last place, not bit for bit."""
    assert len(store) == len(expected)
    for number in range(len(expected)):
        got, want = store[number], expected[number]
        assert (got["id"], got["prompt"]) == (want["id"], want["prompt"])
        for name in ("text_embeds", "pooled_text_embeds"):
            torch.testing.assert_close(got[name], want[name], rtol=2e-3, atol=1e-4)
