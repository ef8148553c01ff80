"""Copies the needed parts of a checkpoint or an adapter from object storage, once per node."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from pyarrow import ArrowException
from pyarrow.fs import FileType

from hachimi_ray.checkpoint.fetch.copies import copy_encoders, copy_range, divisible_header, mirrored
from hachimi_ray.checkpoint.formats.folder_layout import files_to_fetch, loose_files_left_out
from hachimi_ray.errors import CheckpointError
from hachimi_ray.location import Location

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

    def fill(folder: Path) -> None:
        for path, file in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            with (folder / path).open("wb") as out:
                copy(file, versions[path][0], out)
            if _version(file) != versions[path]:
                raise CheckpointError(f"{file} changed while it was fetched. Let its writer finish first.")

    return mirrored(str(where), purpose, versions, fill)


def _version(file: Location) -> tuple[int, str]:
    # Modification times have a resolution of one second. An ETag also distinguishes uploads within that second.
    size, tag = file.use(lambda opened: (opened.size(), opened.metadata().get("ETag")))
    return size, str(tag or file.info().mtime_ns)


def _read(file: Location, offset: int, length: int) -> bytes:
    return file.use(lambda opened: opened.read_at(length, offset)) if length else b""


def _copy_all(file: Location, size: int, out: BinaryIO) -> None:
    copy_range(partial(_read, file), 0, size, out)


def _copy_encoders(file: Location, size: int, out: BinaryIO) -> None:
    if header := divisible_header(str(file), size, partial(_read, file)):
        copy_encoders(header, partial(_read, file), out)
    else:
        _copy_all(file, size, out)
