"""Checks of the rows that `--append` keeps: whether their index files can stay, and whether their tokens still fit."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.batch.context import Run
from hachimi_ray.batch.last_run import other_tokenizer_error
from hachimi_ray.batch.scratch import EXPECTED_KEYS, WINDOWS, Piece, Scratch, as_numpy, fixed_width, to_buckets
from hachimi_ray.batch.shuffle import shuffle
from hachimi_ray.batch.steps.catalog import StoredKeys, are_whole, error_ranks
from hachimi_ray.batch.steps.tokenize import Tokens, counts_clip_cuts
from hachimi_ray.location import Location
from hachimi_ray.prompts.stamps import REQUESTS
from hachimi_ray.store.manifest import Manifest, TableFile
from hachimi_ray.store.shard import list_shards
from hachimi_ray.store.tables import damaged_table, read_table
from hachimi_ray.store.verify import checksum_problem

CHECKED_BYTES = 64 << 20  # of tables. Reading more would make an append cost as much as the store is large.


def can_stay(run: Run, kept: Manifest) -> bool:
    """Whether every earlier row keeps its places, so that the run need not tokenize it and look it up again."""
    if run.options.verify or kept.tokenizers != run.checkpoint.tokenizer_fingerprint:
        return False
    if counts_clip_cuts(kept.encoder.layout) and "clip_truncated" not in kept.counts:  # earlier releases did not count
        return False
    shards = read_table(run.root, kept.shards)
    used = shards.filter(shards["used"])
    if (error_ranks(used, run.model.precision, run.storage)[used["shard"].to_numpy()] < 0).any():
        return False
    if are_whole(used, list_shards(run.root, kept.encoder.identity)).false_count:
        return False
    _check_tables(run.root, [*kept.index, *kept.keys, *kept.recent_keys])
    return True


def _check_tables(root: Location, tables: list[TableFile]) -> None:
    """All must exist. In a large store, as for shards, only `--verify` or a reader finds bytes that have changed."""
    sizes = {f"{name}/{file.base_name}": file.size for name in ("index", "keys") for file in (root / name).list()}
    is_small = sum(sizes.get(table.path, 0) for table in tables) <= CHECKED_BYTES
    checked = [table for table in tables if is_small or table.path not in sizes]
    with ThreadPoolExecutor(REQUESTS) as pool:
        problems = (map if root.is_local else pool.map)(checksum_problem, [root / table.path for table in checked])
        for table, problem in zip(checked, problems, strict=True):
            if problem:
                raise damaged_table(root, table, problem)


def check_kept_keys(run: Run, kept: Manifest, tokens: Tokens) -> None:
    """Refuse another tokenizer when the store, being of format 1, has no fingerprint to compare.

    Each kept window has been tokenized again. Its new key must be the one that is stored at its old place.
    """
    root, scratch, buckets = run.root, run.scratch, len(tokens.wanted)
    parts = [(part.name, part.kept) for part in tokens.parts if part.kept]
    written = tokens.mapper(functools.partial(_write_expected_keys, root, scratch, buckets), parts)
    if not all(written):
        raise other_tokenizer_error(root)
    expected = shuffle(tokens.mapper, scratch, EXPECTED_KEYS, [piece for each in written for piece in each], buckets)
    shards = read_table(root, kept.shards, ["shard"])["shard"].to_numpy()
    stored = StoredKeys(root, scratch, kept.keys, [], [[]], shards)
    if not all(tokens.mapper(functools.partial(_all_stored, stored, buckets), list(enumerate(expected)))):
        raise other_tokenizer_error(root)


def _write_expected_keys(root: Location, scratch: Scratch, buckets: int, part: tuple[str, TableFile]) -> list[Piece]:
    """Pair one part's new keys with its old places. Writes nothing if their numbers differ."""
    name, index = part
    keys = scratch.get(WINDOWS, name)["key"]
    places = pc.list_flatten(pc.list_flatten(read_table(root, index, ["places"])["places"]))
    if len(places) != len(keys):
        return []
    table = pa.table([keys, *places.flatten()], ["key", "shard", "offset"])
    return scratch.put(EXPECTED_KEYS, name, [to_buckets(table, buckets)])


def _all_stored(stored: StoredKeys, buckets: int, item: tuple[int, list[Piece]]) -> bool:
    expected, held = stored.scratch.gather(EXPECTED_KEYS, item[1]), stored.read(item[0], buckets)
    return bool(pc.all(pc.is_in(_whole_rows(expected), _whole_rows(held)), min_count=0).as_py())


def _whole_rows(table: pa.Table) -> pa.Array:
    places = np.stack([table[name].to_numpy() for name in ("shard", "offset")], axis=1)
    return fixed_width(np.hstack([as_numpy(table["key"], np.int32), places]))
