"""`read_store`: a store's rows as a Ray Dataset, which the workers read."""

from __future__ import annotations

import itertools
import operator
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.batch.datasets.tensors import WINDOWS, TensorColumns
from hachimi_ray.cluster.connect import forwarded_environment, temporary_environment
from hachimi_ray.cluster.shared_paths import require_here
from hachimi_ray.conditioning import Window
from hachimi_ray.errors import InputError, StoreError
from hachimi_ray.families.family import TEXT
from hachimi_ray.hashing import digest
from hachimi_ray.location import Location
from hachimi_ray.prompts.columns import quoted_names
from hachimi_ray.store.kept import kept_columns, kept_schema
from hachimi_ray.store.manifest import Manifest, read_manifest
from hachimi_ray.store.read.rows import IMAGE_PATH, Place, Row, RowReader
from hachimi_ray.store.read.windows import REMOTE_READS, WindowReader
from hachimi_ray.store.tables import read_table

if TYPE_CHECKING:
    from ray.data import Dataset

_TEXT_BYTES = 128  # a guess at one row's value in a column that is not a tensor


def read_store(
    path: str | os.PathLike[str],
    version: int | None = None,
    *,
    columns: Sequence[str] | None = None,
    variant: int = 0,
    pad: bool = True,
) -> Dataset:
    """A lazy Dataset of the store's rows: "id", "prompt", the embeddings as tensor columns, and any kept columns.

    `columns` chooses among those and "image_path". The Dataset stays at the version that was opened (by default the
    newest). A row with several captions gives the one numbered `variant`, counting from 0 and wrapping around.

    In a store that allows several windows per prompt, "windows" counts each prompt's own, and the empty prompt's
    window pads "text_embeds" to the longest in the store. With `pad=False`, each row keeps its own length. In a
    family that ignores padding, "text_lengths" counts each prompt's own rows, and the padding is zeros.
    """
    scan = plan_scan(Location(path), version, columns, variant, pad)
    import ray.data

    from hachimi_ray.batch.datasets.datasource import StoreDatasource

    return ray.data.read_datasource(StoreDatasource(scan.rows, scan.row_bytes, scan.schema(), scan.blocks))


@dataclass(frozen=True)
class Scan:
    """What a task needs to read a range of rows. It leaves out the manifest, which grows with the store."""

    root: Location
    version: int
    content: str  # a digest of that version
    rows: int
    row_bytes: int  # on average
    fields: dict[str, pa.DataType | None]  # None for the columns that `tensors` describes
    tensors: TensorColumns
    variant: int
    environment: dict[str, str]

    def schema(self) -> pa.Schema:
        return pa.schema({name: type or self.tensors.type(name) for name, type in self.fields.items()})

    def blocks(self, start: int, stop: int, block_bytes: float) -> Iterator[pa.Table]:
        """The rows from `start` up to `stop`, in tables of up to about `block_bytes`."""
        with temporary_environment(self.environment):  # the pipeline's other stages share this process
            manifest = self._manifest()
            rows, windows = RowReader(self.root, manifest), WindowReader(self.root, manifest)
            held: list[Row] = []
            size = 0
            for row in rows.between(start, stop):
                own = _row_bytes(self.tensors, list(self.fields), len(self._places(row)))
                if held and size + own > block_bytes:
                    yield self._table(held, manifest, windows)
                    held, size = [], 0
                held.append(row)
                size += own
            yield self._table(held, manifest, windows)

    def _manifest(self) -> Manifest:
        if self.root.is_local:
            require_here([(self.root, f"the store {self.root}")])
        manifest = read_manifest(self.root, self.version)
        if _content(manifest) != self.content:
            raise StoreError(f"{self.root} holds another store than when read_store opened it. Call read_store again.")
        return manifest

    def _places(self, row: Row) -> list[Place]:
        return row.places[self.variant % len(row.places)]

    def _table(self, rows: list[Row], manifest: Manifest, windows: WindowReader) -> pa.Table:
        columns = {
            "id": [row.id for row in rows],
            "prompt": [row.prompts[self.variant % len(row.prompts)] for row in rows],
            WINDOWS: [len(self._places(row)) for row in rows],
            **kept_columns([row.kept for row in rows]),
        }
        if IMAGE_PATH in self.fields:
            columns[IMAGE_PATH] = [manifest.sources[row.source].image_path(row.id) for row in rows]
        if outputs := [name for name in self.tensors.names if name in self.fields and name != WINDOWS]:
            count = None if TEXT in outputs else 1  # any other output comes from a prompt's first window
            empty, *prompts = self._read([[windows.empty], *(self._places(row)[:count] for row in rows)], windows)
            columns |= {name: self.tensors.column(name, prompts, empty[0]) for name in outputs}
        return pa.table({name: columns[name] for name in self.fields}, self.schema())

    def _read(self, prompts: list[list[Place]], windows: WindowReader) -> list[list[Window]]:
        distinct = list(dict.fromkeys(itertools.chain.from_iterable(prompts)))
        with ThreadPoolExecutor(1 if self.root.is_local else REMOTE_READS) as pool:
            found = dict(zip(distinct, pool.map(lambda place: windows.read([place]), distinct), strict=True))
        return [[found[place] for place in places] for places in prompts]


