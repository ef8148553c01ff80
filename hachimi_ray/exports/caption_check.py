"""Compares a store's rows with their captions as they are now, so that an outdated one is never exported.

The folder that caches are written to may be an edited copy of the input, so its own captions take precedence over the
input's. They can be in caption files, in a metadata file, or in a copy of the input's table.
"""

import contextlib
import dataclasses
import itertools
import logging
import posixpath
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from hachimi_ray.errors import InputError
from hachimi_ray.exports.disk_dict import DiskDict
from hachimi_ray.exports.plan import Tally, examples
from hachimi_ray.exports.view import TABLES, StoreView
from hachimi_ray.location import Location, is_utf8
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.checks import skip_refused
from hachimi_ray.prompts.formats.images import caption_extensions
from hachimi_ray.prompts.formats.registry import kind_of
from hachimi_ray.prompts.image_paths import image_stem, is_image
from hachimi_ray.prompts.read import read_source
from hachimi_ray.prompts.rows import with_image_ids
from hachimi_ray.prompts.sources import Source, metadata_files, sources_at
from hachimi_ray.store.manifest import IN_MEMORY, SourceRecord
from hachimi_ray.text.dialects.dialect import Loaded
from hachimi_ray.text.dialects.registry import dialect_named

log = logging.getLogger(__name__)

_SLICE_ROWS = 1024
_LEVELS = 3  # how far above a table, and above the images, the top folder of their dataset may be

Caption = tuple[list[str], list[str] | None]  # the prompts and the second prompts, without shuffled variants
CaptionRow = tuple[str, Caption]  # an id and its caption
_Metadata = dict[Location, dict[str, set[str]]]  # per file, the captions of each image, by its path without extension


class Entry(NamedTuple):
    """A record of an input, as it reads today."""

    id: str | None  # the id that a store would give it; None for a bad record that has none
    caption: Caption | None  # None for a bad record
    is_numbered: bool  # whether the id is a row number
    image: str | None


