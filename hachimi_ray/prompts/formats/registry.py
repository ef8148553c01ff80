"""The table of input formats. To add a format, write its reader and give it an entry here."""

import functools
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.columns import COLUMN_OPTIONS
from hachimi_ray.prompts.formats import arrow, configs, csv, images, json, text, webdataset
from hachimi_ray.prompts.image_paths import split_extension
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.streams import compression


@dataclass(frozen=True)
class Format:
    read: Callable[[Location, InputOptions, Notices], Iterator[pa.RecordBatch]]
    extensions: tuple[str, ...]  # the usual one first; empty for a folder
    record: str  # how a message names one record
    options: tuple[str, ...] = COLUMN_OPTIONS  # those of FORMAT_OPTIONS that the reader uses
    no_columns: str = ""  # why it does not use all of the column options
    has_types: bool = True  # False if every value is text, so that the types of kept columns must be inferred


OTHER_OPTIONS = {  # with the reason why an input does not use one
    "caption_lines": "it is for caption files, outside a trainer's config",
    "caption_extension": "it is for a folder of images or videos, outside a trainer's config",
    "no_header": "it is for CSV, TSV and text files",
    "base_dir": "it is for a trainer's config",
}
FORMAT_OPTIONS = (*COLUMN_OPTIONS, *OTHER_OPTIONS)  # the options that apply to some formats only
_DELIMITED = (*COLUMN_OPTIONS, "no_header")
_IN_CONFIG = "a trainer's config says where its captions are"

# Manifests record these keys as a source's `kind`, so they must not change.
FORMATS = {
    "text": Format(
        text.read,
        ("txt", "text", "caption", "prompts", "list", "lst", ""),
        "line {row}",
        options=("no_header",),
        no_columns="a text file has one prompt per line, unless --column names a column in its header or is a position "
        "after --no-header",
    ),
    "csv": Format(functools.partial(csv.read, delimiter=","), ("csv",), "line {row}", _DELIMITED, has_types=False),
    "tsv": Format(
        functools.partial(csv.read, delimiter="\t"), ("tsv", "tab"), "line {row}", _DELIMITED, has_types=False
    ),
    "jsonl": Format(json.read_lines, ("jsonl", "ndjson"), "line {row}"),
    "json": Format(json.read, ("json",), "record {row}"),
    "parquet": Format(arrow.read_parquet, ("parquet", "parq", "pq"), "row {row}"),
    "arrow": Format(arrow.read_ipc, ("arrow", "feather"), "row {row}"),
    "webdataset": Format(
        webdataset.read,
        ("tar",),
        "sample {id}",
        options=("column", "column_2", "keep_column", "caption_lines"),
        no_columns="a tar's ids are its samples' keys",
    ),
    "images": Format(
        images.read,
        (),
        "image {id}",
        options=("column", "caption_lines", "caption_extension"),
        no_columns="an image folder has no columns, except that --column selects a key if its images have JSON files",
    ),
    # A config's content says which trainer it is for.
    "kohya": Format(configs.read, ("toml",), "{id}", ("base_dir",), _IN_CONFIG),
    "musubi": Format(configs.read, (), "{id}", ("base_dir",), _IN_CONFIG),
}

_KINDS = {extension: kind for kind, format in FORMATS.items() for extension in format.extensions}


def kind_of(name: str) -> str | None:
    """The key in FORMATS for a file name, which may end in a compression suffix."""
    if name.lower().endswith(".tgz"):
        return "webdataset"
    return _KINDS.get(split_extension(posixpath.splitext(name)[0] if compression(name) else name)[1])
