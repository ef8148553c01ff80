"""An int8 linear layer that spreads outliers over neighbouring channels first, as in QuaRot.

Smoothing removes only the outliers that calibration saw. A language model has others, which depend on the token.
"""

import math
from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn

from hachimi_ray.quantization.int8 import Int8Linear
from hachimi_ray.quantization.linear import Smoothing

_GROUP = 64  # channels that are mixed. The cost of mixing grows with it.


class RotatedInt8Linear(nn.Module):
    """Multiplies the smoothed inputs and the weights by the same orthogonal matrix, which cancels in their product."""

    def __init__(self, in_features: int, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.gain, self.offset, self.rotation = (nn.Buffer(state[name]) for name in ("gain", "offset", "rotation"))
        self.int8 = Int8Linear(in_features, {name: state[f"int8.{name}"] for name in ("codes", "scale", "constant")})
        self.int8.overwrites_input = True

    @classmethod
    def from_float(cls, weight: Tensor, bias: Tensor | None, smoothing: Smoothing) -> Self:
        weight = weight.detach().float()
        shift, scale = smoothing.shift.to(weight), smoothing.scale.to(weight)
        rotation = _hadamard(math.gcd(len(scale), _GROUP)).to(weight)
        constant = weight @ shift if bias is None else weight @ shift + bias.detach()
        int8 = Int8Linear.from_float(_rotated(weight * scale, rotation), constant).state_dict(prefix="int8.")
        return cls(len(scale), {"gain": 1 / scale, "offset": -shift / scale, "rotation": rotation, **int8})

    def forward(self, x: Tensor) -> Tensor:
        return self.int8(_rotated(torch.addcmul(self.offset, x, self.gain).to(x.dtype), self.rotation))


def _rotated(x: Tensor, rotation: Tensor) -> Tensor:
    return (x.reshape(-1, len(rotation)) @ rotation.to(x.dtype)).view(x.shape)


def _hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)
