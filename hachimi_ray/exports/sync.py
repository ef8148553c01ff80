"""Makes an export's folders match its plan. `find_changes` decides and refuses, and only `carry_out` changes files."""

import fnmatch
import functools
import itertools
import logging
import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hachimi_ray.errors import HachimiError, InputError, OverwriteError
from hachimi_ray.exports.disk_dict import DiskDict
from hachimi_ray.exports.plan import ExportPlan, Label, ReadLabel, Tally, Write, label_of
from hachimi_ray.exports.view import Output, StoreView
from hachimi_ray.location import TEMPORARY_NAME, Location, is_utf8
from hachimi_ray.workers import Workers, in_threads

log = logging.getLogger(__name__)


ProgressCallback = Callable[[int, int], None]  # takes the bytes written so far, and the total


class _Existing(NamedTuple):
    file: Location
    size: int
    label: Label | None  # None if hachimi did not write it


@dataclass(frozen=True)
class Changes:
    write: DiskDict[Output]
    remove: DiskDict[Location]
    temporary: list[Location]  # left by a killed export
    bytes: int  # to write, approximately


@dataclass(frozen=True)
class ExportResult:
    written: int
    unchanged: int
    removed: int
    bytes: int  # written
    family: str
    model: str


def find_changes(
    plan: ExportPlan, stored: StoreView, workers: Workers, *, overwrite: bool, keep_current: bool, adopt: bool = False
) -> Changes:
    """Raises if a file may not be replaced or can't be written.

    With `keep_current`, up-to-date files are kept. With `adopt`, a planned file that the trainer wrote is replaced.
    """
    existing, temporary = _find_existing(plan, workers)
    differing = _with_other_values(plan, stored, existing, workers)
    keep, remove, mixed = DiskDict[bool](), DiskDict[Location](), dict.fromkeys(plan.reserved)
    foreign, strays, strangers, conflicts = Tally(), Tally(), Tally(), {"encoder": Tally(), "store": Tally()}
    for file, _, label in existing.values():
        output = plan.outputs.get(file)
        if label is None:
            if output and output.trainer_rewrites and not overwrite:
                keep[file] = True
            elif output and not adopt:
                foreign.add(file)
            elif not output and fnmatch.fnmatchcase(file.name, plan.loaded_as):
                strays.add(file)
            continue
        if is_ours := _is_ours(stored, file, label):
            mixed.pop(file, None)
        is_shared, has_other_encoder = bool(plan.has_our_values), label.encoder != stored.manifest.encoder.identity
        in_the_way = file in differing if is_shared else not is_ours and bool(output or plan.loaded_as)
        if conflict := in_the_way or (has_other_encoder and (is_ours or is_shared)):
            conflicts["encoder" if has_other_encoder else "store"].add(file)
        if output:
            if keep_current and not conflict and label.digest == output.digest:
                keep[file] = True
        # In a shared cache, the file of an old caption is still correct, and another dataset may need it.
        elif plan.removes_old and (conflict or not is_shared):
            if conflict or is_ours:
                remove[file] = file
            else:
                strangers.add(file)

    _refuse_leftovers(stored, plan, Tally(mixed), strays)
    if not overwrite:
        _refuse(stored, foreign, "that hachimi did not write")
        for origin, files in conflicts.items():
            _refuse(stored, files, f"that were exported from another {origin}")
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
    _check_disk_space(stored, write.values(), existing)
    stored.verify(shards, workers)
    return Changes(write, remove, temporary, size)


def _is_ours(stored: StoreView, file: Location, label: Label) -> bool:
    """Whether it was exported from this store, possibly with an earlier encoder."""
    # A former id may still be that of the store that this one was copied from, so it counts only in our own folder.
    is_inside = str(file).startswith(f"{stored.root}/exports/")
    return label.store == stored.manifest.store_id or (is_inside and label.store in stored.manifest.former_ids)


def _with_other_values(
    plan: ExportPlan, stored: StoreView, existing: DiskDict[_Existing], workers: Workers
) -> DiskDict[bool]:
    """In a shared cache, the planned files that another store of the same encoder filled with other values."""
    unsure, differing = DiskDict[Output](), DiskDict[bool]()
    if not plan.has_our_values:
        return differing
    for file, _, label in existing.values():
        if label and label.encoder == stored.manifest.encoder.identity and not _is_ours(stored, file, label):
            output = plan.outputs.get(file)
            if output and output.digest != label.digest:
                unsure[file] = output
    stored.verify({shard for output in unsure.values() for shard in output.shards}, workers)
    compare = functools.partial(plan.has_our_values, stored)
    for output, is_same in workers(compare, unsure.values(), size=lambda output: output.size, folders=plan.folders):
        if not is_same:
            differing[output.file] = True
    return differing


