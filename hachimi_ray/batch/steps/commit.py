"""The commit step: write the index and the key tables, and then the manifest that makes them the current version."""

import contextlib
import dataclasses
import datetime
import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.batch.context import Run
from hachimi_ray.batch.scratch import (
    BAD_RECORDS,
    LENGTHS,
    PART_ROWS,
    WANTED_KEYS,
    WINDOW_WEIGHTS,
    Piece,
    Scratch,
    bucket_count,
)
from hachimi_ray.batch.steps.encode import EncodeResult
from hachimi_ray.batch.steps.inventory import StoredKeys, share_of
from hachimi_ray.batch.steps.plan import RunPlan, places_in
from hachimi_ray.batch.steps.read import Part, Rows
from hachimi_ray.batch.steps.tokenize import KEYS_PER_PROMPT, counts_clip_cuts
from hachimi_ray.errors import DamageError, InputError, WeightError
from hachimi_ray.location import Location
from hachimi_ray.store.kept import kept_values, schema_text
from hachimi_ray.store.manifest import Manifest, SourceRecord, TableFile, write_manifest
from hachimi_ray.store.read.rows import Row, RowReader
from hachimi_ray.store.read.windows import WindowReader
from hachimi_ray.store.record import Recipe, has_same_options, is_recorded, repeats_an_input
from hachimi_ray.store.tables import (
    INDEX,
    PLACE,
    SKIPPED,
    WEIGHTS,
    read_keys,
    weight_ranges,
    write_keys,
    write_table,
)
from hachimi_ray.store.unfinished import end_run
from hachimi_ray.store.write.lineage import next_ids
from hachimi_ray.text.dialects.dialect import PLAIN, Dialect

# Up to this weight, a token's hidden state would have to reach 1,000 to overflow fp16. Reading every weighted
# window back would make each edit cost as much as reading the store. Readers check every result anyway.
_HARMLESS = 32
_ROWS_PER_CHECK = 10_000


@dataclass(frozen=True)
class _Content:
    """The fields of a manifest that readers depend on."""

    identity: str
    dialect: str
    max_windows: int
    storage: str
    sources: list[SourceRecord]
    index: list[TableFile]
    skipped: list[TableFile]
    empty: dict[str, int]

    def rows_only(self) -> "_Content":
        """A file that was only touched does not count as a change, nor do options that gave the same rows."""
        sources = [dataclasses.replace(source, stamp="", options={}) for source in self.sources]
        return dataclasses.replace(self, sources=sources)


@dataclass(frozen=True)
class _PartTables:
    index: TableFile | None
    skipped: TableFile | None
    shards: np.ndarray  # the numbers of the shards that the index points to
    weighted: int  # rows
    risky: list[int]  # the numbers of the rows whose weights may overflow, or that the dialect may refuse


def commit(run: Run, plan: RunPlan, encoded: EncodeResult, recipe: Recipe) -> tuple[Manifest, bool]:
    """Returns the current manifest, and whether the rows have changed. New arguments alone also add a version."""
    rows = plan.tokens.rows
    write_tables = functools.partial(_write_part_tables, run.root, run.scratch, rows.kept_columns, plan.spec.dialect)
    tables = plan.tokens.mapper(write_tables, list(zip(rows.parts, plan.places[:-1], strict=True)))
    content = _Content(
        identity=plan.spec.identity,
        dialect=plan.spec.dialect.name,
        max_windows=plan.spec.max_windows,
        storage=plan.storage,
        sources=rows.sources,
        index=(rows.extended.index if rows.extended else []) + [part.index for part in tables if part.index],
        skipped=rows.earlier_skipped + [part.skipped for part in tables if part.skipped],
        empty=places_in(run.scratch, plan.places[-1]).select(["shard", "offset"]).to_pylist()[0],
    )
    is_unchanged = bool(run.previous and _is_unchanged(run, run.previous, plan, content))
    if run.previous and is_unchanged and _has_same_arguments(run, run.previous, recipe, rows.sources):
        manifest = run.previous
    else:
        used = np.concatenate([[content.empty["shard"]], *(part.shards for part in tables)])
        weighted = rows.earlier_count("weighted") + sum(part.weighted for part in tables)
        manifest = _next_manifest(run, plan, encoded, content, used, weighted, recipe)
        if risky := [row for part in tables for row in part.risky]:
            new = _unchecked(run.root, manifest, risky, None if rows.extended else run.previous)
            chunks = [new[first : first + _ROWS_PER_CHECK] for first in range(0, len(new), _ROWS_PER_CHECK)]
            plan.tokens.mapper(functools.partial(_check_weights, run.root, manifest), chunks)
        run.check_lock()
        write_manifest(run.root, manifest)
    end_run(run.root)
    return manifest, not is_unchanged


