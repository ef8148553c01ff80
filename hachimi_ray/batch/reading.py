"""Reading inputs into parts: runs of rows that are small enough for one task and one index file."""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hachimi_ray.batch.inputs import Input, file_input
from hachimi_ray.batch.tasks import Mapper
from hachimi_ray.errors import InputError, StoreError
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.rows import with_image_ids
from hachimi_ray.prompts.sources import find_sources
from hachimi_ray.store.manifest import Manifest, SourceRecord, TableFile
from hachimi_ray.store.scratch import Scratch
from hachimi_ray.store.tables import read_table

logger = logging.getLogger(__name__)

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


@dataclass(frozen=True)
class Reading:
    """The rows of the version that this run will commit."""

    sources: list[SourceRecord]
    parts: list[Part]
    skipped: list[TableFile]  # kept from the last version

    @property
    def prompts(self) -> int:
        return sum(part.prompts for part in self.parts)


def read_inputs(
    root: Location,
    scratch: Scratch,
    inputs: list[Input],
    options: InputOptions,
    kept: Manifest | None,
    run: Mapper,
    image_ids: bool,
) -> Reading:
    """Stage the inputs, after the rows of `kept` when appending."""
    sources, parts = list(kept.sources) if kept else [], []
    known = {source.name: source for source in sources}
    moved = {source.digest: source.name for source in sources if source.rows}
    if kept:
        parts = run(functools.partial(_stage_index, root, scratch), list(enumerate(kept.index)))
        named = {found.name for found in inputs}
        unnamed = [found for source in sources if source.name not in named for found in _if_touched(root, source)]
        fields = dataclasses.asdict(options)
        inputs = unnamed + [
            found
            for found in inputs
            if not (old := known.get(found.name or "")) or (old.stamp, old.options) != (found.stamp, fields)
        ]
    staged = run(functools.partial(_stage, scratch, image_ids), list(enumerate(inputs)))
    for found, (digest, new) in zip(inputs, staged, strict=True):
        name = found.name or f"{found.kind}:{digest[:12]}"
        if name in known and known[name].digest != digest:
            raise _changed(root, name)
        if name not in known and digest in moved:
            logger.warning(
                f"{name} has the same rows as {moved[digest]}, which the store holds. They are not added again."
            )
        elif name not in known:
            parts += [dataclasses.replace(part, source=len(sources)) for part in new]
            rows = sum(part.rows for part in new)
            sources.append(SourceRecord(name, found.kind, rows, digest, found.stamp, dataclasses.asdict(options)))
    starts = np.cumsum([0, *(part.rows for part in parts)]).tolist()
    if not starts[-1]:
        raise InputError("The inputs hold no usable prompt. Run with --on-error stop to see the first bad record.")
    parts = [dataclasses.replace(part, first_row=start) for part, start in zip(parts, starts, strict=False)]
    return Reading(sources, parts, list(kept.skipped) if kept else [])


def _changed(root: Location, name: str) -> StoreError:
    return StoreError(
        f"{name} has changed since it was added to {root}, or is now read with other options, and --append "
        "keeps earlier rows as they are. Run without --append, naming all inputs: only what changed is encoded."
    )


def _if_touched(root: Location, source: SourceRecord) -> list[Input]:
    """An earlier source that this run does not name is read again if it was touched.

    Only local ones are looked at: a URI is recorded without the credentials and settings that reached it.
    """
    if not source.stamp or not os.path.exists(source.name):
        return []
    options = InputOptions(**source.options)
    try:
        found = find_sources([source.name], options, whole_run=False)
    except InputError:  # it was emptied, say
        raise _changed(root, source.name) from None
    return [file_input(now, options) for now in found if now.stamp != source.stamp]


def _stage_index(root: Location, scratch: Scratch, item: tuple[int, TableFile]) -> Part:
    table = read_table(root, item[1], [*COLUMNS, "source"])
    return dataclasses.replace(put_part(scratch, f"kept-{item[0]}", table), source=table["source"][0].as_py())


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
