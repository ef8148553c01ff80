"""The forms in which encoded windows leave the device: as floats, or converted for `--storage int8`."""

from __future__ import annotations

from typing import Self

import torch
from torch import Tensor


class Outputs(tuple[Tensor, ...]):
    """Buffers for B windows: one per output of the back end, followed by `sums`."""

    def __new__(cls, *tensors: Tensor) -> Self:
        return super().__new__(cls, tensors)

    @property
    def sums(self) -> Tensor:
        """[B] in fp32. A window's sum is finite only if all of its values are."""
        return self[-1]

    def rows(self, rows: slice) -> Self:
        """Views of some of the windows."""
        return type(self)(*(tensor[rows] for tensor in self))

    def staged(self, *results: Tensor) -> Outputs:
        """A back end's results in this form, on their own device. They never share memory with `results`."""
        copies = [result.to(target.dtype, copy=True) for target, result in zip(self[:-1], results, strict=True)]
        return Outputs(*copies, _sums(*copies))

    def fill(self, *results: Tensor) -> None:
        """Copy in results that are already in host memory."""
        for target, result in zip(self[:-1], results, strict=True):
            target.copy_(result)
        self.sums.copy_(_sums(*self[:-1]))


class Int8Outputs(Outputs):
    """Three buffers replace the first output: row 0 [B, D], scales [B, D] and int8 values [B, rows - 1, D].

    All floats are fp16. The sums are taken before rounding to int8, which would hide a NaN.
    """

    def staged(self, *results: Tensor) -> Int8Outputs:
        text, others = results[0].half(), [result.to(torch.float16, copy=True) for result in results[1:]]
        row0 = text[:, 0].clone(memory_format=torch.contiguous_format)
        return Int8Outputs(row0, *to_int8(text[:, 1:]), *others, _sums(text, *others))

    def fill(self, *results: Tensor) -> None:
        for target, source in zip(self, self.staged(*results), strict=True):
            target.copy_(source)


def to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Convert fp16 rows [B, R, D] to per-channel fp16 scales [B, D] and int8 values, identically on every device."""
    peaks = rows.abs().amax(1).float()
    # The divisor is a tensor because CUDA divides by a scalar by multiplying with its rounded reciprocal.
    scales = (peaks / torch.full_like(peaks, 127)).clamp_(2.0**-24, 515.5).half()  # 127 x 515.5 is finite in fp16
    return scales, (rows / scales.float()[:, None]).round_().clamp_(-127, 127).to(torch.int8)


def _sums(*tensors: Tensor) -> Tensor:
    # A sum takes one pass over the values as they are stored, while isfinite().all() takes several.
    first, *others = (tensor.sum(tuple(range(1, tensor.ndim)), dtype=torch.float32) for tensor in tensors)
    return sum(others, first)
