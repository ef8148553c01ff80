"""Compares a plan with the existing files, to find which to write and which to remove. It changes nothing."""

import fnmatch
import functools
import logging
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from hachimi_ray.errors import InputError, OverwriteError
from hachimi_ray.exports.disk_dict import DiskDict
from hachimi_ray.exports.existing import Existing, find_existing
from hachimi_ray.exports.ownership import judge
from hachimi_ray.exports.plan import ExportPlan, Tally, examples
from hachimi_ray.exports.stored import Output, Stored
from hachimi_ray.exports.workers import Workers
from hachimi_ray.location import Location

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Changes:
    write: DiskDict[Output]
    remove: DiskDict[Location]
    temporary: list[Location]  # left by a killed export
    bytes: int  # to write, approximately


def find_changes(
    plan: ExportPlan, stored: Stored, workers: Workers, *, overwrite: bool, keep_current: bool, adopt: bool = False
) -> Changes:
    """Raises if a file may not be replaced or can't be written.

    With `keep_current`, up-to-date files are kept. With `adopt`, a planned file that the trainer wrote is replaced.
    """
    existing, temporary = find_existing(plan, workers)
    keep, remove, mixed = DiskDict[bool](), DiskDict[Location](), dict.fromkeys(plan.reserved)
    unstamped, strangers, unchecked, conflicts = Tally(), Tally(), Tally(), {"encoder": Tally(), "store": Tally()}
    strays = Tally()
    for file, stamp, output, is_ours, conflict in judge(plan, stored, existing, workers):
        if is_ours:
            mixed.pop(file, None)
        if conflict:
            conflicts[conflict].add(file)
        if output and not stamp:
            if output.trainer_rewrites and not overwrite:
                keep[file] = True
            elif not adopt:
                unstamped.add(file)
        elif output and stamp:
            if keep_current and not conflict and not stamp.is_legacy and stamp.digest == output.digest:
                keep[file] = True
        elif stamp and plan.removes_old:
            # In a shared cache, the file of an old caption is still correct, and another dataset may need it.
            if conflict or (is_ours and (not plan.has_our_values or (overwrite and stamp.is_legacy))):
                remove[file] = file
            elif not plan.has_our_values:
                strangers.add(file)
            elif stamp.is_legacy:
                unchecked.add(file)
        elif fnmatch.fnmatchcase(file.name, plan.loaded_as):
            strays.add(file)

    _refuse_mixed(stored, list(mixed))
    if strays:
        raise InputError(
            f"{len(strays):,} file(s) that are not part of this export would be loaded with it: {strays}. "
            "Move or delete them, or choose another folder with --out."
        )
    if not overwrite:
        _refuse(unstamped, "that hachimi did not write")
        for origin, files in conflicts.items():
            _refuse(files, f"that were exported from another {origin}")
    _warn_of_others(strangers, unchecked)
    write, shards, size = DiskDict[Output](), set[int](), 0
    for output in plan.outputs.values():
        if output.file not in keep:
            write[output.file] = output
            shards.update(output.shards)
            size += output.size
    _check_disk_space(write.values(), existing)
    stored.verify(shards, workers)
    return Changes(write, remove, temporary, size)


def _refuse_mixed(stored: Stored, files: list[Location]) -> None:
    if files:
        raise InputError(
            f"{len(files):,} image(s) that are not in the store have a cache from elsewhere, which the trainer would "
            f"use unchecked: {examples(files)}. {stored.repair()} once each image has a caption, or delete these "
            "caches."
        )


def _refuse(files: Tally, which: str) -> None:
    if files:
        raise OverwriteError(
            f"{len(files):,} file(s) {which} are in the way: {files}. Nothing was changed. "
            "Pass --overwrite to replace them, or choose another folder with --out."
        )


def _warn_of_others(strangers: Tally, unchecked: Tally) -> None:
    if strangers:
        log.warning(
            "The folder also holds files that were exported from another store. They were left as they are: %s.",
            strangers,
        )
    if unchecked:
        log.warning(
            "An earlier release wrote %s file(s) in this cache for other captions, and they can't be checked: %s. "
            "Export the stores that hold those captions again, or delete the files.",
            f"{len(unchecked):,}",
            unchecked,
        )


def _check_disk_space(outputs: Iterator[Output], existing: DiskDict[Existing]) -> None:
    needs, folders = Counter[int](), dict[int, str]()

    @functools.lru_cache(1024)
    def disk_of(folder: str) -> int:
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        if not os.path.isdir(folder) or not os.access(folder, os.W_OK | os.X_OK):
            raise InputError(f"{folder} is not a folder that can be written to. Choose another with --out.")
        folders.setdefault(disk := os.stat(folder).st_dev, folder)
        return disk

    for output in outputs:
        if output.file.is_local:
            old = existing.get(output.file)
            needs[disk_of(os.path.dirname(output.file.path))] += output.size - (old.size if old else 0)
    for disk, need in needs.items():
        if need > (free := shutil.disk_usage(folders[disk]).free):
            raise InputError(
                f"The export needs {need / 1e9:,.2f} GB, and {folders[disk]} has {free / 1e9:,.2f} GB free. "
                "Make room, or choose another disk with --out."
            )
