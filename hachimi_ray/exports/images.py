"""Finds each row's image, for the trainers whose caches are kept beside the images."""

import logging
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from hachimi_ray.errors import InputError
from hachimi_ray.exports.caption_check import check_captions
from hachimi_ray.exports.folder_captions import check_folder, find_tables
from hachimi_ray.exports.pairing import check_ids, image_finder, require_a_match
from hachimi_ray.exports.plan import Tally, examples, inside, refuse_repeats
from hachimi_ray.exports.view import Stored
from hachimi_ray.location import Location, is_uri, locate
from hachimi_ray.prompts.image_paths import is_video
from hachimi_ray.prompts.listing import files_under
from hachimi_ray.store.manifest import SourceRecord
from hachimi_ray.store.read.rows import Row

log = logging.getLogger(__name__)


class Images(NamedTuple):
    names: dict[Location, Collection[str]]  # the files in each folder of the dataset, by relative path
    whole: set[Location]  # the folders of which the trainer takes every image, whether the store has it or not
    of: Callable[[Row], Location]

    @property
    def folders(self) -> list[Location]:
        return list(self.names)


def image_rows(stored: Stored) -> Iterator[Row]:
    """The rows without those of a folder's videos, which these trainers pass over."""
    sources = stored.manifest.sources
    return (row for row in stored.rows if not (sources[row.source].kind == "images" and is_video(row.id)))


def find_images(stored: Stored, out: Location | None, *, as_stored: bool) -> Images:
    """The images where the inputs have them, or those in `out`. Unless `as_stored`, their captions are checked."""
    if out is not None:
        return _in_folder(stored, out, as_stored=as_stored)
    images = _where_read(stored)
    if not as_stored:
        check_captions(stored, stored.reachable_sources)
    return images


def _where_read(stored: Stored) -> Images:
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


def _in_folder(stored: Stored, out: Location, *, as_stored: bool) -> Images:
    """Takes the ids as paths in `out`, after checking that they pair the right caption with the right image."""
    if config := next((source.name for source in stored.manifest.sources if source.kind == "kohya"), None):
        raise InputError(
            f"{config} says where the images are, so leave out --out. If they have moved, change it. "
            f"{stored.repair()} after that, which encodes nothing."
        )
    refuse_repeats(stored.rows, "The trainer reads one cache per image, so extract a table with one row per image.")
    names, tables = files_under(out).keys(), find_tables(stored, out)
    finders = [
        image_finder([source.name, str(tables.get(number, source.name))], out, names)
        for number, source in enumerate(stored.manifest.sources)
    ]
    join, paths = inside(out), [finders[row.source](row.id) for row in stored.rows]
    for path in paths:
        join(path)
    check_ids(stored, out, names, paths, {} if as_stored else stored.reachable_sources | tables)
    require_a_match(stored, out, names, paths)
    # This comes last, because it may advise --as-stored, with which the ids are not compared with their table.
    if not as_stored and (substitutes := check_folder(stored, out, names, tables, finders)):
        log.warning(
            "No captions in %s could be checked, so the store was checked against %s instead.",
            out,
            examples(substitutes),
        )
    return Images({out: names}, {out}, lambda row: out / paths[row.number])
