"""Reading inputs into parts: runs of rows that are small enough for one task and one index file."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hachimi_ray.batch.scratch import Scratch
from hachimi_ray.batch.steps.inputs import Input
from hachimi_ray.cluster.tasks import Mapper
from hachimi_ray.errors import InputError
from hachimi_ray.prompts.rows import with_image_ids
from hachimi_ray.store.manifest import SourceRecord, TableFile

PART_PROMPTS = 100_000
PART_BYTES = 32 << 20
COLUMNS = ["id", "source_row", "prompts", "prompts_2"]


@dataclass(frozen=True)
class Part:
    name: str
    rows: int
    prompts: int  # variants included
    skipped: int = 0
    source: int = 0
    first_row: int = 0
    kept: TableFile | None = None  # the last version's index file that it was read from


@dataclass(frozen=True)
class Reading:
    """The rows of the version that this run will commit."""

    sources: list[SourceRecord]
    parts: list[Part]
    skipped: list[TableFile]  # kept from the last version

    @property
    def prompts(self) -> int:
        return sum(part.prompts for part in self.parts)


Staged = tuple[SourceRecord, list[Part]]


def stage_inputs(scratch: Scratch, inputs: list[Input], run: Mapper, image_ids: bool) -> list[Staged]:
    staged = []
    results = run(functools.partial(_stage, scratch, image_ids), list(enumerate(inputs)))
    for found, (digest, parts) in zip(inputs, results, strict=True):
        name, rows = found.name or f"{found.kind}:{digest[:12]}", sum(part.rows for part in parts)
        options = dataclasses.asdict(found.options)
        staged.append((SourceRecord(name, found.kind, rows, digest, found.stamp, options), parts))
    return staged


def in_order(staged: list[Staged], skipped: Sequence[TableFile] = ()) -> Reading:
    """Number the sources and their rows."""
    parts, rows = [], 0
    for number, (_, of_source) in enumerate(staged):
        for part in of_source:
            parts.append(dataclasses.replace(part, source=number, first_row=rows))
            rows += part.rows
    if not rows:
        raise InputError("The inputs hold no usable prompt. Run with --on-error stop to see the first bad record.")
    return Reading([source for source, _ in staged], parts, list(skipped))


def _stage(scratch: Scratch, image_ids: bool, item: tuple[int, Input]) -> tuple[str, list[Part]]:
    number, found = item
    digest = xxhash.xxh3_128()
    parts: list[Part] = []
    for table in _regroup(map(with_image_ids, found.read()) if image_ids else found.read()):
        name = f"{number}-{len(parts)}"
        good, bad = table.filter(table["error"].is_null()), table.filter(table["error"].is_valid())
        digest.update(_content(good))
        if bad.num_rows:
            scratch.put(f"skipped-{name}", [bad.select(["source_row", "id", "error"])])
        parts.append(dataclasses.replace(put_part(scratch, name, good), skipped=bad.num_rows))
    return digest.hexdigest(), parts


def put_part(scratch: Scratch, name: str, table: pa.Table) -> Part:
    scratch.put(f"rows-{name}", [table.select(COLUMNS)])
    return Part(name, table.num_rows, len(pc.list_flatten(table["prompts"])))


def _regroup(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    held, prompts, size = [], 0, 0
    for batch in batches:
        held.append(batch)
        prompts += max(batch.num_rows, len(batch["prompts"].flatten()))
        size += batch.nbytes
        if prompts >= PART_PROMPTS or size >= PART_BYTES:
            yield pa.Table.from_batches(held)
            held, prompts, size = [], 0, 0
    if held:
        yield pa.Table.from_batches(held)


def _content(table: pa.Table) -> pa.Buffer:
    """The rows' ids and texts as bytes that don't depend on where batches were cut."""
    texts = [table["id"], *(pc.binary_join(table[name], "\x1f") for name in ("prompts", "prompts_2"))]
    lines = pc.binary_join_element_wise(*texts, "", "\x1e", null_handling="replace").combine_chunks()
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer()


def sample_prompts(scratch: Scratch, parts: list[Part], count: int) -> list[str]:
    """Distinct prompts from all over the input, the same ones each time."""
    prompts: dict[str, None] = {}
    filled = [part for part in parts if part.rows]
    chosen = [filled[number] for number in _spread(len(filled), 32)]
    for part in chosen:
        texts = pc.unique(pc.list_element(scratch.get(f"rows-{part.name}")["prompts"], 0))
        prompts |= dict.fromkeys(texts.take(_spread(len(texts), count // len(chosen))).to_pylist())
    return list(prompts)


def _spread(size: int, count: int) -> np.ndarray:
    return np.linspace(0, size - 1, min(size, count)).astype(np.int64)
