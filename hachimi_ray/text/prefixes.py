"""Ordering windows so that those which start alike are neighbours.

In a causal encoder a row depends only on the ids up to its own, so such windows have their first rows in common.
"""

import numpy as np

from hachimi_ray.text.windows import ABSENT

_SORTED_IDS = 128  # more than a template and the longest run of tags that prompts commonly share


def common_lengths(ids: np.ndarray) -> np.ndarray:
    """For ids [..., N, length], how many of each window's first ids are those of the window before it: [..., N]."""
    same = np.zeros(ids.shape, bool)
    same[..., 1:, :] = (ids[..., 1:, :] == ids[..., :-1, :]) & (ids[..., 1:, :] != ABSENT)
    return np.logical_and.accumulate(same, axis=-1).sum(-1)


def sharing_order(ids: np.ndarray, least_gain: float = 0) -> np.ndarray | None:
    """The lexicographic order of ids [N, length], if it saves more than this share of the rows to compute."""
    heads = np.ascontiguousarray(ids[:, :_SORTED_IDS])
    order = np.argsort(heads.astype(">u4").view(f"V{4 * heads.shape[1]}")[:, 0], kind="stable")
    given, best = common_lengths(heads).sum(), common_lengths(heads[order]).sum()
    return order if best - given > least_gain * ((ids != ABSENT).sum() - given) else None
