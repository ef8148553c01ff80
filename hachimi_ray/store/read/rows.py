"""Rows of a store's index, read one Parquet row group at a time. This module does not import torch."""

import bisect
import functools
import itertools
import os
import threading
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from hachimi_ray.location import Location
from hachimi_ray.store.kept import kept_schema, kept_values
from hachimi_ray.store.manifest import Manifest
from hachimi_ray.store.tables import WEIGHTS, checked_table, hash_texts, use_table

IMAGE_PATH = "image_path"  # the key or column under which readers give a row's image
CACHE_BYTES = 256 << 20  # of decoded rows in each process: over a million short captions
_COLUMNS = ["id", "source", "prompts", "cut", "places"]


class Place(NamedTuple):
    """Where a window is stored, and the weights that its prompt applies to it."""

    shard: int
    offset: int
    weights: bytes | None = None  # float32 [encoders, length]; None if all are 1


class Row(NamedTuple):
    number: int
    id: str
    source: int
    prompts: list[str]  # one per variant, as in the fields below
    truncated: list[bool]
    places: list[list[Place]]
    kept: pa.StructScalar | None = None  # the columns of --keep-column

    @property
    def kept_values(self) -> dict[str, Any]:
        return {} if self.kept is None else self.kept.as_py()


class _Group:
    """A row group as flat arrays. Taking one row from these is several times faster than from nested columns."""

    def __init__(self, table: pa.Table, first: int, kept: pa.Schema) -> None:
        ids, sources, prompts, cut, places = (table[name].combine_chunks() for name in _COLUMNS)
        windows = places.flatten()
        self.first, self.rows, self.nbytes = first, table.num_rows, table.nbytes
        self._ids, self._prompts = ids, prompts.flatten()
        # `to_numpy` would import pandas, which costs half a second in every worker.
        self._sources, self._variants, self._windows = map(np.from_dlpack, (sources, prompts.offsets, windows.offsets))
        self._shards, self._offsets = map(np.from_dlpack, windows.flatten().flatten())
        self._truncated = np.from_dlpack(cut.flatten()) >= 0
        self._kept = kept_values(table, kept) if kept else None
        self._weights = None
        if WEIGHTS.name in table.column_names:
            by_window = table[WEIGHTS.name].combine_chunks().flatten().flatten()
            self._weights, self._weight_bounds = np.from_dlpack(by_window.flatten()), np.from_dlpack(by_window.offsets)

    def row(self, number: int) -> Row:
        at = number - self.first
        start, stop = self._variants[at : at + 2].tolist()
        places = [self._places(a, b) for a, b in itertools.pairwise(self._windows[start : stop + 1].tolist())]
        prompts = [self._prompts[variant].as_py() for variant in range(start, stop)]
        truncated = self._truncated[start:stop].tolist()
        kept = None if self._kept is None else self._kept[at]
        return Row(number, self._ids[at].as_py(), int(self._sources[at]), prompts, truncated, places, kept)

    def _places(self, start: int, stop: int) -> list[Place]:
        columns = [self._shards[start:stop].tolist(), self._offsets[start:stop].tolist()]
        if self._weights is not None:
            bounds = itertools.pairwise(self._weight_bounds[start : stop + 1].tolist())
            columns.append([self._weights[a:b].tobytes() or None for a, b in bounds])
        return list(map(Place, *columns))


