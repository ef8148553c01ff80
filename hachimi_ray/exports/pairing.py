"""Pairs rows with the images in a folder, for caches that are written beside the images."""

import logging
import posixpath
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from hachimi_ray.errors import InputError
from hachimi_ray.exports.captions import read_entries, stored_captions
from hachimi_ray.exports.stored import IN_MEMORY, TABLES, Stored
from hachimi_ray.location import Location, spelled_out
from hachimi_ray.prompts.image_paths import is_image
from hachimi_ray.prompts.rows import image_stem

log = logging.getLogger(__name__)


def image_finder(sources: Sequence[str], out: Location, names: Collection[str]) -> Callable[[str], str]:
    """Returns a function from an id to a path relative to `out`, whose files are `names`.

    An id may also be an absolute path, or relative to its table. `sources` are the paths of the table and its copy.
    """
    top, table_folders = f"{out}/", [posixpath.dirname(source) for source in sources]

    def find(id: str) -> str:
        for path in (id, *(posixpath.join(folder, id.removeprefix("./")) for folder in table_folders)):
            inner = path.removeprefix(top)
            if inner != path and (path == id or (id not in names and inner in names)):
                return inner
        return id.removeprefix("./")

    return find


def require_a_match(stored: Stored, out: Location, names: Collection[str], paths: Sequence[str]) -> None:
    """Refuses a folder that holds images, if none of them is among the rows' `paths`."""
    images, stems = [name for name in names if is_image(name)], set(map(image_stem, paths))
    if not images or not stems.isdisjoint(map(image_stem, images)):
        return
    # If an image's full path ends in an id, the part before the id is a folder that would match.
    matches: Counter[str] = Counter()
    for image in images:
        parts = f"{out}/{image_stem(image)}".split("/")
        matches.update("/".join(parts[:cut]) for cut in range(1, len(parts)) if "/".join(parts[cut:]) in stems)
    if matches:
        sources = {source.name for source in stored.manifest.sources}
        advice = f"They match with --out {max(matches, key=lambda folder: (matches[folder], folder in sources))}"
    else:
        advice = "Pass --out with the images' folder, or extract with --id-column naming the column of image paths."
    raise InputError(
        spelled_out(
            f"The rows' ids, such as {paths[0]!r}, match none of the images in {out}, such as '{images[0]}'. "
            f"Nothing was changed. {advice}"
        )
    )


def check_ids(stored: Stored, names: Collection[str], locations: Mapping[int, Location], *, as_stored: bool) -> None:
    """Refuses ids that may match an image by accident: those that the user did not choose and that name no image."""
    stems = {image_stem(name) for name in names if is_image(name)}
    for number, source in enumerate(stored.manifest.sources):
        if source.kind in ("images", "webdataset"):
            continue
        ids = [id for id, _ in stored_captions(stored, number)]
        if all(map(is_image, ids)):
            continue
        numbers = [id for row, id in enumerate(ids, stored.first_rows[number]) if id == str(row)]
        if source.kind in TABLES and number in locations:
            numbers = _check_table(stored, number, locations[number], names_images=any(map(is_image, ids)))
        elif source.kind in TABLES and not as_stored and not source.options["id_column"] and stems & set(numbers):
            raise InputError(
                f"The ids of {source.name} may be row numbers, and the file can't be read to see which image each "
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


def _check_table(stored: Stored, number: int, table: Location, *, names_images: bool) -> list[str]:
    """Refuses a table whose image column disagrees with its ids. Returns the ids of numbered rows without an image."""
    is_chosen, numbers = bool(stored.manifest.sources[number].options["id_column"]), []
    for id, caption, is_numbered, image in read_entries(stored, number, table):
        if not id or not caption:
            continue
        if is_numbered and not image:
            if names_images:
                raise InputError(
                    f"Row {id} of {table} names no image, though other rows do. Add it and run `hachimi extract` again."
                )
            numbers.append(id)
        if image and (is_numbered or not (is_chosen or is_image(id))) and not _is_name_of(image, id):
            kind = "its row number" if is_numbered else "its id"
            raise InputError(
                f"A row of {table} belongs to the image {image!r}, but its cache would be named by {kind}, {id}. "
                "Run `hachimi extract` again with --id-column naming the column that names the images; "
                "nothing will be encoded again. The next export then also corrects the caches that were written before."
            )
    return numbers


def _is_name_of(image: str, id: str) -> bool:
    return f"/{image_stem(image)}".endswith(f"/{id}")
