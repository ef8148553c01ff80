"""An int8 linear layer that spreads outliers over neighbouring channels first, as in QuaRot.

Smoothing removes only the outliers that calibration saw. A language model has others, which depend on the token.
"""

import math

import torch
from torch import Tensor, nn

from hachimi_ray.quantization.int8 import Int8Linear
from hachimi_ray.quantization.linear import Smoothing

_GROUP = 64  # channels that are mixed. The cost of mixing grows with it.


class RotatedInt8Linear(nn.Module):
    """Multiplies the smoothed inputs and the weights by the same orthogonal matrix, which cancels in their product."""

    def __init__(self, weight: Tensor, bias: Tensor | None, smoothing: Smoothing) -> None:
        super().__init__()
        weight = weight.detach().float()
        shift, scale = smoothing.shift.to(weight), smoothing.scale.to(weight)
        self.gain, self.offset = nn.Buffer(1 / scale), nn.Buffer(-shift / scale)
        self.rotation = nn.Buffer(_hadamard(math.gcd(len(scale), _GROUP)).to(weight))
        constant = weight @ shift if bias is None else weight @ shift + bias.detach()
        self.int8 = Int8Linear.from_float(self._rotated(weight * scale), constant)
        self.int8.overwrites_input = True

    def forward(self, x: Tensor) -> Tensor:
        return self.int8(self._rotated(torch.addcmul(self.offset, x, self.gain).to(x.dtype)))

    def _rotated(self, x: Tensor) -> Tensor:
        return (x.reshape(-1, len(self.rotation)) @ self.rotation.to(x.dtype)).view(x.shape)


def _hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)
