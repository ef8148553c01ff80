"""What T5 and Qwen share: an embedding, transformers' own blocks, and a final norm.

The residual stream is always fp32. Both models have activations there that overflow fp16, and that bf16 rounds badly.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.encoders.config import LanguageConfig


class RmsNorm(nn.Module):
    """Normalizes the residual stream in fp32, and rounds the result to the precision of the layers that read it."""

    def __init__(self, config: LanguageConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.width))
        self.eps, self.dtype = config.eps, torch.float32

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps).to(self.dtype)


class LanguageModel(nn.Module, ABC):
    """Maps ids [B, length] to hidden states [B, rows, width] in fp32. A negative id is padding that nothing attends to.

    The three stages of `forward` are separate so that calibration can hold one block in memory at a time.
    """

    def __init__(self, config: LanguageConfig, blocks: list[nn.Module], normed: bool) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding.from_pretrained(torch.empty(config.vocab, config.width))
        self.blocks = nn.ModuleList(blocks)
        self.final_norm = RmsNorm(config) if normed else nn.Identity()

    def forward(self, ids: Tensor) -> Tensor:
        x, context = self.begin(ids)
        for block in self.blocks:
            x = self.step(block, x, context)
        return self.end(x)

    def embed(self, ids: Tensor) -> Tensor:
        return self.embedding(ids.clamp_min(0)).float()

    @abstractmethod
    def begin(self, ids: Tensor) -> tuple[Tensor, Any]:
        """The first block's input, and whatever every block needs to know about the batch."""

    @abstractmethod
    def step(self, block: Any, x: Tensor, context: Any) -> Tensor: ...

    def end(self, x: Tensor) -> Tensor:
        return self.final_norm(x)

    def take_block(self, block: Any) -> None:
        """Loading calls this for each block in turn, while that still has the checkpoint's own weights."""

    def set_block_precision(self, block: Any, dtype: torch.dtype) -> None:
        """Loading calls this once the block's linear layers have been converted."""
        for module in block.modules():
            if isinstance(module, RmsNorm):
                module.float().dtype = dtype

    def layer_precision(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """The precision of one of a block's linear layers, if the model's is `dtype`."""
        return dtype
