"""Estimating the size of rows after variants, prefix, suffix and second prompts have been added.

A row can grow to thousands of times its size in the input, so batches are split and oversized rows refused first.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.rows import BATCH_BYTES, BATCH_ROWS, caption_counts

# Every step of a run keeps several copies of a whole row in memory, and so does a reader of the store.
MAX_ROW_BYTES = 64 << 20
# Even an empty prompt needs memory in later steps, for its token ids, key and position.
_PROMPT_OVERHEAD = 256


def slices(batch: pa.RecordBatch, options: InputOptions) -> Iterator[pa.RecordBatch]:
    """Split a batch into parts that will stay small. A row that is large by itself becomes its own part."""
    return (batch[run] for run in runs(_variant_bytes(batch, options) * options.tag_variants, BATCH_ROWS))


def runs(sizes: np.ndarray, most: int) -> Iterator[slice]:
    """Consecutive slices of at most `most` items and `BATCH_BYTES` bytes. A larger item gets its own slice."""
    ends, start = np.cumsum(sizes, dtype=np.int64), 0
    while start < len(ends):
        fitting = int(ends.searchsorted(ends[start] - sizes[start] + BATCH_BYTES, "right")) - start
        stop = start + max(1, min(fitting, most))
        yield slice(start, stop)
        start = stop


def oversized(batch: pa.RecordBatch, options: InputOptions) -> dict[int, str]:
    """The rows that would be over the limit, each with the reason."""
    sizes, reasons = _variant_bytes(batch, options), {}
    for row in np.flatnonzero(sizes * options.tag_variants > MAX_ROW_BYTES).tolist():
        most = MAX_ROW_BYTES // sizes[row]
        advice = f"--variants {most} is the most that fits" if most > 1 else "give it fewer or shorter captions"
        reasons[row] = (
            f"with all its variants the row would take {sizes[row] * options.tag_variants / 2**20:,.0f} MB, "
            f"over the limit of {MAX_ROW_BYTES >> 20} MB ({advice})"
        )
    return reasons


def _variant_bytes(batch: pa.RecordBatch, options: InputOptions) -> np.ndarray:
    """The approximate size of each row with one variant per caption."""
    affixes = len((options.prefix + options.suffix).encode())
    (counts, first), (counts_2, second) = _measure(batch["prompts"]), _measure(batch["prompts_2"])
    second *= np.where(counts_2 == 1, counts, 1)  # one second prompt is repeated for each caption
    return first + second + counts * (_PROMPT_OVERHEAD + affixes * np.where(counts_2, 2, 1))


def _measure(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Each row's number of captions, and their bytes."""
    counts = caption_counts(column).astype(np.int64)
    totals = np.concatenate([[0], pc.binary_length(column.flatten()).fill_null(0).to_numpy().cumsum(dtype=np.int64)])
    ends = counts.cumsum()
    return counts, totals[ends] - totals[ends - counts]
