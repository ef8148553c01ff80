"""Brings a folder in line with a plan.

Each file carries a stamp, in a field that its format keeps for notes: the store that it came from and
a digest of its content. So the files alone tell which are ours and which are current. An interrupted
export resumes, and a file that the trainer has since replaced is known for the trainer's.
"""

import contextlib
import itertools
import logging
import os
import re
import shutil
import struct
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import pyarrow as pa
import xxhash

from hachimi_ray.errors import HachimiError, InputError
from hachimi_ray.exports.plan import Output, Plan, examples
from hachimi_ray.location import TEMPORARY_NAME, Location

log = logging.getLogger(__name__)

T = TypeVar("T")
U = TypeVar("U")
Progress = Callable[[int, int], None]  # bytes done, bytes in all

THREADS = 8
_STAMP = re.compile(r"hachimi-ray:([0-9a-f]{16}):([0-9a-f]{32})")
_ANOTHER_KIND = (ValueError, EOFError, struct.error, tarfile.TarError, zipfile.BadZipFile, pa.ArrowException)


class Stamp(NamedTuple):
    store: str
    digest: str


@dataclass(frozen=True)
class Outcome:
    written: int
    unchanged: int
    removed: int
    bytes: int  # written


def store_tag(root: Location) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(os.path.realpath(root.path) if root.is_local else str(root)))


def stamp_of(file: Location, read_stamp: Callable[[pa.NativeFile], str | None]) -> Stamp | None:
    """None for a file that we did not write."""
    with contextlib.suppress(*_ANOTHER_KIND):
        if match := _STAMP.fullmatch(file.use(read_stamp) or ""):
            return Stamp(*match.groups())
    return None


def read_zip_comment(file: pa.NativeFile) -> str:
    with zipfile.ZipFile(file) as archive:
        return archive.comment.decode()


def in_parallel(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Like `map`, with a bounded queue: a million rows never become a million futures."""
    pool, items = ThreadPoolExecutor(THREADS), iter(items)
    try:
        while chunk := list(itertools.islice(items, 128 * THREADS)):
            yield from pool.map(function, chunk)
    finally:
        pool.shutdown(cancel_futures=True)


def carry_out(plan: Plan, root: Location, *, overwrite: bool, progress: Progress | None = None) -> Outcome:
    """Write what is absent or out of date, and remove what has gone. Every refusal comes before the first change."""
    tag, planned = store_tag(root), {output.file for output in plan.outputs}
    folders = plan.swept | {file.parent for file in planned}
    present = {folder / info.base_name: info.size for folder in folders for info in folder.list()}
    others = [f for f in present if f not in planned and f.name.endswith(plan.suffix) and f.parent in plan.swept]
    known = [*planned & present.keys(), *others]
    stamps = dict(zip(known, in_parallel(lambda file: stamp_of(file, plan.read_stamp), known), strict=True))

    work, foreign = [], []
    for output in plan.outputs:
        stamp = stamps.get(output.file)
        if stamp is None and output.file in present and not overwrite:
            if not output.contested:
                foreign.append(output.file)
        elif stamp is None or stamp.digest != output.digest:
            work.append(output)
    if foreign:
        raise InputError(
            f"{len(foreign):,} file(s) that hachimi did not write are in the way: {examples(foreign)}. "
            "Nothing was changed. Pass --overwrite to replace them."
        )
    _check_room(work, present)

    for file in present:
        if re.fullmatch(TEMPORARY_NAME, file.name):
            file.delete()
    done, total, written = 0, sum(output.size for output in work), 0
    for output, size in zip(work, in_parallel(lambda output: _write(output, tag), work), strict=True):
        done, written = done + output.size, written + size
        if progress:
            progress(done, total)

    origins = {file: stamp.store for file in others if (stamp := stamps[file])}
    gone = [file for file, origin in origins.items() if origin == tag]
    for file in gone:
        file.delete()
    if strangers := [file for file, origin in origins.items() if origin != tag]:
        log.warning("Exports of another store lie beside this one, and were left: %s.", examples(strangers))
    return Outcome(len(work), len(plan.outputs) - len(work), len(gone), written)


def _check_room(work: list[Output], present: dict[Location, int]) -> None:
    needs: dict[str, int] = {}
    for output in work:
        if output.file.is_local:
            folder = os.path.dirname(output.file.path)
            needs[folder] = needs.get(folder, 0) + output.size - present.get(output.file, 0)
    disks: dict[int, int] = {}
    for folder, need in needs.items():
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        if not os.path.isdir(folder) or not os.access(folder, os.W_OK | os.X_OK):
            raise InputError(f"{folder} is not a folder that can be written to. Choose another with --out.")
        disk, free = os.stat(folder).st_dev, shutil.disk_usage(folder).free
        disks[disk] = disks.get(disk, 0) + need
        if disks[disk] > free:
            raise InputError(
                f"The export needs {sum(needs.values()) / 1e9:,.2f} GB, and {folder} has {free / 1e9:,.2f} GB free. "
                "Make room, or choose another disk with --out."
            )


def _write(output: Output, tag: str) -> int:
    """Returns the file's size."""
    try:
        with output.file.writing() as stream:
            output.write(stream, f"hachimi-ray:{tag}:{output.digest}")
            return stream.seek(0, os.SEEK_END)
    except OSError as error:
        raise HachimiError(f"Can't write {output.file}: {error}. Run the export again to go on from here.") from None