def _refuse_leftovers(stored: StoreView, plan: ExportPlan, caches: Tally, strays: Tally) -> None:
    """These files would be read along with the export. They may be anyone's, so not even --overwrite removes them."""
    if caches:
        raise InputError(
            f"{len(caches):,} image(s) that are not in the store have a cache from elsewhere, which the trainer would "
            f"use unchecked: {caches}. {stored.repair()} once each image has a caption, or delete these caches."
            + plan.frees_reserved
        )
    if strays:
        raise InputError(
            f"{len(strays):,} file(s) that are not part of this export would be loaded with it: {strays}. "
            "Move or delete them, or choose another folder with --out."
        )


def _refuse(stored: StoreView, files: Tally, which: str) -> None:
    if files:
        raise OverwriteError(
            f"{len(files):,} file(s) {which} are in the way: {files}. Nothing was changed. "
            f"Pass --overwrite to replace them{stored.or_elsewhere}."
        )


def _check_disk_space(stored: StoreView, outputs: Iterator[Output], existing: DiskDict[_Existing]) -> None:
    needs, folders = Counter[int](), dict[int, str]()

    @functools.lru_cache(1024)
    def disk_of(folder: str) -> int:
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        if not os.path.isdir(folder) or not os.access(folder, os.W_OK | os.X_OK):
            raise InputError(f"{folder} is not a folder that can be written to. Make it one{stored.or_elsewhere}.")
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
                f"Make room{stored.or_elsewhere}."
            )


def _find_existing(plan: ExportPlan, workers: Workers) -> tuple[DiskDict[_Existing], list[Location]]:
    """Returns the files of the plan's format, and the temporary files that a killed export left."""
    folders, temporary, existing = _planned_folders(plan), [], DiskDict[_Existing]()

    def candidates() -> Iterator[tuple[Location, int]]:
        for folder, name, size in _listing(plan, folders):
            if name.endswith(plan.suffix):
                yield folder / name, size
            elif folder in folders:
                temporary.append(folder / name)

    read = functools.partial(_read_label, plan.read_label)
    for (file, size), label in workers(read, candidates(), folders=plan.folders):
        # A subfolder without planned files may hold a separate export. Its labels count their depth from there.
        if file.parent in folders or (label and label.depth == plan.depth(file)):
            existing[file] = _Existing(file, size, label)
    return existing, temporary


def _read_label(read_label: ReadLabel, candidate: tuple[Location, int]) -> Label | None:
    return label_of(candidate[0], read_label)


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


def carry_out(
    changes: Changes, plan: ExportPlan, stored: StoreView, workers: Workers, progress: ProgressCallback | None = None
) -> ExportResult:
    """Writes missing and outdated files, and removes those of deleted rows."""
    for _ in in_threads(Location.delete, itertools.chain(changes.temporary, changes.remove.values())):
        pass
    store, encoder = stored.manifest.store_id, stored.manifest.encoder.identity
    work = (
        (output, Label(store, output.digest, encoder, plan.depth(output.file))) for output in changes.write.values()
    )
    write = functools.partial(_write, plan.write, stored)
    done = written = 0
    for (output, _), size in workers(write, work, size=lambda item: item[0].size, folders=plan.folders):
        done, written = done + output.size, written + size
        if progress:
            progress(done, changes.bytes)
    count = len(changes.write)
    unchanged, model = len(plan.outputs) - count, stored.manifest.encoder.model
    return ExportResult(count, unchanged, len(changes.remove), written, stored.family, model)


def _write(write: Write, stored: StoreView, item: tuple[Output, Label]) -> int:
    """Returns the file's size."""
    output, label = item
    try:
        with output.file.writing() as stream:
            write(stored, output.content, stream, str(label))
            return stream.seek(0, os.SEEK_END)
    except OSError as error:
        raise HachimiError(f"Can't write {output.file}: {error}. Run the export again to resume it.") from None
