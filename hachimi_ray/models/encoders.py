"""A family's CLIP encoders and language model, as one back end."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from hachimi_ray.checkpoint.blueprint import Encoded
from hachimi_ray.models.clip import Tower
from hachimi_ray.models.clip_loading import load_tower
from hachimi_ray.models.loading import Convert, load_language_model
from hachimi_ray.text.clip import ROWS

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.encoders.encoder_set import EncoderSet


class Encoders(nn.Module):
    def __init__(
        self,
        checkpoint: EncoderSet,
        dtype: torch.dtype,
        clip_dtype: torch.dtype,
        device: torch.device,
        convert: Convert,
        table: torch.dtype | None = None,
    ) -> None:
        """`dtype` is the language model's. `convert` and `table` apply to its linear layers and embedding table."""
        super().__init__()
        blueprint, clip = checkpoint.blueprint, checkpoint.clip
        self._join, self._normed, self._max_length = blueprint.join, blueprint.clip_normed, checkpoint.max_length
        self._length = blueprint.template.dropped + checkpoint.max_length
        self.language = None
        if checkpoint.language:
            self.language = load_language_model(checkpoint, dtype, device, convert, table or dtype)
        towers = [load_tower(clip, i, clip_dtype, device) for i in range(len(clip.towers))] if clip else []
        self.clip = nn.ModuleList(towers)
        for tower in self.towers:
            tower.pools = not self._normed
        # A language model keeps a GPU busy without CUDA graphs, which would only take memory.
        self.capturable = self.language is None

    @property
    def towers(self) -> list[Tower]:
        return cast(list[Tower], list(self.clip))

    def forward(self, ids: Tensor) -> tuple[Tensor, ...]:
        """ids is [B, encoders, length]. Where padding is ignored, it may be cut to the batch's longest window."""
        hidden, pooled = [], []
        for i, tower in enumerate(self.towers):
            state, vector = tower(ids[:, i, :ROWS])
            hidden.append(tower.final_norm(state) if self._normed else state)
            pooled += [] if vector is None else [vector]
        language = self.language(ids[:, -1, : self._length]) if self.language else None
        return self._join(Encoded(hidden, pooled, language, self._max_length))
