"""Compares a store's rows with its inputs as they are now, so that no export is of an old caption."""

import dataclasses
import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import pyarrow as pa

from hachimi_ray.errors import InputError
from hachimi_ray.exports.plan import Stored, examples
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.read import read_source
from hachimi_ray.prompts.rows import with_image_ids
from hachimi_ray.prompts.sources import Source, find_sources
from hachimi_ray.store.manifest import SourceRecord

log = logging.getLogger(__name__)

IN_MEMORY = ("list", "dataset")  # kinds of source that can't be read again
FIX = "Run `hachimi extract` again first, or pass --as-stored to export the store's captions as they are."

Caption = tuple[list[str], list[str] | None]  # the prompts and the second prompts, without shuffled variants


class Entry(NamedTuple):
    """A record of an input as it is now."""

    id: str | None  # as a store would have it; None for a bad record without one
    caption: Caption | None  # None for a bad record
    is_numbered: bool  # the id is a row number
    image: str | None


def stored_captions(stored: Stored) -> Iterator[tuple[int, list[tuple[str, Caption]]]]:
    """Each source's number, and its rows' ids and captions."""
    tables = stored.rows.tables(["source", "id", "prompts", "prompts_2"])
    rows = (row for table in tables for row in zip(*table.to_pydict().values(), strict=True))
    for number, group in itertools.groupby(rows, key=lambda row: row[0]):
        variants = stored.manifest.sources[number].options.get("variants", 1)
        yield number, [(id, (a[: len(a) // variants], b and b[: len(b) // variants])) for _, id, a, b in group]


def read_entries(stored: Stored, number: int, location: Location, kind: str | None = None) -> Iterator[Entry]:
    """Reads `location` as the source of that number was read."""
    sources = stored.manifest.sources
    source, row = sources[number], sum(earlier.rows for earlier in sources[:number])
    found = Source(str(location), kind or source.kind, 1, "", location, part=True)
    for batch in read_source(found, _options(source), quiet=True):
        batch = with_image_ids(batch) if stored.manifest.image_ids else batch
        columns = batch.select(["id", "prompts", "prompts_2", "image"]).to_pydict()
        for id, prompts, prompts_2, image in zip(*columns.values(), strict=True):
            if prompts is None:
                yield Entry(id, None, False, image)
            else:
                yield Entry(str(row) if id is None else id, (prompts, prompts_2), id is None, image)
                row += 1


def _options(source: SourceRecord) -> InputOptions:
    # Variants follow from the caption alone, and would take longer to make than all else.
    options = InputOptions(**source.options)
    return dataclasses.replace(options, on_error="skip", variants=1, shuffle_tags=False, keep_tags=0, tag_dropout=0.0)


def at_hand(sources: list[SourceRecord]) -> dict[int, Location]:
    """By number, the sources that are still where they were read."""
    found, unreachable = {}, set()
    for number, source in enumerate(sources):
        bucket = tuple(source.name.split("/")[:3])
        if source.kind in IN_MEMORY or bucket in unreachable:
            continue
        try:
            if (location := Location(source.name)).exists():
                found[number] = location
        except (OSError, InputError, pa.ArrowException):
            unreachable.add(bucket)  # each further try would wait as long
    return found


def check_captions(
    stored: Stored,
    locations: Mapping[int, Location],
    *,
    ordered: bool = False,
    checked: Mapping[int, set[str]] | None = None,
) -> None:
    """Refuse a store whose inputs have changed. `checked` has, by source, the ids that the caller has compared."""
    unchecked = []
    for number, rows in stored_captions(stored):
        source, done = stored.manifest.sources[number], (checked or {}).get(number, set())
        if source.kind in IN_MEMORY or all(id in done for id, _ in rows):
            continue
        if number not in locations:
            unchecked.append(source.name)
        elif not _is_untouched_tar(source):
            try:
                now = [(e.id, e.caption) for e in read_entries(stored, number, locations[number]) if e.caption]
            except InputError as error:
                raise InputError(f"An input has changed since the store was made. {error} {FIX}") from None
            _compare(locations[number], rows, now, done, ordered)
    if unchecked:
        log.warning("These inputs are not at hand, so their captions were not checked: %s.", examples(unchecked))


def _is_untouched_tar(source: SourceRecord) -> bool:
    """Reading a tar's captions means reading past its images, so here alone the stamp is trusted."""
    if source.kind != "webdataset":
        return False
    try:
        return [now.stamp for now in find_sources([source.name], _options(source), whole_run=False)] == [source.stamp]
    except InputError:
        return False


def _keyed(rows: Iterable[tuple[str | None, Caption]]) -> dict[tuple[str | None, int], Caption]:
    """An id may repeat."""
    seen: Counter[str | None] = Counter()
    keyed = {}
    for id, caption in rows:
        seen[id] += 1
        keyed[id, seen[id]] = caption
    return keyed


def _compare(
    where: Location,
    rows: list[tuple[str, Caption]],
    entries: list[tuple[str | None, Caption]],
    done: set[str],
    ordered: bool,
) -> None:
    if rows == entries:
        return
    before, now = _keyed(rows), _keyed(entries)
    refuse_changed([key[0] for key in before if key[0] not in done and now.get(key) != before[key]], where)
    if ordered and [key for key in now if key in before] != list(before):
        raise InputError(f"The rows of {where} are in another order than when the store was made. {FIX}")
    if added := [key[0] for key in now if key not in before]:
        log.warning(
            "%s has %s row(s) that are not in the store: %s. Run `hachimi extract` again to add them.",
            where,
            f"{len(added):,}",
            examples(added),
        )


def refuse_changed(ids: list[str | None], where: Location) -> None:
    if ids:
        more = f" So have {len(ids) - 1:,} more." if ids[1:] else ""
        raise InputError(
            f"The caption of {ids[0]!r} has changed or gone in {where} since the store was made.{more} {FIX}"
        )
