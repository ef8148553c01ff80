"""Pairs each row with its image, for the trainers whose caches are kept beside the images."""

import dataclasses
import logging
import posixpath
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from hachimi_ray.errors import InputError
from hachimi_ray.exports.caption_check import check_captions, check_folder, find_tables, read_entries, stored_captions
from hachimi_ray.exports.plan import Tally, examples, inside, refuse_repeats
from hachimi_ray.exports.view import TABLES, StoreView, command
from hachimi_ray.location import Location, is_uri, locate, spelled_out
from hachimi_ray.options import ModelOptions
from hachimi_ray.prompts.image_paths import CONFIGS, image_stem, is_image, is_mask, is_video
from hachimi_ray.prompts.listing import files_under
from hachimi_ray.store.manifest import IN_MEMORY, SourceRecord
from hachimi_ray.store.read.rows import Row

log = logging.getLogger(__name__)


class Images(NamedTuple):
    names: dict[Location, Collection[str]]  # the files in each folder of the dataset, by relative path
    whole: set[Location]  # the folders of which the trainer takes every image, whether the store has it or not
    of: Callable[[Row], Location]

    @property
    def folders(self) -> list[Location]:
        return list(self.names)


def image_rows(stored: StoreView) -> Iterator[Row]:
    """The rows without those of a folder's videos, which these trainers pass over."""
    sources = stored.manifest.sources
    return (row for row in stored.rows if not (sources[row.source].kind == "images" and is_video(row.id)))


def find_images(stored: StoreView, out: Location | None, *, as_stored: bool) -> Images:
    """The images where the inputs have them, or those in `out`. Unless `as_stored`, their captions are checked."""
    if out is not None:
        return _in_folder(stored, out, as_stored=as_stored)
    images = _where_read(stored)
    if not as_stored:
        check_captions(stored, stored.reachable_sources)
    return images


def _where_read(stored: StoreView) -> Images:
    sources, reachable = stored.manifest.sources, stored.reachable_sources
    names: dict[Location, Collection[str]] = {}
    whole, gone = set(), Tally()
    for number, source in enumerate(sources):
        if source.kind == "images":
            _require_reachable(source, number in reachable)
            names[reachable[number]] = files_under(reachable[number]).keys()
            whole.add(reachable[number])

    def image_of(row: Row) -> Location:
        source = sources[row.source]
        if source.kind == "images":
            return reachable[row.source] / row.id
        path = source.image_path(row.id)
        if path is None or not (image := locate(path, reachable.values())):
            raise _needs_out(source, f"its id {row.id!r} is not the path of an image that can be reached")
        return image

    for row in stored.rows:
        source = sources[row.source]
        if source.kind == "images":
            is_there = row.id in names[reachable[row.source]]
        else:
            if (folder := (image := image_of(row)).parent) not in names:
                names[folder] = {info.base_name for info in folder.list()}
            if source.kind != "kohya":
                if image.name not in names[folder]:
                    raise _needs_out(source, f"there is no image at {image}")
                whole.add(folder)
            # With a metadata file, kohya can train from cached latents alone.
            is_there = bool(names[folder])
        if not is_there:
            gone.add(row.id)
    if gone:
        raise InputError(
            f"{len(gone):,} image(s) were moved or deleted since the store was made: {gone}. {stored.repair()} first."
        )
    scanned = {each["image_dir"] for source in sources for each in source.subsets if not each["metadata_file"]}
    return Images(names, whole | {folder for folder in names if str(folder) in scanned}, image_of)


def _require_reachable(source: SourceRecord, is_reachable: bool) -> None:
    if not is_reachable and is_uri(source.name):
        raise InputError(
            f"The images can't be reached at {source.name}. Pass --out with the URI of their folder, "
            "including any credentials and settings."
        )
    if not is_reachable:
        raise InputError(f"The images are no longer at {source.name}. Pass --out with the folder that holds them.")


def _needs_out(source: SourceRecord, problem: str) -> InputError:
    return InputError(
        f"The image of a row of {source.name} can't be located: {problem}. Pass --out with the images' folder; "
        "the rows' ids (--id-column) must be the images' paths in it."
    )


def _in_folder(stored: StoreView, out: Location, *, as_stored: bool) -> Images:
    """Takes the ids as paths in `out`, after checking that they pair the right caption with the right image."""
    if config := next((source.name for source in stored.manifest.sources if source.kind in CONFIGS), None):
        raise InputError(
            f"{config} says where the images are, so leave out --out. If they have moved, change it. "
            f"{stored.repair()} after that, which encodes nothing."
        )
    refuse_repeats(stored.rows, "The trainer reads one cache per image, so extract a table with one row per image.")
    names, tables = files_under(out).keys(), find_tables(stored, out)
    finders = [
        _image_finder([source.name, str(tables.get(number, source.name))], out, names)
        for number, source in enumerate(stored.manifest.sources)
    ]
    join, paths = inside(out), [finders[row.source](row.id) for row in stored.rows]
    for path in paths:
        join(path)
    _check_ids(stored, out, names, paths, {} if as_stored else stored.reachable_sources | tables)
    _require_a_match(stored, out, names, paths)
    # This comes last, because it may advise --as-stored, with which the ids are not compared with their table.
    if not as_stored and (substitutes := check_folder(stored, out, names, tables, finders)):
        log.warning(
            "No captions in %s could be checked, so the store was checked against %s instead.",
            out,
            examples(substitutes),
        )
    return Images({out: names}, {out}, lambda row: out / paths[row.number])


