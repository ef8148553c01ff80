"""Decides whether a new version continues its store, or replaces its contents and so needs a new store id.

A copy of a store has the original's id. If it kept that id when filled with other data, its exports would replace
the original's without asking.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.checkpoint.memo import digest
from hachimi_ray.errors import DamageError
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import SourceRecord, TableFile
from hachimi_ray.store.tables import hash_texts, read_table
from hachimi_ray.store.write.base_version import BaseVersion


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
