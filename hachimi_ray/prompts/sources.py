"""Resolving the paths and patterns that the user gave into the files and folders to read."""

import contextlib
import dataclasses
import itertools
import logging
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location, require_utf8
from hachimi_ray.options import InputOptions, flag_name
from hachimi_ray.prompts.formats.arrow import data_files
from hachimi_ray.prompts.formats.config_file import is_json_config, is_yaml
from hachimi_ray.prompts.formats.configs import Config, describe, read_config
from hachimi_ray.prompts.formats.csv_header import header_in
from hachimi_ray.prompts.formats.images import caption_extensions, json_files, pair
from hachimi_ray.prompts.formats.registry import FORMAT_OPTIONS, FORMATS, OTHER_OPTIONS, kind_of
from hachimi_ray.prompts.image_paths import CONFIGS, is_image, is_media, split_extension
from hachimi_ray.prompts.listing import (
    REQUESTS,
    expand_ranges,
    file_signature,
    files_under,
    folder_signature,
    is_pattern,
    is_store,
    matches,
    without_stores,
)
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.streams import check_encoding, compression, error_text, text_start

logger = logging.getLogger(__name__)

# The options that don't apply to a trainer's config, with the settings that kohya's has for them.
_KOHYA_NAMES = {
    "prefix": "caption_prefix",
    "suffix": "caption_suffix",
    "shuffle_tags": "shuffle_caption",
    "keep_tags": "keep_tokens",
    "tag_dropout": "caption_tag_dropout_rate",
}
_DEFAULTS = InputOptions()
_SPLIT = re.compile(
    r"((train|test|val|valid|validation|dev|eval)(set)?([^a-z/][^/]*)?|training|testing)/", re.IGNORECASE
)
_TABLES = ("parquet", "jsonl", "csv", "tsv")  # in order of preference
_NEVER_EMPTY = ("parquet", "arrow", "webdataset")  # even without rows, such a file has some bytes


@dataclass(frozen=True)
class Source:
    name: str  # an absolute path, or a URI without credentials
    kind: str  # a key of FORMATS
    size: int  # roughly the bytes of text to read
    signature: str  # changes when the content does
    location: Location = dataclasses.field(repr=False)
    part: bool = False  # found through a folder or pattern, so it is allowed to be empty
    ignores: tuple[str, ...] = ()  # options that its format uses, but that have nothing to apply to here
    config: Config | None = dataclasses.field(default=None, repr=False)

    @property
    def subsets(self) -> list[dict[str, Any]]:
        """A config's subsets or datasets, as a manifest has them."""
        return [subset.as_record(self.config.base_dir) for subset in self.config.subsets] if self.config else []

    def own_options(self, options: InputOptions) -> InputOptions:
        """The options that this source is read with, in a run with these."""
        if self.kind not in CONFIGS:
            return dataclasses.replace(options, variants=options.tag_variants, base_dir=None)
        unset = {name: getattr(_DEFAULTS, name) for name in _KOHYA_NAMES}
        base_dir, variants = self.config and self.config.base_dir, options.variants if self.kind == "kohya" else 1
        return dataclasses.replace(options, base_dir=base_dir or options.base_dir, variants=variants, **unset)


def find_sources(
    inputs: Sequence[str | os.PathLike[str]], options: InputOptions, *, whole_run: bool = True
) -> list[Source]:
    """The sources in the order given, with the files of a folder or pattern sorted by path. No prompts are read.

    If these are the inputs of the `whole_run`, an option that applies to none of them is an error.
    """
    check_encoding(options.encoding)
    if not inputs:
        raise InputError("No input was given. Name a file of prompts or a folder of captioned images.")
    sources: dict[str, Source] = {}
    for given in inputs:
        if not os.fspath(given):
            raise InputError("An input's name is empty. Name a file of prompts or a folder of captioned images.")
        for source in sources_at(Location(given), options):
            if sources.setdefault(source.name, source) is not source:
                logger.warning("%s is named twice among the inputs, and is read once.", source.name)
    if whole_run:
        check_options(list(sources.values()), options)
    return list(sources.values())


