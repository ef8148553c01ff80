"""The version that a run builds on, and whether the next one continues the store or replaces its contents.

Replacing them gives the store a new id. A copy of a store has the original's id, and if it kept that when filled with
other data, its exports would replace the original's without asking.
"""

import contextlib
import logging
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.errors import DamageError
from hachimi_ray.hashing import digest
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import (
    Manifest,
    SourceRecord,
    TableFile,
    list_versions,
    manifest_file,
    read_manifest,
    salvage,
)
from hachimi_ray.store.tables import hash_texts, read_table
from hachimi_ray.store.verify import manifest_problem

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


def next_ids(
    root: Location, base: BaseVersion, sources: list[SourceRecord], rows: Iterable[pa.Table], *, same_inputs: bool
) -> tuple[str, list[str]]:
    """Returns the `store_id` and `former_ids` of the version with these sources, and these ids and prompts.

    `same_inputs` says that the run names a path or pattern that the last run named, whatever that matches now.
    """
    if not (previous := base.manifest):
        return base.store_id, []
    shares_a_source = _names_and_digests(previous.sources) & _names_and_digests(sources)
    if same_inputs or shares_a_source or _share_a_row(root, previous.index, rows):
        return base.store_id, previous.former_ids
    # The id is not random, so that a run that repairs this version's manifest arrives at the same one.
    return digest([base.store_id, [source.name for source in sources]]), [*previous.former_ids, base.store_id]


def _names_and_digests(sources: list[SourceRecord]) -> set[str]:
    return {value for source in sources if source.rows for value in (source.name, source.digest)}


def _share_a_row(root: Location, old: list[TableFile], new: Iterable[pa.Table]) -> bool:
    try:
        known = np.concatenate([_row_hashes(read_table(root, table, ["id", "prompts"])) for table in old])
    except DamageError:  # when in doubt, let the next export ask for --overwrite
        return False
    known.sort()
    hashes = map(_row_hashes, new)
    return any((known.take(known.searchsorted(some), mode="clip") == some).any() for some in hashes)


def _row_hashes(rows: pa.Table) -> np.ndarray:
    """Hashes each row's first prompt and its id. Folders in the id are ignored, since they may have been renamed."""
    names = pc.replace_substring_regex(rows["id"], "^.*/", "")
    return hash_texts(pc.binary_join_element_wise(names, pc.list_element(rows["prompts"], 0), "\0").combine_chunks())
