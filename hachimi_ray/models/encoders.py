"""A family's encoders as one back end, which joins their outputs as `Slot` describes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hachimi_ray.families.family import Layout
from hachimi_ray.text.clip_tokenizer import ROWS


class Encoders(nn.Module):
    """Each of `towers` and `language` maps ids to `Encoded`, with whichever kernels suit it."""

    capturable = True  # whether CUDA graphs may replay it

    def __init__(
        self,
        towers: Sequence[nn.Module],
        language: nn.Module | None = None,
        layout: Layout | None = None,
        language_ids: int = 0,
    ) -> None:
        """A family with a language model also gives its `layout`, and the number of ids which that model reads."""
        super().__init__()
        self.towers, self.language = nn.ModuleList(towers), language
        self.layout, self.language_ids = layout, language_ids

    @torch.no_grad()
    def forward(self, ids: Tensor, clip_rows: int | None = None) -> tuple[Tensor, ...]:
        """ids is [B, encoders, length]. Where padding is ignored, it may be cut to the batch's longest window.

        ids may be in host memory, where a language model can read them without waiting for the device. With
        `clip_rows`, each tower shares prefixes and computes that many rows.
        """
        uploaded = ids.to(next(self.towers.buffers()).device, non_blocking=True) if self.towers else ids
        encoded = [tower(uploaded[:, i, :ROWS], clip_rows) for i, tower in enumerate(self.towers)]
        clip = _side_by_side([each.hidden for each in encoded])
        pooled = _side_by_side([each.pooled for each in encoded])
        language = [self.language(ids[:, -1, : self.language_ids]).hidden] if self.language else []
        if not (clip and self.layout and self.layout.max_length):
            return *clip, *language, *pooled
        text = clip[0].new_zeros(len(ids), self.layout.rows, self.layout.width, dtype=torch.float32)
        text[:, :ROWS, : clip[0].shape[-1]] = clip[0]
        if language:
            text[:, ROWS:] = language[0]
        return text, *pooled


def _side_by_side(parts: Sequence[Tensor | None]) -> list[Tensor]:
    """One tensor, or none if there are no parts."""
    present = [part for part in parts if part is not None]
    return [torch.cat(present, dim=-1)] if len(present) > 1 else present
