"""The encoder of T5 v1.1, and that of umT5, which differs only in having a position bias in every block."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from hachimi_ray.models.attention import attention
from hachimi_ray.models.language import Block, Context, LanguageModel
from hachimi_ray.models.packing import Group, Packing

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.configs import LanguageConfig


class _Block(Block):
    def forward(self, x: Tensor, context: Context) -> Tensor:
        first: Any = self.get_submodule("layer.0")
        second: Any = self.get_submodule("layer.1")
        x = x + self._attend(first.SelfAttention, first.layer_norm(x), context)
        layers, normed = second.DenseReluDense, second.layer_norm(x)
        inner = torch.ops.aten.gelu_(layers.wi_0(normed), approximate="tanh").mul_(layers.wi_1(normed))
        return x.add_(layers.wo(inner.to(_output_precision(inner.dtype))))

    def _attend(self, layers: Any, x: Tensor, context: Context) -> Tensor:
        packing, heads = context.packing, (self.config.heads, self.config.head_width)
        if hasattr(layers, "relative_attention_bias"):
            by_distance = layers.relative_attention_bias(context.positions).to(x.dtype).T.contiguous()
            context.biases = [_bias(by_distance, group) for group in packing.groups]

        def run(group: int, *qkv: Tensor) -> Tensor:
            q, k, v = (each.unflatten(2, heads).transpose(1, 2) for each in qkv)
            return attention(q, k, v, context.biases[group], scale=1.0).transpose(1, 2).flatten(2)

        real = x[: packing.real_rows]
        return layers.o(packing.attend(layers.q(x), layers.k(real), layers.v(real), run))


def _bias(by_distance: Tensor, group: Group) -> Tensor:
    """[windows or 1, heads, queries, keys] from [heads, distances], where the middle distance is 0."""
    (_, queries, keys), middle = group.shape, by_distance.shape[1] // 2
    bias = by_distance[None, :, middle - queries + 1 : middle + keys].unfold(2, keys, 1).flip(2).contiguous()
    return bias if group.unseen is None else torch.where(group.unseen, -torch.inf, bias)


def _buckets(distances: Tensor, config: LanguageConfig) -> Tensor:
    """The row of the position bias for a key that is so far after its query.

    Each direction has half of the rows. Half of those are for one distance each, and the rest grow geometrically.
    """
    half, exact, size = config.buckets // 2, config.buckets // 4, distances.abs()
    growth = (size.clamp_min(exact) / exact).log() / math.log(config.max_distance / exact)
    far = (exact + (growth * (half - exact)).long()).clamp_max(half - 1)
    return half * (distances > 0) + torch.where(size < exact, size, far)


def _output_precision(dtype: torch.dtype) -> torch.dtype:
    # A trained T5's feed-forward output is beyond fp16's range. transformers keeps that layer in fp32 too.
    return torch.float32 if dtype == torch.float16 else dtype


class T5(LanguageModel):
    def __init__(self, config: LanguageConfig, depths: Sequence[int], normed: bool, pad: int) -> None:
        super().__init__(config, (_Block(config, n) for n in range(depths[-1])), depths, normed, pad)
        # From this distance on, every key is in the last bucket, so all further masked padding is the same.
        self._reach = int(_buckets(-torch.arange(config.max_distance + 1, device="cpu"), config).argmax())

    def context(self, ids: np.ndarray, device: torch.device) -> Context:
        packing, length = Packing(ids, device, causal=False, reach=self._reach), ids.shape[1]
        return Context(packing, _buckets(torch.arange(-length, length + 1, device=device), self.config))

    def layer_precision(self, name: str, dtype: torch.dtype) -> torch.dtype:
        return _output_precision(dtype) if name.endswith(".wo") else dtype
