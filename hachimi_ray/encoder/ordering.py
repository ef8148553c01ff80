"""The order in which a family's windows share the most rows. Importing this does not load torch."""

import numpy as np

from hachimi_ray.families.family import Family
from hachimi_ray.text.prefixes import sharing_order


def window_order(family: Family, ids: np.ndarray, least_gain: float) -> np.ndarray | None:
    """`sharing_order` for ids [N, encoders, length], by the last causal encoder, which is the largest."""
    causal = [slot.kind for slot in family.slots if slot.is_causal]
    return sharing_order(ids[:, family.id_rows.index(causal[-1])], least_gain) if causal else None
