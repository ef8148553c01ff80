"""Finds the files that are already in an export's folders, and reads their stamps."""

import functools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from hachimi_ray.exports.disk_dict import DiskDict
from hachimi_ray.exports.plan import ExportPlan
from hachimi_ray.exports.stamps import ReadStamp, Stamp, stamp_of
from hachimi_ray.location import TEMPORARY_NAME, Location, is_utf8
from hachimi_ray.workers import Workers


class Existing(NamedTuple):
    file: Location
    size: int
    stamp: Stamp | None  # None if hachimi did not write it


def find_existing(plan: ExportPlan, workers: Workers) -> tuple[DiskDict[Existing], list[Location]]:
    """Returns the files of the plan's format, and the temporary files that a killed export left."""
    folders, temporary, existing = _planned_folders(plan), [], DiskDict[Existing]()

    def candidates() -> Iterator[tuple[Location, int]]:
        for folder, name, size in _listing(plan, folders):
            if name.endswith(plan.suffix):
                yield folder / name, size
            elif folder in folders:
                temporary.append(folder / name)

    read = functools.partial(_read_stamp, plan.read_stamp)
    for (file, size), stamp in workers(read, candidates(), folders=plan.folders):
        # A subfolder without planned files may hold a separate export. Its stamps count their depth from there.
        if file.parent in folders or (stamp and stamp.depth == plan.depth(file)):
            existing[file] = Existing(file, size, stamp)
    return existing, temporary


def _read_stamp(read_stamp: ReadStamp, candidate: tuple[Location, int]) -> Stamp | None:
    return stamp_of(candidate[0], read_stamp)


def _planned_folders(plan: ExportPlan) -> DiskDict[Location]:
    folders, last = DiskDict[Location](), None
    for folder in (*plan.folders, *(file.parent for file in plan.reserved if is_utf8(file.path))):
        folders[folder] = folder
    for output in plan.outputs.values():
        if (path := output.file.path.rpartition("/")[0]) != last:
            last, folders[output.file.parent] = path, output.file.parent
    return folders


def _listing(plan: ExportPlan, folders: DiskDict[Location]) -> Iterator[tuple[Location, str, int]]:
    """The folder, name and size of each file that has the format's suffix or is temporary.

    A nested format's other subfolders are listed too, because the plan omits one whose last row has been removed.
    """
    wanted = re.compile(f"{re.escape(plan.suffix)}$|(^|/){TEMPORARY_NAME}$")

    def scan(folder: Location, *, is_planned: bool) -> Iterator[tuple[Location, str, int]]:
        try:
            entries = os.scandir(folder.path.encode())  # unlike pyarrow, it does not hold all names at once
        except (FileNotFoundError, NotADirectoryError):
            return
        except PermissionError:
            if is_planned:
                raise
            return
        with entries:
            for entry in entries:
                if not is_utf8(name := entry.name.decode(errors="surrogateescape")):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    if plan.nested and folder / name not in folders:
                        yield from scan(folder / name, is_planned=False)
                elif wanted.search(name) and entry.is_file():
                    yield folder, name, entry.stat().st_size

    for folder in folders.values():
        if folder.is_local:
            yield from scan(folder, is_planned=True)
    for top in dict.fromkeys(plan.folders):
        for info in () if top.is_local else top.list(recursive=plan.nested):
            if wanted.search(info.path):
                file = top / info.path.removeprefix(top.path).lstrip("/")
                yield file.parent, file.name, info.size
