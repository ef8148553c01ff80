"""CLIP's text transformer, reduced to what a family takes from it.

Attention is causal and every window opens with the start token, so row 0 is the same for all
prompts. It is computed once, in fp32, while loading, and the blocks run on rows 1 to 76 only. That
also keeps its huge activations away from half-precision and quantized arithmetic. Longer prefixes are
shared as `clip_rows.py` describes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hachimi_ray.models.attention import attention
from hachimi_ray.models.clip_rows import EVERY_ROW, KeptPrefixes, Rows, SharedRows, common_positions
from hachimi_ray.models.text_model import Encoded, TextModel
from hachimi_ray.quantization.linear import QuantizedLinear
from hachimi_ray.text.clip_tokenizer import ROWS
from hachimi_ray.text.windows import MASKED

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.configs import TowerConfig
    from hachimi_ray.families.family import Slot

LAYERS = ("qkv", "out", "fc1", "fc2")  # the linear layers of a block
QUICK_GELU_SLOPE = 1.702

Attend = Callable[[Tensor, Tensor, int, Rows], Tensor]


def _quick_gelu(x: Tensor) -> Tensor:
    return x * (QUICK_GELU_SLOPE * x).sigmoid_()


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "quick_gelu": _quick_gelu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
}


def attend(qkv: Tensor, start_qkv: Tensor, heads: int, rows: Rows = EVERY_ROW) -> Tensor:
    """Causal attention of rows 1 to 76 over themselves and the start row."""
    by_products = qkv.is_cpu and qkv.dtype in (torch.bfloat16, torch.float32)
    whole = rows.spread(qkv, queries=qkv.shape[-1] // 3)
    return rows.pack((_attend_by_products if by_products else _attend_fused)(whole, start_qkv, heads, rows))


def _attend_fused(qkv: Tensor, start_qkv: Tensor, heads: int, rows: Rows) -> Tensor:
    qkv = torch.cat([start_qkv.expand(len(qkv), 1, -1), qkv], dim=1)  # [B, 77, 3 * width]
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)  # [B, heads, 77, 64] each
    bias = None
    if rows.visible is not None:
        bias = _masked(q.new_full(2 * qkv.shape[1:2], -torch.inf).triu_(1), rows.visible)[:, None]
    mixed = attention(q, k, v, bias, causal=bias is None)
    return mixed.transpose(1, 2)[:, 1:].flatten(2)  # [B, 76, width]


def _masked(future: Tensor, visible: Tensor) -> Tensor:
    """From the causal bias [rows, keys], one for each window that also hides its padding: [B, rows, keys]."""
    return future.masked_fill(torch.arange(future.shape[1], device=future.device) >= visible[:, None, None], -torch.inf)


def _attend_by_products(qkv: Tensor, start_qkv: Tensor, heads: int, rows: Rows) -> Tensor:
    """Faster than torch's CPU kernel on so few rows. It takes one window at a time, so its buffers stay in cache.

    The scores are fp32: bf16 would round a large one by enough to change its weight.
    """
    parts = qkv.unflatten(-1, (3, heads, -1)).permute(0, 2, 3, 1, 4)  # [B, 3, heads, 76, 64]
    length, width = parts.shape[-2:]
    columns = (length + 16) // 16 * 16  # the start row, the others, and zeros up to whole vector registers
    q = qkv.new_empty(heads, length, width, dtype=torch.float32)
    k, v, room = q.new_zeros(heads, columns, width), qkv.new_zeros(heads, columns, width), q.new_empty(0)
    _, k[:, 0], v[:, 0] = start_qkv.view(3, heads, width)
    future = q.new_full((length, columns), -torch.inf).triu_(2)
    biases = [future] * len(qkv) if rows.visible is None else _masked(future, rows.visible).unbind()
    firsts = rows.first.tolist() if isinstance(rows, SharedRows) else [0] * len(qkv)  # earlier rows need no result
    mixed = qkv.new_empty(len(qkv), length, heads, width)
    for window, bias, first, result in zip(parts, biases, firsts, mixed.transpose(1, 2), strict=True):
        q[:, first:], k[:, 1 : length + 1], v[:, 1 : length + 1] = window[0, :, first:], window[1], window[2]
        scores = torch.baddbmm(bias[first:], q[:, first:], k.mT, alpha=width**-0.5, out=room.resize_(0))
        result[:, first:] = torch.bmm(torch.softmax(scores, -1, out=scores).to(v.dtype), v)  # [heads, up to 76, 64]
    return mixed.flatten(2)


class Block(nn.Module):
    """One pre-norm layer. The residual stream has the dtype of the norms, and the linears that of `start_qkv`."""

    start_qkv: Tensor  # [3 * width]
    start_trace: dict[str, tuple[Tensor, Tensor]]  # the start row before and after each layer and the "block", in fp32

    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.activation = config.activation
        self.activate = ACTIVATIONS[config.activation]
        self.attend: Attend = attend
        self.norm1 = nn.LayerNorm(config.width, eps=config.eps)
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.out = nn.Linear(config.width, config.width)
        self.norm2 = nn.LayerNorm(config.width, eps=config.eps)
        self.fc1 = nn.Linear(config.width, config.mlp_width)
        self.fc2 = nn.Linear(config.mlp_width, config.width)
        self.register_buffer("start_qkv", torch.empty(3 * config.width))

    def forward(self, x: Tensor, rows: Rows = EVERY_ROW, only: Tensor | None = None) -> Tensor:
        """Map the `rows` to the same shape. With `only` [B], compute just that position of each window: [B, width]."""
        qkv = self.qkv(self.norm1(x).to(self.start_qkv.dtype))
        mixed = self.attend(qkv, self.start_qkv, self.heads, rows)
        if only is not None:
            x, mixed = rows.take(x, only), rows.take(mixed, only)
        return self.finish(x, mixed)

    def finish(self, x: Tensor, mixed: Tensor) -> Tensor:
        """The rest of the block after attention. It treats each row independently."""
        x = x + self.out(mixed)
        inner = self.fc1(self.norm2(x).to(mixed.dtype))
        return x + self.fc2(self.activate(inner))

    def take_start(self, x: Tensor) -> Tensor:
        """Run the start row [width], which attends only to itself, and keep its key and value."""
        trace = self.start_trace = {}

        def run(name: str, value: Tensor) -> Tensor:
            trace[name] = value, getattr(self, name)(value)
            return trace[name][1]

        self.start_qkv, result = self.run_start(x, run)
        trace["block"] = x, result
        return result

    def run_start(self, x: Tensor, run: Callable[[str, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """The start row's qkv and its output, given a function that applies one of the block's layers by name."""
        qkv = run("qkv", run("norm1", x))
        x = x + run("out", qkv.chunk(3)[2])
        return qkv, x + run("fc2", ACTIVATIONS[self.activation](run("fc1", run("norm2", x))))


@dataclass
class _Progress:
    ids: Tensor
    rows: Rows
    hidden: Tensor  # rows 1 to 76 after the blocks so far, up to the tower's depth
    blocks: int = 0


class Tower(TextModel):
    """One CLIP encoder. Its slot says whether it gives the hidden state after `depth` blocks, and a pooled vector."""

    table = "token_embedding"
    start_hidden: Tensor  # [width], in the residual's dtype
    kept: KeptPrefixes | None = None  # a CPU's back end sets it. The weights must not change after the first call.

    def __init__(self, config: TowerConfig, slot: Slot, depth: int, start_id: int, end_id: int, pad_id: int) -> None:
        super().__init__()
        self.config, self.slot, self.depth = config, slot, depth
        self.start_id, self.end_id, self.pad_id = start_id, end_id, pad_id
        self.token_embedding = _embedding(config.vocab, config.width)
        self.position_embedding = _embedding(ROWS, config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers if slot.pooled else depth))
        if slot.pooled or slot.normed:
            self.final_norm = nn.LayerNorm(config.width, eps=config.eps)
        if config.projection:
            self.projection = nn.Linear(config.width, config.projection, bias=False)
        self.register_buffer("start_hidden", torch.empty(config.width))

    def forward(self, ids: Tensor, count: int | None = None) -> Encoded:
        """ids is [B, 77]. Unlike the three stages, this computes only the rows that are needed."""
        if self.slot.layer is None and ids.is_cpu:
            ids = ids[:, : int(self.end_rows(ids).max()) + 2]
        rows = self.rows(ids, count)
        x = rows.pack(self.embed(ids))
        for block in self.layers()[: self.depth]:
            x = block(x, rows)
        encoded = self.outputs(rows.spread(x), ids, rows)
        if self.kept:
            self.kept.keep(self, rows)
        return encoded

    def rows(self, ids: Tensor, count: int | None) -> Rows:
        """With a `count`, that many rows are computed. It must cover those that no window has from the one before."""
        if count:
            return SharedRows(common_positions(ids[:, 1:]), ids.shape[1] - 1, count, self._visible(ids))
        if self.kept:
            return self.kept.rows(self, ids[:, 1:], self.end_rows(ids), self._visible(ids))
        return Rows(self._visible(ids))

    def _visible(self, ids: Tensor) -> Tensor | None:
        return (ids != MASKED).sum(1) if self.slot.is_masked else None

    def outputs(self, x: Tensor, ids: Tensor, rows: Rows = EVERY_ROW) -> Encoded:
        """From rows 1 to 76 of every window, after `depth` blocks."""
        return Encoded(self.hidden(x), self.pool(x, ids, rows) if self.slot.pooled else None)

    def hidden(self, x: Tensor) -> Tensor | None:
        if self.slot.layer is None:
            return None
        whole = torch.cat([self.start_hidden.expand(len(x), 1, -1), x], dim=1)  # [B, 77, width]
        return self.final_norm(whole) if self.slot.normed else whole

    def layers(self) -> list[Block]:
        return cast(list[Block], list(self.blocks))

    def embed(self, ids: Tensor) -> Tensor:
        if self.slot.is_masked:
            ids = ids.masked_fill(ids == MASKED, self.pad_id)
        tokens = self.token_embedding(ids[:, 1:]).float()
        return (tokens + self.position_embedding.weight[1 : ids.shape[1]]).to(self.start_hidden.dtype)

    def pool(self, x: Tensor, ids: Tensor, rows: Rows) -> Tensor:
        """The pooled vector, from rows 1 to 76 of the hidden state."""
        end, rest = self.end_rows(ids), self.layers()[self.depth :]
        if not rest:  # the hidden state is the last layer's
            return self.project(EVERY_ROW.take(x, end))
        if x.is_cpu:  # later rows can't affect the result, but a GPU's kernels and graphs need a fixed length
            length = int(end.max()) + 1
            x, rows = x[:, :length], rows.cut(length)
        x = rows.pack(x)
        for block in rest[:-1]:
            x = block(x, rows)
        return self.project(rest[-1](x, rows, end))

    def end_rows(self, ids: Tensor) -> Tensor:
        """Where each window's end token is among rows 1 to 76. It is the first one, since padding may repeat it."""
        return (ids[:, 1:] == self.end_id).int().argmax(dim=1)

    def project(self, row: Tensor) -> Tensor:
        """The pooled vector, from the last layer's output at the end token."""
        normed = self.final_norm(row)
        return self.projection(normed.to(self.projection.weight.dtype)) if self.config.projection else normed

    def begin(self, ids: Tensor) -> tuple[Tensor, _Progress]:
        return (x := self.embed(ids)), _Progress(ids, Rows(self._visible(ids)), x)

    def step(self, block: Any, x: Tensor, context: _Progress) -> Tensor:
        x, context.blocks = block(x, context.rows), context.blocks + 1
        if context.blocks <= self.depth:
            context.hidden = x
        return x

    def end(self, x: Tensor, context: _Progress) -> Encoded:
        pooled = self.project(EVERY_ROW.take(x, self.end_rows(context.ids))) if self.slot.pooled else None
        return Encoded(self.hidden(context.hidden), pooled)

    def take_block(self, n: int, block: Any) -> None:
        if n == 0:
            start = self.token_embedding.weight[self.start_id].float() + self.position_embedding.weight[0]
        else:
            start = self.layers()[n - 1].start_trace["block"][1]
        start = block.float().take_start(start)
        if n < self.depth:
            self.start_hidden = start

    def set_block_precision(self, block: Any, dtype: torch.dtype) -> None:
        _narrow(block, dtype, self._residual(dtype))

    def set_precision(self, dtype: torch.dtype) -> None:
        self.start_hidden = self.start_hidden.to(self._residual(dtype))
        if dtype.itemsize < self.token_embedding.weight.itemsize:
            self.token_embedding.to(dtype)
        _narrow(self, dtype, self._residual(dtype))

    def _residual(self, dtype: torch.dtype) -> torch.dtype:
        # An fp32 residual stream is free on a CPU, but on a GPU it would be limited by memory bandwidth.
        return torch.float32 if self.start_hidden.device.type == "cpu" else dtype


def _narrow(whole: nn.Module, dtype: torch.dtype, residual: torch.dtype) -> None:
    for module in whole.modules():
        if isinstance(module, Block):
            module.start_qkv = module.start_qkv.to(dtype)
        elif isinstance(module, nn.LayerNorm):
            module.to(residual)
        elif isinstance(module, nn.Linear | QuantizedLinear):
            module.to(dtype)


def _embedding(rows: int, width: int) -> nn.Embedding:
    # Embedding's own normal_() on the meta device imports torch's compiler, which takes seconds.
    return nn.Embedding.from_pretrained(torch.empty(rows, width))
