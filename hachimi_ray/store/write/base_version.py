"""The version of a store that a run builds on."""

import contextlib
import logging
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from hachimi_ray.errors import DamageError
from hachimi_ray.location import Location
from hachimi_ray.store.format1 import manifest_problem
from hachimi_ray.store.manifest import Manifest, TableFile, list_versions, manifest_file, read_manifest, salvage
from hachimi_ray.store.tables import read_table

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BaseVersion:
    version: int  # the highest, or 0 in a new store
    store_id: str
    image_ids: bool
    manifest: Manifest | None  # the newest that can be read
    damaged: bool = False  # if so, the run must commit, even if nothing has changed

    @property
    def is_unreadable(self) -> bool:
        """Whether the newest manifest can't be read, so that its run's options are unknown."""
        return self.version > (self.manifest.version if self.manifest else 0)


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


def unlisted_index(root: Location, columns: list[str]) -> Iterator[pa.Table]:
    """The intact index files that no readable manifest lists. They include those of a version that can't be read."""
    paths = {f"index/{file.base_name}" for file in (root / "index").list()}
    for version in list_versions(root):
        with contextlib.suppress(DamageError):
            paths -= set(read_manifest(root, version).table_paths)
    for path in sorted(paths):
        with contextlib.suppress(DamageError):
            yield read_table(root, TableFile(path, 0), columns)
