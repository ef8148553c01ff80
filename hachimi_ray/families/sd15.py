"""Stable Diffusion 1.5: CLIP-L's last hidden state after the final norm, and no pooled vector."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hachimi_ray.checkpoint.blueprint import Blueprint, Encoded
from hachimi_ray.families.family import TEXT, Outputs, Tensors
from hachimi_ray.families.from_blueprint import both_sides, family_from
from hachimi_ray.text.clip import ROWS

if TYPE_CHECKING:
    from torch import Tensor

    from hachimi_ray.checkpoint.encoders.encoder_set import EncoderSet


def _join(encoded: Encoded) -> tuple[Tensor, ...]:
    return tuple(encoded.clip_hidden)


def _outputs(checkpoint: EncoderSet) -> Outputs:
    return {TEXT: (ROWS, checkpoint.widths[0])}


def _pipeline_kwargs(prompts: Tensors, negatives: Tensors | None, max_length: int) -> dict[str, Any]:
    return both_sides(prompts, negatives, lambda side: {"prompt_embeds": side[TEXT]})


_BLUEPRINT = Blueprint(
    title="Stable Diffusion 1.5",
    pipelines=r"StableDiffusion(ControlNet)?(PAG)?(Img2Img|Inpaint|InstructPix2Pix)?Pipeline",
    encoders=("clip_l",),
    join=_join,
    clip_normed=True,
)
SD15 = family_from("sd15", _BLUEPRINT, _outputs, _pipeline_kwargs)
