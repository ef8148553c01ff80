"""Checks the captions that belong to the folder that caches are written to.

That folder may be an edited copy of the input, so its own captions take precedence over the input's. They can be in
caption files, in a metadata file, or in a copy of the input's table.
"""

import contextlib
import logging
import posixpath
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import pyarrow as pa

from hachimi_ray.errors import InputError
from hachimi_ray.exports.caption_check import Caption, check_captions, read_entries, refuse_changed, stored_captions
from hachimi_ray.exports.plan import Tally, examples
from hachimi_ray.exports.view import TABLES, Stored
from hachimi_ray.location import Location, is_utf8
from hachimi_ray.prompts.formats.caption_files import CAPTION_EXTENSIONS
from hachimi_ray.prompts.formats.registry import kind_of
from hachimi_ray.prompts.image_paths import image_stem, is_image, split_extension
from hachimi_ray.prompts.sources import metadata_files

log = logging.getLogger(__name__)

_LEVELS = 3  # how far above a table, and above the images, the top folder of their dataset may be

_Metadata = dict[Location, dict[str, set[str]]]  # per file, the captions of each image, by its path without extension


def find_tables(stored: Stored, out: Location) -> dict[int, Location]:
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
    stored: Stored,
    out: Location,
    names: Collection[str],
    tables: Mapping[int, Location],
    finders: Sequence[Callable[[str], str]],
) -> list[str]:
    """Raises if a caption has changed. Returns the inputs that were checked because `out` had nothing to compare.

    `names` are the files in `out`, `tables` come from `find_tables`, and `finders` map each source's ids to `names`.
    """
    locations = {**stored.reachable_sources, **tables}
    has_captions = any(split_extension(name)[1] in CAPTION_EXTENSIONS for name in names)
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
            verdicts = dict(_compare(stored, number, finders[number], captions))
            refuse_changed(stored, Tally(id for id, is_same in verdicts.items() if not is_same), file)
            done.update(verdicts)
        # In a copy of the images alone, a missing caption is not a deleted one.
        strict = has_captions or number not in locations
        rows = [row for row in stored_captions(stored, number) if row[0] in beside and row[0] not in done]
        rows = [(id, caption) for id, caption in rows if strict or beside[id]]
        refuse_changed(stored, Tally(id for id, caption in rows if beside[id] != caption), out)
        done.update(id for id, _ in rows)
    compared = check_captions(stored, locations, checked=checked)
    if not any(map(is_image, names)):
        return []
    return [
        stored.manifest.sources[number].name for number in compared if not (number in tables or checked.get(number))
    ]


def _read_metadata(stored: Stored, number: int, out: Location, files: list[str]) -> _Metadata:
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


def _compare(
    stored: Stored, number: int, find: Callable[[str], str], captions: Mapping[str, set[str]]
) -> Iterator[tuple[str, bool]]:
    """Yields the id of each row whose image is in `captions`, and whether the exported caption is among its own."""
    for id, (prompts, _) in stored_captions(stored, number) if captions else ():
        if found := captions.get(image_stem(find(id))):
            yield id, prompts[0].strip() in found


def _warn_of_differences(stored: Stored, number: int, find: Callable[[str], str], captions: _Metadata) -> None:
    """The user chose this source over the captions beside the images, so a difference is not an error."""
    for where, of_images in captions.items():
        if differing := [id for id, is_same in _compare(stored, number, find, of_images) if not is_same]:
            log.warning(
                "%s image(s) have a caption in %s that differs from the exported one in %s: %s.",
                f"{len(differing):,}",
                where,
                stored.manifest.sources[number].name,
                examples(differing),
            )