class RowReader:
    """Reads rows by number, id or prompt. It opens files only on demand and keeps none open."""

    def __init__(self, root: Location, manifest: Manifest) -> None:
        self._root, self._manifest = root, manifest
        self.kept = kept_schema(manifest)
        self._starts = [0, *itertools.accumulate(part.rows for part in manifest.index)]
        self._layouts: dict[int, tuple[pq.FileMetaData, list[int]]] = {}
        self._hashes: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._latest: _Group | None = None  # a stream and a small store seldom need another
        self._pid, self._lock = os.getpid(), threading.Lock()

    @functools.cached_property
    def _groups(self) -> MutableMapping[tuple[int, int], _Group]:
        import cachetools  # only random access needs it, so `make bench` runs where it is not installed

        # A group that is larger than the cache counts as filling it, so that it is still kept.
        return cachetools.LRUCache(CACHE_BYTES, getsizeof=lambda group: min(group.nbytes, CACHE_BYTES))

    def __reduce__(self) -> tuple[Any, ...]:
        return RowReader, (self._root, self._manifest)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, number: int) -> Row:
        if (latest := self._latest) and 0 <= number - latest.first < latest.rows:
            return latest.row(number)
        key = self._group_key(number)
        if self._pid != os.getpid():  # another thread may have held the lock at the fork
            self._pid, self._lock = os.getpid(), threading.Lock()
        with self._lock:
            if key not in self._groups:
                self._groups[key] = self._group(*key)
            latest = self._latest = self._groups[key]
        return latest.row(number)

    def __iter__(self) -> Iterator[Row]:
        return self.between(0, len(self))

    def between(self, start: int, stop: int) -> Iterator[Row]:
        """The rows from `start` up to `stop`. Like iterating over all rows, it bypasses the cache."""
        while start < stop:
            group = self._group(*self._group_key(start))
            yield from map(group.row, range(start, min(stop, group.first + group.rows)))
            start = group.first + group.rows

    def verify(self) -> None:
        """Raise unless the whole index matches its checksums. Ordinary reads check a file when they first need it."""
        for part in range(len(self._manifest.index)):
            self._layout(part)

    def tables(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """The index in row order, a row group at a time."""
        for part, group in self._group_keys():
            yield self._read(part, group, columns)

    def with_id(self, id: str) -> Iterator[Row]:
        return (row for row in self._candidates("id", id) if row.id == id)

    def with_prompt(self, prompt: str) -> Iterator[Row]:
        """The rows that have this prompt among their variants."""
        return (row for row in self._candidates("prompts", prompt) if prompt in row.prompts)

    def _candidates(self, column: str, text: str) -> Iterator[Row]:
        if column not in self._hashes:
            self._hashes[column] = self._hash_column(column)
        hashes, rows = self._hashes[column]
        wanted = np.uint64(xxhash.xxh3_64_intdigest(text.encode(errors="replace")))
        found = rows[hashes.searchsorted(wanted, "left") : hashes.searchsorted(wanted, "right")]
        return (self[int(number)] for number in found)

    def _hash_column(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """Sorted hashes and their row numbers. They take 16 bytes per entry; a dict of strings would take hundreds."""
        hashes, rows, first = [np.empty(0, np.uint64)], [np.empty(0, np.int64)], 0
        for table in self.tables([column]):
            texts, owners = table[column].combine_chunks(), np.arange(table.num_rows)
            if pa.types.is_list(texts.type):
                texts, owners = texts.flatten(), np.from_dlpack(pc.list_parent_indices(texts))
            hashes.append(hash_texts(texts))
            rows.append(first + owners)
            first += table.num_rows
        joined = np.concatenate(hashes)
        order = joined.argsort(kind="stable")
        return joined[order], np.concatenate(rows)[order]

    def _group_key(self, number: int) -> tuple[int, int]:
        part = bisect.bisect_right(self._starts, number) - 1
        return part, bisect.bisect_right(self._layout(part)[1], number) - 1

    def _group_keys(self) -> Iterator[tuple[int, int]]:
        for part, table in enumerate(self._manifest.index):
            if table.rows:
                yield from ((part, group) for group in range(len(self._layout(part)[1]) - 1))

    def _layout(self, part: int) -> tuple[pq.FileMetaData, list[int]]:
        """The Parquet footer of one index file, and the store's row numbers at the boundaries of its row groups."""
        if part not in self._layouts:
            footer = checked_table(self._root, self._manifest.index[part]).metadata
            sizes = (footer.row_group(group).num_rows for group in range(footer.num_row_groups))
            self._layouts[part] = footer, list(itertools.accumulate(sizes, initial=self._starts[part]))
        return self._layouts[part]

    def _group(self, part: int, group: int) -> _Group:
        columns = [*_COLUMNS, *["kept"] * bool(self.kept), *[WEIGHTS.name] * self._manifest.has_weights]
        return _Group(self._read(part, group, columns), self._layout(part)[1][group], self.kept)

    def _read(self, part: int, group: int, columns: Sequence[str]) -> pa.Table:
        footer, remote = self._layout(part)[0], not self._root.is_local

        def read(file: pa.NativeFile) -> pa.Table:
            parquet = pq.ParquetFile(file, metadata=footer, pre_buffer=remote, page_checksum_verification=True)
            return parquet.read_row_group(group, columns, use_threads=False)

        return use_table(self._root, self._manifest.index[part], read)
