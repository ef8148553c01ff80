"""The plan that a format hands to `sync`, and what formats share to make one."""

import contextlib
import functools
import os
import posixpath
import re
import struct
import tarfile
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import pyarrow as pa

from hachimi_ray.errors import InputError
from hachimi_ray.exports.disk_dict import DiskDict
from hachimi_ray.exports.view import Output, StoreView
from hachimi_ray.location import Location
from hachimi_ray.safetensors_header import Header, decode_header, header_size
from hachimi_ray.store.read.rows import Row

# Takes an output's content, the stream, and the label to put in the file. It may run on another machine.
Write = Callable[[StoreView, Any, IO[bytes], str], None]
ReadLabel = Callable[[pa.NativeFile], str | None]  # may raise on a file of another kind

_LABEL = re.compile(r"hachimi-ray:([0-9a-f]+):([0-9a-f]{32}):([0-9a-f]+):([0-9]+)")
_MOST_HEADER_BYTES = 8 << 20  # enough for the longest caption, which musubi-tuner keeps in the header
_ANOTHER_KIND = (ValueError, EOFError, struct.error, tarfile.TarError, zipfile.BadZipFile, pa.ArrowException)


class Label(NamedTuple):
    """What each exported file says of itself, in its format's comment or metadata field.

    The files themselves therefore show which are ours and which are up to date. An interrupted export can resume, and a
    file that the trainer has replaced is recognised as such.
    """

    store: str  # the store's id
    digest: str  # a hash of everything that the content depends on
    encoder: str  # the encoder's identity
    depth: int  # the number of folders between the export's folder and the file

    def __str__(self) -> str:
        return f"hachimi-ray:{self.store}:{self.digest}:{self.encoder}:{self.depth}"


@dataclass
class ExportPlan:
    folders: list[Location]  # as the user named them
    outputs: DiskDict[Output]  # by file
    write: Write
    suffix: str  # of the format's files
    read_label: ReadLabel
    settings: str  # how the trainer must be set up to use them
    removes_old: bool = True  # whether the files of deleted rows are removed
    nested: bool = False  # whether files may be in subfolders
    loaded_as: str = ""  # a pattern of names that are loaded as one dataset, so that no other file may match it
    reserved: list[Location] = field(default_factory=list)  # unplanned files that the trainer would also read
    frees_reserved: str = ""  # what else keeps the trainer from reading those
    max_tokens: int | None = None  # at which captions are cut, where the format decides that itself
    # Set if stores of the same encoder may share the folder. Tells whether an existing file holds an output's values.
    has_our_values: Callable[[StoreView, Output], bool] | None = None

    def depth(self, file: Location) -> int:
        """The number of folders between the file and the export's folder."""
        depth, folder = 0, file.path.rpartition("/")[0]
        while folder and folder not in self._tops:
            depth, folder = depth + 1, folder.rpartition("/")[0]
        return depth

    @functools.cached_property
    def _tops(self) -> set[str]:
        return {folder.path for folder in self.folders}


def label_of(file: Location, read_label: ReadLabel) -> Label | None:
    """Returns None for a file that hachimi did not write."""
    with contextlib.suppress(*_ANOTHER_KIND):
        if match := _LABEL.fullmatch(file.use(read_label) or ""):
            return Label(match[1], match[2], match[3], int(match[4]))
    return None


def read_zip_comment(file: pa.NativeFile) -> str:
    with zipfile.ZipFile(file) as archive:
        return archive.comment.decode()


def read_safetensors_header(file: pa.NativeFile) -> Header:
    """The header, or an empty one unless this is a complete safetensors file."""
    start = file.read(4096)
    if len(start) < (size := header_size(start)) <= _MOST_HEADER_BYTES:
        start += file.read(size - len(start))
    with contextlib.suppress(ValueError):
        if (header := decode_header(start)).file_size == file.size():
            return header
    return Header({}, {}, 0)


class Tally:
    """Counts things for a message, and keeps the first three as examples."""

    def __init__(self, items: Iterable[object] = ()) -> None:
        self.first: list[object] = []
        self._count = 0
        for item in items:
            self.add(item)

    def add(self, item: object) -> None:
        self._count += 1
        if len(self.first) < 3:
            self.first.append(item)

    def __len__(self) -> int:
        return self._count

    def __str__(self) -> str:
        return ", ".join(map(str, self.first)) + (f" and {self._count - 3:,} more" if self._count > 3 else "")


def examples(items: Iterable[object]) -> str:
    return str(Tally(items))


def are_distinct(ids: Iterable[str]) -> bool:
    seen = DiskDict[bool]()
    return not any(seen.add(id, True) for id in ids)


def refuse_repeats(rows: Iterable[Row], advice: str = "Extract with an --id-column that is unique.") -> None:
    """Raises if two rows have the same id. `advice` is for two rows of the same source."""
    seen = DiskDict[tuple[int, int]]()
    for row in rows:
        if first := seen.add(row.id, (row.number, row.source)):
            if first[1] != row.source:
                advice = "Extract each source into a store of its own."
            raise InputError(
                f"Rows {first[0]} and {row.number} share the id {row.id!r}, and this format names its entries by id. "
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

    @functools.lru_cache(1024)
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
