"""Runs the MLP's first matmul and its exact GELU with whichever kernel is fastest on this GPU.

cuBLAS can fuse only the tanh approximation of GELU, which doubles the fp16 error on trained weights. The
alternatives are cuBLAS followed by a separate GELU pass, or a Triton matmul with an erf epilogue. The faster one
depends on the GPU and the batch size, so they are timed on the device.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)

LinearGelu = Callable[[Tensor, nn.Linear], Tensor]  # x [rows, in] to gelu(linear(x)) [rows, out]

_ROUNDS, _CALLS = 3, 8
_HEAD_START_CYCLES = 2_000_000  # about a millisecond
_MARGIN = 0.98  # a smaller gain is within the timer's noise


def linear_gelu(x: Tensor, linear: nn.Linear) -> Tensor:
    return torch.ops.aten.gelu_(linear(x))


def agrees(ours: Tensor, torchs: Tensor) -> bool:
    """Whether every row matches to within a few rounding errors."""
    difference, size = (torch.linalg.vector_norm(each, dim=-1, dtype=torch.float32) for each in (ours - torchs, torchs))
    return bool((difference <= 4 * torch.finfo(torchs.dtype).eps * size).all())


class FastestGelu:
    """A `LinearGelu` that times its candidates on the first call with each shape.

    That first call can't be captured in a CUDA graph.
    """

    def __init__(self, candidates: Sequence[LinearGelu]) -> None:
        self._candidates = list(candidates)
        self.chosen: dict[tuple[int, ...], LinearGelu] = {}

    def __call__(self, x: Tensor, linear: nn.Linear) -> Tensor:
        shape = (len(x), *linear.weight.shape)
        if shape not in self.chosen:
            self.chosen[shape] = self._choose(x, linear)
        return self.chosen[shape](x, linear)

    def _choose(self, like: Tensor, linear: nn.Linear) -> LinearGelu:
        # A warm-up batch repeats one window, which would hide a kernel that mixes up rows.
        x = torch.empty_like(like).normal_(generator=torch.Generator(like.device).manual_seed(0))
        self._candidates = [candidate for candidate in self._candidates if _works(candidate, x, linear)]
        if not self._candidates:
            return linear_gelu
        everyone = (linear_gelu, *self._candidates)
        rounds = [[gpu_milliseconds(partial(each, x, linear)) for each in everyone] for _ in range(_ROUNDS)]
        torchs, *others = map(min, zip(*rounds, strict=True))
        log.debug("GELU on %d rows: %.3f ms with cuBLAS, %.3f ms with Triton.", len(x), torchs, min(others))
        return self._candidates[others.index(min(others))] if min(others) < _MARGIN * torchs else linear_gelu


def _works(candidate: LinearGelu, x: Tensor, linear: nn.Linear) -> bool:
    try:
        ours = candidate(x, linear)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # most often a tile too large for this GPU's shared memory
        log.debug("A Triton GELU kernel can't run here: %s", error)
        return False
    if not (same := agrees(ours, linear_gelu(x, linear))):
        log.warning("A Triton GELU kernel disagrees with torch on this GPU, so it is not used.")
    return same


def gpu_milliseconds(step: Callable[[], object]) -> float:
    """The GPU time of one call. Python's launch overhead is excluded, as it is in a CUDA graph."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(_HEAD_START_CYCLES)  # holds the stream while the calls are queued
    start.record()
    for _ in range(_CALLS):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / _CALLS
