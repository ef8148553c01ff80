"""The version of a store that a run builds on."""

import contextlib
import logging
import uuid
from dataclasses import dataclass

from hachimi_ray.errors import DamageError
from hachimi_ray.location import Location
from hachimi_ray.store.format1 import manifest_problem
from hachimi_ray.store.manifest import Manifest, list_versions, manifest_file, read_manifest, salvage

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BaseVersion:
    version: int  # the highest, or 0 in a new store
    store_id: str
    image_ids: bool
    manifest: Manifest | None  # the newest that can be read
    damaged: bool = False  # if so, the run must commit, even if nothing has changed


def read_base_version(root: Location, *, repair: bool) -> BaseVersion:
    """Read the newest manifest. With `repair`, fall back to an earlier one if the newest is damaged."""
    versions = list_versions(root)
    if not versions:
        return BaseVersion(0, uuid.uuid4().hex, True, None)
    try:
        current = read_manifest(root, writing=True)
        return BaseVersion(
            current.version, current.store_id, current.image_ids, current, bool(manifest_problem(root, current))
        )
    except DamageError:
        if not repair:
            raise
    logger.warning(f"{manifest_file(root, versions[-1])} is damaged. This run will commit a new version to replace it.")
    earlier = None
    for version in reversed(versions[:-1]):
        with contextlib.suppress(DamageError):
            earlier = read_manifest(root, version, writing=True)
            break
    store_id, image_ids = salvage(root, versions[-1])
    if earlier:
        image_ids = earlier.image_ids
        if earlier.format_version > 1 or not store_id:  # format 1's id depends on the version
            store_id = earlier.store_id
    return BaseVersion(versions[-1], store_id or uuid.uuid4().hex, image_ids, earlier, damaged=True)
