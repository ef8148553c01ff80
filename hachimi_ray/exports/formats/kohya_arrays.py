"""The text encoder outputs of one caption, as kohya's sd-scripts arranges them. The launcher shares this module."""

from collections.abc import Mapping

import numpy as np

from hachimi_ray.families.family import POOLED, TEXT, Layout


def kohya_arrays(outputs: Mapping[str, np.ndarray], layout: Layout) -> dict[str, np.ndarray]:
    """kohya keeps only the first start row and the last end row of a caption's windows, and splits the encoders."""
    text, split = outputs[TEXT], layout.widths[0]
    inner = text.reshape(-1, layout.rows, layout.width)[:, 1:-1].reshape(-1, layout.width)  # [75n, D]
    joined = np.concatenate([text[:1], inner, text[-1:]])  # [75n + 2, D]
    return {"hidden_state1": joined[:, :split], "hidden_state2": joined[:, split:], "pool2": outputs[POOLED]}