def _image_finder(sources: Sequence[str], out: Location, names: Collection[str]) -> Callable[[str], str]:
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


def _require_a_match(stored: StoreView, out: Location, names: Collection[str], paths: Sequence[str]) -> None:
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


def _check_ids(
    stored: StoreView, out: Location, names: Collection[str], paths: Sequence[str], locations: Mapping[int, Location]
) -> None:
    """Refuses ids that may match an image by accident: those that the user did not choose and that name no image."""
    stems = {image_stem(name) for name in names if is_image(name) and not is_mask(name)}
    numbered: dict[str, int] = {}  # the ids that are row numbers, each with its source
    for number, source in enumerate(stored.manifest.sources):
        if source.kind in ("images", "webdataset"):
            continue
        ids = [id for id, _ in stored_captions(stored, number)]
        if all(map(is_image, ids)):
            continue
        # A column named id may hold nothing but the row numbers, so it counts as them unless the user chose it.
        others = {id: str(row) for row, id in enumerate(ids, stored.first_rows[number]) if not is_image(id)}
        is_serial = not source.options.get("id_column") and all(id == row for id, row in others.items())
        numbers = list(others) if is_serial else []
        if source.kind in TABLES and number in locations:
            names_images = any(map(is_image, ids))
            numbers = _check_table(stored, number, locations[number], names_images=names_images, is_serial=is_serial)
        numbered |= dict.fromkeys(numbers, number)
    if numbered:
        named = {image_stem(path) for path in paths if path not in numbered}
        _check_row_numbers(stored, out, stems - named, numbered)


def _check_row_numbers(stored: StoreView, out: Location, stems: set[str], numbered: Mapping[str, int]) -> None:
    """One gap or offset in the images' numbers would give each later image the caption of its neighbour."""
    number, last = next(iter(numbered.values())), len(numbered) - 1
    source = stored.manifest.sources[number]
    name = "the input" if source.kind in IN_MEMORY else source.name
    if not stems:
        raise InputError(
            f"The rows of {name} have only their row numbers to pair them with images, and {out} holds no image of "
            f"theirs. Put the images there first, named exactly 0 to {last}. Or extract a table with --id-column "
            "naming a column of image paths."
        )
    if stems == numbered.keys() == set(map(str, range(last + 1))):
        log.warning("The rows of %s name no image, so row N is written for the image named N, counting from 0.", name)
        return
    defaults = dataclasses.asdict(ModelOptions())
    options = {option: value for option, value in stored.model_options.items() if value != defaults.get(option)}
    options |= {option: source.options.get(option) for option in ("prefix", "suffix")}
    raise InputError(
        spelled_out(
            f"The rows of {name} have only their row numbers to pair them with images, and the {len(stems):,} "
            f"image(s) in {out} ({examples(sorted(stems))}) are not named exactly 0 to {last}. Save each caption "
            f"beside its image, as 1.txt for 1.png, run {command('extract', out, out=stored.root, **options)}, and "
            "export again. Or extract a table with --id-column naming a column of image paths."
        )
    )


def _check_table(stored: StoreView, number: int, table: Location, *, names_images: bool, is_serial: bool) -> list[str]:
    """Refuses a table whose image column disagrees with its ids. Returns the ids of numbered rows without an image."""
    is_chosen, numbers = bool(stored.manifest.sources[number].options["id_column"]), []
    for id, caption, is_numbered, image in read_entries(stored, number, table):
        if not id or not caption:
            continue
        if not image and (is_numbered or (is_serial and not is_image(id))):
            if names_images:
                raise InputError(
                    f"Row {id} of {table} names no image, though other rows do. Add it. {stored.repair()} after that."
                )
            numbers.append(id)
        if image and (is_numbered or not (is_chosen or is_image(id))) and not _is_name_of(image, id):
            kind = "its row number" if is_numbered else "its id"
            raise InputError(
                f"A row of {table} belongs to the image {image!r}, but its cache would be named by {kind}, {id}. "
                f"{stored.repair(id_column='COLUMN')}, where COLUMN names the images, which encodes nothing. "
                "The next export then also corrects the caches that were written before."
            )
    return numbers


def _is_name_of(image: str, id: str) -> bool:
    return f"/{image_stem(image)}".endswith(f"/{id}")
