"""The last step of a run: bringing the exports that were made from the store up to date."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

from hachimi_ray.batch.context import Run
from hachimi_ray.batch.export import run_export
from hachimi_ray.errors import HachimiError, OverwriteError
from hachimi_ray.exports.record import ExportRecord, export_records
from hachimi_ray.exports.writer import ProgressCallback

logger = logging.getLogger(__name__)

ExportProgress = Callable[[], contextlib.AbstractContextManager[ProgressCallback | None]]


@dataclass(frozen=True)
class Refreshed:
    """What a run did with one export. `due` is what a dry run finds."""

    format: str
    out: str | None  # None means beside the images
    status: Literal["refreshed", "due", "skipped", "forgotten", "failed"]
    written: int = 0  # files, as are the next two
    unchanged: int = 0
    removed: int = 0
    bytes: int = 0
    error: str | None = None  # why it failed, and what to do


def refresh_exports(
    run: Run, former_ids: list[str], explicit: Collection[str], progress: ExportProgress
) -> list[Refreshed]:
    """One that fails does not stop the others. The run's --overwrite applies to them too."""
    outcomes = []
    for file, record in export_records(run.root).items():
        if not record:
            format = file.name.removeprefix("export-").rpartition("-")[0]
            error = f"Its record is damaged. Delete {file}, and make that export again."
            outcomes.append(Refreshed(format, None, "failed", error=error))
            continue
        if record.address and "address" in explicit:
            record = dataclasses.replace(
                record, address=None if run.options.address == "local" else run.options.address
            )
        try:
            outcomes.append(_refresh(run, former_ids, record, progress))
        except (HachimiError, OSError) as failure:
            command = record.command(run.root, overwrite=isinstance(failure, OverwriteError))
            error = f"{failure}\nTo export it again, run `{command}`. To forget it, delete {file}."
            outcomes.append(Refreshed(record.format, record.folder(run.root), "failed", error=error))
    return outcomes


def _refresh(run: Run, former_ids: list[str], record: ExportRecord, progress: ExportProgress) -> Refreshed:
    root, file = run.root, record.file(run.root)
    format, out = record.format, record.folder(root)
    name = f"The {format} export in {out or 'the folders of the images'}"
    if record.store_id in former_ids:
        if run.options.dry_run:
            logger.warning(f"{name} would be forgotten, because the store would hold other data. Its files would stay.")
        else:
            logger.warning(f"{name} is no longer refreshed, because the store now holds other data. Its files stay.")
            file.delete()
        return Refreshed(format, out, "forgotten")
    if record.is_of_original(root):
        logger.warning(
            f"{name} was skipped, because it was made from {record.store}, of which this store is a copy. "
            f"To forget it, delete {file}."
        )
        return Refreshed(format, out, "skipped")
    if (folder := record.locate(root)) and not folder.exists():
        logger.warning(
            f"{name} was skipped, because that folder is gone. To export it again, run `{record.command(root)}`. "
            f"To forget it, delete {file}."
        )
        return Refreshed(format, out, "skipped")
    if run.options.dry_run:
        return Refreshed(format, out, "due")
    with progress() as on_progress:
        options = {"overwrite": run.options.overwrite, "progress": on_progress, "check_lock": run.check_lock}
        result, _ = run_export(root, format, folder, address=record.address, **options)
    return Refreshed(format, out, "refreshed", result.written, result.unchanged, result.removed, result.bytes)
