"""The temporary files that one step of a run passes to the next, and their schemas.

They are Arrow files inside the store, so every node can read them and they survive the loss of a node. Work is
divided in two ways: rows into *parts* (consecutive rows of one input), and window keys into *buckets* (by their
leading bits). `shuffle` regroups rows from one to the other. A file may hold several *pieces*, which are Arrow
streams that can be read separately.
"""

import contextlib
import functools
import itertools
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hachimi_ray.cluster.tasks import Mapper
from hachimi_ray.location import Location
from hachimi_ray.store.tables import INDEX, KEY, KEYS, PLACE, SKIPPED, bucket_of
from hachimi_ray.store.unfinished import SCRATCH

BUCKET_KEYS = 2_000_000  # as many as one task can hold
_MOST_RANGES = 32


@dataclass(frozen=True)
class FileKind:
    prefix: str  # of the files' names
    columns: Mapping[str, pa.DataType | None]  # None is a binary column whose fixed width depends on the model
    optional: tuple[str, ...] = ()  # columns of any type, which a file may lack

    def conform(self, table: pa.Table) -> pa.RecordBatch:
        """Select and cast the declared columns. Raises if one is missing or can't be cast."""
        arrays = {name: table[name].combine_chunks() for name in self.columns}
        types = {name: kind or pa.binary(arrays[name].type.byte_width) for name, kind in self.columns.items()}
        others = {name: table[name].combine_chunks() for name in self.optional if name in table.column_names}
        return pa.record_batch({name: array.cast(types[name]) for name, array in arrays.items()} | others)


def _columns(schema: pa.Schema | pa.StructType, *names: str) -> dict[str, pa.DataType]:
    return {name: schema.field(name).type for name in names or schema.names}


# The read step writes these for each part.
PART_ROWS = FileKind("rows", _columns(INDEX, "id", "source_row", "prompts", "prompts_2"), ("kept",))
BAD_RECORDS = FileKind("skipped", _columns(SKIPPED, "source_row", "id", "error"))

# The tokenize step writes these for each part.
# One row per prompt variant: its number of windows and of tokens, and the character at which it is truncated, or -1.
LENGTHS = FileKind("lengths", {"windows": pa.int32(), "tokens": pa.int32(), "cut": pa.int32()})
# One row per window, in order, with the int32 token ids of all encoders.
WINDOWS = FileKind("windows", {"key": KEY, "ids": None})
# In a dialect with weights, one row per window: the weights of its ids, or an empty list if all are 1.
WINDOW_WEIGHTS = FileKind("weights", {"weights": pa.list_(pa.float32())})

# These are shuffled. Their column `to` is the bucket or the part that a row is for.
_TO = {"to": pa.int32()}
# From each part: the keys of WINDOWS, with their row numbers in it.
WANTED_KEYS = FileKind("keys", {"key": KEY, "part": pa.int32(), "position": pa.int32(), **_TO})
# From each group of shards that no manifest lists yet: their keys.
UNLISTED_KEYS = FileKind("unlisted", _columns(KEYS) | _TO)
# From each part that --append keeps from a format 1 store: its new keys with their old places.
EXPECTED_KEYS = FileKind("expected", {"key": KEY, **_columns(PLACE), **_TO})
# From each bucket: where each wanted key is stored (null if it is not), and whether this is its first occurrence.
PLACES = FileKind("places", {**_columns(PLACE), "first": pa.bool_(), "position": pa.int32(), **_TO})


class Piece(NamedTuple):
    name: str | int  # of its file
    offset: int
    size: int
    rows: int