def stored_captions(stored: StoreView, number: int) -> Iterator[CaptionRow]:
    """Streams the stored rows of source `number`."""
    variants = InputOptions(**stored.manifest.sources[number].options).tag_variants
    for batch in stored.source_batches(number, ["id", "prompts", "prompts_2"]):
        for id, prompts, second in _python_rows(batch):
            yield id, (prompts[: len(prompts) // variants], second and second[: len(second) // variants])


def read_entries(
    stored: StoreView, number: int, location: Location, kind: str | None = None, **changes: str | None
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
    stored: StoreView,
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


def _current_captions(stored: StoreView, number: int, location: Location) -> Iterator[CaptionRow]:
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
    stored: StoreView,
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
    _refuse_changed(stored, changed, where)


def _compare_by_id(
    stored: StoreView,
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
    _refuse_changed(stored, changed, where)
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


def _refuse_changed(stored: StoreView, ids: Tally, where: Location) -> None:
    if ids:
        more = f" So have {len(ids) - 1:,} more." if len(ids) > 1 else ""
        raise InputError(
            f"The caption of {ids.first[0]!r} has changed in {where} since the store was made, or was removed.{more} "
            + _advice(stored, where)
        )


def _advice(stored: StoreView, where: Location) -> str:
    """`where` is an input, or the copy of one that belongs to --out, which `update` does not read."""
    is_input = any(source.name == str(where) for source in stored.manifest.sources)
    repair = stored.repair() if is_input else f"Extract {where} into the store"
    return f"{repair} first. To export the store's captions as they are, pass --as-stored."


def find_tables(stored: StoreView, out: Location) -> dict[int, Location]:
    """By source number, the table that belongs to the images in `out`: the input itself, or its copy.

    A copy has the same position relative to `out` as the input has relative to the original images.
    """
    sources = stored.manifest.sources
    tails = {number: _tails(source.name) for number, source in enumerate(sources) if source.kind in TABLES}
    uses = Counter(tail for some in tails.values() for tail in some)
    tables = {}
    for number, some in tails.items():
        unique = [tail for tail in some if uses[tail] == 1]
        if found := next(_tables_near(out, unique, stored.reachable_sources.get(number)), None):
            tables[number] = found
    return tables


def _tails(path: str) -> list[str]:
    """c.csv, b/c.csv and a/b/c.csv, for a path that ends so."""
    parts = path.rpartition("://")[2].split("/")[1:]
    return ["/".join(parts[-count:]) for count in range(1, min(len(parts), _LEVELS) + 1)]


def _tables_near(out: Location, tails: list[str], original: Location | None) -> Iterator[Location]:
    top = out
    for _ in range(_LEVELS):
        below = out.path.removeprefix(top.path).strip("/")
        for tail in tails:
            table, original_top = top / tail, original
            for _ in tail.split("/"):
                original_top = original_top and original_top.parent
            if table == original and below and "/" in tail:
                continue  # they merely share a parent folder, as a dataset and its copy do
            # Outside `out`, an equal name is not enough: the original must have the same folder of images.
            if _exists(table) and (not below or not original_top or _exists(original_top / below)):
                yield table
        if "/" not in top.path.rstrip("/"):
            return
        top = top.parent


def _exists(location: Location) -> bool:
    try:
        return location.exists()
    except (OSError, pa.ArrowException):  # the user may have no access to the folders above `out`
        return False


def check_folder(
    stored: StoreView,
    out: Location,
    names: Collection[str],
    tables: Mapping[int, Location],
    finders: Sequence[Callable[[str], str]],
) -> list[str]:
    """Raises if a caption has changed. Returns the inputs that were checked because `out` had nothing to compare.

    `names` are the files in `out`, `tables` come from `find_tables`, and `finders` map each source's ids to `names`.
    """
    locations = {**stored.reachable_sources, **tables}
    readings = (InputOptions(**source.options) for source in stored.manifest.sources)
    endings = tuple({f".{each.lower()}" for options in readings for each in caption_extensions(options)})
    has_captions = any(name.lower().endswith(endings) for name in names)
    # As in `hachimi extract`, caption files take precedence over metadata files.
    metadata = [] if has_captions else [name for name in metadata_files(names) if is_utf8(name)]
    metadata = [name for name in metadata if out / name not in tables.values()]
    checked: dict[int, set[str]] = {}
    # Consecutive sources with the same options share one reading of the folder.
    options = None
    beside: dict[str, Caption | None] = {}
    described: _Metadata = {}
    for number, source in enumerate(stored.manifest.sources):
        if source.options != options:
            options, described, beside = source.options, _read_metadata(stored, number, out, metadata), {}
        if not beside and (has_captions or source.kind == "images"):
            beside = {entry.id or "": entry.caption for entry in read_entries(stored, number, out, "images")}
        if source.kind != "images":
            from_files = {image_stem(id): {caption[0][0].strip()} for id, caption in beside.items() if caption}
            _warn_of_differences(stored, number, finders[number], described if described else {out: from_files})
            continue
        done = checked.setdefault(number, set())
        for file, captions in described.items():
            verdicts = dict(_agreements(stored, number, finders[number], captions))
            _refuse_changed(stored, Tally(id for id, is_same in verdicts.items() if not is_same), file)
            done.update(verdicts)
        # In a copy of the images alone, a missing caption is not a deleted one.
        strict = has_captions or number not in locations
        rows = [row for row in stored_captions(stored, number) if row[0] in beside and row[0] not in done]
        rows = [(id, caption) for id, caption in rows if strict or beside[id]]
        _refuse_changed(stored, Tally(id for id, caption in rows if beside[id] != caption), out)
        done.update(id for id, _ in rows)
    compared = check_captions(stored, locations, checked=checked)
    if not any(map(is_image, names)):
        return []
    return [
        stored.manifest.sources[number].name for number in compared if not (number in tables or checked.get(number))
    ]


def _read_metadata(stored: StoreView, number: int, out: Location, files: list[str]) -> _Metadata:
    """Reads the files with the prefix and suffix of source `number`. A file without a caption column is left out."""
    found: _Metadata = {}
    for name in files:
        with contextlib.suppress(InputError):
            captions: dict[str, set[str]] = {}
            for entry in read_entries(
                stored, number, out / name, kind_of(name), column=None, column_2=None, id_column=None
            ):
                image = entry.id if is_image(entry.id or "") else entry.image
                if image and entry.caption:
                    path = posixpath.normpath(posixpath.join(posixpath.dirname(name), image))
                    captions.setdefault(image_stem(path), set()).add(entry.caption[0][0].strip())
            found[out / name] = captions
    return found


def _agreements(
    stored: StoreView, number: int, find: Callable[[str], str], captions: Mapping[str, set[str]]
) -> Iterator[tuple[str, bool]]:
    """Yields the id of each row whose image is in `captions`, and whether the exported caption is among its own."""
    for id, (prompts, _) in stored_captions(stored, number) if captions else ():
        if found := captions.get(image_stem(find(id))):
            yield id, prompts[0].strip() in found


def _warn_of_differences(stored: StoreView, number: int, find: Callable[[str], str], captions: _Metadata) -> None:
    """The user chose this source over the captions beside the images, so a difference is not an error."""
    for where, of_images in captions.items():
        if differing := [id for id, is_same in _agreements(stored, number, find, of_images) if not is_same]:
            log.warning(
                "%s image(s) have a caption in %s that differs from the exported one in %s: %s.",
                f"{len(differing):,}",
                where,
                stored.manifest.sources[number].name,
                examples(differing),
            )
