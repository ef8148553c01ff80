"""A linear layer with scaled fp8 (e4m3) weights and activations."""

import torch
from torch import Tensor

from hachimi_ray.quantization.calibration import InputRange
from hachimi_ray.quantization.linear import TINY, QuantizedLinear, Smoothing, balance, padded

E4M3 = torch.float8_e4m3fn
LARGEST = 448.0
# Inputs may be this many times larger than in calibration. In floating point, headroom costs almost no precision.
HEADROOM = 16


def has_fp8_units(device: torch.device) -> bool:
    # torch reports AMD GPUs as "cuda" too, but their capability numbers mean something else.
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 9)


class Fp8Linear(QuantizedLinear):
    """With calibration, smoothing scales the inputs into range. Without it, each token gets its own scale."""

    @staticmethod
    def smoothing(seen: InputRange, columns: Tensor) -> Smoothing:
        scale = balance(seen.peak, columns)
        # If the inputs did not vary during calibration, their means are the only indication of their size.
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
        elif rows.is_cuda:  # fp16 holds every fp8 value exactly, so a card without fp8 units gets the same sums
            sums = torch.mm(codes.half(), self.codes.half().T, out_dtype=rows.dtype)
        else:
            sums = codes.float() @ self.codes.float().T  # simulates fp8's rounding, but is no faster than fp32
        return torch.addcmul(self.constant, sums[:, : self.out_features].mul_(step), self.scale)
