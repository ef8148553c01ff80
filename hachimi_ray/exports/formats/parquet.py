"""Parquet files for Hugging Face `datasets`, with the embeddings under the names that diffusers gives them."""

import itertools
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hachimi_ray.exports.disk_dict import DiskDict
from hachimi_ray.exports.plan import ExportPlan
from hachimi_ray.exports.view import DIFFUSERS_NAMES, Output, StoreView
from hachimi_ray.families.family import TEXT
from hachimi_ray.location import Location
from hachimi_ray.store.kept import as_text, kept_columns
from hachimi_ray.store.read.rows import Place, Row

FAMILIES = None
SUFFIX = ".parquet"
_PATTERN = f"part-*{SUFFIX}"
FILE_ROWS, FILE_BYTES = 1024, 512 << 20
GROUP_ROWS, GROUP_BYTES = 32, 16 << 20  # readers decode a whole row group at a time


class _Record(NamedTuple):
    row: Row
    places: list[Place]


class _Part(NamedTuple):
    rows: range
    max_tokens: int | None


def plan(stored: StoreView, out: Location, max_tokens: int | None) -> ExportPlan:
    outputs, rows, count = DiskDict[Output](), range(len(stored.rows)), stored.rows_per_file(FILE_ROWS, FILE_BYTES)
    for number, start in enumerate(rows[::count]):
        records = _records(stored, part := _Part(rows[start : start + count], max_tokens))
        places = [place for record in records for place in record.places]
        kept = [as_text([row.kept.type, row.kept.as_py()]) for row, _ in records if row.kept is not None]
        texts = (f"{row.id}\0{row.prompts[0]}\0{len(own)}" for row, own in records)
        file = out / f"part-{number:05d}{SUFFIX}"
        outputs[file] = stored.output(file, places, *texts, *kept, rows=(row for row, _ in records), content=part)
    columns = ["id", "prompt", *(DIFFUSERS_NAMES[name] for name in stored.layout.outputs), *stored.rows.kept.names]
    settings = (
        f"Load them with datasets.load_dataset('parquet', data_files={str(out / _PATTERN)!r}, split='train').\n"
        f"The rows are in the store's order, and the columns are {', '.join(columns)}."
    )
    return ExportPlan([out], outputs, _write, SUFFIX, _read_label, settings, loaded_as=_PATTERN)


def _records(stored: StoreView, part: _Part) -> list[_Record]:
    rows = stored.rows.between(part.rows.start, part.rows.stop)
    return [_Record(row, stored.places(row, part.max_tokens)) for row in rows]


def _table(stored: StoreView, records: list[_Record]) -> pa.Table:
    outputs = [stored.windows.read(record.places) for record in records]

    def vectors(name: str) -> pa.Array:
        values = np.concatenate([each[name].reshape(-1) for each in outputs])
        return pa.FixedSizeListArray.from_arrays(pa.array(values), stored.layout.outputs[name][-1])

    bounds = pa.array(itertools.accumulate((len(each[TEXT]) for each in outputs), initial=0), pa.int32())
    columns = {
        "id": [row.id for row, _ in records],
        "prompt": [row.prompts[0] for row, _ in records],
        DIFFUSERS_NAMES[TEXT]: pa.ListArray.from_arrays(bounds, vectors(TEXT)),  # [L, D]
    }
    columns |= {DIFFUSERS_NAMES[name]: vectors(name) for name in stored.layout.outputs if name != TEXT}
    return pa.table(columns | kept_columns([row.kept for row, _ in records]))


def _write(stored: StoreView, part: _Part, stream: IO[bytes], label: str) -> None:
    records, count = _records(stored, part), stored.rows_per_file(GROUP_ROWS, GROUP_BYTES)
    schema = _table(stored, records[:1]).schema
    # Embeddings gain nothing from compression or dictionary encoding.
    with pq.ParquetWriter(stream, schema, compression="none", use_dictionary=False, write_statistics=["id"]) as writer:
        for start in range(0, len(records), count):
            writer.write_table(_table(stored, records[start : start + count]))
        writer.add_key_value_metadata({"hachimi": label})


def _read_label(file: pa.NativeFile) -> str:
    return (pq.read_metadata(file).metadata or {}).get(b"hachimi", b"").decode()
