"""What a run was given to read: files, Python lists and Ray Datasets, behind one description."""

import functools
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.listing import STORE_FILE
from hachimi_ray.prompts.read import read_list, read_source, read_table
from hachimi_ray.prompts.sources import Source, find_sources


@dataclass(frozen=True)
class Input:
    kind: str
    read: Callable[[], Iterator[pa.RecordBatch]]
    options: InputOptions
    name: str | None = None  # what lives in the driver's memory is named by its content, once read
    size: int = 0
    stamp: str = ""
    location: Location | None = None


def file_input(source: Source, options: InputOptions) -> Input:
    read = functools.partial(read_source, source, options)
    return Input(source.kind, read, options, source.name, source.size, source.stamp, source.location)


def collect_inputs(given: Sequence[Any], options: InputOptions, store: Location) -> list[Input]:
    items = [each for item in given for each in (item if _is_list_of(item, os.PathLike) else [item])]
    groups = [list(group) for _, group in itertools.groupby(items, is_path)]
    inputs: list[Input] = []
    for group in groups:
        if is_path(group[0]):
            sources = find_sources(group, options, whole_run=len(groups) == 1)
            inputs += [file_input(source, options) for source in sources]
        else:
            inputs += [_in_memory(item, options) for item in group]
    # The store's own files are no prompts, even if a shell expanded a pattern to them.
    own = re.compile(f"{re.escape(str(store))}/(?:{STORE_FILE})")
    inputs = [found for found in inputs if not own.fullmatch(found.name or "")]
    if not inputs:
        raise InputError("There is nothing to read. Name a prompt file, a folder of captioned images or a glob.")
    return inputs


def is_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)


def _is_list_of(item: Any, kind: type) -> bool:
    return isinstance(item, list | tuple) and bool(item) and all(isinstance(each, kind) for each in item)


def _in_memory(item: Any, options: InputOptions) -> Input:
    if "ray.data" in sys.modules and isinstance(item, sys.modules["ray.data"].Dataset):
        return Input("dataset", functools.partial(_read_dataset, item, options), options)
    if not isinstance(item, list | tuple):
        raise InputError(f"An input is a path, a list of prompts or a Ray Dataset, not {type(item).__name__!r}.")
    if _is_list_of(item, str) and all("." in text and os.path.isfile(text) for text in item):
        raise InputError(
            f"A list of strings is taken as prompts, but these name files ({item[0]}). "
            "Pass files as separate arguments, extract(*paths, out=...), or as pathlib.Path objects."
        )
    return Input("list", functools.partial(read_list, item, options), options)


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
