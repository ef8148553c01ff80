"""Writes and removes files until a folder matches a plan."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass

from hachimi_ray.errors import HachimiError, InputError
from hachimi_ray.exports.changes import Changes, find_changes
from hachimi_ray.exports.plan import ExportPlan, Output, Stored, in_parallel
from hachimi_ray.exports.stamps import Stamp

ProgressCallback = Callable[[int, int], None]  # takes the bytes written so far, and the total


@dataclass(frozen=True)
class ExportResult:
    written: int
    unchanged: int
    removed: int
    bytes: int  # written


def carry_out(
    plan: ExportPlan, stored: Stored, *, overwrite: bool, keep_current: bool, progress: ProgressCallback | None = None
) -> ExportResult:
    """Writes missing and outdated files, and removes those of deleted rows. All checks precede the first change."""
    changes = find_changes(plan, stored, overwrite=overwrite, keep_current=keep_current)
    work, manifest = changes.write, stored.manifest
    _check_disk_space(stored, changes)
    stored.windows.verify(place for output in work for place in output.places)

    def write(output: Output) -> int:
        return _write(
            output, Stamp(manifest.store_id, output.digest, manifest.encoder.identity, plan.depth(output.file))
        )

    # Remove first: once the other legacy files are rewritten, a leftover one could no longer be recognised as ours.
    for file in [*changes.temporary, *changes.remove]:
        file.delete()
    done, total, written = 0, sum(map(stored.size, work)), 0
    for output, size in zip(work, in_parallel(write, work), strict=True):
        done, written = done + stored.size(output), written + size
        if progress:
            progress(done, total)
    return ExportResult(len(work), len(plan.outputs) - len(work), len(changes.remove), written)


def _check_disk_space(stored: Stored, changes: Changes) -> None:
    needs: dict[str, int] = {}
    for output in changes.write:
        if output.file.is_local:
            folder = os.path.dirname(output.file.path)
            needs[folder] = needs.get(folder, 0) + stored.size(output) - changes.sizes.get(output.file, 0)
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


def _write(output: Output, stamp: Stamp) -> int:
    """Returns the file's size."""
    try:
        with output.file.writing() as stream:
            output.write(stream, str(stamp))
            return stream.seek(0, os.SEEK_END)
    except OSError as error:
        raise HachimiError(f"Can't write {output.file}: {error}. Run the export again to resume it.") from None
