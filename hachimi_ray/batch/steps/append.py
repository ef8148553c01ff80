"""The read step under `--append`: keep the previous version's rows if their sources are unchanged, and add new ones."""

import dataclasses
import functools
import logging
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.batch.context import Run
from hachimi_ray.batch.scratch import (
    EXPECTED_KEYS,
    PART_ROWS,
    WINDOWS,
    Piece,
    Scratch,
    as_numpy,
    fixed_width,
    shuffle,
    to_buckets,
)
from hachimi_ray.batch.steps.inventory import StoredKeys, are_whole, error_ranks
from hachimi_ray.batch.steps.last_run import other_tokenizer_error
from hachimi_ray.batch.steps.read import Input, Part, Rows, file_input, number_rows, read_parts, write_part
from hachimi_ray.batch.steps.tokenize import Tokens, counts_clip_cuts
from hachimi_ray.errors import ChangedInputError, DamageError, InputError
from hachimi_ray.location import Location, is_uri, locate
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.listing import REQUESTS
from hachimi_ray.prompts.sources import sources_at
from hachimi_ray.store.kept import KeptType, kept_schema
from hachimi_ray.store.manifest import WITHOUT_APPEND, Manifest, SourceRecord, TableFile
from hachimi_ray.store.record import has_same_options
from hachimi_ray.store.shard import list_shards
from hachimi_ray.store.tables import damaged_table, read_table
from hachimi_ray.store.verify import checksum_problem

logger = logging.getLogger(__name__)

CHECKED_BYTES = 64 << 20  # of tables. Reading more would make an append cost as much as the store is large.


def append_rows(run: Run, previous: Manifest, inputs: list[Input]) -> Rows:
    """With `--verify`, the rows of a damaged table are read from their source again."""
    root, owners = run.root, _source_of_each_index(previous)
    lost, skipped = _lost_sources(root, previous, owners) if run.options.verify else (set(), previous.skipped)
    sources, parts = list(previous.sources), [list[Part]() for _ in previous.sources]
    types = {field.name: KeptType(field.type, field.nullable) for field in kept_schema(previous)}
    for number, (owner, table) in enumerate(zip(owners, previous.index, strict=True)):
        if owner not in lost:
            parts[owner].append(Part(f"kept-{number}", table.rows, table.rows, earlier_index=table, column_types=types))

    by_name = {source.name: number for number, source in enumerate(sources)}
    # A URI is recorded without its credentials and settings, so those of this run's locations are used to reach it.
    remote = (found.location for found in inputs if found.location and not found.location.is_local)
    buckets = list({str(each).split("/")[2]: each for each in (*remote, root) if not each.is_local}.values())
    by_digest: dict[str, list[int]] = {}
    for position, source in enumerate(sources):
        by_digest.setdefault(source.digest, []).extend([position] if source.rows else [])
    added = []
    for now, read in read_parts(run, _to_read(root, previous, inputs, {sources[each].name for each in lost}, buckets)):
        same = (each for each in by_digest.get(now.digest, ()) if not _is_separate(sources[each], now, buckets))
        if (match := by_name[now.name] if now.name in by_name else next(same, None)) is None:
            added.append((now, read))
            continue
        sources[match] = _confirmed(root, sources[match], now)
        for restored in [each for each in lost if sources[each].digest == now.digest]:
            parts[restored] = read
            lost.remove(restored)
    if lost:
        raise DamageError(
            f"The tables of {root} are damaged where they hold the rows of {sources[min(lost)].name}, which is not "
            f"available to rebuild them from. Name it among the inputs, wherever it is now, or run {WITHOUT_APPEND}."
        )
    rows = number_rows([*zip(sources, parts, strict=True), *added], skipped)
    if rows.kept_columns == kept_schema(previous) and _can_stay(run, previous):
        new = [part for part in rows.parts if not part.earlier_index]
        return dataclasses.replace(rows, parts=new, extended=previous)
    mapper = run.session.mapper(prompts=previous.counts["rows"])
    return dataclasses.replace(rows, parts=mapper(functools.partial(_copy_index, root, run.scratch), rows.parts))


def _source_of_each_index(previous: Manifest) -> list[int]:
    starts = np.cumsum([0, *(table.rows for table in previous.index)])[:-1]
    return np.cumsum([source.rows for source in previous.sources]).searchsorted(starts, "right").tolist()


def _lost_sources(root: Location, previous: Manifest, owners: list[int]) -> tuple[set[int], list[TableFile]]:
    """The sources that have a damaged table, and the other sources' tables of skipped records."""
    lost = {owner for owner, table in zip(owners, previous.index, strict=True) if checksum_problem(root / table.path)}
    sound = [table for table in previous.skipped if not checksum_problem(root / table.path)]
    if len(sound) < len(previous.skipped):  # only the damaged table recorded which source it belonged to
        lost |= {number for number, source in enumerate(previous.sources) if source.options["on_error"] == "skip"}
    return lost, [table for table in sound if read_table(root, table, ["source"])["source"][0].as_py() not in lost]


