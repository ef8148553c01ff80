"""The regions of `text_embeds` whose errors are measured separately, so that large ones don't hide others."""

from typing import NamedTuple

import numpy as np

from hachimi_ray.checkpoint.checkpoint import Checkpoint

START = "start row"


class Region(NamedTuple):
    rows: np.ndarray  # bool [windows, layout.rows]
    channels: slice = slice(None)


def text_regions(checkpoint: Checkpoint, ids: np.ndarray) -> dict[str, Region]:
    """For windows with these ids. START has the rows that are the same for every prompt."""
    layout, regions = checkpoint.layout, {}
    position = np.broadcast_to(np.arange(layout.rows), (len(ids), layout.rows))
    if first := layout.rows - layout.max_length:  # the rows before this are CLIP's
        regions[START], start = Region(position == 0), 0
        for tower in checkpoint.towers:
            channels = slice(start, start := start + tower.config.width)
            regions[tower.slot.title] = Region((position > 0) & (position < first), channels)
    if language := checkpoint.language:
        title, template = language.slot.title, language.slot.template
        if layout.trimmed:
            constant = len(language.tokenizer.prefix(template)) - template.dropped
            regions[START] = Region(position < constant)
            regions[title] = Region((position >= constant) & (position < layout.rows_in(ids)[:, None]))
        else:
            real = first + (ids[:, -1, : layout.max_length] != language.tokenizer.pad).sum(1, keepdims=True)
            regions[title] = Region((position >= first) & (position < real))
            regions["padding"] = Region(position >= real)
    return {name: region for name, region in regions.items() if region.rows.any()}
