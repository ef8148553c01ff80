"""Qwen3, and the text model of Qwen2.5-VL, as text encoders.

Attention is causal, so padding at the end needs no mask, and the template's prefix gives the same rows for every
prompt. The prefix is computed once, in fp32, while loading. That also keeps the first token's huge activations away
from half-precision and quantized arithmetic.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.models.qwen2.modeling_qwen2 import Qwen2Config, Qwen2DecoderLayer, Qwen2RotaryEmbedding
from transformers.models.qwen3.modeling_qwen3 import Qwen3Config, Qwen3DecoderLayer

from hachimi_ray.models.attention import attention
from hachimi_ray.models.language import LanguageModel, RmsNorm
from hachimi_ray.models.text_model import Encoded

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.configs import LanguageConfig

_ATTENTION = "hachimi_after_prefix"


def _attend_after_prefix(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """q is [B, heads, rows, head width], and k and v have fewer heads. A module's first call is for the prefix."""
    shared = torch.stack([k.to(v.dtype), v])
    if module.prefix is None:
        module.prefix = shared  # [2, 1, kv heads, prefix rows, head width]
    else:
        shared = torch.cat([module.prefix.to(v.dtype).expand(-1, len(q), -1, -1, -1), shared], dim=3)
    k, v = shared.repeat_interleave(module.num_key_value_groups, dim=2)
    rows, columns = q.shape[2], k.shape[2]
    future = v.new_full((rows, columns), -torch.inf).triu_(columns - rows + 1)
    return attention(q.to(v.dtype), k, v, future, scale=scaling).transpose(1, 2), None


AttentionInterface.register(_ATTENTION, _attend_after_prefix)


class Qwen(LanguageModel):
    def __init__(self, config: LanguageConfig, depth: int, normed: bool, prefix: Sequence[int], dropped: int) -> None:
        """Every window must start with `prefix`. The output leaves out the first `dropped` rows."""
        is_qwen3 = config.kind == "qwen3"
        settings = (Qwen3Config if is_qwen3 else Qwen2Config)(
            **config.as_transformers(), attn_implementation=_ATTENTION
        )
        layer = Qwen3DecoderLayer if is_qwen3 else Qwen2DecoderLayer
        blocks = [layer(settings, n) for n in range(depth)]
        for block in blocks:
            block.input_layernorm, block.post_attention_layernorm = RmsNorm(config), RmsNorm(config)
            block.self_attn.prefix = None
        super().__init__(config, blocks, normed)
        with torch.device("cpu"):  # it has no weights to load, so it must not be on the meta device
            self.rotary: nn.Module = Qwen2RotaryEmbedding(settings)
        self.prefix, self.dropped = tuple(prefix), dropped
        self._prefix_hidden: Tensor | None = None  # [1, prefix rows, width], after the blocks loaded so far

    def take_block(self, n: int, block: Any) -> None:
        device = self.embedding.weight.device
        if (x := self._prefix_hidden) is None:
            self.rotary.to(device)
            x = self.embed(torch.tensor([self.prefix], device=device))
        exact = {name: weight.float() for name, weight in block.named_parameters()}
        arguments = {"position_embeddings": self._positions(x, 0)}
        self._prefix_hidden = torch.func.functional_call(block, exact, (x,), arguments)

    def begin(self, ids: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        x = self.embed(ids[:, len(self.prefix) :])
        return x, self._positions(x, len(self.prefix))

    def step(self, block: Any, x: Tensor, context: tuple[Tensor, Tensor]) -> Tensor:
        return block(x, position_embeddings=context)

    def end(self, x: Tensor, context: Any) -> Encoded:
        assert self._prefix_hidden is not None
        kept = self._prefix_hidden[:, self.dropped :].expand(len(x), -1, -1)
        return super().end(torch.cat([kept, x[:, max(0, self.dropped - len(self.prefix)) :]], dim=1), context)

    def set_block_precision(self, block: Any, dtype: torch.dtype) -> None:
        super().set_block_precision(block, dtype)
        for name in ("q_norm", "k_norm") if self.config.kind == "qwen3" else ():
            getattr(block.self_attn, name).float()

    def _positions(self, x: Tensor, first: int) -> tuple[Tensor, Tensor]:
        return self.rotary(x, torch.arange(first, first + x.shape[1], device=x.device)[None])
