"""The stamp in each exported file, which names its store, its encoder and its content.

It is kept in the file format's comment or metadata field, so the files themselves show which are ours and which are up
to date. An interrupted export can therefore resume, and a file that the trainer has replaced is recognised as such.
"""

import contextlib
import re
import struct
import tarfile
import zipfile
from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa

from hachimi_ray.location import Location
from hachimi_ray.safetensors_header import Header, decode_header, header_size

ReadStamp = Callable[[pa.NativeFile], str | None]  # may raise on a file of another kind

_STAMP = re.compile(r"hachimi-ray:([0-9a-f]+):([0-9a-f]{32}):([0-9a-f]+):([0-9]+)")
_MOST_HEADER_BYTES = 8 << 20  # enough for the longest caption, which musubi-tuner keeps in the header
_ANOTHER_KIND = (ValueError, EOFError, struct.error, tarfile.TarError, zipfile.BadZipFile, pa.ArrowException)


class Stamp(NamedTuple):
    store: str  # the store's id
    digest: str  # a hash of everything that the content depends on
    encoder: str  # the encoder's identity
    depth: int  # the number of folders between the export's folder and the file

    def __str__(self) -> str:
        return f"hachimi-ray:{self.store}:{self.digest}:{self.encoder}:{self.depth}"


def stamp_of(file: Location, read_stamp: ReadStamp) -> Stamp | None:
    """Returns None for a file that hachimi did not write."""
    with contextlib.suppress(*_ANOTHER_KIND):
        if match := _STAMP.fullmatch(file.use(read_stamp) or ""):
            return Stamp(match[1], match[2], match[3], int(match[4]))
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
