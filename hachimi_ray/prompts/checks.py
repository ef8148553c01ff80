"""The checks that apply to every row, whichever format it came from."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.errors import InputError
from hachimi_ray.prompts.rows import (
    CAPTIONS,
    MAX_PROMPT_BYTES,
    PROMPT_TOO_LONG,
    caption_counts,
    with_columns,
    with_errors,
)

NUL = "the prompt holds a NUL character (if the file is UTF-16, add --encoding utf-16-le)"


def checked(
    batch: pa.RecordBatch, place: Callable[[int, str | None], str], oversized: dict[int, str], *, skip: bool
) -> pa.RecordBatch:
    """Raise at the first bad record or, with `skip`, mark all of them. Give each row one second prompt per prompt."""
    faults: dict[int, str] = {}
    for rows, reason in _faults(batch):
        for row in rows.tolist():
            faults.setdefault(row, reason or batch["error"][row].as_py())
    if faults := oversized | faults:
        errors: list[str | None] = [None] * len(batch)
        for row in sorted(faults):
            errors[row] = f"{place(batch['source_row'][row].as_py(), batch['id'][row].as_py())}: {faults[row]}."
            if not skip:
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
        yield owners[_where(pc.match_substring(texts, "\0"))], NUL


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
