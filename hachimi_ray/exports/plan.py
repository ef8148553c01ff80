"""The store as an export format sees it, and the plan that the format hands to the writer."""

import bisect
import functools
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import IO, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import xxhash

from hachimi_ray.errors import InputError
from hachimi_ray.exports.stamps import ReadStamp
from hachimi_ray.families.family import POOLED, TEXT
from hachimi_ray.location import Location, is_uri, locate
from hachimi_ray.prompts.formats.registry import FORMATS
from hachimi_ray.store.manifest import read_manifest
from hachimi_ray.store.read.rows import Place, Row, RowReader
from hachimi_ray.store.read.windows import WindowReader
from hachimi_ray.store.shard import window_bytes
from hachimi_ray.store.tables import read_table
from hachimi_ray.text.clip import WINDOW_TOKENS

T = TypeVar("T")
U = TypeVar("U")

THREADS = 8
IN_MEMORY = ("list", "dataset")  # the kinds of source that can't be read again
TABLES = [kind for kind, format in FORMATS.items() if "id_column" in format.options]  # files with columns


class Output(NamedTuple):
    """One file that the export should contain."""

    file: Location
    digest: str  # a hash of everything that its content depends on
    places: list[Place]  # of the windows that it holds
    write: Callable[[IO[bytes], str], None]  # takes the stream, and the stamp to put in the file
    trainer_rewrites: bool = False  # the trainer writes this file too, and its version is left in place


@dataclass
class ExportPlan:
    folders: list[Location]  # as the user named them
    outputs: list[Output]
    suffix: str  # of the format's files
    read_stamp: ReadStamp
    settings: str  # how the trainer must be set up to use them
    # The digests of an export of another version or length. They identify files with legacy stamps after a rename.
    digests: Callable[["Stored", int | None], Iterable[str]]
    removes_old: bool = True  # whether the files of deleted rows are removed
    nested: bool = False  # whether files may be in subfolders
    exclusive: bool = False  # the folder is read as one dataset, so no other store's files may stay in it
    reserved: list[Location] = field(default_factory=list)  # unplanned files that the trainer would also read
    # Set if stores of the same encoder may share the folder. Tells whether an existing file holds an output's values.
    has_our_values: Callable[[Output], bool] | None = None

    def depth(self, file: Location) -> int:
        """The number of folders between the file and the export's folder."""
        depth, folder = 0, file.parent
        while folder not in self._tops and folder != folder.parent:
            depth, folder = depth + 1, folder.parent
        return depth

    @functools.cached_property
    def _tops(self) -> set[Location]:
        return set(self.folders)


