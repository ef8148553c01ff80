"""A family's description of its text encoders: where a checkpoint keeps them, and how they are called."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from hachimi_ray.options import DEFAULT_MODEL
from hachimi_ray.text.template import Template

if TYPE_CHECKING:
    from torch import Tensor

TITLES = {
    "clip_l": "CLIP-L",
    "clip_g": "bigG",
    "t5": "T5",
    "umt5": "umT5",
    "qwen3": "Qwen3",
    "qwen2_5_vl": "Qwen2.5-VL",
}
CLIP_KINDS = ("clip_l", "clip_g")  # every other kind is a language model

# The width of each language model as the families use it. Qwen3, for one, has four more, which other models use.
LANGUAGE_WIDTHS = {"t5": 4096, "umt5": 4096, "qwen3": 2560, "qwen2_5_vl": 3584}

# Where the tokenizer comes from if a checkpoint has none: a hub id that is not gated, and a folder in it.
DEFAULT_TOKENIZERS = {
    "clip_l": (DEFAULT_MODEL, "tokenizer"),
    "clip_g": (DEFAULT_MODEL, "tokenizer_2"),
    "t5": ("google-t5/t5-small", ""),  # every size of T5 has the same tokenizer
    "umt5": ("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "tokenizer"),
    "qwen3": ("Tongyi-MAI/Z-Image-Turbo", "tokenizer"),
    "qwen2_5_vl": ("Qwen/Qwen-Image", "tokenizer"),
}


class Encoded(NamedTuple):
    """What a batch of windows gives, before the family joins it."""

    clip_hidden: list[Tensor]  # [B, 77, width] for each CLIP encoder
    clip_pooled: list[Tensor]  # [B, projection] for each CLIP encoder
    language: Tensor | None  # [B, rows, width]
    max_length: int


@dataclass(frozen=True)
class Blueprint:
    title: str
    pipelines: str  # a pattern for the diffusers pipelines that encode text in this way
    # The kinds of encoder, in the order of diffusers' text_encoder/, text_encoder_2/, ... A language model is last.
    encoders: tuple[str, ...]
    join: Callable[[Encoded], tuple[Tensor, ...]]  # gives the family's outputs

    clip_layer: int = -1  # the hidden state to take, unless --layer chooses another
    clip_normed: bool = False  # whether it goes through the final norm, in which case nothing is pooled
    clip_projected: bool = False  # whether the pooled vectors go through the encoders' projections

    max_length: int | None = None  # the default number of rows that the language model gives
    longest: int | None = None  # the most that its pipeline can take, if it has a limit
    template: Template = Template()
    penultimate: bool = False  # whether the language model stops before its last layer and its final norm
    language_optional: bool = False  # without it, its rows are zeros
    second_prompt: str | None = None  # the encoder that reads prompt_2

    @property
    def language_kind(self) -> str | None:
        return None if self.encoders[-1] in CLIP_KINDS else self.encoders[-1]

    def folder(self, kind: str, stem: str = "text_encoder") -> str:
        """The name of an encoder's folder in diffusers' layout, or with the stem "tokenizer", of its tokenizer's."""
        position = self.encoders.index(kind)
        return f"{stem}_{position + 1}" if position else stem
