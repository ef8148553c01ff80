"""How a shard holds `text_embeds` whose windows differ in length: all of their rows, and where each window starts."""

from collections.abc import Callable, Sequence

import numpy as np

from hachimi_ray.families.family import TEXT, Layout

ROWS, STARTS, SCALES = (f"{TEXT}_{name}" for name in ("rows", "starts", "scales"))

_LARGEST_EXPONENT = 15  # a value below 2**15 is finite in fp16

ReadRange = Callable[[str, int, int], np.ndarray]  # (a tensor's name, start, count) -> those entries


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


def reader(read: ReadRange, shapes: dict[str, tuple[int, ...]], layout: Layout) -> Callable[[int], np.ndarray]:
    """A function from an offset to that window's rows. Raises ValueError if the tensors do not fit the layout."""
    windows, is_scaled = shapes["keys"][0], layout.dtype == "float32"
    if shapes.get(STARTS) != (windows + 1,) or (SCALES in shapes) != is_scaled:
        raise ValueError("the shard does not have this family's tensors")
    starts = read(STARTS, 0, windows + 1).copy()
    total, lengths = int(starts[-1]), np.diff(starts)
    if starts[0] or shapes[ROWS] != (total, layout.width) or shapes.get(SCALES, (total,)) != (total,):
        raise ValueError("the shard's rows do not add up")
    if lengths.min(initial=1) < 1 or lengths.max(initial=1) > layout.rows:
        raise ValueError("a window of the shard has an impossible length")

    def window(offset: int) -> np.ndarray:
        span = int(starts[offset]), int(lengths[offset])
        return read(ROWS, *span) * read(SCALES, *span)[:, None] if is_scaled else read(ROWS, *span)

    return window
