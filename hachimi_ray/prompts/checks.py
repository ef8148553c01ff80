"""The checks that apply to every row, whichever format it came from: of its text, its size and its syntax.

Variants can make a row thousands of times as large as in the input, so sizes are estimated before they are made.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.errors import InputError, PromptError
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.formats.registry import FORMATS
from hachimi_ray.prompts.rows import (
    BATCH_BYTES,
    BATCH_ROWS,
    CAPTIONS,
    MAX_PROMPT_BYTES,
    MAX_ROW_BYTES,
    PROMPT_TOO_LONG,
    caption_counts,
    with_columns,
    with_errors,
)
from hachimi_ray.text.dialects.dialect import Loaded, Syntax

_NUL = "the prompt holds a NUL character (if the file is UTF-16, add --encoding utf-16-le)"

# Even an empty prompt needs memory in later steps, for its token ids, key and position.
_PROMPT_OVERHEAD = 256


def checked(batch: pa.RecordBatch, options: InputOptions, source: str, unit: str) -> pa.RecordBatch:
    """Raise at the first bad record, or mark all of them for skipping. Give each row one second prompt per prompt."""
    faults: dict[int, str] = {}
    for rows, reason in _faults(batch):
        for row in rows.tolist():
            faults.setdefault(row, reason or batch["error"][row].as_py())
    if faults := _oversized(batch, options) | faults:
        errors: list[str | None] = [None] * len(batch)
        for row in sorted(faults):
            place = unit.format(row=batch["source_row"][row].as_py(), id=batch["id"][row].as_py())
            errors[row] = f"{source}, {place}: {faults[row]}."
            if options.on_error != "skip":
                raise InputError(f"{errors[row]} Correct it, or add --on-error skip to leave bad records out.")
        batch = with_errors(batch, errors)
    return with_columns(batch, prompts_2=_aligned(batch["prompts_2"], caption_counts(batch["prompts"])))


def _faults(batch: pa.RecordBatch) -> Iterator[tuple[np.ndarray, str | None]]:
    """Row numbers with what is wrong with them. The reason is None if the reader put it in the `error` column."""
    prompts, prompts_2 = batch["prompts"], batch["prompts_2"]
    counts, counts_2 = caption_counts(prompts), caption_counts(prompts_2)
    yield _where(batch["error"].is_valid()), None
    yield _where(prompts.is_null()), "the prompt is null"
    yield np.flatnonzero(counts == 0), "the list of captions is empty"
    yield np.flatnonzero((counts_2 > 1) & (counts_2 != counts)), "its two columns hold different numbers of captions"
    for column, lengths in ((prompts, counts), (prompts_2, counts_2)):
        texts, owners = column.flatten(), np.repeat(np.arange(len(batch)), lengths)
        yield owners[_where(texts.is_null())], "the list of captions holds null, not text"
        yield owners[_where(pc.greater(pc.binary_length(texts), MAX_PROMPT_BYTES))], PROMPT_TOO_LONG
        yield owners[_where(pc.match_substring(texts, "\0"))], _NUL


def _where(mask: pa.Array) -> np.ndarray:
    return pc.indices_nonzero(mask).to_numpy()


def _aligned(prompts_2: pa.Array, counts: np.ndarray) -> pa.Array:
    """Repeat a single second prompt for each of the row's captions. An empty second prompt counts as missing."""
    if prompts_2.null_count == len(prompts_2):
        return prompts_2
    texts, lengths = prompts_2.flatten(), caption_counts(prompts_2)
    rows = np.arange(len(counts))
    present = np.zeros(len(counts), bool)
    present[np.repeat(rows, lengths)[_where(pc.not_equal(texts, ""))]] = True
    counts = counts * present
    offsets = np.concatenate([[0], np.cumsum(counts)])
    owners = np.repeat(rows, counts)
    within = np.minimum(np.arange(len(owners)) - offsets[owners], lengths[owners] - 1)
    items = texts.take((np.cumsum(lengths) - lengths)[owners] + within)
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, CAPTIONS, mask=pa.array(~present))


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


def _oversized(batch: pa.RecordBatch, options: InputOptions) -> dict[int, str]:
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


def refusal(name: str | None, kind: str, source_row: int, id: str | None, error: PromptError) -> str:
    """Names the record as its reader does. A list or a Ray Dataset has no format, and no name of its own."""
    name, record = (name, FORMATS[kind].record) if kind in FORMATS else (f"The {kind} of prompts", "item {row}")
    return f"{name}, {record.format(row=source_row, id=id)}: {error}"


def skip_refused(
    batches: Iterator[pa.RecordBatch], name: str | None, kind: str, variants: int, syntax: Syntax, loaded: Loaded
) -> Iterator[pa.RecordBatch]:
    """Turn each row with a prompt that its dialect refuses into a bad record.

    Only a row's original captions count, so an export finds the same rows without making their variants again.
    """
    for batch in batches:
        errors = batch["error"].to_pylist()
        columns = batch.select(["source_row", "id", "prompts", "prompts_2"]).to_pydict().values()
        for row, (source_row, id, *sides) in enumerate(zip(*columns, strict=True)):
            try:
                for prompts in filter(None, sides):
                    for prompt in prompts[: len(prompts) // variants]:
                        syntax.pieces(prompt, loaded)
            except PromptError as error:
                errors[row] = refusal(name, kind, source_row, id, error)
        yield with_errors(batch, errors)
