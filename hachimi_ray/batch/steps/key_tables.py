"""Part of the commit step: writing the key tables, or after a small append only the table of recent keys."""

import functools

import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.batch.context import Run
from hachimi_ray.batch.scratch import WANTED_KEYS, Piece, bucket_count, task_keys
from hachimi_ray.batch.steps.catalog import StoredKeys, share_of
from hachimi_ray.batch.steps.plan import RunPlan
from hachimi_ray.batch.steps.tokenize import KEYS_PER_PROMPT
from hachimi_ray.store.keys import read_keys, write_keys
from hachimi_ray.store.manifest import TableFile


def write_key_tables(run: Run, plan: RunPlan) -> tuple[list[TableFile], list[TableFile]]:
    """Returns the manifest's `keys` and `recent_keys`."""
    tokens, stored, settled = plan.tokens, plan.catalog.keys, plan.tokens.rows.settled
    total, empty_part = pc.sum(plan.catalog.shards["windows"]).as_py(), len(tokens.parts) - 1
    if settled and _fits_in_recent(plan):
        task = functools.partial(_changes, stored, empty_part)
        changes = tokens.mapper(task, list(enumerate(tokens.wanted)))
        recent = pa.concat_tables([*(read_keys(run.root, table) for table in settled.recent_keys), *changes])
        return settled.keys, [write_keys(run.root, recent)] if len(recent) else []
    buckets = max(len(tokens.wanted), bucket_count(total) if settled else 1)
    mapper = run.session.mapper(prompts=total // KEYS_PER_PROMPT) if settled else tokens.mapper
    items = [(bucket, share_of(tokens.wanted, bucket, buckets)) for bucket in range(buckets)]
    return mapper(functools.partial(_write_bucket, stored, empty_part, bool(settled), buckets), items), []


def _fits_in_recent(plan: RunPlan) -> bool:
    settled, catalog = plan.tokens.rows.settled, plan.catalog
    # If a shard was removed, a later one may get its number, so its keys must not stay in any table.
    if not settled or len(catalog.shards) - catalog.new < settled.shards.rows:
        return False
    sorted_in = sum(table.rows for table in settled.keys)
    wanted = sum(piece.rows for pieces in plan.tokens.wanted for piece in pieces)
    unlisted = sum(piece.rows for pieces in catalog.keys.unlisted for piece in pieces)
    recent = sum(table.rows for table in settled.recent_keys)
    return recent + max(wanted, unlisted) <= min(sorted_in // 8, task_keys())


def _keys_of_rows(stored: StoredKeys, empty_part: int, pieces: list[Piece]) -> pa.ChunkedArray:
    wanted = stored.scratch.gather(WANTED_KEYS, pieces)
    return wanted["key"].filter(pc.not_equal(wanted["part"], empty_part))


def _marked(keys: pa.Table, used: pa.ChunkedArray) -> pa.Table:
    return keys.drop_columns("used").append_column("used", used)


def _changes(stored: StoredKeys, empty_part: int, item: tuple[int, list[Piece]]) -> pa.Table:
    """One bucket's keys that no table lists, and those that a row now uses for the first time."""
    wanted = _keys_of_rows(stored, empty_part, item[1])
    held = stored.read(item[0], len(stored.unlisted), wanted)
    changed = held.filter(pc.invert(held["used"]))
    return _marked(changed, pc.is_in(changed["key"], wanted))


def _write_bucket(
    stored: StoredKeys, empty_part: int, settled: bool, buckets: int, item: tuple[int, list[Piece]]
) -> TableFile:
    held = stored.read(item[0], buckets)
    used = pc.is_in(held["key"], _keys_of_rows(stored, empty_part, item[1]))
    return write_keys(stored.root, _marked(held, pc.or_(used, held["used"]) if settled else used))
