"""The schema of the rows that every reader yields, and functions that build batches of them."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.prompts.image_paths import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS
from hachimi_ray.prompts.kept import from_values

CAPTIONS = pa.list_(pa.string())
# With --keep-column, a batch may also have a last column, `kept`. See kept.py.
ROW_SCHEMA = pa.schema(
    [
        ("id", pa.string()),  # null where the input has none
        ("source_row", pa.int64()),  # the line or record, from 1
        ("prompts", CAPTIONS),  # the variants; null in a bad record
        ("prompts_2", CAPTIONS),  # null, or as long as prompts; "" stands for the prompt
        ("error", pa.string()),  # null in a good record
        ("image", pa.string()),  # the image that a table's row names; null where it names none
    ]
)

MAX_PROMPT_BYTES = 1 << 20
MAX_RECORD_BYTES = 16 << 20  # a record may hold more than its prompt, such as an inline image
# Every step of a run keeps several copies of a whole row in memory, and so does a reader of the store.
MAX_ROW_BYTES = 64 << 20
BATCH_ROWS = 20_000
BATCH_BYTES = 8 << 20

PROMPT_TOO_LONG = "the prompt is over the limit of 1 MB"
RECORD_TOO_LONG = "the record is over the limit of 16 MB, and a prompt's limit is 1 MB"


class BadRecord(Exception):
    """One record can't be used, but the rest of its file can still be read."""


class Record(NamedTuple):
    """A row as a reader found it. It is unchecked, and its error does not include the file and line yet."""

    id: str | None
    source_row: int
    prompts: list[str] | None
    prompts_2: list[str] | None = None
    error: str | None = None
    image: str | None = None
    kept: dict[str, Any] | None = None


def bad_record(source_row: int, reason: object, id: str | None = None) -> Record:
    return Record(id, source_row, None, None, printable(str(reason)))


def printable(text: str) -> str:
    """Escape lone surrogates, which Arrow can't store."""
    return text.encode("utf-8", "backslashreplace").decode()


def with_image_ids(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Give each row without an id the path of its image or video as its id."""
    if batch["image"].null_count == len(batch):
        return batch
    extensions = "|".join([*IMAGE_EXTENSIONS, *(each[1:] for each in VIDEO_EXTENSIONS)])
    is_file = pc.match_substring_regex(batch["image"], rf"\.({extensions})$", ignore_case=True)
    return with_columns(batch, id=pc.coalesce(batch["id"], pc.if_else(is_file, batch["image"], None)))


def rows_per_batch(rows: int, nbytes: int) -> int:
    """How many rows of a table of this size fit in one batch."""
    return max(1, min(BATCH_ROWS, rows * BATCH_BYTES // max(nbytes, 1)))


def batches(records: Iterable[Record]) -> Iterator[pa.RecordBatch]:
    held: list[Record] = []
    size = 0
    for record in records:
        held.append(record)
        size += sum(map(len, record.prompts or ())) + sum(map(len, record.prompts_2 or ()))
        size += len(repr(record.kept)) if record.kept else 0
        if len(held) >= BATCH_ROWS or size >= BATCH_BYTES:
            yield _batch(held)
            held, size = [], 0
    if held:
        yield _batch(held)


def _batch(records: list[Record]) -> pa.RecordBatch:
    *fields, kept = zip(*records, strict=True)
    try:
        columns = [pa.array(values, type) for values, type in zip(fields, ROW_SCHEMA.types, strict=True)]
        kept_column = from_values(kept)
    except UnicodeEncodeError:
        return _batch([_without_surrogates(record) for record in records])
    batch = pa.record_batch(columns, schema=ROW_SCHEMA)
    return batch if kept_column is None else batch.append_column("kept", kept_column)


def _without_surrogates(record: Record) -> Record:
    id = record.id and printable(record.id)
    if id != record.id:
        return bad_record(record.source_row, "its name or id is not valid Unicode", id)
    record = record._replace(image=record.image and printable(record.image))
    try:
        "".join([*(record.prompts or ()), *(record.prompts_2 or ())]).encode()
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        return bad_record(record.source_row, f"the prompt holds {half}, a lone surrogate (half of a character)", id)
    if (kept := json.dumps(record.kept, ensure_ascii=False, default=str)) != printable(kept):
        return bad_record(record.source_row, "a kept column holds a lone surrogate (half of a character)", id)
    return record


def singletons(texts: pa.Array) -> pa.Array:
    """Wrap each text in a one-item list. Nulls stay null."""
    offsets = pa.array(np.arange(len(texts) + 1, dtype=np.int32))
    return pa.ListArray.from_arrays(offsets, texts, CAPTIONS, mask=texts.is_null() if texts.null_count else None)


def numbered(
    first: int,
    prompts: pa.Array,
    *,
    ids: pa.Array | None = None,
    prompts_2: pa.Array | None = None,
    images: pa.Array | None = None,
) -> pa.RecordBatch:
    """A batch of consecutive rows, built from whole columns."""
    count = len(prompts)
    columns = [ids, pa.array(np.arange(first, first + count)), prompts, prompts_2, None, images]
    return pa.record_batch(
        [
            pa.nulls(count, type) if column is None else column
            for column, type in zip(columns, ROW_SCHEMA.types, strict=True)
        ],
        schema=ROW_SCHEMA,
    )


def with_columns(batch: pa.RecordBatch, **columns: pa.Array) -> pa.RecordBatch:
    return pa.record_batch([columns.get(name, batch[name]) for name in batch.schema.names], schema=batch.schema)


def with_errors(batch: pa.RecordBatch, errors: list[str | None]) -> pa.RecordBatch:
    """Turn each row that has an error into a bad record."""
    good = pa.array([None if error else row for row, error in enumerate(errors)], pa.int64())
    prompts, prompts_2 = batch["prompts"].take(good), batch["prompts_2"].take(good)
    return with_columns(batch, prompts=prompts, prompts_2=prompts_2, error=pa.array(errors, pa.string()))


def caption_counts(column: pa.Array) -> np.ndarray:
    return pc.list_value_length(column).fill_null(0).to_numpy()
