"""`--append`: the last version's rows, once their sources are known to be unchanged, and then the new ones."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from hachimi_ray.batch.scratch import Scratch
from hachimi_ray.batch.steps.inputs import Input, file_input
from hachimi_ray.batch.steps.read import COLUMNS, Part, Reading, Staged, in_order, put_part
from hachimi_ray.cluster.tasks import Mapper
from hachimi_ray.errors import DamageError, InputError, StoreError
from hachimi_ray.location import Location, is_uri
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.sources import sources_at
from hachimi_ray.prompts.stamps import REQUESTS
from hachimi_ray.store.manifest import Manifest, SourceRecord, TableFile
from hachimi_ray.store.tables import read_table
from hachimi_ray.store.verify import checksum_problem

logger = logging.getLogger(__name__)

WITHOUT_APPEND = "without --append, naming all inputs: only what the store lacks is encoded"


def append_inputs(
    root: Location,
    scratch: Scratch,
    kept: Manifest,
    inputs: list[Input],
    stage: Callable[[list[Input]], list[Staged]],
    run: Mapper,
    *,
    verify: bool,
) -> Reading:
    """With `verify`, the rows of a damaged table are read from their source again."""
    owners = _owners(kept)
    lost, skipped = _lost_sources(root, kept, owners) if verify else (set(), kept.skipped)
    sources, parts = list(kept.sources), [list[Part]() for _ in kept.sources]
    sound = [(number, table) for number, table in enumerate(kept.index) if owners[number] not in lost]
    for (number, _), part in zip(sound, run(functools.partial(_stage_index, root, scratch), sound), strict=True):
        parts[owners[number]].append(part)

    by_name = {source.name: number for number, source in enumerate(sources)}
    by_digest = {source.digest: number for number, source in enumerate(sources) if source.rows}
    added = []
    for now, read in stage(_to_read(root, kept, inputs, {sources[number].name for number in lost})):
        if now.name not in by_name and now.digest not in by_digest:
            added.append((now, read))
            continue
        number = by_name[now.name] if now.name in by_name else by_digest[now.digest]
        sources[number] = _confirmed(root, sources[number], now)
        for restored in [each for each in lost if sources[each].digest == now.digest]:
            parts[restored] = read
            lost.remove(restored)
    if lost:
        raise DamageError(
            f"The tables of {root} are damaged where they hold the rows of {sources[min(lost)].name}, which is not at "
            f"hand to rebuild them from. Name it among the inputs, wherever it is now, or run {WITHOUT_APPEND}."
        )
    return in_order([*zip(sources, parts, strict=True), *added], skipped)


def _owners(kept: Manifest) -> list[int]:
    """The source of each index file."""
    starts = np.cumsum([0, *(table.rows for table in kept.index)])[:-1]
    return np.cumsum([source.rows for source in kept.sources]).searchsorted(starts, "right").tolist()


def _lost_sources(root: Location, kept: Manifest, owners: list[int]) -> tuple[set[int], list[TableFile]]:
    """The sources that have a damaged table, and the other sources' tables of skipped records."""
    lost = {owner for owner, table in zip(owners, kept.index, strict=True) if checksum_problem(root / table.path)}
    sound = [table for table in kept.skipped if not checksum_problem(root / table.path)]
    if len(sound) < len(kept.skipped):  # only the table itself said whose records it held
        lost |= {number for number, source in enumerate(kept.sources) if source.options["on_error"] == "skip"}
    return lost, [table for table in sound if read_table(root, table, ["source"])["source"][0].as_py() not in lost]


def _stage_index(root: Location, scratch: Scratch, item: tuple[int, TableFile]) -> Part:
    number, table = item
    return dataclasses.replace(put_part(scratch, f"kept-{number}", read_table(root, table, COLUMNS)), kept=table)


def _to_read(root: Location, kept: Manifest, inputs: list[Input], lost: set[str]) -> list[Input]:
    """The new inputs, and the earlier ones, named by this run or not, that may have changed or whose rows are lost."""
    known = {source.name: source for source in kept.sources}

    def is_current(found: Input) -> bool:
        old = known.get(found.name or "")
        same = old and (old.stamp, InputOptions(**old.options)) == (found.stamp, found.options)
        return bool(same) and found.name not in lost

    named = {found.name for found in inputs}
    unnamed = [source for source in kept.sources if source.stamp and source.name not in named]
    # A URI is recorded without the credentials and settings that reached it, so it needs this run's.
    remote = (found.location for found in inputs if found.location and not found.location.is_local)
    ways = list({str(way).split("/")[2]: way for way in (*remote, root) if not way.is_local}.values())
    places = [_place(source.name, ways) for source in unnamed]
    if unchecked := [source.name for source, place in zip(unnamed, places, strict=True) if not place]:
        more = f", nor were {len(unchecked) - 1:,} more" if unchecked[1:] else ""
        logger.warning(f"{unchecked[0]} was not checked for changes{more}. To check it, name it as an input.")
    with ThreadPoolExecutor(REQUESTS) as pool:
        each = pool.map if ways else map
        earlier = [found for found in each(functools.partial(_find_again, root), unnamed, places) if found]
    return [found for found in (*earlier, *inputs) if not is_current(found)]


def _place(name: str, ways: list[Location]) -> Location | None:
    return next(filter(None, (way.reach(name) for way in ways)), None) if is_uri(name) else Location(name)


def _find_again(root: Location, source: SourceRecord, place: Location | None) -> Input | None:
    """None for a source that has gone, whose rows stay."""
    if place is None or not (os.path.exists(place.path) if place.is_local else place.exists()):
        return None
    try:
        found = sources_at(place)
    except InputError:  # it was emptied, say
        if source.rows:
            raise _changed(root, source.name) from None
        return None
    if [now.name for now in found] != [source.name]:  # a folder whose captions are now in a table
        raise _changed(root, source.name)
    return file_input(dataclasses.replace(found[0], part=True), InputOptions(**source.options))


def _confirmed(root: Location, old: SourceRecord, now: SourceRecord) -> SourceRecord:
    """The record to keep of a source that was read again."""
    if now.digest != old.digest:
        raise _changed(root, now.name)
    if now.name == old.name:
        return now if now.options == old.options else old
    logger.warning(f"{now.name} has the same rows as {old.name}, which the store holds. They are not added again.")
    was_moved = old.stamp and now.stamp and not is_uri(old.name) and not os.path.exists(old.name)
    return now if was_moved else old


def _changed(root: Location, name: str) -> StoreError:
    return StoreError(
        f"{name} has changed since it was added to {root}, or is now read with other options, and --append "
        f"keeps earlier rows as they are. Run {WITHOUT_APPEND}."
    )
