"""What a run was given to read: files, Python lists and Ray Datasets, behind one description."""

import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.read import read_list, read_source, read_table
from hachimi_ray.prompts.sources import Source, find_sources


@dataclass(frozen=True)
class Input:
    kind: str
    read: Callable[[], Iterator[pa.RecordBatch]]
    name: str | None = None  # what lives in the driver's memory is named by its content, once read
    size: int = 0
    stamp: str = ""


def file_input(source: Source, options: InputOptions) -> Input:
    return Input(source.kind, functools.partial(read_source, source, options), source.name, source.size, source.stamp)


def collect_inputs(given: Sequence[Any], options: InputOptions, store: Location) -> list[Input]:
    # A glob may cover the store, whose tables are no prompts.
    ours = tuple(f"{store}/{folder}/" for folder in ("index", "keys", "skipped", "manifests", "encoders", "exports"))
    inputs = [found for item in given for found in _collect(item, options) if not (found.name or "").startswith(ours)]
    if not inputs:
        raise InputError("There is nothing to read. Name a prompt file, a folder of captioned images or a glob.")
    # A file that two patterns match is read once.
    return list({found.name or number: found for number, found in enumerate(inputs)}.values())


def _collect(item: Any, options: InputOptions) -> list[Input]:
    if isinstance(item, str | os.PathLike):
        return [file_input(source, options) for source in find_sources([item], options)]
    if "ray.data" in sys.modules and isinstance(item, sys.modules["ray.data"].Dataset):
        return [Input("dataset", functools.partial(_read_dataset, item, options))]
    if not isinstance(item, list | tuple):
        raise InputError(f"An input is a path, a list of prompts or a Ray Dataset, not {type(item).__name__!r}.")
    if item and all(isinstance(path, os.PathLike) for path in item):
        return [file_input(source, options) for source in find_sources(item, options)]
    if item and all(isinstance(text, str) and "." in text and os.path.isfile(text) for text in item):
        raise InputError(
            f"A list of strings is taken as prompts, but these name files ({item[0]}). "
            "Pass files as separate arguments, extract(*paths, out=...), or as pathlib.Path objects."
        )
    return [Input("list", functools.partial(read_list, item, options))]


def _read_dataset(dataset: Any, options: InputOptions) -> Iterator[pa.RecordBatch]:
    execution = dataset.context.execution_options
    ordered, execution.preserve_order = execution.preserve_order, True
    try:
        row = 0
        for table in dataset.iter_batches(batch_size=20_000, batch_format="pyarrow"):
            yield from read_table(table, options, "the Ray Dataset", first_row=row)
            row += table.num_rows
    finally:
        execution.preserve_order = ordered
