"""The base class of the quantized linear layers, which handles smoothing, the exact first row and buffers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from hachimi_ray.quantization.calibration import InputRange, same_row

TINY = 1e-20  # avoids a division by zero when all values are zero


@dataclass(frozen=True)
class Smoothing:
    """The layer quantizes `(x - shift) / scale`, and its weights and bias compensate for that exactly."""

    shift: Tensor  # [in]
    scale: Tensor  # [in]


def column_sizes(weight: Tensor) -> Tensor:
    """The L2 norm [in] of each input channel's column of weights."""
    return weight.detach().float().square().sum(0).sqrt()


def balance(inputs: Tensor, weights: Tensor) -> Tensor:
    """Per-channel scales that split the outliers evenly between inputs and weights, as in SmoothQuant."""
    # A channel that was near zero in calibration may be active later, so the scaling is bounded.
    inputs = inputs.clamp_min(0.1 * inputs.mean()).clamp_min(1e-8)
    weights = weights.clamp_min(0.1 * weights.mean()).clamp_min(1e-8)
    scale = (inputs / weights).sqrt()
    return scale / scale.log().mean().exp()


class QuantizedLinear(nn.Module, ABC):
    """An nn.Linear for inference: `multiply(x * gain + offset) + constant`."""

    codes: Tensor
    scale: Tensor
    constant: Tensor  # [out]
    gain: Tensor | None  # [in]
    offset: Tensor | None  # [in]
    row0_input: Tensor | None  # [in]
    row0_output: Tensor | None  # [out]
    overwrites_input = False  # set this only if the caller does not use the input afterwards

    def __init__(self, in_features: int, state: Mapping[str, Tensor], dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, len(state["constant"])
        self.dtype = dtype
        for name in ("codes", "scale", "constant"):
            self.register_buffer(name, state[name])
        for name in ("gain", "offset", "row0_input", "row0_output"):
            self.register_buffer(name, state.get(name))

    @classmethod
    def from_float(
        cls, weight: Tensor, bias: Tensor | None, smoothing: Smoothing | None = None, *, per_channel: bool = True
    ) -> Self:
        dtype, weight = weight.dtype, weight.detach().float()
        state = {"constant": weight.new_zeros(len(weight)) if bias is None else bias.detach().float().clone()}
        if smoothing is not None:
            shift, scale = smoothing.shift.to(weight), smoothing.scale.to(weight)
            # The mean input is multiplied by the unrounded weights, so rounding affects only deviations from it.
            state["constant"] += weight @ shift
            state["gain"], state["offset"] = 1 / scale, -shift / scale
            weight = weight * scale
        state["codes"], state["scale"] = cls.encode(weight, per_channel)
        return cls(weight.shape[1], state, dtype)

    @staticmethod
    @abstractmethod
    def smoothing(seen: InputRange, columns: Tensor) -> Smoothing:
        """The smoothing that suits this method, given the weights' `column_sizes`."""

    @staticmethod
    @abstractmethod
    def encode(weight: Tensor, per_channel: bool) -> tuple[Tensor, Tensor]:
        """Quantize fp32 weights, and return the quantized values (the codes) and their scale."""

    @abstractmethod
    def decode(self) -> Tensor:
        """Dequantize the codes to fp32 weights [out, in], with the smoothing still applied."""

    @abstractmethod
    def multiply(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """The output [rows, out] for smoothed fp32 `rows`, which may be overwritten. `dtype` is the input's own."""

    def forward(self, input: Tensor) -> Tensor:  # named as in nn.Linear, for callers that use the keyword
        rows = input.detach().reshape(-1, self.in_features).contiguous()
        if not len(rows):
            return input.new_empty(*input.shape[:-1], self.out_features)
        if self.gain is None or self.offset is None:
            rows = rows.to(torch.float32, copy=not self.overwrites_input)
        else:
            in_place = self.overwrites_input and rows.dtype == torch.float32
            rows = torch.addcmul(self.offset, rows, self.gain, out=rows if in_place else None)
        output = self.multiply(rows, input.dtype).to(input.dtype).reshape(*input.shape[:-1], self.out_features)
        if self.row0_input is not None and self.row0_output is not None and input.ndim == 3:
            known = same_row(input[:, 0].detach().float(), self.row0_input)
            output[:, 0] = torch.where(known, self.row0_output, output[:, 0])
        return output

    # Some modules, such as nn.MultiheadAttention, read a layer's weights instead of calling it.
    @property
    def weight(self) -> Tensor:
        return (self.decode() if self.gain is None else self.decode() * self.gain).to(self.dtype)

    @property
    def bias(self) -> Tensor:
        return (self.constant if self.offset is None else self.constant + self.decode() @ self.offset).to(self.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Move with the model to another device, but do not let `.half()` convert the codes and scales."""
        moved = fn(torch.empty(0, dtype=self.dtype, device=self.constant.device))
        self.dtype = moved.dtype
        return super()._apply(lambda tensor: tensor.to(moved.device), recurse)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, calibrated={self.gain is not None}"


def padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Pad a matrix of one-byte values with zeros to multiples of `rows` and `columns`, as GPU kernels require."""
    fill = (0, -matrix.shape[1] % columns, 0, -len(matrix) % rows)
    return nn.functional.pad(matrix.view(torch.uint8), fill).view(matrix.dtype) if any(fill) else matrix
