"""Qwen3, and the text models of Qwen2.5-VL and Qwen3-VL, as text encoders.

Attention is causal, so windows that start alike have the same rows there, which a batch computes once. The template's
prefix is computed while loading, in fp32. That also keeps the first token's huge activations away from half-precision
and quantized arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hachimi_ray.models.attention import attention
from hachimi_ray.models.language import Block, Context, LanguageModel
from hachimi_ray.models.packing import Group, Packing

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.configs import LanguageConfig


@dataclass
class _Context(Context):
    taken: list[Tensor] | None = None  # if it is a list, a block adds its keys and values


class _Block(Block):
    self_attn: Any
    mlp: Any
    input_layernorm: nn.Module
    post_attention_layernorm: nn.Module

    def __init__(self, config: LanguageConfig, number: int, prefix: int) -> None:
        super().__init__(config, number)
        self.prefix_keys = nn.Buffer(torch.empty(prefix, config.kv_heads, config.head_width))
        self.prefix_values = nn.Buffer(torch.empty(prefix, config.kv_heads, config.head_width))

    def forward(self, x: Tensor, context: _Context) -> Tensor:
        x = x + self._attend(self.self_attn, self.input_layernorm(x), context)
        layers, normed = self.mlp, self.post_attention_layernorm(x)
        return x.add_(layers.down_proj(F.silu(layers.gate_proj(normed), inplace=True).mul_(layers.up_proj(normed))))

    def _attend(self, layers: Any, x: Tensor, context: _Context) -> Tensor:
        packing, sharing = context.packing, self.config.heads // self.config.kv_heads
        real = x[: packing.real_rows]
        q, k, v = (
            each.unflatten(1, (-1, self.config.head_width))
            for each in (layers.q_proj(x), layers.k_proj(real), layers.v_proj(real))
        )
        if hasattr(layers, "q_norm"):
            q, k = layers.q_norm(q), layers.k_norm(k)
        q, k = _rotated(q, *context.positions).to(x.dtype), _rotated(k, *context.positions)
        if context.taken is not None:
            context.taken += [k, v.float()]
        if packing.known:
            k, v = torch.cat([self.prefix_keys, k]), torch.cat([self.prefix_values.to(v.dtype), v])
        context.biases = context.biases or [_bias(group, sharing, x.dtype) for group in packing.groups]

        def run(group: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            # The heads that share keys are one head with more queries, so the keys need no copy for each.
            q = q.unflatten(2, (-1, sharing)).transpose(1, 2).flatten(2, 3)
            result = attention(q, k.transpose(1, 2), v.transpose(1, 2), context.biases[group])
            return result.unflatten(2, (-1, sharing)).transpose(1, 2).flatten(2, 3)

        return layers.o_proj(packing.attend(q, k.to(x.dtype), v, run))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The first rows' heads [rows, heads, head width] with their rotary positions, in fp32."""
    return (x * cos[: len(x)]).addcmul_(x.roll(x.shape[-1] // 2, -1), sin[: len(x)])


def _bias(group: Group, sharing: int, dtype: torch.dtype) -> Tensor | None:
    if group.unseen is None:
        return None
    return torch.where(group.unseen, -torch.inf, 0).to(dtype).repeat_interleave(sharing, dim=2)


class Qwen(LanguageModel):
    prefix_hidden: Tensor

    def __init__(
        self, config: LanguageConfig, depths: Sequence[int], normed: bool, pad: int, prefix: Sequence[int], dropped: int
    ) -> None:
        """`prefix` has the ids that the template starts with. The output leaves out the first `dropped` rows."""
        super().__init__(config, (_Block(config, n, len(prefix)) for n in range(depths[-1])), depths, normed, pad)
        self.prefix, self.dropped = tuple(prefix), dropped
        self.prefix_hidden = nn.Buffer(torch.empty(depths[-1] + 1, len(prefix), config.width))  # by depth

    def context(self, ids: np.ndarray, device: torch.device) -> _Context:
        return self._context(Packing(ids, device, causal=True, known=self.prefix))

    def _context(self, packing: Packing) -> _Context:
        width = self.config.head_width
        frequencies = 1 / self.config.rope_theta ** (torch.arange(0, width, 2, device=packing.device) / width)
        angles = packing.positions[:, None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        return _Context(packing, (torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)))

    def with_known_rows(self, x: Tensor, depth: int) -> Tensor:
        return torch.cat([self.prefix_hidden[depth], x])

    def take_block(self, n: int, block: Any) -> None:
        exact = {name: weight.float() for name, weight in block.named_parameters()} if self.prefix else {}
        self._take_prefix(block, lambda *arguments: torch.func.functional_call(block, exact, arguments))

    @torch.no_grad()
    def with_layers(self, layers: Mapping[str, nn.Module]) -> Self:
        """The exact weights are gone by now, so the prefix is computed in the model's own precision."""
        twin = super().with_layers(layers)
        for block in twin.blocks:
            twin._take_prefix(block, block)
        return twin

    def _take_prefix(self, block: Any, run: Callable[[Tensor, _Context], Tensor]) -> None:
        """Call this for each block in turn. It never writes to the former rows, which another model may share."""
        if (n := block.number) == 0:
            ids = torch.tensor(self.prefix, dtype=torch.int64, device=next(self.embedding.parameters()).device)
            self.prefix_hidden = self.embed(ids).repeat(len(self.blocks) + 1, 1, 1)
        x = self.prefix_hidden[n]
        if not self.prefix:
            block.prefix_keys, block.prefix_values = x.new_empty(2, *block.prefix_keys.shape)
            return
        context = self._context(Packing(np.array([self.prefix]), x.device, causal=True))
        context.taken = []
        self.prefix_hidden[n + 1] = run(x, context)
        block.prefix_keys, block.prefix_values = context.taken
