"""JSON: one record per line (JSON Lines), a list of records, or one object in a known layout. All are streamed."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.columns import prompt_names, quoted_names
from hachimi_ray.prompts.formats import coco, metadata, objects
from hachimi_ray.prompts.formats.json_cursor import Cursor, parse
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import MAX_RECORD_BYTES, RECORD_TOO_LONG, BadRecord, Record, batches
from hachimi_ray.prompts.streams import lines, text_chunks

_SAMPLE = 1_000  # an object with this many entries, or this many of COCO's, is a whole dataset and not one record

_Layout = Callable[[Cursor, InputOptions, Notices], Iterator[Record]]


def read_lines(location: Location, options: InputOptions, notices: Notices) -> Iterator[pa.RecordBatch]:
    items = line_items(text_chunks(location, options.encoding), notices.source)
    yield from batches(metadata.table_records(items, options, notices, "line"))


def read(location: Location, options: InputOptions, notices: Notices) -> Iterator[pa.RecordBatch]:
    def from_start() -> Cursor:
        return Cursor(text_chunks(location, options.encoding), notices.source)

    cursor = from_start()
    if cursor.peek() == "{":
        layout, cursor = _layout(cursor, options), from_start()
        cursor.peek()
    else:
        layout = _records
    yield from batches(layout(cursor, options, notices))


def line_items(chunks: Iterable[str], source: str) -> Iterator[objects.Item]:
    first = True
    for number, line in lines(chunks, MAX_RECORD_BYTES):
        if line is None:
            yield number, BadRecord(RECORD_TOO_LONG), MAX_RECORD_BYTES
            continue
        if not line or line.isspace():
            continue
        if first and line.lstrip().startswith("["):
            raise InputError(
                f"{source} starts with a JSON list, not with one record per line. Rename it to end in .json."
            )
        first = False
        value = parse(line)
        if type(value) is list:
            value = BadRecord("the line is a list, not an object or a string")
        yield number, value, len(line)


def _records(cursor: Cursor, options: InputOptions, notices: Notices) -> Iterator[Record]:
    records = objects.records if cursor.peek() == "[" else metadata.table_records
    return records(_items(cursor), options, notices, "record")


def _items(cursor: Cursor) -> Iterator[objects.Item]:
    if cursor.peek() == "[":
        yield from ((number, *item) for number, item in enumerate(cursor.items(), 1))
        cursor.require_end("list")
        return
    # Hugging Face datasets and Spark write one object per line, but name the file .json.
    number = 0
    while cursor.peek():
        number += 1
        value, size = cursor.value()
        if number == 1 and not cursor.peek() and not isinstance(value, dict):
            raise _unknown(cursor.source, objects.excerpt(value))
        yield number, value, size


def _layout(cursor: Cursor, options: InputOptions) -> _Layout:
    """Look through the object that the file starts with, no further than it takes to tell how to read the file."""
    outline: dict[str, Any] = {}  # the first members, with only the first item of each list
    for number, key in enumerate(cursor.keys(), 1):
        if cursor.peek() == "[":
            items = cursor.items()
            value = [item for item, _ in itertools.islice(items, 1)]
            for count, _ in enumerate(items):
                if count == _SAMPLE and coco.is_list(key, value[0]):
                    return coco.records
        else:
            value = cursor.value()[0]
        if number <= _SAMPLE:
            outline[key] = _without_bulk(value)
        if number == _SAMPLE and metadata.is_keyed(outline, options):
            return metadata.keyed_records
    if cursor.peek():
        return _records
    if any(isinstance(value, list) and value and coco.is_list(key, value[0]) for key, value in outline.items()):
        return coco.records
    if metadata.is_keyed(outline, options):
        return metadata.keyed_records
    if not any(isinstance(value, list | dict) for value in outline.values()):
        names = objects.by_name(outline).keys()
        if options.column is None and len(names) > 1 and not names & set(prompt_names(options)):
            raise InputError(
                f"{cursor.source} holds one object with the keys {quoted_names(list(outline))}. If they are images, "
                "add their extensions. If this is one record, choose its prompt with --column."
            )
        return _records
    # {"prompts": [...]} could be many rows, or one row's variants.
    raise _unknown(cursor.source, f"an object with the keys {quoted_names(list(outline))}, {objects.excerpt(outline)}")


def _without_bulk(value: Any) -> Any:
    """An entry may hold an inline image, which the outline must not keep."""
    if isinstance(value, dict):
        return {key: each[:100] if isinstance(each, str | list) else each for key, each in value.items()}
    return value[:100] if isinstance(value, str) else value


def _unknown(source: str, found: str) -> InputError:
    return InputError(
        f"{source} holds one JSON value that is not a list, COCO's annotations or captions keyed by image. "
        f"It is {found}. Save a list of prompts or of objects, or, if this is one record, rename the file to end in "
        ".jsonl."
    )
