"""The parts of a family's `text_embeds` whose errors are measured separately, so that large ones don't hide others."""

from typing import NamedTuple

import numpy as np

from hachimi_ray.checkpoint.blueprint import TITLES
from hachimi_ray.checkpoint.encoders.encoder_set import EncoderSet
from hachimi_ray.families.family import Layout

START = "start row"


class Part(NamedTuple):
    rows: np.ndarray  # bool [windows, layout.rows]
    channels: slice = slice(None)


def text_parts(checkpoint: EncoderSet, layout: Layout, ids: np.ndarray) -> dict[str, Part]:
    """For windows with these ids. START has the rows that are the same for every prompt."""
    position = np.broadcast_to(np.arange(layout.rows), (len(ids), layout.rows))
    blueprint, parts = checkpoint.blueprint, {}
    first = layout.rows - layout.max_length  # the rows before this are CLIP's
    if first and checkpoint.clip:
        parts[START], start = Part(position == 0), 0
        for tower in checkpoint.clip.towers:
            parts[TITLES[tower.name]] = Part((position > 0) & (position < first), slice(start, start + tower.width))
            start += tower.width
    if checkpoint.language and checkpoint.tokenizer:
        title, dropped = TITLES[checkpoint.language.config.kind], blueprint.template.dropped
        if layout.trimmed:
            constant = len(checkpoint.prefix) - dropped
            parts[START] = Part(position < constant)
            parts[title] = Part((position >= constant) & (position < layout.rows_in(ids)[:, None]))
        else:
            real = first + (ids[:, -1, : layout.max_length] != checkpoint.tokenizer.pad).sum(1, keepdims=True)
            parts[title], parts["padding"] = Part((position >= first) & (position < real)), Part(position >= real)
    return {name: part for name, part in parts.items() if part.rows.any()}