def store_ids(run: Run, rows: Rows, recipe: Recipe) -> tuple[str, list[str]]:
    """The `store_id` and `former_ids` of the version with these rows, which a dry run also needs."""
    same_inputs = bool(run.previous and repeats_an_input(run.root, run.previous, recipe))
    tables = (_numbered_rows(run.scratch, part) for part in rows.parts if part.rows)
    return next_ids(run.root, run.base, rows.sources, tables, same_inputs=same_inputs)


def _numbered_rows(scratch: Scratch, part: Part) -> pa.Table:
    """A row without an id takes its number."""
    rows = scratch.get(PART_ROWS, part.name)
    numbers = pa.array(np.arange(part.first_row, part.first_row + part.rows)).cast(pa.string())
    return rows.drop_columns("id").append_column("id", pc.coalesce(rows["id"], numbers))


def _has_same_arguments(run: Run, old: Manifest, recipe: Recipe, sources: list[SourceRecord]) -> bool:
    pairs = zip(old.sources, sources, strict=True)
    return all(has_same_options(then.options, now.options) for then, now in pairs) and is_recorded(
        run.root, old, recipe
    )


def _is_unchanged(run: Run, old: Manifest, plan: RunPlan, content: _Content) -> bool:
    # A format 1 store records no tokenizers. It is left as it is until something else changes.
    if run.base.damaged or plan.inventory.new or old.tokenizers not in (None, run.checkpoint.tokenizer_fingerprint):
        return False
    before = _Content(
        old.encoder.identity, old.dialect, old.max_windows, old.storage, old.sources, old.index, old.skipped, old.empty
    )
    return before.rows_only() == content.rows_only()


def _next_manifest(
    run: Run, plan: RunPlan, encoded: EncodeResult, content: _Content, used: np.ndarray, weighted: int, recipe: Recipe
) -> Manifest:
    """Also writes the tables of keys and shards. `used` holds the numbers of the shards that this version needs."""
    tokens, counts, seconds = plan.tokens, plan.counts, run.seconds()
    shards = plan.inventory.shards
    is_used = np.isin(shards["shard"].to_numpy(), used) | (shards["used"].to_numpy() & bool(tokens.rows.extended))
    shards = shards.drop_columns("used").append_column("used", pa.array(is_used))
    keys, recent_keys = _write_key_tables(run, plan)
    store_id, former_ids = store_ids(run, tokens.rows, recipe)
    return Manifest(
        version=run.base.version + 1,
        store_id=store_id,
        former_ids=former_ids,
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        encoder=encoded.encoder,
        dialect=content.dialect,
        loaded=run.windower.loaded._asdict() if plan.spec.dialect.syntax else None,
        # A reader that ignored the weights would give wrong embeddings, and a run would tokenize kept rows as plain.
        reader_features=["weights"] if plan.spec.dialect.syntax else [],
        # A run that does not know the shard table's `header` column can't add shards to that table.
        writer_features=["dialect"] * (content.dialect != PLAIN.name) + ["headers"] * ("header" in shards.column_names),
        max_windows=content.max_windows,
        storage=content.storage,
        image_ids=run.base.image_ids,
        tokenizers=run.checkpoint.tokenizer_fingerprint,
        sources=content.sources,
        index=content.index,
        skipped=content.skipped,
        empty=content.empty,
        kept_schema=schema_text(tokens.rows.kept_columns),
        recipe=dataclasses.asdict(recipe),
        keys=keys,
        recent_keys=recent_keys,
        shards=write_table(run.root, "keys", shards),
        counts={
            "rows": tokens.rows.count,
            "truncated": tokens.truncated,
            **({"clip_truncated": tokens.clip_truncated} if counts_clip_cuts(plan.spec.layout) else {}),
            "skipped": tokens.rows.skipped,
            **({"weighted": weighted} if plan.spec.dialect.syntax else {}),
            "windows": counts.missing + counts.stored + counts.duplicate,
            "distinct": counts.missing + counts.stored,
            "bytes": pc.sum(shards.filter(shards["used"])["size"]).as_py(),
        },
        run={
            "encoded": counts.missing,
            "reused": counts.stored,
            "duplicate": counts.duplicate,
            "seconds": seconds,
            "steady_rate": encoded.rate,
            "hardware": sorted(encoded.stats.hardware),
        },
    )