def check_options(sources: list[Source], options: InputOptions) -> None:
    """Raise if an option was given that applies to none of these sources."""
    kinds = sorted({source.kind for source in sources})
    where = sources[0].name if len(kinds) == 1 else "any of these inputs"
    used = {option for source in sources for option in FORMATS[source.kind].options if option not in source.ignores}
    refuse_unused_options(options, used, where, FORMATS[kinds[0]].no_columns)
    if kinds == ["musubi"] and (options.variants or 1) > 1:
        raise InputError("--variants doesn't apply to musubi-tuner, which never varies a caption. Leave it out.")
    if "kohya" not in kinds:
        require_variation(options)
    for option, setting in _KOHYA_NAMES.items() if set(kinds) & set(CONFIGS) else ():
        if getattr(options, option) != getattr(_DEFAULTS, option):
            fix = f"Set {setting} in the config instead." if "kohya" in kinds else "musubi-tuner would not apply it."
            message = f"{flag_name(option)} doesn't apply to a trainer's config. {fix}"
            if set(kinds) <= set(CONFIGS):
                raise InputError(message)
            logger.warning(message)


def sources_at(location: Location, options: InputOptions = _DEFAULTS) -> list[Source]:
    def signed(source: Source) -> Source:
        return source if source.signature else dataclasses.replace(source, signature=file_signature(source.location))

    try:
        found = _find(location, options)
    except UnicodeError:
        raise InputError(f"A name in {location} is not valid UTF-8. Rename that file.") from None
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Can't read {location}: {error_text(error)}.") from None
    with ThreadPoolExecutor(REQUESTS) as pool:
        return list((map if location.is_local else pool.map)(signed, found))


def refuse_unused_options(options: InputOptions, used: Collection[str], where: str, no_columns: str = "") -> None:
    """Raise if one of FORMAT_OPTIONS was given that is not among those that the inputs use."""
    if options.caption_lines == "first":  # it was once the default, so stores have recorded it for every kind of input
        used = (*used, "caption_lines")
    for option in FORMAT_OPTIONS:
        if getattr(options, option) != getattr(_DEFAULTS, option) and option not in used:
            reason = OTHER_OPTIONS.get(option, no_columns)
            raise InputError(f"{flag_name(option)} doesn't apply to {where}: {reason}. Leave it out.")


def require_variation(options: InputOptions) -> None:
    """For inputs that, unlike a dataset config, have no settings of their own that make variants."""
    if (options.variants or 1) > options.tag_variants:
        raise InputError("--variants needs --shuffle-tags or --tag-dropout, or all variants would be the same.")


def metadata_files(paths: Iterable[str]) -> list[str]:
    """The tables that describe a folder of images in the layout of Hugging Face `datasets`."""
    named = (path for path in paths if posixpath.basename(path).lower().startswith("metadata."))
    return [path for path in named if kind_of(path) in ("jsonl", "csv", "parquet")]


def _find(location: Location, options: InputOptions) -> list[Source]:
    info = location.info()
    if info.type == pafs.FileType.Directory:
        return _folder(location, options)
    if info.type != pafs.FileType.NotFound:
        return [_file(location, info, options)]
    if not is_pattern(location):
        raise InputError(f"{location} does not exist.")
    if numbered := expand_ranges(location):
        return [dataclasses.replace(source, part=True) for one in numbered for source in _find(one, options)]
    if location.name == "**":
        return _find(location.parent, options)
    sources = []
    for match, info in without_stores(location, matches(location)):
        try:
            is_folder = info.type == pafs.FileType.Directory
            sources += _folder(match, options) if is_folder else [_file(match, info, options, part=True)]
        except InputError:
            if info.is_file or not is_store(match) or files_under(match):
                raise
    if not sources:
        raise InputError(f"{location} does not exist, and as a pattern it matches nothing.")
    return sources


