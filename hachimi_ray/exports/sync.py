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
from hachimi_ray.exports.plan import ExportPlan, Tally
from hachimi_ray.exports.stamps import Stamp
from hachimi_ray.exports.view import Output, Stored
from hachimi_ray.location import Location
from hachimi_ray.workers import Workers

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
    differing = _with_other_values(plan, stored, existing, workers)
    keep, remove, mixed = DiskDict[bool](), DiskDict[Location](), dict.fromkeys(plan.reserved)
    foreign, strays, strangers, conflicts = Tally(), Tally(), Tally(), {"encoder": Tally(), "store": Tally()}
    for file, _, stamp in existing.values():
        output = plan.outputs.get(file)
        if stamp is None:
            if output and output.trainer_rewrites and not overwrite:
                keep[file] = True
            elif output and not adopt:
                foreign.add(file)
            elif not output and fnmatch.fnmatchcase(file.name, plan.loaded_as):
                strays.add(file)
            continue
        if is_ours := _is_ours(stored, file, stamp):
            mixed.pop(file, None)
        is_shared, has_other_encoder = bool(plan.has_our_values), stamp.encoder != stored.manifest.encoder.identity
        in_the_way = file in differing if is_shared else not is_ours and bool(output or plan.loaded_as)
        if conflict := in_the_way or (has_other_encoder and (is_ours or is_shared)):
            conflicts["encoder" if has_other_encoder else "store"].add(file)
        if output:
            if keep_current and not conflict and stamp.digest == output.digest:
                keep[file] = True
        # In a shared cache, the file of an old caption is still correct, and another dataset may need it.
        elif plan.removes_old and (conflict or not is_shared):
            if conflict or is_ours:
                remove[file] = file
            else:
                strangers.add(file)

    _refuse_leftovers(stored, Tally(mixed), strays)
    if not overwrite:
        _refuse(foreign, "that hachimi did not write")
        for origin, files in conflicts.items():
            _refuse(files, f"that were exported from another {origin}")
    if strangers:
        log.warning(
            "The folder also holds files that were exported from another store. They were left as they are: %s.",
            strangers,
        )
    write, shards, size = DiskDict[Output](), set[int](), 0
    for output in plan.outputs.values():
        if output.file not in keep:
            write[output.file] = output
            shards.update(output.shards)
            size += output.size
    _check_disk_space(write.values(), existing)
    stored.verify(shards, workers)
    return Changes(write, remove, temporary, size)


def _is_ours(stored: Stored, file: Location, stamp: Stamp) -> bool:
    """Whether it was exported from this store, possibly with an earlier encoder."""
    # A former id may still be that of the store that this one was copied from, so it counts only in our own folder.
    is_inside = str(file).startswith(f"{stored.root}/exports/")
    return stamp.store == stored.manifest.store_id or (is_inside and stamp.store in stored.manifest.former_ids)


def _with_other_values(
    plan: ExportPlan, stored: Stored, existing: DiskDict[Existing], workers: Workers
) -> DiskDict[bool]:
    """In a shared cache, the planned files that another store of the same encoder filled with other values."""
    unsure, differing = DiskDict[Output](), DiskDict[bool]()
    if not plan.has_our_values:
        return differing
    for file, _, stamp in existing.values():
        if stamp and stamp.encoder == stored.manifest.encoder.identity and not _is_ours(stored, file, stamp):
            output = plan.outputs.get(file)
            if output and output.digest != stamp.digest:
                unsure[file] = output
    stored.verify({shard for output in unsure.values() for shard in output.shards}, workers)
    compare = functools.partial(plan.has_our_values, stored)
    for output, is_same in workers(compare, unsure.values(), size=lambda output: output.size, folders=plan.folders):
        if not is_same:
            differing[output.file] = True
    return differing


def _refuse_leftovers(stored: Stored, caches: Tally, strays: Tally) -> None:
    """These files would be read along with the export. They may be anyone's, so not even --overwrite removes them."""
    if caches:
        raise InputError(
            f"{len(caches):,} image(s) that are not in the store have a cache from elsewhere, which the trainer would "
            f"use unchecked: {caches}. {stored.repair()} once each image has a caption, or delete these caches."
        )
    if strays:
        raise InputError(
            f"{len(strays):,} file(s) that are not part of this export would be loaded with it: {strays}. "
            "Move or delete them, or choose another folder with --out."
        )


def _refuse(files: Tally, which: str) -> None:
    if files:
        raise OverwriteError(
            f"{len(files):,} file(s) {which} are in the way: {files}. Nothing was changed. "
            "Pass --overwrite to replace them, or choose another folder with --out."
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