def plan_scan(root: Location, version: int | None, columns: Sequence[str] | None, variant: int, pad: bool) -> Scan:
    if operator.index(variant) < 0:
        raise InputError(f"Variants count from 0, so {variant} is not one.")
    manifest = read_manifest(root, version)
    layout, kept = manifest.encoder.layout, kept_schema(manifest)
    tensors = TensorColumns.up_to(layout, manifest.max_windows, pad=False)
    fields = {"id": pa.string(), "prompt": pa.string(), **dict.fromkeys(tensors.names)}
    fields |= zip(kept.names, kept.types, strict=True)
    if columns is not None:
        asked, known = (
            [columns] if isinstance(columns, str) else list(columns),
            fields | {WINDOWS: None, IMAGE_PATH: pa.string()},
        )
        if not asked or set(asked) - known.keys():
            problem = next(
                (f"{root} has no column {name!r}" for name in asked if name not in known), "columns is empty"
            )
            raise InputError(f"{problem}. Choose among {quoted_names(list(known))}.")
        fields = {name: known[name] for name in asked}
    if pad and tensors.length is None and TEXT in fields:
        if layout.trimmed:
            tensors = TensorColumns(layout, 1, _most_rows(root, manifest))
        else:
            tensors = TensorColumns(layout, _most_windows(root, manifest), layout.rows)
    rows = manifest.counts["rows"]
    windows = min(manifest.max_windows, manifest.counts["windows"] / rows)  # too many if rows have variants
    row_bytes, environment = _row_bytes(tensors, list(fields), windows), forwarded_environment(cpu_only=False)
    return Scan(root, manifest.version, _content(manifest), rows, row_bytes, fields, tensors, variant, environment)


def _row_bytes(tensors: TensorColumns, names: list[str], windows: float) -> int:
    return tensors.row_bytes(names, windows) + _TEXT_BYTES * sum(name not in tensors.layout.outputs for name in names)


def _content(manifest: Manifest) -> str:
    return digest([manifest.encoder.identity, manifest.table_paths])


def _most_rows(root: Location, manifest: Manifest) -> int:
    tokens = (pc.list_flatten(read_table(root, part, ["tokens"])["tokens"]) for part in manifest.index)
    return int(manifest.encoder.layout.rows_for(np.array([pc.max(each).as_py() for each in tokens])).max(initial=1))


def _most_windows(root: Location, manifest: Manifest) -> int:
    most = 1
    for part in manifest.index:
        variants = pc.list_flatten(read_table(root, part, ["places"])["places"])
        most = max(most, pc.max(pc.list_value_length(variants)).as_py() or 0)
        if most == manifest.max_windows:
            break
    return most
