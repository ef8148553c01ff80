"""int8 weights times int8 activations, with one activation scale a token."""

import functools
import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hachimi_ray.quantization.calibration import InputRange
from hachimi_ray.quantization.linear import TINY, QuantizedLinear, Smoothing, balance, padded


@functools.cache
def has_onednn() -> bool:
    """Whether torch has fast int8 kernels for this CPU. `torch._int_mm` has none below AVX-512."""
    return platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()


class Int8Linear(QuantizedLinear):
    @staticmethod
    def smoothing(seen: InputRange, columns: Tensor) -> Smoothing:
        return Smoothing(seen.mean, balance(seen.peak, columns))

    @staticmethod
    def encode(weight: Tensor, per_channel: bool) -> tuple[Tensor, Tensor]:
        # Without VNNI, x86 adds each two neighbouring products in 16 bits, and saturates in silence.
        # With neighbours' codes summing to 128 at most it can't, so all hardware gets the same integers.
        even = nn.functional.pad(weight, (0, 1)) if weight.shape[1] % 2 else weight
        reach = torch.maximum(_largest(weight), _largest(even[:, 0::2] + even[:, 1::2]))[:, 0]
        scale = (reach if per_channel else reach.max().expand_as(reach)).clamp_min(TINY) / 127
        return (weight / scale[:, None]).round_().to(torch.int8), scale

    def decode(self) -> Tensor:
        return self.plain_codes() * self.scale[:, None]

    def multiply(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        step = _largest(rows).clamp_min_(TINY) / 127  # [rows, 1]
        if rows.device.type == "cpu" and has_onednn():
            output = self._multiply_packed(_unsigned_codes(rows, step))
        else:
            # cuBLAS wants more than 16 rows, and widths in multiples of 8.
            codes = padded(rows.div_(step).round_().to(torch.int8), 32, 8)
            sums = torch._int_mm(codes, padded(self.plain_codes(), 8, 8).T)
            output = sums[: len(rows), : self.out_features] * self.scale
        return torch.addcmul(self.constant, output, step, out=output)

    def pack(self) -> Tensor:
        """The weights in oneDNN's layout, which takes the plain one's place: holding both would cost what fp16 does."""
        weights = self.codes
        if not weights.is_mkldnn:
            # What the 128 in every input adds. oneDNN would work that out again on each call.
            self._excess = -128 * weights.sum(1, dtype=torch.int32) * self.scale
            self.codes = weights = torch.ops.onednn.qlinear_prepack(weights, None)
        return weights

    def _multiply_packed(self, codes: Tensor) -> Tensor:
        weights, zeros = self.pack(), torch.zeros(self.out_features, dtype=torch.int64)
        return torch.ops.onednn.qlinear_pointwise(
            codes, 1.0, 0, weights, self.scale, zeros, self._excess, 1.0, 0, torch.float32, "none", [], ""
        )

    def plain_codes(self) -> Tensor:
        """The int8 weights [out, in]."""
        return self.codes.to_dense().T.contiguous() if self.codes.is_mkldnn else self.codes

    # Whatever copies, moves, saves or loads the layer needs the plain layout back.
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.codes = self.plain_codes()
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        self.codes = self.plain_codes()
        super()._save_to_state_dict(*arguments, **keywords)

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        self.codes = self.plain_codes()
        super()._load_from_state_dict(*arguments, **keywords)

    def __getstate__(self) -> dict[str, Any]:
        self.codes = self.plain_codes()
        return super().__getstate__()


def _unsigned_codes(rows: Tensor, step: Tensor) -> Tensor:
    """`round(rows / step) + 128` as the unsigned bytes that x86 multiplies. Overwrites `rows`.

    From 2**23 on, fp32 holds whole numbers only, so adding it rounds and leaves the result in the low bits.
    Narrowing those takes a third of the time of torch's conversion from float to uint8.
    """
    shift = rows.new_full(rows.shape[1:], 2**23 + 128)
    return torch.addcmul(shift, rows, step.reciprocal(), out=rows).view(torch.int32).to(torch.uint8)


def _largest(matrix: Tensor) -> Tensor:
    """Each row's largest magnitude [rows, 1], without a copy for `abs`."""
    return torch.maximum(matrix.amax(1, keepdim=True), matrix.amin(1, keepdim=True).neg_())
