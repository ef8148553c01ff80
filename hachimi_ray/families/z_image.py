"""Z-Image: Qwen3's hidden state before its last layer, for the prompt in the chat template."""

from __future__ import annotations

from typing import Any

from hachimi_ray.checkpoint.blueprint import Blueprint
from hachimi_ray.families.family import LENGTHS, TEXT, Tensors
from hachimi_ray.families.from_blueprint import both_sides, family_from, language_alone, language_outputs
from hachimi_ray.text.template import Template


def _pipeline_kwargs(prompts: Tensors, negatives: Tensors | None, max_length: int) -> dict[str, Any]:
    def named(side: Tensors) -> dict[str, Any]:
        return {"prompt_embeds": [text[:rows] for text, rows in zip(side[TEXT], side[LENGTHS].tolist(), strict=True)]}

    return both_sides(prompts, negatives, named)


_BLUEPRINT = Blueprint(
    title="Z-Image",
    pipelines=r"ZImage(ControlNet)?(Img2Img|Inpaint)?Pipeline",
    encoders=("qwen3",),
    join=language_alone,
    max_length=512,
    template=Template(before="<|im_start|>user\n", after="<|im_end|>\n<|im_start|>assistant\n"),
    penultimate=True,
)
# No norm follows that layer, so nothing keeps its values within fp16's range.
Z_IMAGE = family_from("z-image", _BLUEPRINT, language_outputs, _pipeline_kwargs, dtype="float32")
