"""Wan 2.1 and 2.2: umT5's last hidden state for the cleaned prompt. The transformer gets zeros in place of padding."""

from __future__ import annotations

import html
from typing import Any

from hachimi_ray.checkpoint.blueprint import Blueprint
from hachimi_ray.families.family import TEXT, Tensors
from hachimi_ray.families.from_blueprint import both_sides, family_from, language_alone, language_outputs
from hachimi_ray.text.dialects.repair import fix_text, needs_no_repair
from hachimi_ray.text.template import Template


def _clean(prompt: str) -> str:
    """Wan was trained on text that ftfy had repaired. diffusers skips that step if ftfy is not installed."""
    if not needs_no_repair(prompt):
        prompt = html.unescape(html.unescape(fix_text(prompt)))
    return " ".join(prompt.split())


def _pipeline_kwargs(prompts: Tensors, negatives: Tensors | None, max_length: int) -> dict[str, Any]:
    from torch.nn.functional import pad

    def named(side: Tensors) -> dict[str, Any]:
        return {"prompt_embeds": pad(side[TEXT], (0, 0, 0, max_length - side[TEXT].shape[1]))}

    return both_sides(prompts, negatives, named)


_BLUEPRINT = Blueprint(
    title="Wan",
    pipelines=r"Wan\w*Pipeline",
    encoders=("umt5",),
    join=language_alone,
    max_length=512,
    template=Template(clean=_clean),
)
WAN = family_from("wan", _BLUEPRINT, language_outputs, _pipeline_kwargs)
