"""musubi-tuner's dataset config: a row for each image or video that it trains on, with the caption that it reads."""

import dataclasses
import itertools
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location, is_utf8, redact, spelled_out
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.formats import json
from hachimi_ray.prompts.formats.caption_files import NOT_UTF8, decode, fetch_each
from hachimi_ray.prompts.formats.config_file import Table, base_dir_hint, note_unknown, table, tables, typed
from hachimi_ray.prompts.formats.objects import by_name, excerpt
from hachimi_ray.prompts.image_paths import VIDEO_EXTENSIONS, is_image, is_video, joined
from hachimi_ray.prompts.listing import files_in
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import BadRecord, Record, bad_record, batches
from hachimi_ray.prompts.streams import BOM, text_chunks, text_start

_IMAGE_EXTENSIONS = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".avif", ".jxl")
_SOURCES = ("image_directory", "image_jsonl_file", "video_directory", "video_jsonl_file")  # the first one counts
_OF_DATASET: Table = dict.fromkeys((*_SOURCES, "cache_directory", "caption_extension", "control_directory"), str)
_OF_DATASET["multiple_target"] = bool
_NOT_FOR_CAPTIONS = re.compile(
    r"resolution|batch_size|num_repeats|enable_bucket|bucket_no_upscale|fp_.*|.*(_control|control_resolution)"
    r"|target_frames|frame_(extraction|stride|sample)|max_frames|source_fps"
)
_CONTROL_KEY = re.compile(r'"control_path(_[0-9]+)?"\s*:')

_Entry = tuple[str, str | BadRecord]  # an id and its caption


@dataclass(frozen=True)
class Dataset:
    """It has a folder or a JSONL file, under the names that a subset of kohya has. Paths are as the config has them."""

    number: int  # its position in the config, from 1
    image_dir: str | None
    metadata_file: str | None
    cache_directory: str | None  # None only for a JSONL file, which musubi-tuner then can't cache
    caption_extension: str
    videos: bool
    has_control: bool  # an editing model then encodes images along with the captions

    @property
    def path(self) -> str:
        return self.metadata_file or self.image_dir or ""

    def as_record(self, base_dir: str | None) -> dict[str, Any]:
        """The form that a store's manifest has it in."""
        values = dataclasses.asdict(self)
        paths = ("image_dir", "metadata_file", "cache_directory")
        return values | {name: values[name] and joined(base_dir or "", values[name]) for name in paths}


def is_config(document: Table) -> bool:
    datasets = document.get("datasets")
    each = datasets if isinstance(datasets, list) else [datasets]
    keys = {str(key).lower() for dataset in each if isinstance(dataset, dict) for key in dataset}
    return "subsets" not in keys and not keys.isdisjoint((*_SOURCES, "cache_directory"))


def read_datasets(document: Table, file: Location, notices: Notices) -> list[Dataset]:
    def settings(values: Table, types: Table, where: str, lists: tuple[str, ...] = ()) -> Table:
        for key in values:
            if key in _OF_DATASET and key not in types:
                raise InputError(f"{file}: {key} in {where} has no effect. Put it under [[datasets]].")
            if key not in (*types, *lists) and not _NOT_FOR_CAPTIONS.fullmatch(key):
                note_unknown(key, types, "musubi-tuner", file, where, notices)
        return typed(values, types, file, where)

    settings(document, {}, "the top level", ("general", "datasets"))
    general = settings(table(document.get("general", {}), file, "general"), {"caption_extension": str}, "[general]")
    datasets, caches = [], dict[str, int]()
    for number, values in enumerate(tables(document, "datasets", file), 1):
        dataset = _dataset(number, general | settings(values, _OF_DATASET, f"dataset {number}"), file)
        if (cache := dataset.cache_directory) and (first := caches.setdefault(joined("", cache), number)) != number:
            raise InputError(
                f"{file}: datasets {first} and {number} both keep their caches in {redact(cache)}, which musubi-tuner "
                "refuses. Give each a cache_directory of its own."
            )
        datasets.append(dataset)
    return datasets


def _dataset(number: int, values: Table, file: Location) -> Dataset:
    keys = [key for key in _SOURCES if values.get(key)]
    if len({key.partition("_")[0] for key in keys}) != 1:
        raise InputError(f"{file}: dataset {number} needs exactly one of {', '.join(_SOURCES)}.")
    path, videos, extension = values[keys[0]], keys[0].startswith("video"), values.get("caption_extension", "")
    has_control = bool(values.get("control_directory") or values.get("multiple_target"))
    if keys[0].endswith("file"):
        return Dataset(number, None, path, values.get("cache_directory"), extension, videos, has_control)
    # musubi-tuner appends it to a name as it is, and finds an image only if that is the file's name up to its last dot.
    if not re.fullmatch(r".*\..+" if videos else r"\.[^.]+", extension):
        found = f"the caption_extension {extension!r}" if extension else "no caption_extension"
        raise InputError(
            f"{file}: dataset {number} has {found}, so musubi-tuner finds no captions. Set one such as "
            'caption_extension = ".txt", with a single dot at its start.'
        )
    return Dataset(number, path, None, values.get("cache_directory", path), extension, videos, has_control)


