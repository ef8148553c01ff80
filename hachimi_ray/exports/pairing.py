"""For caches that lie beside images: which image each row belongs to, and whether its caption is still that row's."""

import logging
import posixpath
from collections.abc import Callable, Collection

from hachimi_ray.errors import InputError
from hachimi_ray.exports.captions import (
    IN_MEMORY,
    at_hand,
    check_captions,
    read_entries,
    refuse_changed,
    stored_captions,
)
from hachimi_ray.exports.plan import Stored, examples
from hachimi_ray.location import Location
from hachimi_ray.prompts.formats.captions import CAPTION_EXTENSIONS
from hachimi_ray.prompts.formats.images import split_extension
from hachimi_ray.prompts.rows import image_stem, is_image
from hachimi_ray.store.manifest import SourceRecord

log = logging.getLogger(__name__)

_TABLES = ("csv", "tsv", "jsonl", "json", "parquet")


def image_finder(source: SourceRecord, out: Location, names: Collection[str]) -> Callable[[str], str]:
    """Turns an id into a path in `out`. A table may spell it as an absolute path, or from the table's own folder."""
    top, table_folder = f"{out}/", posixpath.dirname(source.name)

    def find(id: str) -> str:
        for path in (id, posixpath.join(table_folder, id.removeprefix("./"))):
            inner = path.removeprefix(top)
            if inner != path and (path == id or (id not in names and inner in names)):
                return inner
        return id.removeprefix("./")

    return find


def check_folder(stored: Stored, out: Location, names: Collection[str], *, as_stored: bool) -> None:
    """Refuse to give an image in `out` the embedding of another image's caption, or of an old one."""
    locations = {} if as_stored else at_hand(stored.manifest.sources)
    tables = [posixpath.basename(source.name) for source in stored.manifest.sources]
    for number, source in enumerate(stored.manifest.sources):
        # A copy of a folder holds a copy of the table that lay among its images.
        name = tables[number]
        if not as_stored and source.kind in _TABLES and name in names and tables.count(name) == 1:
            locations[number] = out / name
    checked = {} if as_stored else _check_caption_files(stored, out, names, locations.keys())
    if not as_stored:
        check_captions(stored, locations, checked=checked)
    _check_ids(stored, out, names, locations, as_stored)


def _check_caption_files(
    stored: Stored, out: Location, names: Collection[str], present: Collection[int]
) -> dict[int, set[str]]:
    """Returns, by source, the ids whose caption in `out` was compared: it outranks the one in their source."""
    has_captions = any(split_extension(name)[1] in CAPTION_EXTENSIONS for name in names)
    checked: dict[int, set[str]] = {}
    readings = {}
    for number, rows in stored_captions(stored):
        source = stored.manifest.sources[number]
        if source.kind != "images" and not has_captions:
            continue
        if (options := repr(source.options)) not in readings:
            readings[options] = {entry.id: entry.caption for entry in read_entries(stored, number, out, "images")}
        now = readings[options]
        if source.kind == "images":
            # A copy of the images alone has lost no caption.
            strict = has_captions or number not in present
            checked[number] = {id for id, _ in rows if id in now and (strict or now[id])}
            refuse_changed([id for id, caption in rows if id in checked[number] and now[id] != caption], out)
            continue
        find, by_stem = image_finder(source, out, names), {image_stem(id or ""): found for id, found in now.items()}
        beside = ((id, prompts[0], by_stem.get(image_stem(find(id)))) for id, (prompts, _) in rows)
        if differing := [id for id, prompt, found in beside if found and found[0][0] != prompt.strip()]:
            log.warning(
                "%s image(s) in %s have a caption there that differs from the exported one in %s: %s.",
                f"{len(differing):,}",
                out,
                source.name,
                examples(differing),
            )
    return checked


def _check_ids(
    stored: Stored, out: Location, names: Collection[str], locations: dict[int, Location], as_stored: bool
) -> None:
    """An id that the user did not choose, and that is no image's name, may match an image by accident."""
    stems, first = {image_stem(name) for name in names if is_image(name)}, 0
    for number, rows in stored_captions(stored):
        source = stored.manifest.sources[number]
        numbers, first = [id for row, (id, _) in enumerate(rows, first) if id == str(row)], first + len(rows)
        if source.kind in ("images", "webdataset") or all(is_image(id) for id, _ in rows):
            continue
        if source.kind in _TABLES and number in locations:
            numbers = _check_table(stored, number, locations[number])
        elif source.kind in _TABLES and not as_stored and not source.options["id_column"] and stems & set(numbers):
            raise InputError(
                f"The ids of {source.name} may be row numbers, and the file is not at hand to show which image each "
                "row belongs to. Run `hachimi extract` again with --id-column naming the column of image paths, "
                "or pass --as-stored if row N does belong to the image named N."
            )
        if numbers:
            log.warning(
                "%s row(s) of %s have their row number as their id, so row %s is written for the image named %s, "
                "and so on. If that is not its image, extract a table with --id-column naming a column of image paths.",
                f"{len(numbers):,}",
                "the input" if source.kind in IN_MEMORY else source.name,
                numbers[0],
                numbers[0],
            )


def _check_table(stored: Stored, number: int, table: Location) -> list[str]:
    """Refuse a table that names other images than its ids do. Returns the ids that are row numbers and name none."""
    is_chosen = bool(stored.manifest.sources[number].options["id_column"])
    entries = [(entry.id, entry) for entry in read_entries(stored, number, table) if entry.id and entry.caption]
    names_images = any(is_image(id) for id, _ in entries)
    for id, entry in entries:
        if entry.is_numbered and not entry.image and names_images:
            raise InputError(
                f"Row {id} of {table} names no image, though other rows do. Add it and run `hachimi extract` again."
            )
        if entry.image and (entry.is_numbered or not (is_chosen or is_image(id))) and not _names(entry.image, id):
            kind = "its row number" if entry.is_numbered else "its id"
            raise InputError(
                f"A row of {table} belongs to the image {entry.image!r}, but its cache would be named by {kind}, {id}. "
                "Run `hachimi extract` again with --id-column naming the column that names the images; "
                "nothing will be encoded again. The next export then also corrects the caches of earlier ones."
            )
    return [id for id, entry in entries if entry.is_numbered and not entry.image]


def _names(image: str, id: str) -> bool:
    return f"/{image_stem(image)}".endswith(f"/{id}")
