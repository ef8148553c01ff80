"""A linear layer with int8 weights and int8 activations, using per-token activation scales."""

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
        # Without VNNI, x86 adds each pair of adjacent products in 16 bits, and silently saturates. That can't happen
        # if adjacent codes sum to at most 128, so this scale gives the same integer results on all hardware.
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
            # cuBLAS requires more than 16 rows, and widths that are multiples of 8.
            codes = padded(rows.div_(step).round_().to(torch.int8), 32, 8)
            sums = torch._int_mm(codes, padded(self.plain_codes(), 8, 8).T)
            output = sums[: len(rows), : self.out_features] * self.scale
        return torch.addcmul(self.constant, output, step, out=output)

    def pack(self) -> Tensor:
        """Convert the weights to oneDNN's layout and drop the plain copy, since both would take as much as fp16."""
        weights = self.codes
        if not weights.is_mkldnn:
            # This cancels the zero point of 128 in the inputs. oneDNN would recompute it on every call.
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

    # Copying, moving, saving and loading the layer all need the plain layout.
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
    """Compute `round(rows / step) + 128` as the unsigned bytes that x86 kernels take. Overwrites `rows`.

    From 2**23 upwards fp32 holds only integers, so adding 2**23 rounds a value and leaves the result in its low
    bits. Extracting those bits takes a third of the time of torch's conversion from float to uint8.
    """
    shift = rows.new_full(rows.shape[1:], 2**23 + 128)
    return torch.addcmul(shift, rows, step.reciprocal(), out=rows).view(torch.int32).to(torch.uint8)


def _largest(matrix: Tensor) -> Tensor:
    """Each row's largest magnitude [rows, 1], without a copy for `abs`."""
    return torch.maximum(matrix.amax(1, keepdim=True), matrix.amin(1, keepdim=True).neg_())