def _copy_index(root: Location, scratch: Scratch, part: Part) -> Part:
    if not part.earlier_index:
        return part
    rows = read_table(root, part.earlier_index, [*PART_ROWS.columns, *PART_ROWS.optional])
    return dataclasses.replace(part, prompts=write_part(scratch, part.name, rows).prompts)


def _to_read(
    root: Location, previous: Manifest, inputs: list[Input], lost: set[str], buckets: list[Location]
) -> list[Input]:
    """The new inputs, and any earlier source that may have changed or has lost its rows, even if it is not named."""
    known = {source.name: source for source in previous.sources}

    def is_current(found: Input) -> bool:
        old = known.get(found.name or "")
        same = old and old.stamp == found.stamp and has_same_options(old.options, vars(found.options))
        return bool(same) and found.name not in lost

    named = {found.name for found in inputs}
    unnamed = [source for source in previous.sources if source.stamp and source.name not in named]
    # A local source with settings is a dataset config whose --base-dir had them.
    places = [locate(each.name, buckets) if is_uri(each.name) or not each.has_settings else None for each in unnamed]
    if unchecked := [source.name for source, place in zip(unnamed, places, strict=True) if not place]:
        more = f", nor were {len(unchecked) - 1:,} more" if unchecked[1:] else ""
        logger.warning(f"{unchecked[0]} was not checked for changes{more}. To check it, name it as an input.")
    with ThreadPoolExecutor(REQUESTS) as pool:
        each = pool.map if buckets else map
        earlier = [found for found in each(functools.partial(_find_again, root), unnamed, places) if found]
    return [found for found in (*earlier, *inputs) if not is_current(found)]


def _is_separate(old: SourceRecord, now: SourceRecord, buckets: list[Location]) -> bool:
    """Whether two sources with the same rows both exist. Equal names and captions may belong to other images."""
    if not (old.stamp and now.stamp and (place := locate(old.name, buckets))):
        return False
    if not place.is_local:
        return place.exists()
    return os.path.exists(old.name) and os.path.realpath(old.name) != os.path.realpath(now.name)


def _find_again(root: Location, source: SourceRecord, place: Location | None) -> Input | None:
    """Returns None if the source no longer exists. Its rows then stay in the store."""
    if place is None or not (os.path.exists(place.path) if place.is_local else place.exists()):
        return None
    options = InputOptions(**source.options)
    try:
        found = sources_at(place, options)
    except InputError:  # for example, the file is now empty
        if source.rows:
            raise _changed(root, source.name) from None
        return None
    if [now.name for now in found] != [source.name]:  # a folder whose captions are now in a table
        raise _changed(root, source.name)
    return file_input(dataclasses.replace(found[0], part=True), options)


def _confirmed(root: Location, old: SourceRecord, now: SourceRecord) -> SourceRecord:
    """Check that a source that was read again is unchanged, and return the record to keep for it."""
    if now.digest != old.digest:
        raise _changed(root, now.name)
    if now.name == old.name:
        return now if has_same_options(old.options, now.options) else old
    logger.warning(f"{now.name} has the same rows as {old.name}, which the store holds. They are not added again.")
    was_moved = old.stamp and now.stamp and not is_uri(old.name) and not os.path.exists(old.name)
    return now if was_moved else old


def _changed(root: Location, name: str) -> ChangedInputError:
    error = ChangedInputError(
        f"{name} has changed since it was added to {root}, or is now read with other options, and --append "
        f"keeps earlier rows as they are. Run {WITHOUT_APPEND}."
    )
    error.name = name
    return error


def _can_stay(run: Run, previous: Manifest) -> bool:
    """Whether every earlier row keeps its places, so that the run need not tokenize it and look it up again."""
    if run.options.verify or previous.tokenizers != run.checkpoint.tokenizer_fingerprint:
        return False
    if counts_clip_cuts(previous.encoder.layout) and "clip_truncated" not in previous.counts:
        return False  # earlier releases did not count them
    shards = read_table(run.root, previous.shards)
    used = shards.filter(shards["used"])
    if (error_ranks(used, run.model.precision, run.storage)[used["shard"].to_numpy()] < 0).any():
        return False
    if are_whole(used, list_shards(run.root, previous.encoder.identity)).false_count:
        return False
    _check_tables(run.root, [*previous.index, *previous.keys, *previous.recent_keys])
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


def check_kept_keys(run: Run, previous: Manifest, tokens: Tokens) -> None:
    """Refuse another tokenizer when the store, being of format 1, has no fingerprint to compare.

    Each kept window has been tokenized again. Its new key must be the one that is stored at its old place.
    """
    root, scratch, buckets = run.root, run.scratch, len(tokens.wanted)
    parts = [(part.name, part.earlier_index) for part in tokens.parts if part.earlier_index]
    written = tokens.mapper(functools.partial(_write_expected_keys, root, scratch, buckets), parts)
    if not all(written):
        raise other_tokenizer_error(root)
    expected = shuffle(tokens.mapper, scratch, EXPECTED_KEYS, [piece for each in written for piece in each], buckets)
    shards = read_table(root, previous.shards, ["shard"])["shard"].to_numpy()
    stored = StoredKeys(root, scratch, previous.keys, [], [[]], shards)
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
