"""The fp8 back end for GPUs. All steps between two matmuls, including the cast to fp8, are one kernel."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from hachimi_ray.models.clip import Attend, Tower, attend
from hachimi_ray.models.clip_rows import EVERY_ROW, Rows
from hachimi_ray.models.text_model import Encoded
from hachimi_ray.text.clip_tokenizer import ROWS

log = logging.getLogger(__name__)


class Fp8Block:
    """Runs a calibrated fp8 `Block`'s own weights. Each layer norm also applies the next layer's smoothing."""

    def __init__(self, block: Any, attention: Attend) -> None:
        self.block, self.attention = block, attention
        self.norm1, self.norm2 = (
            (norm.weight * linear.gain, norm.bias * linear.gain + linear.offset, norm.eps)
            for norm, linear in ((block.norm1, block.qkv), (block.norm2, block.fc1))
        )
        linears = (block.qkv, block.out, block.fc1, block.fc2)
        self.biases = {linear: linear.constant.to(block.start_qkv.dtype) for linear in linears}
        self.one = torch.ones_like(block.qkv.scale[0])

    def run(self, residual: Tensor, update: Tensor | None, rows: Rows) -> Tensor:
        """Add the previous block's `update` to the residual in place, and return this block's update."""
        from hachimi_ray.encoder.backends.fp8_kernels import add_norm, cast

        block, x = self.block, residual.flatten(0, -2)
        mixed = self.attend(residual, update, rows).reshape(x.shape).contiguous()
        update = self.multiply(cast(mixed, block.out.gain, block.out.offset), block.out)
        inner = self.multiply(add_norm(x, update, *self.norm2), block.fc1)
        return self.multiply(cast(inner, block.fc2.gain, block.fc2.offset, block.activation), block.fc2)

    def attend(self, x: Tensor, update: Tensor | None, rows: Rows) -> Tensor:
        from hachimi_ray.encoder.backends.fp8_kernels import add_norm

        qkv = self.multiply(add_norm(x.flatten(0, -2), update, *self.norm1), self.block.qkv)
        return self.attention(qkv.unflatten(0, x.shape[:-1]), self.block.start_qkv, self.block.heads, rows)

    def multiply(self, codes: Tensor, linear: Any) -> Tensor:
        bias = self.biases[linear]
        return torch._scaled_mm(
            codes, linear.codes.T, self.one, linear.scale[0], bias=bias, out_dtype=bias.dtype, use_fast_accum=True
        )


class Fp8Tower(nn.Module):
    def __init__(self, tower: Tower, attention: Attend = attend) -> None:
        super().__init__()
        self.tower = tower
        self.blocks = [Fp8Block(block, attention) for block in tower.layers()]

    def forward(self, ids: Tensor, count: int | None = None) -> Encoded:
        tower, rows = self.tower, self.tower.rows(ids, count)
        x = self.advance(rows.pack(tower.embed(ids)), self.blocks[: tower.depth], rows)
        return Encoded(tower.hidden(rows.spread(x)), self.pool(x, ids, rows) if tower.slot.pooled else None)

    def pool(self, x: Tensor, ids: Tensor, rows: Rows) -> Tensor:
        """The pooled vector, from the `rows` of the hidden state, which it overwrites."""
        tower, end = self.tower, self.tower.end_rows(ids)
        if tower.depth == len(self.blocks):
            return tower.project(rows.take(x, end))
        *middle, last = self.blocks[tower.depth :]
        mixed = last.attend(self.advance(x, middle, rows), None, rows)
        return tower.project(last.block.finish(rows.take(x, end), rows.take(mixed, end)))

    @staticmethod
    def advance(x: Tensor, blocks: list[Fp8Block], rows: Rows = EVERY_ROW) -> Tensor:
        """Run the contiguous `rows` through `blocks`, in place."""
        update = None
        for block in blocks:
            update = block.run(x, update, rows)
        return x if update is None else x.add_(update.view_as(x))


@torch.no_grad()
def fuse_fp8(tower: Tower) -> nn.Module:
    """Return the fused tower, or `tower` if the kernels don't compile or their first block's output differs."""
    try:
        from hachimi_ray.encoder.backends import cuda_kernels

        own_attention = tower.config.width == tower.config.heads * cuda_kernels.HEAD_WIDTH
        fused = Fp8Tower(tower, cuda_kernels.attend if own_attention else attend)
        ids = torch.arange(ROWS, device=tower.start_hidden.device)[None]
        x, rows = tower.embed(ids), tower.rows(ids, None)
        plain, ours = tower.layers()[0](x, rows).float(), fused.advance(x.clone(), fused.blocks[:1], rows).float()
        # Values that fall on either side of a rounding boundary differ by a whole step of fp8.
        if not (ours - plain).norm() <= 0.1 * (plain - x).norm():
            raise ArithmeticError("the kernels' result differs from torch's")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # no Triton, no C compiler, a read-only cache, an unknown GPU
        log.warning(
            "The fused fp8 kernels can't run here, so fp8 saves memory but no time: %s", str(error).strip()[:200]
        )
        return tower
    return fused