def _file(location: Location, info: pafs.FileInfo, options: InputOptions, part: bool = False) -> Source:
    require_utf8(location.path)
    if not info.is_file:
        raise InputError(f"{location} is a pipe or a device, and inputs are read more than once. Save it to a file.")
    kind = "kohya" if is_yaml(location.name) else kind_of(location.name)  # the configs' reader explains YAML
    if is_media(location.name):
        raise InputError(f"{location} is an image or video. To read its caption, name its folder: {location.parent}")
    if kind is None:
        *others, last = (
            f".{format.extensions[0]}" for format in FORMATS.values() if format.extensions[:1] not in ((), ("toml",))
        )
        raise InputError(
            f"Can't tell the format of {location} from its name. Save it as {', '.join(others)} or {last}, "
            "which may be followed by .gz, .zst or .bz2."
        )
    if not info.size and (not part or kind in _NEVER_EMPTY):
        raise InputError(f"{location} is empty.")
    if kind == "kohya" or (kind == "json" and not part and is_json_config(text_start(location, options.encoding))):
        config = read_config(location, options)
        return Source(str(location), config.trainer, *describe(config), location, part, config=config)
    if kind == "text" and _is_table(location, options):
        kind = "tsv"
    size = info.size * (4 if compression(location.name) and kind != "webdataset" else 1)
    return Source(str(location), kind, size, "", location, part)


def _is_table(text_file: Location, options: InputOptions) -> bool:
    """--column may be meant for another input, so it must be in the file's header."""
    if options.column is None:
        return False
    return options.no_header or bool(header_in(text_start(text_file, options.encoding), options))


def _folder(folder: Location, options: InputOptions) -> list[Source]:
    require_utf8(folder.path)
    files = files_under(folder)
    pairs = pair(files, caption_extensions(options))
    if options.caption_extension and any(map(is_image, pairs)) and not any(pairs.values()):
        raise InputError(
            f"No image in {folder} has a caption file that ends in {options.caption_extension}. Correct "
            "--caption-extension, or leave it out to read .txt and .caption files."
        )
    captions = {caption for captions in pairs.values() for caption in captions}
    by_kind: dict[str | None, list[str]] = {}
    for path in files:
        by_kind.setdefault(kind_of(path), []).append(path)
    metadata, tars = metadata_files(files), by_kind.get("webdataset")
    tables = next(filter(None, map(by_kind.get, _TABLES)), None)
    if not any(map(is_image, pairs)):  # videos count only with caption files
        if metadata or tars or "arrow" in by_kind or not captions:
            pairs, captions = {}, set()
        elif tables and _holds_prompts(folder / tables[0], options):
            raise InputError(
                f"{folder} holds videos with caption files, and prompts in {tables[0]}. Name that file to read it, or "
                "move it out of the folder to read the caption files."
            )
    if captions or (pairs and not metadata and not tars):
        jsons = set(json_files(files, pairs, options).values())
        if metadata:
            logger.info("%s: reading the caption files. To read %s instead, name that file.", folder, metadata[0])
        elif not captions and (others := tables or (not jsons and _named_like_prompts(files))):
            if not jsons:
                _refuse_listed_captions(folder, [*(tables or ()), *_named_like_prompts(files)], pairs, options)
            logger.warning("%s: no image has a caption file. If %s holds the captions, name it.", folder, others[0])
        read = {path: info for path, info in files.items() if path in captions or path in jsons}
        size = sum(info.size for info in read.values()) + sum(map(len, pairs))
        _refuse_other_layouts(folder, files, pairs, options)
        ignores = () if jsons else ("column",)
        return [Source(str(folder), "images", size, folder_signature(folder, pairs, read), folder, ignores=ignores)]
    # Tars come before Parquet: img2dataset writes each caption to both.
    chosen = (pairs and metadata) or tars or tables or data_files(folder, files, by_kind.get("arrow", []))
    if not chosen:
        others = _named_like_prompts(files)
        hint = f" To read files such as {others[0]} as prompts, name them, or give a pattern." if others else ""
        raise InputError(f"{folder} holds no images, tars or tables, and no videos with caption files.{hint}")
    _refuse_other_layouts(folder, files, chosen, options, any_table=chosen is tables)
    sources = [_file(folder / path, files[path], options, part=len(chosen) > 1) for path in chosen]
    logger.info("%s: reading %s%s.", folder, chosen[0], f" and {len(chosen) - 1:,} more like it" * (len(chosen) > 1))
    return sources


