"""Dividing windows into batches. Trimmed windows differ in length, so their batches are sized in tokens."""

from collections.abc import Sequence

import numpy as np

from hachimi_ray.encoder.spec import EncoderSpec
from hachimi_ray.families.family import Layout
from hachimi_ray.hardware import HardwareProfile
from hachimi_ray.hardware.profile import default_batch_size
from hachimi_ray.hardware.recommend import WINDOW_ROWS

NOMINAL_ROWS = 16  # in a batch size, a trimmed window of this length counts as one
_PADDING_SHARE = 1 / 8  # of a full batch. A small batch costs more than this much padding does.
_MEMORY_SHARE = 0.5  # of what the weights leave free on a GPU


def batch_size_for(spec: EncoderSpec, profile: HardwareProfile, model_bytes: int) -> int:
    """Without --batch-size, a language model's batch has as many tokens as a CLIP model's, if they fit in memory."""
    if spec.options.batch_size or not spec.size.token_bytes:
        return spec.options.batch_size or default_batch_size(profile)
    tokens = float(default_batch_size(profile) * WINDOW_ROWS)
    if profile.vram_gb:
        tokens = min(tokens, _MEMORY_SHARE * (profile.vram_gb * 2**30 - model_bytes) / spec.size.token_bytes)
    return max(1, int(tokens // (NOMINAL_ROWS if spec.layout.trimmed else spec.layout.max_length)))


def batch_share(layout: Layout, ids: np.ndarray) -> float:
    """How much a window counts towards a batch size."""
    return int(layout.rows_in(ids)) / NOMINAL_ROWS if layout.trimmed else 1


def trimmed_batch(rows: Sequence[int], start: int, batch_size: int, streams: int) -> slice:
    """The batch that begins at `start`, of windows whose `rows` are sorted with the longest first."""
    tokens, longest, stop, padding = batch_size * NOMINAL_ROWS, rows[start], start + 1, 0
    while stop < len(rows) and (stop - start + 1) * longest <= tokens:
        if (padding := padding + longest - rows[stop]) > _PADDING_SHARE * tokens:
            break
        stop += 1
    # A remainder would take a pass over the weights of its own, so it is left for the next batch.
    is_divided = stop < len(rows) and stop - start > 2 * streams
    return slice(start, stop - (stop - start) % streams if is_divided else stop)
