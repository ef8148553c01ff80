"""Compares a store's rows with the current contents of its inputs, so that an outdated caption is never exported."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from hachimi_ray.errors import InputError
from hachimi_ray.exports.disk_dict import DiskDict
from hachimi_ray.exports.plan import Tally, examples
from hachimi_ray.exports.view import Stored
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.checks import skip_refused
from hachimi_ray.prompts.read import read_source
from hachimi_ray.prompts.rows import with_image_ids
from hachimi_ray.prompts.sources import Source, sources_at
from hachimi_ray.store.manifest import IN_MEMORY, SourceRecord
from hachimi_ray.text.dialects.dialect import Loaded
from hachimi_ray.text.dialects.registry import dialect_named

_SLICE_ROWS = 1024

Caption = tuple[list[str], list[str] | None]  # the prompts and the second prompts, without shuffled variants
CaptionRow = tuple[str, Caption]  # an id and its caption


class Entry(NamedTuple):
    """A record of an input, as it reads today."""

    id: str | None  # the id that a store would give it; None for a bad record that has none
    caption: Caption | None  # None for a bad record
    is_numbered: bool  # whether the id is a row number
    image: str | None


def stored_captions(stored: Stored, number: int) -> Iterator[CaptionRow]:
    """Streams the stored rows of source `number`."""
    variants = InputOptions(**stored.manifest.sources[number].options).tag_variants
    for batch in stored.source_batches(number, ["id", "prompts", "prompts_2"]):
        for id, prompts, second in _python_rows(batch):
            yield id, (prompts[: len(prompts) // variants], second and second[: len(second) // variants])


def read_entries(
    stored: Stored, number: int, location: Location, kind: str | None = None, **changes: str | None
) -> Iterator[Entry]:
    """Reads `location` with the options of source `number`. `changes` replaces some of them."""
    source, row = stored.manifest.sources[number], stored.first_rows[number]
    found = Source(str(location), kind or source.kind, 1, "", location, part=True)
    # Kept columns are not compared, but without a header their numbers may be what shows that the file is a table.
    kept = {} if source.options.get("no_header") and not kind else {"keep_column": ()}
    batches = read_source(found, _options(source, changes | kept), quiet=True)
    if (syntax := dialect_named(stored.manifest.dialect).syntax) and stored.manifest.loaded:
        batches = skip_refused(batches, source.name, source.kind, 1, syntax, Loaded(**stored.manifest.loaded))
    for batch in batches:
        batch = with_image_ids(batch) if stored.manifest.image_ids else batch
        for id, prompts, prompts_2, image in _python_rows(batch.select(["id", "prompts", "prompts_2", "image"])):
            if prompts is None:
                yield Entry(id, None, False, image)
            else:
                yield Entry(str(row) if id is None else id, (prompts, prompts_2), id is None, image)
                row += 1


def _python_rows(batch: pa.RecordBatch) -> Iterator[tuple[Any, ...]]:
    """Converts a slice at a time, because Python objects take many times the memory of Arrow's arrays."""
    for start in range(0, len(batch), _SLICE_ROWS):
        yield from zip(*batch.slice(start, _SLICE_ROWS).to_pydict().values(), strict=True)


def _options(source: SourceRecord, changes: Mapping[str, Any]) -> InputOptions:
    # Variants depend only on the caption, and generating them would take most of the time.
    options = InputOptions(**{**source.options, **changes})
    variants = options.variants if source.kind == "kohya" else 1  # a config's also depend on its settings
    lines = options.caption_lines or "whole"  # a caption that has gained a line is then simply a changed one
    return dataclasses.replace(
        options, on_error="skip", caption_lines=lines, variants=variants, shuffle_tags=False, keep_tags=0, tag_dropout=0
    )


