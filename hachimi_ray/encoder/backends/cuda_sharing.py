"""When a GPU shares CLIP's prefixes within a batch, and the self-test that allows it.

Its batches are large, so no row is kept from one to the next. A graph has a fixed number of rows, which is therefore
rounded up to one of a few. Any number of rows is that of some whole windows, so the matmuls meet no new shape.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hachimi_ray.encoder.sizing import is_out_of_memory
from hachimi_ray.text.clip_tokenizer import ROWS
from hachimi_ray.text.prefixes import common_lengths

log = logging.getLogger(__name__)

WINDOW = ROWS - 1  # the rows that one takes without sharing
_SIXTEENTHS = (5, 7, 9, 11, 13, 15)  # of a full batch's rows, one for each graph
_SMALLEST_BATCH = 8
_TEST_PREFIX, _TEST_TOKENS, _TEST_VOCABULARY = 46, 68, 256
_ROUNDS = 3

# Encodes ids [B, encoders, length] on the host with this many rows, or with None without sharing, and waits for that.
Run = Callable[[Tensor, int | None], Sequence[Tensor]]


@dataclass(frozen=True)
class Sharing:
    towers: int
    batch_size: int
    fixed_shapes: bool
    overhead: float = 0  # in windows: what a full batch costs beyond its rows. That is mostly attention.

    def rows(self, ids: Tensor, plain: int) -> int | None:
        """The rows to compute for ids on the host, or None if it is as fast to compute `plain` whole windows."""
        if 2 * len(ids) <= self.batch_size:  # a small batch takes as long as reading the weights and launching do
            return None
        shared = common_lengths(ids.numpy()[:, : self.towers, 1:ROWS].swapaxes(0, 1)).sum(1).min()
        windows = len(ids) - int(shared) // WINDOW
        if self.fixed_shapes:
            sizes = (math.ceil(self.batch_size * each / 16) for each in _SIXTEENTHS)
            windows = next((size for size in sizes if size >= windows), self.batch_size)
        return windows * WINDOW if windows + self.overhead < plain else None

    def resized(self, batch_size: int) -> Sharing | None:
        overhead = self.overhead * batch_size / self.batch_size
        return replace(self, batch_size=batch_size, overhead=overhead) if batch_size >= _SMALLEST_BATCH else None


def self_test(run: Run, untested: Sharing, filler: Tensor, tolerance: float) -> Sharing | None:
    """Encode one batch in both ways. Returns None if sharing fails, disagrees or is no faster.

    `filler` is the empty prompt's window [encoders, length], on the host.
    """
    size = untested.batch_size
    if size < _SMALLEST_BATCH:
        return None
    ids = _test_batch(filler, size)
    rows = untested.rows(ids, size)
    assert rows is not None
    plain = run(ids, None)
    try:
        for ours, theirs in zip(run(ids, rows), plain, strict=True):
            if not (error := _worst_error(ours, theirs)) <= tolerance:
                raise ArithmeticError(f"the result differs by {error:.2g}")
    except Exception as error:  # a kernel may not compile for this GPU
        if isinstance(error, RuntimeError) and is_out_of_memory(error):
            raise
        log.warning("Prompts that start alike are computed in full on this GPU: %s", str(error).strip()[:200])
        return None
    rounds = [(_seconds(run, ids, rows), _seconds(run, ids, None)) for _ in range(_ROUNDS)]
    shared, whole = map(min, zip(*rounds, strict=True))
    log.debug("%d windows take %.1f ms, or %.1f ms as %d shared rows.", size, 1e3 * whole, 1e3 * shared, rows)
    overhead = max(0, size * shared / whole - rows / WINDOW)
    return replace(untested, overhead=overhead) if shared < whole else None


def _test_batch(empty: Tensor, size: int) -> Tensor:
    """Random tokens after one of two prefixes. The end token is late, so that all of attention's tiles have work."""
    tokens = torch.randint(_TEST_VOCABULARY, (size, 1, _TEST_TOKENS), generator=torch.Generator().manual_seed(0))
    for half in tokens.chunk(2):
        half[1:, :, :_TEST_PREFIX] = half[0, :, :_TEST_PREFIX]
    ids = empty.repeat(size, 1, 1)
    ids[..., 1 : _TEST_TOKENS + 1], ids[..., _TEST_TOKENS + 1 : ROWS] = tokens, empty[:, 1 : ROWS - _TEST_TOKENS]
    return ids


def _worst_error(ours: Tensor, theirs: Tensor) -> float:
    """Of any window. The start row is left out, since its size would hide errors."""
    ours, theirs = ((each[:, 1:] if each.ndim == 3 else each).flatten(1).float() for each in (ours, theirs))
    return float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max())


def _seconds(run: Run, ids: Tensor, rows: int | None) -> float:
    start = time.perf_counter()
    run(ids, rows)
    return time.perf_counter() - start