def with_control(dataset: Dataset, place: Location, options: InputOptions) -> Dataset:
    """A JSONL file names its control images itself."""
    if not (
        dataset.metadata_file and place.info().is_file and _CONTROL_KEY.search(text_start(place, options.encoding))
    ):
        return dataset
    return dataclasses.replace(dataset, has_control=True)


def dataset_of(datasets: Sequence[dict[str, Any]], id: str, base_dir: str | None) -> dict[str, Any]:
    """The record of the dataset that a row belongs to.

    An id is a path. It ends in `#` and the dataset's number unless it belongs to the first dataset whose folder has
    such files, or else to the first that has a JSONL file.
    """
    if numbered := re.search(r"#([0-9]+)$", id):
        return datasets[int(numbered[1]) - 1]
    place = posixpath.dirname(joined(base_dir or "", id)), is_video(id)
    folders = (each for each in datasets if (each["image_dir"], each["videos"]) == place)
    return next(itertools.chain(folders, (each for each in datasets if each["metadata_file"]), datasets))


def read(
    datasets: Sequence[Dataset], places: list[Location], base_dir: str | None, options: InputOptions, notices: Notices
) -> Iterator[pa.RecordBatch]:
    records, numbers = [dataset.as_record(base_dir) for dataset in datasets], itertools.count(1)

    def rows(dataset: Dataset, place: Location) -> Iterator[Record]:
        for id, caption in _entries(place, dataset, options, notices):
            if isinstance(caption, BadRecord):
                yield bad_record(next(numbers), caption, id)
                continue
            is_plain = not re.search(r"#[0-9]+$", id) and dataset_of(records, id, base_dir)["number"] == dataset.number
            yield Record(id if is_plain else f"{id}#{dataset.number}", next(numbers), [caption])

    return batches(itertools.chain.from_iterable(map(rows, datasets, places)))


def _entries(place: Location, dataset: Dataset, options: InputOptions, notices: Notices) -> Iterator[_Entry]:
    kind, type = ("file", pafs.FileType.File) if dataset.metadata_file else ("folder", pafs.FileType.Directory)
    if place.info().type != type:
        problem = f"dataset {dataset.number} names it, but there is no {kind} {place}{base_dir_hint(dataset.path)}"
        yield redact(dataset.path), BadRecord(problem)
        return
    is_empty = True
    for entry in (_from_lines if dataset.metadata_file else _from_folder)(place, dataset, options, notices):
        is_empty = False
        yield entry
    if is_empty:
        hint = f" with a {dataset.caption_extension} file. musubi-tuner does not look in subfolders"
        media = "videos" if dataset.videos else "images"
        notices.warn(f"dataset {dataset.number} has no {media} in {place}{'' if dataset.metadata_file else hint}.")


def pair(files: Collection[str], dataset: Dataset) -> dict[str, str | None]:
    """The caption file of each image or video. musubi-tuner passes over an image without one, but not a video."""
    lower = VIDEO_EXTENSIONS if dataset.videos else _IMAGE_EXTENSIONS
    extensions = (*lower, *map(str.upper, lower))
    names = {name: name.rpartition(".")[0] + dataset.caption_extension for name in files if name.endswith(extensions)}
    return {name: own if own in files else None for name, own in names.items() if dataset.videos or own in files}


def _from_folder(folder: Location, dataset: Dataset, options: InputOptions, notices: Notices) -> Iterator[_Entry]:
    files = files_in(folder)
    pairs, extension = pair(files, dataset), dataset.caption_extension
    for file in files:
        if file not in pairs and (is_video if dataset.videos else is_image)(file):
            message = f"as in musubi-tuner, left out files that have no {extension} file or are in another format"
            notices.count(message, spelled_out(joined(dataset.path, file)))
    for (media, name), data in zip(pairs.items(), fetch_each(folder, files, list(pairs.values())), strict=True):
        id = spelled_out(joined(dataset.path, media))
        try:
            if not is_utf8(media):
                raise BadRecord(NOT_UTF8)
            if isinstance(data, BadRecord):
                raise data
            if not name:
                raise BadRecord(f"it has no {extension} file, and musubi-tuner stops at such a video")
            yield id, decode(data, name, options.encoding).strip()
        except BadRecord as error:
            yield id, error


def _from_lines(file: Location, dataset: Dataset, options: InputOptions, notices: Notices) -> Iterator[_Entry]:
    if text_start(file, options.encoding).removeprefix(BOM).lstrip().startswith("["):
        raise InputError(f"{file} is a JSON list, which musubi-tuner can't read. Put each object on a line, alone.")
    keys = ("video_path",) if dataset.videos else ("image_path", "image_path_0")
    for number, value, _ in json.line_items(text_chunks(file, options.encoding), str(file)):
        id = redact(dataset.path)
        try:
            if isinstance(value, BadRecord):
                raise value
            fields = by_name(value) if isinstance(value, dict) else {}
            if not (isinstance(path := next(filter(None, map(fields.get, keys)), None), str)):
                raise BadRecord(f"it has no {keys[0]}: {excerpt(value)}")
            id = joined("", path)
            if not isinstance(caption := fields.get("caption"), str):
                raise BadRecord(f"it has no caption, or one that is not text: {excerpt(value)}")
            yield id, caption
        except BadRecord as error:
            yield id, BadRecord(f"in line {number} of {file.name}, {error}")
