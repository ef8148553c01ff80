"""Compares a plan with the files that are there: what to write, what to remove, and what is not ours to replace."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from hachimi_ray.errors import HachimiError, InputError
from hachimi_ray.exports.plan import ExportPlan, Output, Stored, examples, in_parallel
from hachimi_ray.exports.stamps import Stamp, path_hash, stamp_of
from hachimi_ray.location import TEMPORARY_NAME, Location, is_utf8
from hachimi_ray.store.manifest import list_versions

log = logging.getLogger(__name__)

Stamps = dict[Location, Stamp]


class Changes(NamedTuple):
    write: list[Output]
    remove: list[Location]
    temporary: list[Location]  # left by a killed export
    sizes: dict[Location, int]  # of the files that are there


def find_changes(plan: ExportPlan, stored: Stored, *, overwrite: bool, keep_current: bool) -> Changes:
    planned = {output.file: output for output in plan.outputs}
    folders = {*plan.folders, *(file.parent for file in [*planned, *plan.reserved] if is_utf8(file.path))}
    sizes = {
        folder / info.base_name: info.size for folder in folders | set(_subfolders(plan)) for info in folder.list()
    }
    files = [file for file in sizes if file.name.endswith(plan.suffix)]
    found = zip(files, in_parallel(lambda file: stamp_of(file, plan.read_stamp), files), strict=True)
    # Any other subfolder may hold an export of its own, whose stamps count their depth from there.
    stamps = {file: s for file, s in found if s and (file.parent in folders or s.depth == plan.depth(file))}
    names = _names_of_store(plan, stored, stamps)
    ours = {file for file, stamp in stamps.items() if stamp.store in names}
    if mixed := [file for file in plan.reserved if file not in ours]:
        raise InputError(
            f"{len(mixed):,} image(s) that are not in the store have a cache that the trainer would mix with ours, "
            f"unchecked: {examples(mixed)}. Run `hachimi extract` again to add the images, or delete these caches."
        )

    if plan.has_our_values:
        rivals, owner = _of_other_encoders(plan, stored, stamps, ours), "another encoder"
    else:
        rivals, owner = {f for f in stamps.keys() - ours if f in planned or plan.exclusive}, "another store"
    if not overwrite:
        unstamped = [file for file in planned if file in sizes and file not in stamps]
        _refuse([file for file in unstamped if not planned[file].contested], "that hachimi did not write")
        _refuse([file for file in stamps if file in rivals], f"that were exported from {owner}")

    def is_due(output: Output) -> bool:
        stamp = stamps.get(output.file)
        if stamp is None:
            return overwrite or output.file not in sizes
        return not keep_current or output.file in rivals or stamp.is_legacy or stamp.digest != output.digest

    others = [file for file in stamps if file not in planned and plan.swept]
    if plan.has_our_values:
        # An old caption's file is still right for that caption, and another dataset may ask for it.
        remove = [f for f in others if f in rivals or (overwrite and f in ours and stamps[f].is_legacy)]
        _warn_of_unchecked([file for file in set(others).difference(remove) if stamps[file].is_legacy])
    else:
        remove = [file for file in others if file in ours or file in rivals]
        if strangers := [file for file in others if file not in ours and file not in rivals]:
            log.warning("Exports of another store lie beside this one, and were left: %s.", examples(strangers))
    temporary = [file for file in sizes if file.parent in folders and re.fullmatch(TEMPORARY_NAME, file.name)]
    return Changes(list(filter(is_due, plan.outputs)), remove, temporary, sizes)


def _subfolders(plan: ExportPlan) -> Iterator[Location]:
    """Those that hold files of the format: the last row of a folder may have gone since the last export."""
    for top in dict.fromkeys(plan.folders) if plan.nested else ():
        if top.is_local:
            # Unlike pyarrow, os.walk follows no link and passes over what it may not read.
            paths = [path for path, _, names in os.walk(top.path) if any(n.endswith(plan.suffix) for n in names)]
        else:
            paths = [info.path.rpartition("/")[0] for info in top.list(recursive=True)]
        below = {path.removeprefix(top.path).lstrip("/") for path in paths}
        yield from (top / path for path in below if path and is_utf8(path))


def _names_of_store(plan: ExportPlan, stored: Stored, stamps: Stamps) -> set[str]:
    """The values of `Stamp.store` that mean this store.

    A legacy stamp holds a hash of the path that the store had then. After a rename, that hash is learnt from
    any file that lies inside the store, or whose digest names the store's own shards.
    """
    names = {stored.manifest.store_id, path_hash(stored.root)}
    legacy = {file: stamp for file, stamp in stamps.items() if stamp.is_legacy}
    if all(stamp.store in names for stamp in legacy.values()):
        return names
    digests = {output.digest for output in plan.outputs}
    for version in list_versions(stored.root):
        for max_tokens in (None, 75, 150, 225):
            with contextlib.suppress(HachimiError):  # a version that is damaged, or that allowed no such export
                digests.update(plan.digests(Stored(stored.root, version), max_tokens))
    inside = f"{stored.root}/exports/"
    return names | {s.store for file, s in legacy.items() if s.digest in digests or str(file).startswith(inside)}


def _of_other_encoders(plan: ExportPlan, stored: Stored, stamps: Stamps, ours: set[Location]) -> set[Location]:
    """A legacy stamp names no encoder, so another store's are judged by a file that this store would write too."""
    assert plan.has_our_values
    legacy = {file: stamp for file, stamp in stamps.items() if stamp.is_legacy and file not in ours}
    samples = {legacy[output.file].store: output for output in plan.outputs if output.file in legacy}
    stored.windows.verify(place for output in samples.values() for place in output.places)
    differing = {store for store, output in samples.items() if not plan.has_our_values(output)}
    identity = stored.manifest.encoder.identity
    return {f for f, s in stamps.items() if (s.store in differing if s.is_legacy else s.encoder != identity)}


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
