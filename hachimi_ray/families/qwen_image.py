"""Qwen-Image: Qwen2.5-VL's last hidden state for the prompt in a template, without the rows of the system message."""

from __future__ import annotations

from typing import Any

from hachimi_ray.checkpoint.blueprint import Blueprint
from hachimi_ray.families.family import LENGTHS, TEXT, Tensors
from hachimi_ray.families.from_blueprint import both_sides, family_from, language_alone, language_outputs
from hachimi_ray.text.template import Template

_MAX_LENGTH = 512
_SYSTEM = (  # the model was trained with exactly these words
    "Describe the image by detailing the color, shape, size, texture, quantity, text, spatial relationships of the "
    "objects and background:"
)


def _pipeline_kwargs(prompts: Tensors, negatives: Tensors | None, max_length: int) -> dict[str, Any]:
    import torch

    def named(side: Tensors) -> dict[str, Any]:
        # The pipeline drops a mask that is all ones, but warns if it is given none.
        mask = torch.arange(side[TEXT].shape[1], device=side[LENGTHS].device) < side[LENGTHS][:, None]
        return {"prompt_embeds": side[TEXT], "prompt_embeds_mask": mask.long()}

    # The pipeline also cuts embeddings that it is given to its `max_sequence_length`.
    return both_sides(prompts, negatives, named) | (
        {"max_sequence_length": max_length} if max_length > _MAX_LENGTH else {}
    )


_BLUEPRINT = Blueprint(
    title="Qwen-Image",
    pipelines=r"QwenImage(ControlNet)?(Img2Img|Inpaint)?Pipeline",
    encoders=("qwen2_5_vl",),
    join=language_alone,
    max_length=_MAX_LENGTH,
    longest=1024,
    template=Template(
        before=f"<|im_start|>system\n{_SYSTEM}<|im_end|>\n<|im_start|>user\n",
        after="<|im_end|>\n<|im_start|>assistant\n",
        dropped=34,
    ),
)
QWEN_IMAGE = family_from("qwen-image", _BLUEPRINT, language_outputs, _pipeline_kwargs, needs_negative=False)
