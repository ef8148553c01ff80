"""A trainer's own config as an input: which trainer it is for, its datasets, and its training settings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.formats import kohya, kohya_config, musubi
from hachimi_ray.prompts.formats.config_file import Table, base_dir_hint, choose_base_dir, parse, resolve, table
from hachimi_ray.prompts.formats.other_trainers import refuse_other_trainers
from hachimi_ray.prompts.listing import file_signature, files_in, folder_signature, signature_of
from hachimi_ray.prompts.notices import Notices


@dataclass(frozen=True)
class Config:
    trainer: str  # kohya or musubi, which is also the kind of its source
    files: list[Location]  # the one that was named, and then any dataset config that it names
    base_dir: str | None  # where relative paths start
    subsets: Sequence[Any]  # kohya_config.Subset or musubi.Dataset
    settings: Table  # those of a training config, under the trainer's names; empty for a dataset config

    @property
    def max_windows(self) -> int | None:
        """How many of CLIP's windows the trainer reads, if the config says."""
        tokens = self.settings.get("max_token_length")
        return tokens and tokens // kohya_config.WINDOW_TOKENS

    def locate(self, path: str) -> Location:
        """Where a path in the config leads."""
        return resolve(self.files[0], self.base_dir or choose_base_dir(self.files, None, [path]), path)


class Description(NamedTuple):
    size: int
    signature: str  # covers the config's files, its metadata files, its caption files and the names of its images


def read_config(file: Location, options: InputOptions, notices: Notices | None = None) -> Config:
    """Read a training config or a dataset config, but none of its captions."""
    notices = notices or Notices(str(file), quiet=True)
    document, files, given = parse(file, options.encoding), [file], options.base_dir
    refuse_other_trainers(file, document, options)
    settings = kohya_config.training_settings(document, file)
    base_dir = None
    if path := settings.get("dataset_config"):
        base_dir = choose_base_dir(files, given, [path])
        files.append(resolve(file, base_dir, path))
        if not files[1].exists():
            raise InputError(f"{file} has the dataset_config {files[1]}, which does not exist{base_dir_hint(path)}.")
        document = parse(files[1], options.encoding)
    elif settings:
        base_dir = choose_base_dir(files, given, map(settings.get, kohya_config.DATA_PATHS))
        document = kohya_config.implied_datasets(settings, file, base_dir, notices)
    document = table(document, files[-1], "the file")
    subsets: Sequence[Any]
    if musubi.is_config(document):
        datasets = musubi.read_datasets(document, files[-1], notices)
        trainer, subsets, outputs = "musubi", datasets, [dataset.cache_directory for dataset in datasets]
    else:
        trainer, subsets, outputs = "kohya", kohya_config.read_subsets(document, settings, files[-1], notices), []
    inputs = (path for subset in subsets for path in (subset.image_dir, subset.metadata_file))
    base_dir = base_dir or choose_base_dir(files, given, inputs, outputs)
    if trainer == "musubi":
        subsets = [musubi.with_control(each, resolve(file, base_dir, each.path), options) for each in datasets]
    return Config(trainer, files, base_dir, subsets, settings)


def describe(config: Config) -> Description:
    """List the files that the config names, without reading any captions."""
    signatures, size = list(map(file_signature, config.files)), 1
    if config.settings:  # the names of its folders are captions
        signatures += [subset.path for subset in config.subsets]
    for subset in config.subsets:
        place = config.locate(subset.path)
        if subset.metadata_file:
            signatures.append(file_signature(place))
            size += place.info().size or 0
        else:
            files = files_in(place)
            is_kohya = config.trainer == "kohya"
            pairs = kohya.pair(files, subset.caption_extension) if is_kohya else musubi.pair(files, subset)
            captions = {name: files[name] for name in pairs.values() if name}
            signatures.append(folder_signature(place, pairs, captions))
            size += sum(info.size for info in captions.values()) + sum(map(len, pairs))
    return Description(size, signature_of(signatures))


def read(file: Location, options: InputOptions, notices: Notices) -> Iterator[pa.RecordBatch]:
    config = read_config(file, options, notices)
    places = [config.locate(subset.path) for subset in config.subsets]
    if config.trainer == "musubi":
        return musubi.read(config.subsets, places, config.base_dir, options, notices)
    return kohya.read(config.subsets, places, options, notices)
