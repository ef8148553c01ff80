"""The second half of `hachimi update`: running a store's recorded exports again."""

import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

from hachimi_ray.batch.export import run_export
from hachimi_ray.errors import InputError
from hachimi_ray.exports.plan import ExportPlan
from hachimi_ray.exports.record import ExportRecord, recorded_exports
from hachimi_ray.exports.writer import ExportResult, ProgressCallback
from hachimi_ray.location import Location, locate
from hachimi_ray.store.manifest import list_versions

logger = logging.getLogger(__name__)


def exports_to_refresh(root: Location, store_id: str) -> Iterator[ExportRecord]:
    """The store's recorded exports, except for those that it should no longer write, which are reported.

    `store_id` is the one that the store had before the update.
    """
    records = recorded_exports(root)
    if not records:
        logger.info("No export is recorded. If an earlier release made one, run it again: that also records it.")
    for record in records:
        if reason := _reason_to_skip(root, store_id, record):
            logger.warning(
                f"The {record.format} export in {record.folder(root) or 'the folders of the images'} was not "
                f"refreshed, because {reason}. To refresh it, run `{record.command(root)}`. "
                f"To forget it, delete {record.file(root)}."
            )
        else:
            yield record


def _reason_to_skip(root: Location, store_id: str, record: ExportRecord) -> str | None:
    if not record.is_inside and record.store_id != store_id:
        return "it was made before all of the store's data was replaced"
    if not record.is_inside and _is_copy(root, record.store):
        return f"it was made from {record.store}, of which this store is a copy"
    try:
        if record.out is not None and not _folder(root, record).exists():
            return "that folder is gone"
    except (InputError, OSError) as error:
        return f"it can't be reached ({str(error).rstrip('.')})"
    return None


def _is_copy(root: Location, earlier_name: str) -> bool:
    """Whether there is still another store where this one was. If that can't be seen, there may be."""
    if earlier_name == str(root):
        return False
    if not (earlier := locate(earlier_name, [root])):
        return True
    is_link = earlier.is_local and root.is_local and os.path.realpath(earlier.path) == os.path.realpath(root.path)
    return not is_link and bool(list_versions(earlier))


def _folder(root: Location, record: ExportRecord) -> Location:
    name = record.folder(root) or ""
    if not (folder := locate(name, [root])) and record.has_settings and not record.is_inside:
        raise InputError("its URI had credentials or settings, which are never stored")
    return folder or Location(name)


def refresh_export(
    root: Location, record: ExportRecord, changes: Mapping[str, Any], progress: ProgressCallback | None = None
) -> tuple[ExportResult, ExportPlan]:
    """Of the `changes`, --overwrite applies to the export too, and --address if it ran on a cluster."""
    address = record.address
    if address and "address" in changes:
        address = None if changes["address"] == "local" else changes["address"]
    out, overwrite = None if record.out is None else _folder(root, record), bool(changes.get("overwrite"))
    return run_export(
        root, record.format, out, address=address, max_tokens=record.max_tokens, overwrite=overwrite, progress=progress
    )
