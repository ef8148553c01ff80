"""CLIP's text transformer, reduced to what SDXL reads from it.

Attention is causal and every window opens with the start token, so row 0 is the same for all
prompts. It is computed once, in fp32, while loading, and the blocks run on rows 1 to 76 only. That
also keeps its huge activations away from half-precision and quantized arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hachimi_ray.text.windows import Windower

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.config import TowerConfig
    from hachimi_ray.checkpoint.open import Checkpoint

ROWS = 77
QUICK_GELU_SLOPE = 1.702

# ids [B, towers, 77] -> hidden [B, 77, sum of widths], pooled [B, projection]
Backend = Callable[[Tensor], tuple[Tensor, Tensor]]
Attend = Callable[[Tensor, Tensor, int], Tensor]


def _quick_gelu(x: Tensor) -> Tensor:
    return x * (QUICK_GELU_SLOPE * x).sigmoid_()


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "quick_gelu": _quick_gelu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
}


def attend(qkv: Tensor, start_qkv: Tensor, heads: int) -> Tensor:
    """Causal attention of rows 1 to 76 over themselves and the start row."""
    qkv = torch.cat([start_qkv.expand(len(qkv), 1, -1), qkv], dim=1)  # [B, 77, 3 * width]
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)  # [B, heads, 77, 64] each
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return mixed.transpose(1, 2)[:, 1:].flatten(2)  # [B, 76, width]


class Block(nn.Module):
    """One pre-norm layer. The residual has the norms' dtype, and the linears `start_qkv`'s."""

    start_qkv: Tensor  # [3 * width]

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

    def forward(self, x: Tensor, row: Tensor | None = None) -> Tensor:
        """[B, 76, width] to the same, or to [B, width] given the one `row` [B] that is wanted."""
        qkv = self.qkv(self.norm1(x).to(self.start_qkv.dtype))
        mixed = self.attend(qkv, self.start_qkv, self.heads)
        if row is not None:
            x, mixed = take_rows(x, row), take_rows(mixed, row)
        return self.finish(x, mixed)

    def finish(self, x: Tensor, mixed: Tensor) -> Tensor:
        """All that follows attention, which treats each row alone."""
        x = x + self.out(mixed)
        inner = self.fc1(self.norm2(x).to(mixed.dtype))
        return x + self.fc2(self.activate(inner))

    def take_start(self, x: Tensor) -> Tensor:
        """Run the start row [width], which attends to itself alone, and keep its key and value."""
        self.start_qkv = self.qkv(self.norm1(x))
        return self.finish(x, self.start_qkv.chunk(3)[2])


def take_rows(x: Tensor, row: Tensor) -> Tensor:
    return x[torch.arange(len(x), device=x.device), row]  # [B, width]


class Tower(nn.Module):
    """One text encoder: the hidden state after `depth` blocks, and the pooled vector if `pools`."""

    start_hidden: Tensor  # [width], in the residual's dtype

    def __init__(self, config: TowerConfig, depth: int, end_id: int, pools: bool) -> None:
        super().__init__()
        self.config = config
        self.depth = depth
        self.end_id = end_id
        self.pools = pools
        self.token_embedding = _embedding(config.vocab, config.width)
        self.position_embedding = _embedding(ROWS, config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers if pools else depth))
        if pools:
            self.final_norm = nn.LayerNorm(config.width, eps=config.eps)
            self.projection = nn.Linear(config.width, config.projection or config.width, bias=False)
        self.register_buffer("start_hidden", torch.empty(config.width))

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """ids [B, 77] to the hidden state [B, 77, width] and the pooled vector [B, projection]."""
        x = self.embed(ids)
        for block in self.layers()[: self.depth]:
            x = block(x)
        hidden = torch.cat([self.start_hidden.expand(len(x), 1, -1), x], dim=1)
        return hidden, self.pool(x, ids) if self.pools else None

    def layers(self) -> list[Block]:
        return cast(list[Block], list(self.blocks))

    def embed(self, ids: Tensor) -> Tensor:
        tokens = self.token_embedding(ids[:, 1:]).float()
        return (tokens + self.position_embedding.weight[1:]).to(self.start_hidden.dtype)

    def pool(self, x: Tensor, ids: Tensor) -> Tensor:
        """The pooled vector, from rows 1 to 76 of the hidden state."""
        *middle, last = self.layers()[self.depth :]
        for block in middle:
            x = block(x)
        end = (ids[:, 1:] == self.end_id).int().argmax(dim=1)  # the first, as padding may repeat it
        return self.projection(self.final_norm(last(x, end)).to(last.start_qkv.dtype))


def _embedding(rows: int, width: int) -> nn.Embedding:
    # Embedding's own normal_() on the meta device imports torch's compiler, which takes seconds.
    return nn.Embedding.from_pretrained(torch.empty(rows, width))


class Towers(nn.Module):
    """The plain back end: every tower's hidden state side by side, and the last one's pooled."""

    def __init__(self, towers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.towers = nn.ModuleList(towers)

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        hidden, pooled = zip(*(tower(ids[:, i]) for i, tower in enumerate(self.towers)), strict=True)
        return torch.cat(hidden, dim=-1), pooled[-1]


def empty_tower(checkpoint: Checkpoint, i: int) -> Tower:
    """Tower `i` on the meta device, for `load_state_dict(..., assign=True)`."""
    end_id = Windower(checkpoint.tokenizers).end_id
    pools = i == len(checkpoint.towers) - 1
    with torch.device("meta"):
        tower = Tower(checkpoint.towers[i], checkpoint.depth(i), end_id, pools)
    return tower.requires_grad_(False).eval()


@torch.no_grad()
def load_tower(checkpoint: Checkpoint, i: int, dtype: torch.dtype, device: torch.device | str) -> Tower:
    """Load tower `i` a block at a time, so that memory never holds it twice."""
    device = torch.device(device)
    # An fp32 residual costs a CPU nothing, while a GPU would wait for its memory.
    residual = torch.float32 if device.type == "cpu" else dtype
    weights = checkpoint.weights(i)
    tower = empty_tower(checkpoint, i)

    tokens, positions = weights["token_embedding.weight"], weights["position_embedding.weight"]
    start_id = int(Windower(checkpoint.tokenizers).empty[i, 0])
    start = (tokens[start_id].float() + positions[0].float()).to(device)
    # The table is only looked up, so widening it would add memory and no precision.
    narrowest = min(tokens.dtype, dtype, key=lambda candidate: candidate.itemsize)
    tower.token_embedding.weight = _frozen(tokens.to(device, narrowest, copy=True))
    tower.position_embedding.weight = _frozen(positions.to(device, torch.float32, copy=True))
    del tokens

    tower.start_hidden = start.to(residual)
    for n, block in enumerate(tower.layers()):
        _fill(block, weights, f"blocks.{n}.", device)
        start = block.take_start(start)
        if n < tower.depth:
            tower.start_hidden = start.to(residual)
        block.start_qkv = block.start_qkv.to(dtype)
        for part in block.children():
            part.to(residual if isinstance(part, nn.LayerNorm) else dtype)
    if tower.pools:
        _fill(tower.final_norm, weights, "final_norm.", device).to(residual)
        _fill(tower.projection, weights, "projection.", device).to(dtype)
    return tower


def _fill(module: nn.Module, weights: Mapping[str, Tensor], prefix: str, device: torch.device) -> nn.Module:
    # Always a copy: a tensor mapped from the file would change with the file.
    state = {
        name: weights[prefix + name].to(device).to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        for name, _ in module.named_parameters()
    }
    module.load_state_dict(state, strict=False, assign=True)
    return module


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)
