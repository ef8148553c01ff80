"""Scaled e4m3 weights times e4m3 activations."""

import torch
from torch import Tensor

from hachimi_ray.quantization.calibration import InputRange
from hachimi_ray.quantization.linear import TINY, QuantizedLinear, Smoothing, balance, padded

E4M3 = torch.float8_e4m3fn
LARGEST = 448.0
# Inputs may grow to this many times what calibration saw. In a floating format the room is nearly free.
HEADROOM = 16


def has_fp8_units(device: torch.device) -> bool:
    # AMD's GPUs call themselves cuda too, but their capabilities mean something else.
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 9)


class Fp8Linear(QuantizedLinear):
    """Calibrated, its smoothing brings the inputs into range; otherwise each token gets a scale."""

    @staticmethod
    def smoothing(seen: InputRange, columns: Tensor) -> Smoothing:
        scale = balance(seen.peak, columns)
        # Where calibration saw nothing move, the means are the only sign of the inputs' size.
        reach = torch.maximum(seen.peak / scale, seen.mean.abs() / scale / HEADROOM).max().clamp_min(1e-6)
        return Smoothing(seen.mean, scale * reach * HEADROOM / LARGEST)

    @staticmethod
    def encode(weight: Tensor, per_channel: bool) -> tuple[Tensor, Tensor]:
        reach = weight.abs().amax(1) if per_channel else weight.abs().max()[None]
        scale = reach.clamp_min(TINY) / LARGEST  # [out] or [1]
        return (weight / scale[:, None]).to(E4M3), scale

    def decode(self) -> Tensor:
        return self.codes.float() * self.scale[:, None]

    def multiply(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        step = rows.abs().amax(1, keepdim=True).clamp_min(TINY) / LARGEST if self.gain is None else rows.new_ones(())
        codes = rows.div_(step).clamp_(-LARGEST, LARGEST).to(E4M3)
        if has_fp8_units(rows.device):
            one = rows.new_ones(())
            sums = torch._scaled_mm(padded(codes, 1, 16), padded(self.codes, 16, 16).T, one, one, out_dtype=rows.dtype)
        else:
            sums = codes.float() @ self.codes.float().T  # the same rounding, without the speed
        return torch.addcmul(self.constant, sums[:, : self.out_features].mul_(step), self.scale)
