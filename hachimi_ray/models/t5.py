"""The encoder of T5 v1.1, and that of umT5, which differs only in having a position bias in every block."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.models.t5.modeling_t5 import T5Block, T5Config

from hachimi_ray.models.attention import attention
from hachimi_ray.models.language import LanguageModel, RmsNorm

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.configs import LanguageConfig

_OUTPUT = "layer.1.DenseReluDense.wo"
_ATTENTION = "hachimi_with_position_bias"


def _attend_with_bias(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, scaling: float, position_bias: Tensor, **_: Any
) -> tuple[Tensor, None]:
    return attention(q, k, v, position_bias, scale=scaling).transpose(1, 2), None


AttentionInterface.register(_ATTENTION, _attend_with_bias)


@dataclass
class _Context:
    padding: Tensor | None  # [B, 1, 1, length]
    bias: Tensor | None = None  # [B or 1, heads, length, length], from the last block that has one


class T5(LanguageModel):
    def __init__(self, config: LanguageConfig, depth: int, normed: bool, masked: bool) -> None:
        fused = {"feed_forward_proj": "gated-gelu_pytorch_tanh"}  # the same function as its "gated-gelu", in one pass
        settings = T5Config(**config.as_transformers() | fused, attn_implementation=_ATTENTION)
        blocks = [T5Block(settings, n == 0 or config.kind == "umt5", layer_idx=n) for n in range(depth)]
        for block in blocks:
            for layer in block.layer:
                layer.layer_norm = RmsNorm(config)
        super().__init__(config, blocks, normed)
        self.masked = masked

    def begin(self, ids: Tensor) -> tuple[Tensor, _Context]:
        return self.embed(ids), _Context((ids < 0)[:, None, None] if self.masked else None)

    def step(self, block: Any, x: Tensor, context: _Context) -> Tensor:
        first, length = block.layer[0], x.shape[1]
        if first.SelfAttention.has_relative_attention_bias:
            bias = first.SelfAttention.compute_bias(length, length).to(first.layer_norm.dtype).contiguous()
            context.bias = bias if context.padding is None else torch.where(context.padding, -torch.inf, bias)
        return block(x, None, context.bias)[0]

    def layer_precision(self, name: str, dtype: torch.dtype) -> torch.dtype:
        # A trained T5's feed-forward output is beyond fp16's range. transformers keeps this layer in fp32 too.
        return torch.float32 if (name, dtype) == (_OUTPUT, torch.float16) else dtype

    def set_block_precision(self, block: Any, dtype: torch.dtype) -> None:
        super().set_block_precision(block, dtype)
        block.set_submodule(_OUTPUT, _Output(block.get_submodule(_OUTPUT), self.layer_precision(_OUTPUT, dtype)))


class _Output(nn.Module):
    weight = None  # transformers would inspect it on every call, which decodes a quantized layer

    def __init__(self, linear: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.linear, self.dtype = linear, dtype

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x.to(self.dtype))