def _write_part_tables(
    root: Location, scratch: Scratch, kept_columns: pa.Schema, dialect: Dialect, item: tuple[Part, list[Piece]]
) -> _PartTables:
    part, places, skipped = item[0], places_in(scratch, item[1]), None
    if part.skipped:
        table = scratch.get(BAD_RECORDS, part.name)
        table = table.append_column("source", pa.array(np.full(len(table), part.source)))
        skipped = write_table(root, "skipped", table.select(SKIPPED.names).cast(SKIPPED))
    index, weighted, risky = None, 0, []
    if part.rows:
        table = _index(scratch, part, places, kept_columns, bool(dialect.syntax))
        index = write_table(root, "index", table)
        if dialect.syntax:
            ranges = weight_ranges(table[WEIGHTS.name])
            harmless = -1 if dialect.syntax.weigh_stored else _HARMLESS  # such a dialect can refuse any weight
            is_risky = np.maximum(-ranges.lowest, ranges.highest) > harmless
            weighted, risky = len(ranges.rows), (part.first_row + ranges.rows[is_risky]).tolist()
    return _PartTables(index, skipped, pc.unique(places["shard"]).to_numpy(), weighted, risky)


def _index(scratch: Scratch, part: Part, places: pa.Table, kept_columns: pa.Schema, has_weights: bool) -> pa.Table:
    rows, lengths = _numbered_rows(scratch, part), scratch.get(LENGTHS, part.name)
    variants = _offsets(pc.list_value_length(rows["prompts"]))
    flat = pa.StructArray.from_arrays([places[field.name].combine_chunks() for field in PLACE], fields=list(PLACE))

    def by_variant(by_window: pa.Array) -> pa.Array:
        return pa.ListArray.from_arrays(variants, pa.ListArray.from_arrays(_offsets(lengths["windows"]), by_window))

    columns = {
        "id": rows["id"],
        "source": np.full(part.rows, part.source),
        "source_row": rows["source_row"],
        "prompts": rows["prompts"],
        "prompts_2": rows["prompts_2"],
        "tokens": pa.ListArray.from_arrays(variants, lengths["tokens"].combine_chunks()),
        "cut": pa.ListArray.from_arrays(variants, lengths["cut"].combine_chunks()),
        "truncated": np.maximum.reduceat(lengths["cut"].to_numpy(), variants[:-1]) >= 0,
        "places": by_variant(flat),
    }
    index = pa.table(columns).cast(INDEX)
    if has_weights:
        weights = scratch.get(WINDOW_WEIGHTS, part.name)["weights"].combine_chunks()
        index = index.append_column(WEIGHTS, by_variant(weights))
    return index.append_column("kept", _kept(rows, kept_columns)) if kept_columns else index


