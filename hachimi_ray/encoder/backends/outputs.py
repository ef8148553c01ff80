"""The forms in which encoded windows leave the device: as floats, or as `--storage int8` keeps them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Outputs(NamedTuple):
    text: Tensor  # [B, 77, D]
    pooled: Tensor  # [B, P]
    sums: Tensor  # [B] fp32: finite only if all of the window's values are

    def staged(self, text: Tensor, pooled: Tensor) -> Outputs:
        """A back end's results in this form, on their own device. They never share the results' memory."""
        text, pooled = text.to(self.text.dtype, copy=True), pooled.to(self.pooled.dtype, copy=True)
        return Outputs(text, pooled, _sums(text, pooled))

    def fill(self, text: Tensor, pooled: Tensor) -> None:
        """Take results that are in host memory already."""
        self.text.copy_(text)
        self.pooled.copy_(pooled)
        self.sums.copy_(_sums(self.text, self.pooled))


class Int8Outputs(NamedTuple):
    row0: Tensor  # [B, D] fp16
    scales: Tensor  # [B, D] fp16
    values: Tensor  # [B, 76, D] int8
    pooled: Tensor  # [B, P] fp16
    sums: Tensor  # [B] fp32, taken before rounding to int8, which would hide a NaN

    def staged(self, text: Tensor, pooled: Tensor) -> Int8Outputs:
        text, pooled = text.half(), pooled.to(torch.float16, copy=True)
        row0 = text[:, 0].clone(memory_format=torch.contiguous_format)
        return Int8Outputs(row0, *to_int8(text[:, 1:]), pooled, _sums(text, pooled))

    def fill(self, text: Tensor, pooled: Tensor) -> None:
        for target, source in zip(self, self.staged(text, pooled), strict=True):
            target.copy_(source)


AnyOutputs = Outputs | Int8Outputs


def to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """fp16 rows [B, 76, D] to per-channel fp16 scales [B, D] and int8 values, the same on every device."""
    peaks = rows.abs().amax(1).float()
    # Divided by a tensor, because CUDA would multiply by the rounded reciprocal of a number.
    scales = (peaks / torch.full_like(peaks, 127)).clamp_(2.0**-24, 515.5).half()  # 127 x 515.5 is finite in fp16
    return scales, (rows / scales.float()[:, None]).round_().clamp_(-127, 127).to(torch.int8)


def _sums(text: Tensor, pooled: Tensor) -> Tensor:
    # One pass over the values as they are stored, where isfinite().all() takes several.
    return text.sum((1, 2), dtype=torch.float32) + pooled.sum(1, dtype=torch.float32)