def check_captions(
    stored: Stored,
    locations: Mapping[int, Location],
    *,
    ordered: bool = False,
    checked: Mapping[int, Collection[str]] | None = None,
) -> list[int]:
    """Raises if an input has changed or can't be reached. Returns the numbers of the sources that were compared.

    `locations` says where to read each source. `checked` lists, per source, the ids that the caller has compared.
    """
    compared, unchecked = [], []
    for number, source in enumerate(stored.manifest.sources):
        done = (checked or {}).get(number, ())
        if source.kind in IN_MEMORY or not (source.rows or number in locations):
            continue
        if done and all(id in done for id, _ in stored_captions(stored, number)):
            continue
        if number not in locations:
            unchecked.append(source.name)
            continue
        if not _is_unchanged_tar(source, where := locations[number]):
            rows, entries = stored_captions(stored, number), _current_captions(stored, number, where)
            _compare(stored, where, rows, entries, done, ordered)
        compared.append(number)
    if unchecked and not stored.is_fresh:
        raise InputError(
            f"These inputs can't be reached, so the store may lack edits to their captions: {examples(unchecked)}. "
            "If they have moved, extract them from their new place, which encodes only what has changed. To export "
            "the store's captions as they are, pass --as-stored."
        )
    return compared


def _current_captions(stored: Stored, number: int, location: Location) -> Iterator[CaptionRow]:
    try:
        yield from ((e.id or "", e.caption) for e in read_entries(stored, number, location) if e.caption)
    except InputError as error:
        raise InputError(
            f"An input has changed since the store was made. {error} {_advice(stored, location)}"
        ) from None


def _is_unchanged_tar(source: SourceRecord, location: Location) -> bool:
    """Only for a tar is the stamp trusted, because reading its captions means reading its images too."""
    if source.kind != "webdataset":
        return False
    try:
        return [now.signature for now in sources_at(location)] == [source.stamp]
    except InputError:
        return False


def _compare(
    stored: Stored,
    where: Location,
    rows: Iterator[CaptionRow],
    entries: Iterator[CaptionRow],
    done: Collection[str],
    ordered: bool,
) -> None:
    """Compares the two streams row by row. Only if their ids diverge is the rest of both matched by id."""
    changed = Tally()
    for row, entry in itertools.zip_longest(rows, entries):
        if not row or not entry or row[0] != entry[0]:
            rest = itertools.chain([row] if row else [], rows), itertools.chain([entry] if entry else [], entries)
            _compare_by_id(stored, where, *rest, done, ordered, changed)
            break
        if row != entry and row[0] not in done:
            changed.add(row[0])
    refuse_changed(stored, changed, where)


def _compare_by_id(
    stored: Stored,
    where: Location,
    rows: Iterator[CaptionRow],
    entries: Iterator[CaptionRow],
    done: Collection[str],
    ordered: bool,
    changed: Tally,
) -> None:
    now, before = DiskDict[tuple[str, int, CaptionRow]](), DiskDict[bool]()
    for position, (key, entry) in enumerate(_keyed(entries)):
        now[key] = key, position, entry
    last, is_reordered = -1, False
    for key, row in _keyed(rows):
        before[key] = True
        _, position, found = now.get(key) or (key, -1, None)
        if found != row and row[0] not in done:
            changed.add(row[0])
        last, is_reordered = position, is_reordered or position <= last
    refuse_changed(stored, changed, where)
    if ordered and is_reordered:
        raise InputError(
            f"The rows of {where} are in another order than when the store was made. {_advice(stored, where)}"
        )
    if added := Tally(entry[0] for key, _, entry in now.values() if key not in before):
        raise InputError(
            f"{where} has {len(added):,} row(s) that are not in the store: {added}. {_advice(stored, where)}"
        )


def _keyed(rows: Iterable[CaptionRow]) -> Iterator[tuple[str, CaptionRow]]:
    """An id may repeat, so a row's key also holds the number of its occurrence."""
    seen = DiskDict[int]()
    for row in rows:
        if earlier := seen.add(row[0], 1):
            seen[row[0]] = earlier + 1
        yield f"{earlier or 0}:{row[0]}", row


def refuse_changed(stored: Stored, ids: Tally, where: Location) -> None:
    if ids:
        more = f" So have {len(ids) - 1:,} more." if len(ids) > 1 else ""
        raise InputError(
            f"The caption of {ids.first[0]!r} has changed in {where} since the store was made, or was removed.{more} "
            + _advice(stored, where)
        )


def _advice(stored: Stored, where: Location) -> str:
    """`where` is an input, or the copy of one that belongs to --out, which `update` does not read."""
    is_input = any(source.name == str(where) for source in stored.manifest.sources)
    repair = stored.repair() if is_input else f"Extract {where} into the store"
    return f"{repair} first. To export the store's captions as they are, pass --as-stored."
