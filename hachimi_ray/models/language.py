"""What T5 and Qwen share: an embedding, transformers' own blocks, and a final norm.

The residual stream is always fp32. Both models have activations there that overflow fp16, and that bf16 rounds badly.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hachimi_ray.models.text_model import Encoded, TextModel

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.configs import LanguageConfig


class RmsNorm(nn.Module):
    """Normalizes the residual stream in fp32, and rounds the result to the precision of the layers that read it."""

    def __init__(self, config: LanguageConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.width))
        self.eps, self.dtype = config.eps, torch.float32

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps).to(self.dtype)


class LanguageModel(TextModel):
    """Maps ids [B, length] to hidden states in fp32. A negative id is padding that nothing attends to."""

    table = "embedding"

    def __init__(self, config: LanguageConfig, blocks: list[nn.Module], normed: bool) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding.from_pretrained(torch.empty(config.vocab, config.width))
        self.blocks = nn.ModuleList(blocks)
        self.final_norm = RmsNorm(config) if normed else nn.Identity()

    def embed(self, ids: Tensor) -> Tensor:
        return self.embedding(ids.clamp_min(0)).float()

    def end(self, x: Tensor, context: Any) -> Encoded:
        return Encoded(self.final_norm(x))

    def set_block_precision(self, block: Any, dtype: torch.dtype) -> None:
        for module in block.modules():
            if isinstance(module, RmsNorm):
                module.float().dtype = dtype
