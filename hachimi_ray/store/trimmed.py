"""How a shard holds `text_embeds` whose windows differ in length: all of their rows, and where each window starts."""

from collections.abc import Mapping, Sequence

import numpy as np

from hachimi_ray.families.family import TEXT, Layout

ROWS, STARTS, SCALES = (f"{TEXT}_{name}" for name in ("rows", "starts", "scales"))

_LARGEST_EXPONENT = 15  # a value below 2**15 is finite in fp16


def pack(windows: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """fp32 rows are stored in fp16 too. Each is divided by a power of two, which is 1 unless it would overflow."""
    rows = np.concatenate(windows)
    tensors = {STARTS: np.cumsum([0, *map(len, windows)], dtype=np.int64)}
    if rows.dtype == np.float32:
        import torch  # writers have already imported it, and numpy's conversion to fp16 is far slower

        exponents = np.frexp(np.maximum(rows.max(1), -rows.min(1)))[1]
        tensors[SCALES] = np.exp2(np.maximum(exponents - _LARGEST_EXPONENT, 0)).astype(np.float32)
        rows = torch.from_numpy(rows).div_(torch.from_numpy(tensors[SCALES])[:, None]).half().numpy()
    return tensors | {ROWS: rows}


def unpack(tensors: Mapping[str, np.ndarray]) -> np.ndarray:
    return tensors[ROWS] * tensors[SCALES][:, None] if SCALES in tensors else tensors[ROWS]


def row_shapes(layout: Layout) -> dict[str, tuple[int, ...]]:
    """The shape of one row's entry in each tensor."""
    return {ROWS: (layout.width,), SCALES: ()} if layout.dtype == "float32" else {ROWS: (layout.width,)}


def bounds(starts: np.ndarray, layout: Layout) -> list[int]:
    """Raises ValueError if the windows that begin at these rows do not fit the layout."""
    lengths = np.diff(starts)
    if starts[0] or lengths.min(initial=1) < 1 or lengths.max(initial=1) > layout.rows:
        raise ValueError("a window of the shard has an impossible length")
    return starts.tolist()
