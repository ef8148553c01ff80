"""Copies the needed parts of a checkpoint or an adapter from object storage, once per node."""

import json
import logging
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock
from pyarrow import ArrowException
from pyarrow.fs import FileType

from hachimi_ray.cache import cache_dir
from hachimi_ray.checkpoint.formats.files import is_gguf, is_pickle, read_header
from hachimi_ray.checkpoint.formats.folder_layout import LEFT_OUT, files_to_fetch, loose_files_left_out
from hachimi_ray.checkpoint.formats.marks import BUNDLED_PREFIXES
from hachimi_ray.errors import CheckpointError
from hachimi_ray.hashing import digest
from hachimi_ray.location import Location
from hachimi_ray.safetensors_header import encode_header

logger = logging.getLogger(__name__)

_CHUNK = 64 << 20
_COPY_FORMAT = 4  # raise it when a copy must hold more, so that the cached ones are replaced
_LOOSE_ENCODER = re.compile(r"(^|\.)(shared|embed_tokens|token_embedding|token_embd)\.weight$")

Copier = Callable[[Location, int, BinaryIO], None]


def fetch_checkpoint(where: Location, *, tokenizers_only: bool) -> tuple[Path, tuple[str, ...]]:
    """A local folder or file that holds the encoders and tokenizers of `where`, and the loose files that it lacks."""
    with _explained(where):
        if where.info().type == FileType.File and not tokenizers_only:
            return _mirror(where, "encoders", {_file_name(where): where}, _copy_encoders) / _file_name(where), ()
        listed = [info.path.removeprefix(where.path + "/") for info in where.list(recursive=True)]
        if not listed:
            raise CheckpointError(f"{where} does not exist, or is an empty folder.")
        # Each key becomes a local path, so skip those that could lead outside the cache folder.
        listed = [path for path in listed if not {"", ".."} & set(path.split("/"))]
        files = {path: where / path for path in files_to_fetch(listed, tokenizers_only=tokenizers_only)}
        copy = _mirror(where, "tokenizers" if tokenizers_only else "folder", files, _copy_all)
        return copy, loose_files_left_out(listed)


def fetch_file(where: Location) -> Path:
    with _explained(where):
        if where.info().type != FileType.File:
            raise CheckpointError(f"{where} does not exist, or is not a file.")
        return _mirror(where, "file", {_file_name(where): where}, _copy_all) / _file_name(where)


def _file_name(where: Location) -> str:
    return where.name if where.name.strip(".") else "file"


@contextmanager
def _explained(where: Location) -> Iterator[None]:
    try:
        yield
    except (OSError, ArrowException) as error:
        raise CheckpointError(
            f"Can't fetch {where}: {error}. Check the URI, the credentials, and that the cache "
            "(HACHIMIMT_CACHE) is writable and has room."
        ) from error


def _mirror(where: Location, purpose: str, files: dict[str, Location], copy: Copier) -> Path:
    versions = {path: _version(file) for path, file in files.items()}
    home = cache_dir() / "objects" / digest([str(where), purpose])
    folder = home / digest([_COPY_FORMAT, versions])
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home.with_suffix(".lock")):
        if folder.exists():
            return folder
        logger.info("Fetching %s.", where)
        for earlier in home.iterdir():
            shutil.rmtree(earlier)
        partial = home / "partial"
        partial.mkdir()
        for path, file in files.items():
            (partial / path).parent.mkdir(parents=True, exist_ok=True)
            with (partial / path).open("wb") as out:
                copy(file, versions[path][0], out)
            if _version(file) != versions[path]:
                raise CheckpointError(f"{file} changed while it was fetched. Let its writer finish first.")
        partial.rename(folder)
    return folder


def _version(file: Location) -> tuple[int, str]:
    # Modification times have a resolution of one second. An ETag also distinguishes uploads within that second.
    size, tag = file.use(lambda opened: (opened.size(), opened.metadata().get("ETag")))
    return size, str(tag or file.info().mtime_ns)


def _read(file: Location, offset: int, length: int) -> bytes:
    return file.use(lambda opened: opened.read_at(length, offset)) if length else b""


def _copy_range(file: Location, start: int, stop: int, out: BinaryIO) -> None:
    for offset in range(start, stop, _CHUNK):
        out.write(_read(file, offset, min(_CHUNK, stop - offset)))


def _copy_all(file: Location, size: int, out: BinaryIO) -> None:
    _copy_range(file, 0, size, out)


def _copy_encoders(file: Location, size: int, out: BinaryIO) -> None:
    """Write a safetensors file that has only the encoders' tensors, and lists the others, which tell the family.

    A pickle can only be copied whole, and so can a GGUF file that holds an encoder.
    """
    if is_pickle(start := _read(file, 0, min(size, 64))):
        return _copy_all(file, size, out)
    header = read_header(file, size, lambda offset, length: _read(file, offset, length))
    is_bundle = any(key.startswith(BUNDLED_PREFIXES) for key in header.tensors)
    if is_gguf(start) if is_bundle else any(map(_LOOSE_ENCODER.search, header.tensors)):
        return _copy_all(file, size, out)
    in_file_order = sorted(header.tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes))
    kept = {key: entry for key, entry in in_file_order if key.startswith(BUNDLED_PREFIXES)}
    ranges: list[list[int]] = []
    for entry in kept.values():
        first, stop = entry.offset, entry.offset + entry.nbytes
        if ranges and ranges[-1][1] == first:
            ranges[-1][1] = stop
        else:
            ranges.append([first, stop])
    left_out = {key: entry.shape for key, entry in header.tensors.items() if key not in kept}
    out.write(encode_header(kept, (header.metadata if kept else {}) | {LEFT_OUT: json.dumps(left_out)}))
    for first, stop in ranges:
        _copy_range(file, first, stop, out)
