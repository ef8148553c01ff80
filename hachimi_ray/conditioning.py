"""What SDXL's UNet needs to know about a batch of prompts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Conditioning:
    """Embeddings of B prompts, all padded to the same number of 77-row windows.

    `windows` counts each prompt's own windows and `truncated` says which prompts lost text.
    `identity` names the encoder: equal identities give interchangeable embeddings.
    """

    text_embeds: Tensor  # [B, 77 * longest, 2048]
    pooled_text_embeds: Tensor  # [B, 1280]
    windows: Tensor  # [B] int32
    truncated: Tensor  # [B] bool
    identity: str
    negative_text_embeds: Tensor | None = None  # like text_embeds
    negative_pooled_text_embeds: Tensor | None = None  # like pooled_text_embeds

    def pipeline_kwargs(self, refiner: bool = False) -> dict[str, Tensor]:
        """Keyword arguments for a diffusers SDXL pipeline: `pipe(**out.pipeline_kwargs())`.

        The refiner reads bigG's channels alone. Left to itself it also encodes "" as its negative
        prompt, so give it `negative_prompts=""` when it has no text encoder of its own.
        """
        first = -self.pooled_text_embeds.shape[-1] if refiner else 0  # as wide as bigG
        kwargs = {
            "prompt_embeds": self.text_embeds[..., first:],
            "pooled_prompt_embeds": self.pooled_text_embeds,
        }
        if self.negative_text_embeds is not None and self.negative_pooled_text_embeds is not None:
            kwargs["negative_prompt_embeds"] = self.negative_text_embeds[..., first:]
            kwargs["negative_pooled_prompt_embeds"] = self.negative_pooled_text_embeds
        return kwargs
