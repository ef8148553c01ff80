"""Resolving the paths and patterns that the user gave into the files and folders to read."""

import dataclasses
import logging
import os
import posixpath
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.fs as pafs

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location, require_utf8
from hachimi_ray.options import InputOptions, flag_name
from hachimi_ray.prompts.formats.images import pair, split_extension
from hachimi_ray.prompts.formats.registry import FORMAT_OPTIONS, FORMATS, kind_of
from hachimi_ray.prompts.listing import expand_ranges, files_under, is_pattern, is_store, matches, without_stores
from hachimi_ray.prompts.rows import is_image
from hachimi_ray.prompts.stamps import REQUESTS, file_stamp, folder_stamp
from hachimi_ray.prompts.streams import check_encoding, compression, error_text

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    name: str  # an absolute path, or a URI without credentials
    kind: str  # a key of FORMATS
    size: int  # roughly the bytes of text to read
    stamp: str  # changes when the content does
    location: Location = dataclasses.field(repr=False)
    part: bool = False  # found through a folder or pattern, so it is allowed to be empty


def find_sources(
    inputs: Sequence[str | os.PathLike[str]], options: InputOptions, *, whole_run: bool = True
) -> list[Source]:
    """The sources in the order given, with the files of a folder or pattern sorted by path. No file is read.

    If these are the inputs of the `whole_run`, an option that applies to none of them is an error.
    """
    check_encoding(options.encoding)
    if not inputs:
        raise InputError("No input was given. Name a file of prompts or a folder of captioned images.")
    sources: dict[str, Source] = {}
    for given in inputs:
        if not os.fspath(given):
            raise InputError("An input's name is empty. Name a file of prompts or a folder of captioned images.")
        for source in sources_at(Location(given)):
            if sources.setdefault(source.name, source) is not source:
                logger.warning("%s is named twice among the inputs, and is read once.", source.name)
    if whole_run:
        formats = [FORMATS[kind] for kind in sorted({source.kind for source in sources.values()})]
        where = next(iter(sources)) if len(formats) == 1 else "any of these inputs"
        used = {option for format in formats for option in format.options}
        refuse_unused_options(options, used, where, formats[0].no_columns)
    return list(sources.values())


def sources_at(location: Location) -> list[Source]:
    def stamped(source: Source) -> Source:
        return source if source.stamp else dataclasses.replace(source, stamp=file_stamp(source.location))

    try:
        found = _find(location)
    except UnicodeError:
        raise InputError(f"A name in {location} is not valid UTF-8. Rename that file.") from None
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Can't read {location}: {error_text(error)}.") from None
    with ThreadPoolExecutor(REQUESTS) as pool:
        return list((map if location.is_local else pool.map)(stamped, found))


def refuse_unused_options(options: InputOptions, used: Collection[str], where: str, no_columns: str = "") -> None:
    """Raise if one of FORMAT_OPTIONS was given that is not among those that the inputs use."""
    defaults = InputOptions()
    for option in FORMAT_OPTIONS:
        if getattr(options, option) != getattr(defaults, option) and option not in used:
            reason = "it is for caption files" if option == "caption_lines" else no_columns
            raise InputError(f"{flag_name(option)} doesn't apply to {where}: {reason}. Leave it out.")


def metadata_files(paths: Iterable[str]) -> list[str]:
    """The tables that describe a folder of images in the layout of Hugging Face `datasets`."""
    named = (path for path in paths if posixpath.basename(path).lower().startswith("metadata."))
    return [path for path in named if kind_of(path) in ("jsonl", "csv", "parquet")]


def _find(location: Location) -> list[Source]:
    info = location.info()
    if info.type == pafs.FileType.Directory:
        return _folder(location)
    if info.type != pafs.FileType.NotFound:
        return [_file(location, info)]
    if not is_pattern(location):
        raise InputError(f"{location} does not exist.")
    if numbered := expand_ranges(location):
        return [dataclasses.replace(source, part=True) for one in numbered for source in _find(one)]
    if location.name == "**":
        return _find(location.parent)
    sources = []
    for match, info in without_stores(location, matches(location)):
        try:
            sources += _folder(match) if info.type == pafs.FileType.Directory else [_file(match, info, part=True)]
        except InputError:
            if info.is_file or not is_store(match) or files_under(match):
                raise
    if not sources:
        raise InputError(f"{location} does not exist, and as a pattern it matches nothing.")
    return sources


def _file(location: Location, info: pafs.FileInfo, part: bool = False) -> Source:
    require_utf8(location.path)
    if not info.is_file:
        raise InputError(f"{location} is a pipe or a device, and inputs are read more than once. Save it to a file.")
    kind = kind_of(location.name)
    if is_image(location.name):
        raise InputError(f"{location} is an image. To read its caption, name its folder: {location.parent}")
    if kind is None:
        *others, last = (f".{format.extensions[0]}" for format in FORMATS.values() if format.extensions)
        raise InputError(
            f"Can't tell the format of {location} from its name. Save it as {', '.join(others)} or {last}, "
            "which may be followed by .gz, .zst or .bz2."
        )
    if not info.size and not part:
        raise InputError(f"{location} is empty.")
    size = info.size * (4 if compression(location.name) and kind != "webdataset" else 1)
    return Source(str(location), kind, size, "", location, part)


def _folder(folder: Location) -> list[Source]:
    require_utf8(folder.path)
    files = files_under(folder)
    pairs = pair(files)
    captions = {caption for captions in pairs.values() for caption in captions}
    metadata = metadata_files(files)
    tars = [path for path in files if kind_of(path) == "webdataset"]
    by_kind = ([path for path in files if kind_of(path) == kind] for kind in ("parquet", "jsonl", "csv", "tsv"))
    if captions or (pairs and not metadata and not tars):
        if metadata:
            logger.info("%s: reading the caption files. To read %s instead, name that file.", folder, metadata[0])
        elif not captions and (tables := next(filter(None, by_kind), None)):
            logger.warning("%s: no image has a caption file. If %s holds the captions, name it.", folder, tables[0])
        size = sum(files[path].size for path in captions) + sum(map(len, pairs))
        stamp = folder_stamp(folder, pairs, {path: info for path, info in files.items() if path in captions})
        return [Source(str(folder), "images", size, stamp, folder)]
    # Tars come before Parquet: img2dataset writes each caption to both.
    chosen = (pairs and metadata) or tars or next(filter(None, by_kind), None)
    if not chosen:
        others = [path for path in files if kind_of(path) and split_extension(path)[1]]
        hint = f" To read files such as {others[0]} as prompts, name them, or give a pattern." if others else ""
        raise InputError(f"{folder} holds no images, tars or tables.{hint}")
    sources = [_file(folder / path, files[path], part=len(chosen) > 1) for path in chosen]
    logger.info("%s: reading %s%s.", folder, chosen[0], f" and {len(chosen) - 1:,} more like it" * (len(chosen) > 1))
    return sources
