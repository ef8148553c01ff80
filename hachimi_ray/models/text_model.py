"""What CLIP, T5 and Qwen share, so that one loader and one calibration loop serve them all."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Encoded(NamedTuple):
    """What one encoder gives for a batch. A part that its family does not take is None."""

    hidden: Tensor | None  # [B, rows, width]
    pooled: Tensor | None = None  # [B, pooled width]


class TextModel(nn.Module, ABC):
    """Embeddings, a stack of blocks, and what follows them.

    The three stages of `forward` are separate so that calibration can hold one block in memory at a time.
    """

    blocks: nn.ModuleList
    table: str  # the name of the module that looks tokens up

    def forward(self, ids: Tensor) -> Encoded:
        x, context = self.begin(ids)
        for block in self.blocks:
            x = self.step(block, x, context)
        return self.end(x, context)

    @abstractmethod
    def begin(self, ids: Tensor) -> tuple[Tensor, Any]:
        """The first block's input for ids [B, length], and whatever the later stages need to know about the batch."""

    @abstractmethod
    def step(self, block: Any, x: Tensor, context: Any) -> Tensor: ...

    @abstractmethod
    def end(self, x: Tensor, context: Any) -> Encoded: ...

    def observed(self, inputs: Tensor, context: Any) -> Tensor:
        """A linear layer's inputs as calibration counts them: a row for each token of each window."""
        return inputs

    def take_block(self, n: int, block: Any) -> None:
        """Loading calls this for each block in turn, while that still has the checkpoint's own weights."""

    def layer_precision(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """The precision of one of a block's linear layers, if the model's is `dtype`."""
        return dtype

    @abstractmethod
    def set_block_precision(self, block: Any, dtype: torch.dtype) -> None:
        """Loading calls this once the block's linear layers have been converted."""

    def set_precision(self, dtype: torch.dtype) -> None:
        """Loading calls this last, for what is outside the blocks."""
