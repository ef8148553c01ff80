"""The half-precision GPU back end, which fuses most elementwise steps into the matrix multiplications.

The last matmul of the attention and of the MLP accumulates directly into the residual, so it can't also add its
bias. The residual is therefore kept without those biases, and each layer norm adds their running sum (the "shift")
to its input.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hachimi_ray.encoder.backends.cuda_gelu import FastestGelu, LinearGelu, agrees, linear_gelu
from hachimi_ray.models.clip import QUICK_GELU_SLOPE, Attend, Block, Tower, attend
from hachimi_ray.models.clip_rows import Rows
from hachimi_ray.models.text_model import Encoded
from hachimi_ray.text.clip_tokenizer import ROWS

log = logging.getLogger(__name__)


def shifted_norm(x: Tensor, shift: Tensor, norm: nn.LayerNorm) -> Tensor:
    return norm(torch.add(x, shift, out=torch.empty_like(x)))


class Kernels(NamedTuple):
    norm: Callable[[Tensor, Tensor, nn.LayerNorm], Tensor] = shifted_norm
    attend: Attend = attend
    linear_gelu: LinearGelu = linear_gelu


def choose_kernels(block: Block, capability: tuple[int, int], masks_padding: bool = False) -> Kernels:
    """Choose Triton's kernels if they compile and agree with torch on this block, and otherwise torch's."""
    if capability < (7, 5):
        return Kernels()
    try:
        from hachimi_ray.encoder.backends import cuda_kernels as kernels

        chosen = Kernels(norm=kernels.shifted_norm)
        if capability >= (8, 0):  # before Ampere, Triton's dot product does not use the tensor cores
            tiled = [partial(kernels.linear_gelu, tile=tile) for tile in kernels.TILES]
            chosen = chosen._replace(linear_gelu=FastestGelu(tiled))
            if block.qkv.in_features == block.heads * kernels.HEAD_WIDTH:
                chosen = chosen._replace(attend=kernels.attend)
        _compare_with_torch(chosen, block, masks_padding)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # no Triton, no C compiler, a read-only cache, an unknown GPU
        log.warning("Triton can't run here, so torch's slower kernels are used: %s", str(error).strip()[:200])
        return Kernels()
    return chosen


def _compare_with_torch(kernels: Kernels, block: Block, masks_padding: bool) -> None:
    like, width = block.start_qkv, block.qkv.in_features
    noise = torch.randn(2, ROWS, 3 * width, generator=torch.Generator().manual_seed(0)).to(like)
    qkv, start_qkv = noise[:, 1:].contiguous(), noise[0, 0].clone()
    x, shift = noise.view(-1, width), noise[1, 0, :width].float()
    rows = Rows(torch.tensor([9, ROWS - 6], device=like.device) if masks_padding else None)
    for ours, torchs in (
        (kernels.norm(x, shift, block.norm1), shifted_norm(x, shift, block.norm1)),
        (kernels.attend(qkv, start_qkv, block.heads, rows), attend(qkv, start_qkv, block.heads, rows)),
    ):
        if not agrees(ours, torchs):
            raise ArithmeticError("a kernel's result differs from torch's")


class FusedBlock:
    """Runs a `Block`'s own weights, without copying them."""

    def __init__(self, block: Block, shift: Tensor, kernels: Kernels) -> None:
        self.block = block
        self.kernels = kernels
        self.shift_in = shift  # [width] fp32: the sum of the biases left out of the residual so far
        self.shift_middle = shift + block.out.bias
        self.shift_out = self.shift_middle + block.fc2.bias
        self.steep_bias = block.fc1.bias * QUICK_GELU_SLOPE

    def run(self, residual: Tensor, rows: Rows) -> None:
        """Update the residual in place."""
        block, kernels, x = self.block, self.kernels, residual.view(-1, residual.shape[-1])
        qkv = block.qkv(kernels.norm(x, self.shift_in, block.norm1))
        mixed = kernels.attend(qkv.unflatten(0, residual.shape[:-1]), block.start_qkv, block.heads, rows)
        x.addmm_(mixed.reshape(x.shape), block.out.weight.t())
        normed = kernels.norm(x, self.shift_middle, block.norm2)
        # quick_gelu(x) is silu(1.702 x) / 1.702, and the matmuls apply both factors.
        if block.activation == "quick_gelu":
            inner = torch.addmm(self.steep_bias, normed, block.fc1.weight.t(), alpha=QUICK_GELU_SLOPE)
            x.addmm_(F.silu(inner, inplace=True), block.fc2.weight.t(), alpha=1 / QUICK_GELU_SLOPE)
        elif block.activation == "gelu":
            x.addmm_(kernels.linear_gelu(normed, block.fc1), block.fc2.weight.t())
        else:  # gelu_new is defined as the tanh form, which is the one that cuBLAS fuses
            inner = torch._addmm_activation(block.fc1.bias, normed, block.fc1.weight.t(), use_gelu=True)
            x.addmm_(inner, block.fc2.weight.t())


class FusedTower(nn.Module):
    def __init__(self, tower: Tower, capability: tuple[int, int]) -> None:
        super().__init__()
        self.tower, kernels = tower, choose_kernels(tower.layers()[0], capability, tower.slot.is_masked)
        self.blocks: list[FusedBlock] = []
        self.shift = torch.zeros_like(tower.start_hidden, dtype=torch.float32)
        for block in tower.layers()[: tower.depth]:
            self.blocks.append(FusedBlock(block, self.shift, kernels))
            self.shift = self.blocks[-1].shift_out
        for block in tower.layers()[tower.depth :]:
            block.attend = kernels.attend

    def forward(self, ids: Tensor, count: int | None = None) -> Encoded:
        rows = self.tower.rows(ids, count)
        x = rows.pack(self.tower.embed(ids))
        for block in self.blocks:
            block.run(x, rows)
        return self.tower.outputs(rows.spread(x.add_(self.shift)), ids, rows)
