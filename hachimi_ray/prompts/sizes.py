"""How large rows will be once they have their variants, affixes and second prompts.

That can be thousands of times the size at which they were read, so batches are cut, and rows refused, beforehand.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.rows import BATCH_BYTES, BATCH_ROWS

# Every step holds a row whole, in several copies, and so does a reader of the store.
MAX_ROW_BYTES = 64 << 20
# Even an empty prompt costs later steps its ids, its key and its place.
_PROMPT_OVERHEAD = 256


def slices(batch: pa.RecordBatch, options: InputOptions) -> Iterator[pa.RecordBatch]:
    """Cut a batch into parts that will be small, or else single rows."""
    return (batch[run] for run in runs(_variant_bytes(batch, options) * options.variants, BATCH_ROWS))


def runs(sizes: np.ndarray, most: int) -> Iterator[slice]:
    """Runs of at most `most` items, and of at most `BATCH_BYTES` unless one item is larger."""
    ends, start = np.cumsum(sizes, dtype=np.int64), 0
    while start < len(ends):
        fitting = int(ends.searchsorted(ends[start] - sizes[start] + BATCH_BYTES, "right")) - start
        stop = start + max(1, min(fitting, most))
        yield slice(start, stop)
        start = stop


def oversized(batch: pa.RecordBatch, options: InputOptions) -> dict[int, str]:
    """The rows that would be over the limit, each with the reason."""
    sizes, reasons = _variant_bytes(batch, options), {}
    for row in np.flatnonzero(sizes * options.variants > MAX_ROW_BYTES).tolist():
        most = MAX_ROW_BYTES // sizes[row]
        advice = f"--variants {most} is the most that fits" if most > 1 else "give it fewer or shorter captions"
        reasons[row] = (
            f"with all its variants the row would take {sizes[row] * options.variants / 2**20:,.0f} MB, "
            f"over the limit of {MAX_ROW_BYTES >> 20} MB ({advice})"
        )
    return reasons


def _variant_bytes(batch: pa.RecordBatch, options: InputOptions) -> np.ndarray:
    """For each row, about the size of one variant of each of its captions."""
    affixes = len((options.prefix + options.suffix).encode())
    (counts, first), (counts_2, second) = _measure(batch["prompts"]), _measure(batch["prompts_2"])
    second *= np.where(counts_2 == 1, counts, 1)  # one second prompt is repeated for each caption
    return first + second + counts * (_PROMPT_OVERHEAD + affixes * np.where(counts_2, 2, 1))


def _measure(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Each row's number of captions, and their bytes."""
    counts = pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)
    totals = np.concatenate([[0], pc.binary_length(column.flatten()).fill_null(0).to_numpy().cumsum(dtype=np.int64)])
    ends = counts.cumsum()
    return counts, totals[ends] - totals[ends - counts]
