"""Writes and removes files until a folder matches a plan."""

import functools
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass

from hachimi_ray.errors import HachimiError
from hachimi_ray.exports.plan import ExportPlan, Write
from hachimi_ray.exports.stamps import Stamp
from hachimi_ray.exports.sync import Changes
from hachimi_ray.exports.view import Output, Stored
from hachimi_ray.location import Location
from hachimi_ray.workers import Workers, in_threads

ProgressCallback = Callable[[int, int], None]  # takes the bytes written so far, and the total


@dataclass(frozen=True)
class ExportResult:
    written: int
    unchanged: int
    removed: int
    bytes: int  # written
    family: str
    model: str


def carry_out(
    changes: Changes, plan: ExportPlan, stored: Stored, workers: Workers, progress: ProgressCallback | None = None
) -> ExportResult:
    """Writes missing and outdated files, and removes those of deleted rows."""
    for _ in in_threads(Location.delete, itertools.chain(changes.temporary, changes.remove.values())):
        pass
    store, encoder = stored.manifest.store_id, stored.manifest.encoder.identity
    work = (
        (output, Stamp(store, output.digest, encoder, plan.depth(output.file))) for output in changes.write.values()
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


def _write(write: Write, stored: Stored, item: tuple[Output, Stamp]) -> int:
    """Returns the file's size."""
    output, stamp = item
    try:
        with output.file.writing() as stream:
            write(stored, output.content, stream, str(stamp))
            return stream.seek(0, os.SEEK_END)
    except OSError as error:
        raise HachimiError(f"Can't write {output.file}: {error}. Run the export again to resume it.") from None
