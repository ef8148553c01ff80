"""FLUX.1: T5's last hidden state with all of its padding, and CLIP-L's pooled vector without the projection."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hachimi_ray.checkpoint.blueprint import Blueprint, Encoded
from hachimi_ray.families.family import POOLED, Outputs
from hachimi_ray.families.from_blueprint import family_from, kwargs_with_pooled, language_alone, language_outputs
from hachimi_ray.text.template import Template

if TYPE_CHECKING:
    from torch import Tensor

    from hachimi_ray.checkpoint.encoders.encoder_set import EncoderSet


def _join(encoded: Encoded) -> tuple[Tensor, ...]:
    return *language_alone(encoded), *encoded.clip_pooled


def _outputs(checkpoint: EncoderSet) -> Outputs:
    return language_outputs(checkpoint) | {POOLED: (checkpoint.widths[0],)}


_BLUEPRINT = Blueprint(
    title="FLUX.1",
    pipelines=r"Flux(Control|ControlNet|Fill|Kontext)?(Img2Img|Inpaint)?Pipeline",
    encoders=("clip_l", "t5"),
    join=_join,
    max_length=512,
    template=Template(attends_to_padding=True),
    second_prompt="t5",
)
FLUX1 = family_from("flux1", _BLUEPRINT, _outputs, kwargs_with_pooled, needs_negative=False)