@dataclass(frozen=True)
class Scratch:
    folder: Location

    @property
    def marker(self) -> Location:
        """A file that exists from the start of the run. A node that can't see it does not share the store."""
        return self.folder / "marker"

    def put(self, kind: FileKind, name: str | int, tables: Sequence[pa.Table]) -> list[Piece]:
        sink, pieces = pa.BufferOutputStream(), []
        for batch in map(kind.conform, tables):
            start = sink.tell()
            with pa.ipc.new_stream(sink, batch.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
                writer.write_batch(batch)
            pieces.append(Piece(name, start, sink.tell() - start, len(batch)))
        self._file(kind, name).write(sink.getvalue(), durable=False)
        return pieces

    def get(self, kind: FileKind, name: str | int) -> pa.Table:
        """Read a file that has one piece."""
        return pa.ipc.open_stream(self._file(kind, name).use(lambda file: file.read_buffer())).read_all()

    def gather(self, kind: FileKind, pieces: Sequence[Piece]) -> pa.Table:
        """Read and join pieces. On object storage the requests run concurrently."""

        def read(piece: Piece) -> pa.Table:
            def bytes_of(file: pa.NativeFile) -> pa.Buffer:
                file.seek(piece.offset)
                return file.read_buffer(piece.size)

            return pa.ipc.open_stream(self._file(kind, piece.name).use(bytes_of)).read_all()

        with ThreadPoolExecutor(32) as threads:
            tables = list((map if self.folder.is_local else threads.map)(read, pieces))
        return pa.concat_tables(tables or [pa.schema(kind.columns).empty_table()])

    def _file(self, kind: FileKind, name: str | int) -> Location:
        return self.folder / f"{kind.prefix}-{name}"


@contextlib.contextmanager
def open_scratch(root: Location) -> Iterator[Scratch]:
    """The caller must hold the store's lock, because this deletes the files of earlier runs."""
    (root / SCRATCH).delete_folder()
    scratch = Scratch(root / SCRATCH / uuid.uuid4().hex)
    try:
        scratch.marker.write(b"", durable=False)
        yield scratch
    finally:
        with contextlib.suppress(OSError):  # the next run clears it
            scratch.folder.delete_folder()
            if not (root / SCRATCH).list(recursive=True):  # a run that took over the lease has files here
                (root / SCRATCH).delete_folder()


def bucket_count(keys: int) -> int:
    """A power of two, so that the buckets of one run nest inside those of another."""
    return 1 << (max(keys - 1, 0) // BUCKET_KEYS).bit_length()


def to_buckets(table: pa.Table, buckets: int) -> pa.Table:
    return table.append_column("to", pa.array(bucket_of(table["key"], buckets)))


def fixed_width(values: np.ndarray) -> pa.Array:
    """Convert each row of an array to one binary value."""
    width = values.itemsize * int(np.prod(values.shape[1:]))
    return pa.Array.from_buffers(pa.binary(width), len(values), [None, pa.py_buffer(np.ascontiguousarray(values))])


def as_numpy(column: pa.ChunkedArray, dtype: type = np.uint8) -> np.ndarray:
    """The reverse of `fixed_width`. The result is [rows, values per row]."""
    array, width = column.combine_chunks(), column.type.byte_width
    data = np.frombuffer(array.buffers()[1] or b"", np.uint8, len(array) * width, array.offset * width)
    return data.reshape(len(array), width).view(dtype)


class _Task(NamedTuple):
    name: str
    pieces: list[Piece]
    bounds: tuple[int, ...]  # of the ranges of destinations that it splits its rows into


def shuffle(mapper: Mapper, scratch: Scratch, kind: FileKind, pieces: Sequence[Piece], count: int) -> list[list[Piece]]:
    """For each destination from 0 to `count`, the pieces with the rows whose column `to` names it, in their order.

    If each bucket read its rows from each part, the number of reads would grow with the square of the input. Instead,
    tasks merge small pieces and split them into ranges of destinations, until each range is one destination.
    """
    ranges = {(0, count): list(pieces)}
    for turn in itertools.count():
        tasks: list[_Task] = []
        for first, end in [(first, end) for first, end in ranges if end - first > 1]:
            runs = list(_task_sized(ranges.pop((first, end))))
            # As many ranges as tasks, so that one task can finish each range in the next turn.
            ways = end - first if len(runs) <= 2 else min(end - first, len(runs), _MOST_RANGES)
            bounds = tuple(first + (end - first) * way // ways for way in range(ways + 1))
            tasks += [_Task(f"shuffled-{turn}-{first}-{number}", run, bounds) for number, run in enumerate(runs)]
        if not tasks:
            break
        for task, written in zip(tasks, mapper(functools.partial(_split, scratch, kind), tasks), strict=True):
            for destinations, piece in zip(itertools.pairwise(task.bounds), written, strict=True):
                if piece.rows:
                    ranges.setdefault(destinations, []).append(piece)
    return [ranges.get((destination, destination + 1), []) for destination in range(count)]


def _task_sized(pieces: list[Piece]) -> Iterator[list[Piece]]:
    run, rows = list[Piece](), 0
    for piece in pieces:
        if run and rows + piece.rows > BUCKET_KEYS:
            yield run
            run, rows = [], 0
        run.append(piece)
        rows += piece.rows
    if run:
        yield run


def _split(scratch: Scratch, kind: FileKind, task: _Task) -> list[Piece]:
    table = scratch.gather(kind, task.pieces)
    ways = np.searchsorted(task.bounds, table["to"].to_numpy(), "right") - 1
    return scratch.put(kind, task.name, _divided(table, ways, len(task.bounds) - 1))


def _divided(table: pa.Table, numbers: np.ndarray, count: int) -> list[pa.Table]:
    ordered = table.take(np.argsort(numbers, kind="stable"))
    sizes = np.bincount(numbers, minlength=count)
    return [ordered.slice(end - size, size) for size, end in zip(sizes, sizes.cumsum(), strict=True)]