class Stored:
    """One version of a store, opened without torch."""

    def __init__(self, root: Location, version: int | None = None, *, out: Location | None = None) -> None:
        self.root, self.manifest = root, read_manifest(root, version)
        self.rows, self.windows = RowReader(root, self.manifest), WindowReader(root, self.manifest)
        self.first_rows = [0, *itertools.accumulate(source.rows for source in self.manifest.sources)]
        self._index_starts = [0, *itertools.accumulate(table.rows for table in self.manifest.index)]
        self._given = [root, out] if out else [root]

    def source_batches(self, number: int, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Streams the index rows of source `number`."""
        row, end = self.first_rows[number : number + 2]
        while row < end:
            part = bisect.bisect_right(self._index_starts, row) - 1
            table = read_table(self.root, self.manifest.index[part], columns)
            yield from table.slice(row - self._index_starts[part], end - row).to_batches()
            row = self._index_starts[part + 1]

    @functools.cached_property
    def reachable_sources(self) -> dict[int, Location]:
        """By number, the sources that are still where they were read.

        A URI is recorded without its credentials and settings. Those of the store or of `out` are used if it is in the
        same bucket, and otherwise the environment's, unless the URI is known to need its own.
        """
        found, unreachable = {}, set()
        for number, source in enumerate(self.manifest.sources):
            bucket = tuple(source.name.split("/")[:3])
            if source.kind in IN_MEMORY or bucket in unreachable:
                continue
            try:
                location = locate(source.name, self._given) or (None if source.has_settings else Location(source.name))
                if location and location.exists():
                    found[number] = location
            except (OSError, InputError, pa.ArrowException):
                if is_uri(source.name):
                    unreachable.add(bucket)  # every further attempt would take as long to fail
        return found

    def places(self, row: Row, max_tokens: int | None, variant: int = 0) -> list[Place]:
        """The positions of a caption's windows. With `max_tokens`, they are cut or padded with the empty window."""
        places = row.places[variant]
        if max_tokens is None:
            return places
        count = max_tokens // WINDOW_TOKENS
        if len(places) < count and row.truncated[variant]:
            raise InputError(
                f"The store cut {row.id!r} off at {len(places) * WINDOW_TOKENS} tokens, so --max-tokens {max_tokens} "
                f"would train on half a caption. Run `hachimi extract` again with --max-windows {count}: "
                "only the missing windows will be encoded."
            )
        return places[:count] + [self.windows.empty] * (count - len(places))

    def read(self, places: Sequence[Place]) -> tuple[np.ndarray, np.ndarray]:
        """A caption's joined hidden states and its pooled vector."""
        outputs = self.windows.read(places)
        return outputs[TEXT], outputs[POOLED]

    def digest(self, places: Iterable[Place], *texts: str) -> str:
        named = [self.windows.content(place) for place in places]
        return xxhash.xxh3_128_hexdigest(ascii((named, texts)).encode())

    def row_digests(self, max_tokens: int | None) -> Iterator[str]:
        """The digests of the files, in a format that has one file per row."""
        return (self.digest(self.places(row, max_tokens)) for row in self.rows)

    def size(self, output: Output) -> int:
        """The approximate size of the file in bytes."""
        return len(output.places) * window_bytes(self.windows.layout, "fp16")

    def require_default_layer(self, trainer: str) -> None:
        if (layer := self.manifest.encoder.parts["layer"]) != -2:
            raise InputError(
                f"The store holds layer {layer}, but {trainer} always conditions SDXL on layer -2 and would not "
                "notice the difference. Extract another store without --layer."
            )


def refuse_repeats(rows: Iterable[Row], advice: str = "Extract with an --id-column that is unique.") -> None:
    """Raises if two rows have the same id. `advice` is for two rows of the same source."""
    first: dict[str, tuple[int, int]] = {}
    for row in rows:
        number, source = first.setdefault(row.id, (row.number, row.source))
        if number != row.number:
            if source != row.source:
                advice = "Extract each source into a store of its own."
            raise InputError(
                f"Rows {number} and {row.number} share the id {row.id!r}, and this format names its entries by id. "
                + advice
            )


def stays_inside(name: str) -> bool:
    """Whether this is a safe relative path on every system: it has no root, drive, `..` or control character."""
    plain = not re.search(r"[\x00-\x1f\x7f\\]|^[A-Za-z]:", name)
    return plain and all(part not in ("", ".", "..") for part in name.split("/"))


def is_too_long(name: str) -> bool:
    return any(len(part.encode()) > 255 for part in name.split("/"))


def inside(out: Location) -> Callable[[str], Location]:
    """Returns a function that joins a name to `out`, and refuses a name that would lead out of that folder."""

    @functools.cache
    def is_linked_away(folder: str) -> bool:
        top = os.path.realpath(out.path)
        return out.is_local and os.path.commonpath([top, os.path.realpath((out / folder).path)]) != top

    def join(name: str) -> Location:
        if not stays_inside(name) or is_linked_away(posixpath.dirname(name)):
            raise InputError(f"{name!r} would lead out of {out}. Extract with ids that are plain relative paths.")
        if is_too_long(name):
            raise InputError(f"{name[:60]!r}... is too long for a file name. Extract with a shorter --id-column.")
        return out / name

    return join


def in_parallel(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Like `map`, in threads. Items are submitted in chunks, so that a million rows do not create a million futures."""
    pool, items = ThreadPoolExecutor(THREADS), iter(items)
    try:
        while chunk := list(itertools.islice(items, 128 * THREADS)):
            yield from pool.map(function, chunk)
    finally:
        pool.shutdown(cancel_futures=True)


def examples(files: Sequence[object]) -> str:
    return ", ".join(map(str, files[:3])) + (f" and {len(files) - 3:,} more" if len(files) > 3 else "")