def _refuse_other_layouts(
    folder: Location, files: Collection[str], read: Collection[str], options: InputOptions, any_table: bool = False
) -> None:
    """Stop if prompts would be lost because they are in another layout than the files to `read`.

    Only a split, a dataset from `save_to_disk` and, with `any_table`, a table count. Other files are often side notes.
    """
    tops = {_top(path) for path in read}
    twins = set(map(_without_extensions, read)) if any_table else set()  # a table may be saved in several formats
    reads_arrow = any(path.lower().endswith(".arrow") for path in read)
    suspects: dict[tuple[str, str | None], str] = {}  # one file stands for those of its kind in its split
    for path in files:
        if (kind := kind_of(path)) in (None, "text", "kohya"):
            continue
        if (
            ("" not in tops and _top(path) not in tops and _SPLIT.match(path))
            or (kind == "arrow" and not reads_arrow and _state_beside(path) in files)
            or (any_table and kind in _TABLES and _without_extensions(path) not in twins)
        ):
            suspects.setdefault((_top(path), kind), path)
    if lost := next((path for path in suspects.values() if _holds_prompts(folder / path, options)), None):
        raise InputError(
            f"{folder} holds prompts in two layouts, as in {next(iter(read))} and {folder / lost}, and a folder is "
            "read in one. Name the subfolders, files or patterns that you want, each as an input of its own."
        )


def _top(path: str) -> str:
    return path.partition("/")[0] if "/" in path else ""


def _without_extensions(path: str) -> str:
    return split_extension(split_extension(path)[0] if compression(path) else path)[0]


def _holds_prompts(file: Location, options: InputOptions) -> bool:
    options = dataclasses.replace(options, caption_lines="first", column_2=None, id_column=None, keep_column=())
    batches = FORMATS[kind_of(file.name) or ""].read(file, options, Notices(str(file), quiet=True))
    try:
        return any(batch["prompts"].null_count < len(batch) for batch in itertools.islice(batches, 1))
    except InputError:
        return False


def _refuse_listed_captions(folder: Location, paths: list[str], images: Collection[str], options: InputOptions) -> None:
    """Stop if one of these files seems to list the images' captions, which a folder's name must then not replace."""
    names = {posixpath.basename(image) for image in images}
    stems = {split_extension(name)[0] for name in names}
    for path in (path for path in paths[:10] if posixpath.basename(path) != "metadata_cache.json"):  # kohya's own
        kind, is_list = kind_of(path), False
        if kind == "parquet":
            is_list = _holds_prompts(folder / path, options)
        elif kind in ("text", "json", *_TABLES):
            with contextlib.suppress(InputError):
                start = text_start(folder / path, options.encoding)
                cells = {cell.strip() for cell in re.split(r'[\t\n",;|/\\#]', start)}
                names_image = cells & names or (kind != "text" and cells & stems)
                is_list = bool(names_image and re.search(r"(?i)caption|prompt|tags|\btext\b", path + start[:1000]))
        if is_list:
            raise InputError(
                f"No image in {folder} has a caption file, and {folder / path} seems to hold their captions. Name that "
                "file as the input. If it holds something else, move it away."
            )


def _state_beside(path: str) -> str:
    return posixpath.join(posixpath.dirname(path), "state.json")


def _named_like_prompts(files: Iterable[str]) -> list[str]:
    """The files that some reader would take, with the likeliest first."""
    found = [path for path in files if kind_of(path) and split_extension(path)[1]]
    return sorted(found, key=lambda path: not re.search(r"caption|prompt|meta|dataset\.", path, re.IGNORECASE))