def _kept(rows: pa.Table, kept_columns: pa.Schema) -> pa.StructArray:
    try:
        return kept_values(rows, kept_columns)
    except pa.ArrowException as error:
        raise InputError(
            f"The inputs give a kept column different types, and one of its values does not fit them all ({error}). "
            "Give it one type in all inputs, or leave out that --keep-column. Finished shards are kept."
        ) from None


def _offsets(lengths: pa.ChunkedArray) -> np.ndarray:
    return np.concatenate([[0], lengths.to_numpy().cumsum()]).astype(np.int32)


def _write_key_tables(run: Run, plan: RunPlan) -> tuple[list[TableFile], list[TableFile]]:
    """Returns the manifest's `keys` and `recent_keys`. After a small append, only the latter is written."""
    tokens, stored, extended = plan.tokens, plan.inventory.keys, plan.tokens.rows.extended
    total, empty_part = pc.sum(plan.inventory.shards["windows"]).as_py(), len(tokens.parts) - 1
    if extended and _fits_in_recent(plan):
        task = functools.partial(_changes, stored, empty_part)
        changes = tokens.mapper(task, list(enumerate(tokens.wanted)))
        recent = pa.concat_tables([*(read_keys(run.root, table) for table in extended.recent_keys), *changes])
        return extended.keys, [write_keys(run.root, recent)] if len(recent) else []
    buckets = max(len(tokens.wanted), bucket_count(total) if extended else 1)
    mapper = run.session.mapper(prompts=total // KEYS_PER_PROMPT) if extended else tokens.mapper
    items = [(bucket, share_of(tokens.wanted, bucket, buckets)) for bucket in range(buckets)]
    return mapper(functools.partial(_write_bucket, stored, empty_part, bool(extended), buckets), items), []


def _fits_in_recent(plan: RunPlan) -> bool:
    extended, inventory = plan.tokens.rows.extended, plan.inventory
    # If a shard was removed, a later one may get its number, so its keys must not stay in any table.
    if not extended or len(inventory.shards) - inventory.new < extended.shards.rows:
        return False
    sorted_in = sum(table.rows for table in extended.keys)
    wanted = sum(piece.rows for pieces in plan.tokens.wanted for piece in pieces)
    unlisted = sum(piece.rows for pieces in inventory.keys.unlisted for piece in pieces)
    recent = sum(table.rows for table in extended.recent_keys)
    return (count := recent + max(wanted, unlisted)) <= sorted_in // 8 and bucket_count(count) == 1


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
    stored: StoredKeys, empty_part: int, extended: bool, buckets: int, item: tuple[int, list[Piece]]
) -> TableFile:
    held = stored.read(item[0], buckets)
    used = pc.is_in(held["key"], _keys_of_rows(stored, empty_part, item[1]))
    return write_keys(stored.root, _marked(held, pc.or_(used, held["used"]) if extended else used))


def _unchecked(root: Location, manifest: Manifest, numbers: list[int], previous: Manifest | None) -> list[int]:
    """Those of the rows that have a weighted window which the previous version lacks, so that an edit reads little."""

    def weighted(windows: WindowReader, row: Row) -> set[int]:
        return {hash(windows.content(place)) for places in row.places for place in places if place.weights}

    if not (previous and previous.has_weights):
        return numbers
    known: set[int] = set()
    with contextlib.suppress(DamageError):  # this run may be its repair
        earlier = WindowReader(root, previous)
        for row in RowReader(root, previous):
            known |= weighted(earlier, row)
    rows, windows = RowReader(root, manifest), WindowReader(root, manifest)
    return [number for number in numbers if not weighted(windows, rows[number]) <= known]


def _check_weights(root: Location, manifest: Manifest, numbers: Iterable[int]) -> None:
    """Apply the weights of these rows, to find a fault now and not when a trainer reads them."""
    rows, windows = RowReader(root, manifest), WindowReader(root, manifest, is_committed=False)
    for row in map(rows.__getitem__, numbers):
        try:
            for places in row.places:
                windows.read(places)
        except WeightError as error:
            raise WeightError(f"{manifest.sources[row.source].name}, row {row.id!r}: {error}") from None
