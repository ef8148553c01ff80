"""Parquet files for Hugging Face `datasets`, with the columns of diffusers' SDXL trainer."""

import itertools
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hachimi_ray.exports.disk_dict import DiskDict
from hachimi_ray.exports.plan import ExportPlan
from hachimi_ray.exports.stored import Output, Stored
from hachimi_ray.location import Location
from hachimi_ray.store.kept import as_text, kept_columns
from hachimi_ray.store.read.rows import Place

SUFFIX = ".parquet"
FILE_ROWS = 1024  # 325 MB of one-window prompts
GROUP_ROWS = 32  # readers decode a whole row group at a time


class _Record(NamedTuple):
    id: str
    prompt: str
    places: list[Place]
    kept: pa.StructScalar | None


class _Part(NamedTuple):
    rows: range
    max_tokens: int | None


def plan(stored: Stored, out: Location, max_tokens: int | None) -> ExportPlan:
    outputs, rows = DiskDict[Output](), range(len(stored.rows))
    for number, start in enumerate(rows[::FILE_ROWS]):
        records = _records(stored, part := _Part(rows[start : start + FILE_ROWS], max_tokens))
        places = [place for record in records for place in record.places]
        kept = [as_text([r.kept.type, r.kept.as_py()]) for r in records if r.kept is not None]
        texts = (f"{r.id}\0{r.prompt}\0{len(r.places)}" for r in records)
        file = out / f"part-{number:05d}{SUFFIX}"
        outputs[file] = stored.output(file, places, *texts, *kept, content=part)
    settings = (
        f"Load them with datasets.load_dataset('parquet', data_files={str(out / 'part-*.parquet')!r}, split='train').\n"
        "The columns are id, prompt, prompt_embeds and pooled_prompt_embeds, in the store's order. The last two are "
        "those that diffusers' SDXL trainer computes at start-up: look them up by caption in place of that step."
        + (f" The kept columns follow them: {', '.join(stored.rows.kept.names)}." if stored.rows.kept else "")
    )

    def digests(version: Stored, max_tokens: int | None) -> list[str]:
        return [output.digest for output in plan(version, out, max_tokens).outputs.values()]

    return ExportPlan([out], outputs, _write, SUFFIX, _read_stamp, settings, digests, exclusive=True)


def _records(stored: Stored, part: _Part) -> list[_Record]:
    rows = stored.rows.between(part.rows.start, part.rows.stop)
    return [_Record(row.id, row.prompts[0], stored.places(row, part.max_tokens), row.kept) for row in rows]


def _table(stored: Stored, records: list[_Record]) -> pa.Table:
    texts, pooled = zip(*(stored.read(record.places) for record in records), strict=True)
    rows = pa.FixedSizeListArray.from_arrays(pa.array(np.concatenate(texts).reshape(-1)), stored.windows.layout.width)
    bounds = pa.array(itertools.accumulate(map(len, texts), initial=0), pa.int32())
    return pa.table(
        {
            "id": [record.id for record in records],
            "prompt": [record.prompt for record in records],
            "prompt_embeds": pa.ListArray.from_arrays(bounds, rows),  # [77n, D]
            "pooled_prompt_embeds": pa.FixedSizeListArray.from_arrays(pa.array(np.concatenate(pooled)), len(pooled[0])),
            **kept_columns([record.kept for record in records]),
        }
    )


def _write(stored: Stored, part: _Part, stream: IO[bytes], stamp: str) -> None:
    records = _records(stored, part)
    schema = _table(stored, records[:1]).schema
    # Embeddings gain nothing from compression or dictionary encoding.
    with pq.ParquetWriter(stream, schema, compression="none", use_dictionary=False, write_statistics=["id"]) as writer:
        for start in range(0, len(records), GROUP_ROWS):
            writer.write_table(_table(stored, records[start : start + GROUP_ROWS]))
        writer.add_key_value_metadata({"hachimi": stamp})


def _read_stamp(file: pa.NativeFile) -> str:
    return (pq.read_metadata(file).metadata or {}).get(b"hachimi", b"").decode()
