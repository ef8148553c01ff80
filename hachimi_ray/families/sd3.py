"""Stable Diffusion 3 and 3.5: SDXL's 77 rows, widened with zeros and followed by T5's rows, and two pooled vectors."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hachimi_ray.checkpoint.blueprint import Blueprint, Encoded
from hachimi_ray.errors import CheckpointError
from hachimi_ray.families.family import POOLED, TEXT, Outputs
from hachimi_ray.families.from_blueprint import family_from, kwargs_with_pooled
from hachimi_ray.text.clip import ROWS
from hachimi_ray.text.template import Template

if TYPE_CHECKING:
    from torch import Tensor

    from hachimi_ray.checkpoint.encoders.encoder_set import EncoderSet

_WIDTH = 4096  # T5-XXL's, which the transformer also takes from a checkpoint that has no T5


def _join(encoded: Encoded) -> tuple[Tensor, Tensor]:
    import torch

    clip, t5 = torch.cat(encoded.clip_hidden, dim=-1), encoded.language
    width = _WIDTH if t5 is None else t5.shape[-1]
    text = clip.new_zeros(len(clip), ROWS + encoded.max_length, width, dtype=torch.float32)
    text[:, :ROWS, : clip.shape[-1]] = clip
    if t5 is not None:
        text[:, ROWS:] = t5
    return text, torch.cat(encoded.clip_pooled, dim=-1)


def _outputs(checkpoint: EncoderSet) -> Outputs:
    assert checkpoint.clip is not None
    towers, width = checkpoint.clip.towers, checkpoint.widths[-1] if checkpoint.language else _WIDTH
    if width < sum(tower.width for tower in towers):
        raise CheckpointError(f"This T5 is {width} wide, which is too narrow for Stable Diffusion 3. Use T5-XXL.")
    return {TEXT: (ROWS + checkpoint.max_length, width), POOLED: (sum(tower.projection or 0 for tower in towers),)}


_BLUEPRINT = Blueprint(
    title="Stable Diffusion 3",
    pipelines=r"StableDiffusion3\w*Pipeline",
    encoders=("clip_l", "clip_g", "t5"),
    join=_join,
    clip_layer=-2,
    clip_projected=True,
    max_length=256,
    template=Template(attends_to_padding=True),
    language_optional=True,
    second_prompt="clip_g",
)
SD3 = family_from("sd3", _BLUEPRINT, _outputs, kwargs_with_pooled)
