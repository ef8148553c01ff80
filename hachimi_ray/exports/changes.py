"""Compares a plan with the existing files, to find which to write and which to remove."""

import logging
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from hachimi_ray.errors import InputError
from hachimi_ray.exports.ownership import find_ownership
from hachimi_ray.exports.plan import ExportPlan, Output, Stored, examples, in_parallel
from hachimi_ray.exports.stamps import stamp_of
from hachimi_ray.location import TEMPORARY_NAME, Location, is_utf8

log = logging.getLogger(__name__)


class Changes(NamedTuple):
    write: list[Output]
    remove: list[Location]
    temporary: list[Location]  # left by a killed export
    sizes: dict[Location, int]  # of the existing files


def find_changes(plan: ExportPlan, stored: Stored, *, overwrite: bool, keep_current: bool) -> Changes:
    """Raises if a file may not be replaced. With `keep_current`, files that are up to date are not written again."""
    planned = {output.file: output for output in plan.outputs}
    folders = {*plan.folders, *(file.parent for file in [*planned, *plan.reserved] if is_utf8(file.path))}
    sizes = {
        folder / info.base_name: info.size for folder in folders | set(_subfolders(plan)) for info in folder.list()
    }
    files = [file for file in sizes if file.name.endswith(plan.suffix)]
    found = zip(files, in_parallel(lambda file: stamp_of(file, plan.read_stamp), files), strict=True)
    # A subfolder without planned files may hold a separate export. Its stamps count their depth from that subfolder.
    stamps = {file: s for file, s in found if s and (file.parent in folders or s.depth == plan.depth(file))}
    ours, of_other_encoder, of_other_store = find_ownership(plan, stored, stamps)
    if mixed := [file for file in plan.reserved if file not in ours]:
        raise InputError(
            f"{len(mixed):,} image(s) that are not in the store have a cache from elsewhere, which the trainer would "
            f"use unchecked: {examples(mixed)}. Run `hachimi extract` again to add the images, or delete these caches."
        )

    conflicts = of_other_encoder | of_other_store
    if not overwrite:
        unstamped = [file for file in planned if file in sizes and file not in stamps]
        _refuse([file for file in unstamped if not planned[file].trainer_rewrites], "that hachimi did not write")
        _refuse(sorted(of_other_encoder, key=str), "that were exported from another encoder")
        _refuse(sorted(of_other_store, key=str), "that were exported from another store")

    def needs_writing(output: Output) -> bool:
        stamp = stamps.get(output.file)
        if stamp is None:
            return overwrite or output.file not in sizes
        return not keep_current or output.file in conflicts or stamp.is_legacy or stamp.digest != output.digest

    others = [file for file in stamps if file not in planned and plan.removes_old]
    if plan.has_our_values:
        # The file of an old caption is still correct for that caption, and another dataset may need it.
        remove = [f for f in others if f in conflicts or (overwrite and f in ours and stamps[f].is_legacy)]
        _warn_of_unchecked([file for file in set(others).difference(remove) if stamps[file].is_legacy])
    else:
        remove = [file for file in others if file in ours or file in conflicts]
        if strangers := [file for file in others if file not in ours and file not in conflicts]:
            log.warning(
                "The folder also holds files that were exported from another store. They were left as they are: %s.",
                examples(strangers),
            )
    temporary = [file for file in sizes if file.parent in folders and re.fullmatch(TEMPORARY_NAME, file.name)]
    return Changes(list(filter(needs_writing, plan.outputs)), remove, temporary, sizes)


def _subfolders(plan: ExportPlan) -> Iterator[Location]:
    """The subfolders that hold files of the format. The plan omits one whose last row has been removed."""
    for top in dict.fromkeys(plan.folders) if plan.nested else ():
        if top.is_local:
            # Unlike pyarrow, os.walk does not follow links, and it skips folders that it may not read.
            paths = [path for path, _, names in os.walk(top.path) if any(n.endswith(plan.suffix) for n in names)]
        else:
            paths = [info.path.rpartition("/")[0] for info in top.list(recursive=True)]
        below = {path.removeprefix(top.path).lstrip("/") for path in paths}
        yield from (top / path for path in below if path and is_utf8(path))


def _refuse(files: list[Location], which: str) -> None:
    if files:
        raise InputError(
            f"{len(files):,} file(s) {which} are in the way: {examples(files)}. Nothing was changed. "
            "Pass --overwrite to replace them, or choose another folder with --out."
        )


def _warn_of_unchecked(files: list[Location]) -> None:
    if files:
        log.warning(
            "An earlier release wrote %s file(s) in this cache for other captions, and they can't be checked: %s. "
            "Export the stores that hold those captions again, or delete the files.",
            f"{len(files):,}",
            examples(sorted(files, key=str)),
        )
