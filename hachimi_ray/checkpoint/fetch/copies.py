"""A node's copies of remote files, and copying only the encoders out of a whole checkpoint."""

import json
import logging
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from hachimi_ray.cache import cache_dir
from hachimi_ray.checkpoint.formats.files import is_gguf, is_pickle, read_header
from hachimi_ray.checkpoint.formats.folder_layout import LEFT_OUT
from hachimi_ray.checkpoint.formats.marks import BUNDLED_PREFIXES
from hachimi_ray.hashing import digest
from hachimi_ray.safetensors_header import Header, encode_header

logger = logging.getLogger(__name__)

Read = Callable[[int, int], bytes]  # from an offset and a length

_CHUNK = 64 << 20
_COPY_FORMAT = 4  # raise it when a copy must hold more, so that the cached ones are replaced
_PARTIAL = "partial"
_LOOSE_ENCODER = re.compile(r"(^|\.)(shared|embed_tokens|token_embedding|token_embd)\.weight$")


def mirrored(name: str, purpose: str, version: object, fill: Callable[[Path], None]) -> Path:
    """A folder that `fill` writes once for each `version` of what `name` refers to. It replaces earlier versions."""
    home = _home(name, purpose)
    folder = home / digest([_COPY_FORMAT, version])
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home.with_suffix(".lock")):
        if not folder.exists():
            logger.info("Fetching %s.", name)
            for earlier in home.iterdir():
                shutil.rmtree(earlier)
            (home / _PARTIAL).mkdir()
            fill(home / _PARTIAL)
            (home / _PARTIAL).rename(folder)
    return folder


def last_mirrored(name: str, purpose: str) -> Path | None:
    return next((folder for folder in _home(name, purpose).glob("*") if folder.name != _PARTIAL), None)


def _home(name: str, purpose: str) -> Path:
    return cache_dir() / "objects" / digest([name, purpose])


def divisible_header(name: str, size: int, read: Read) -> Header | None:
    """The header of a file with a diffusion model, or None if the file is needed whole or can't be divided."""
    if is_pickle(start := read(0, min(size, 64))):
        return None
    header = read_header(name, size, read)
    if any(key.startswith(BUNDLED_PREFIXES) for key in header.tensors):
        return None if is_gguf(start) else header
    return None if any(map(_LOOSE_ENCODER.search, header.tensors)) else header


def copy_encoders(header: Header, read: Read, out: BinaryIO) -> None:
    """Write a safetensors file that has only the encoders' tensors, and lists the others, which tell the family."""
    in_file_order = sorted(header.tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes))
    kept = {key: entry for key, entry in in_file_order if key.startswith(BUNDLED_PREFIXES)}
    ranges: list[list[int]] = []
    for entry in kept.values():
        start, stop = entry.offset, entry.offset + entry.nbytes
        if ranges and ranges[-1][1] == start:
            ranges[-1][1] = stop
        else:
            ranges.append([start, stop])
    left_out = {key: entry.shape for key, entry in header.tensors.items() if key not in kept}
    out.write(encode_header(kept, (header.metadata if kept else {}) | {LEFT_OUT: json.dumps(left_out)}))
    for start, stop in ranges:
        copy_range(read, start, stop, out)


def copy_range(read: Read, start: int, stop: int, out: BinaryIO) -> None:
    for offset in range(start, stop, _CHUNK):
        out.write(read(offset, min(_CHUNK, stop - offset)))
