"""JSON: one record per line (JSON Lines), a list of records, or one object in a known layout. All are streamed.

kohya's metadata gives each image a `caption`, `tags` or both. It is either an object whose keys are the images, or JSON
Lines with the image in `image_path`.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.columns import normalized, prompt_names, quoted_names
from hachimi_ray.prompts.formats import coco, objects
from hachimi_ray.prompts.formats.json_cursor import Cursor, parse
from hachimi_ray.prompts.formats.objects import Item, by_name
from hachimi_ray.prompts.image_paths import is_media
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import MAX_RECORD_BYTES, RECORD_TOO_LONG, BadRecord, Record, batches
from hachimi_ray.prompts.streams import lines, text_chunks

_SAMPLE = 1_000  # an object with this many entries, or this many of COCO's, is a whole dataset and not one record

_Reader = Callable[[Cursor, InputOptions, Notices], Iterator[Record]]

IMAGE_KEY = "image_key"  # the column that holds an entry's key
_LINE_KEYS = {"image_path", "caption", "tags", "image_size", "train_resolution"}


def read_lines(location: Location, options: InputOptions, notices: Notices) -> Iterator[pa.RecordBatch]:
    items = line_items(text_chunks(location, options.encoding), notices.source)
    yield from batches(_table_records(items, options, notices, "line"))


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


def line_items(chunks: Iterable[str], source: str) -> Iterator[Item]:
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
    records = objects.records if cursor.peek() == "[" else _table_records
    return records(_items(cursor), options, notices, "record")


def _items(cursor: Cursor) -> Iterator[Item]:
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


def _layout(cursor: Cursor, options: InputOptions) -> _Reader:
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
        if number == _SAMPLE and _is_keyed(outline, options):
            return _keyed_records
    if cursor.peek():
        return _records
    if any(isinstance(value, list) and value and coco.is_list(key, value[0]) for key, value in outline.items()):
        return coco.records
    if _is_keyed(outline, options):
        return _keyed_records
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


def _is_keyed(members: dict[str, Any], options: InputOptions) -> bool:
    """Whether these members of a JSON object are images with their captions."""
    wanted = {*prompt_names(options), "tags"}
    entries = [value for value in members.values() if isinstance(value, dict)]
    # Under keys that name no image, lists could be the columns of splits, as in {"train": {"caption": [...]}}.
    texts = (value for entry in entries for key, value in by_name(entry).items() if key in wanted)
    has_captions = len(entries) == len(members) and any(isinstance(text, str) for text in texts)
    return has_captions or (any(map(is_media, members)) and not wanted & by_name(members).keys())


def keyed_items(cursor: Cursor) -> Iterator[Item]:
    """Each entry as a record. An entry that is not an object is the caption itself."""
    if cursor.peek() != "{":
        cursor.fail("kohya's metadata must be an object whose keys are the images, or else be named .jsonl")
    for number, key in enumerate(cursor.keys(), 1):
        value, size = cursor.value()
        yield number, (value if isinstance(value, dict) else {"caption": value}) | {IMAGE_KEY: key}, size
    cursor.require_end("object")


def _keyed_records(cursor: Cursor, options: InputOptions, notices: Notices) -> Iterator[Record]:
    _, items, names = _peek(keyed_items(cursor))
    if options.column is None and names & set(prompt_names(options)) <= {"caption"}:
        items = _with_tags(items, options, notices, "record")
    options = dataclasses.replace(options, id_column=options.id_column or IMAGE_KEY)
    return objects.records(items, options, notices, "record")


def _table_records(items: Iterator[Item], options: InputOptions, notices: Notices, unit: str) -> Iterator[Record]:
    """Tags are added only in JSON Lines that have no keys but kohya's. Elsewhere they are just a column."""
    ahead, items, names = _peek(items)
    if options.column is None and "image_path" in names:
        tags = [by_name(value).get("tags") for _, value, _ in ahead if isinstance(value, dict)]
        are_text = [isinstance(each, str) for each in tags if not objects.is_null(each)]
        if unit == "line" and names <= _LINE_KEYS and all(are_text):
            items = _with_tags(items, options, notices, unit)
        elif "caption" in names and any(are_text):
            raise InputError(
                f"{notices.source} has captions and tags, but is not kohya's metadata, which is a .jsonl file with no "
                "other keys and with text as tags. Add --column caption to leave the tags out. To join them, name the "
                "file as a dataset config's metadata_file, or save it in kohya's layout."
            )
    return objects.records(items, options, notices, unit)


def _peek(items: Iterator[Item]) -> tuple[list[Item], Iterator[Item], set[str]]:
    """The first items, all of the items, and the first ones' normalized keys."""
    ahead, names = objects.look_ahead(items)
    return ahead, itertools.chain(ahead, items), set(map(normalized, names))


def text_of(fields: dict[str, Any], key: str) -> str | None:
    value = fields.get(key)
    if isinstance(value, str):
        return value
    if objects.is_null(value):
        return None
    raise BadRecord(f"{key!r} must be text, not {objects.excerpt(value)}")


def _with_tags(items: Iterator[Item], options: InputOptions, notices: Notices, unit: str) -> Iterator[Item]:
    if normalized(options.column_2 or "") in ("caption", "tags"):  # each encoder gets one of the two
        yield from items
        return
    for number, value, size in items:
        if isinstance(value, dict):
            value = by_name(value)
            try:
                if tags := text_of(value, "tags"):
                    captions = objects.captions(value.get("caption")) or [""]
                    value["caption"] = [f"{caption}, {tags}" if caption else tags for caption in captions]
                    notices.count(
                        "added the tags to the captions; --column caption leaves them out", f"{unit} {number}"
                    )
            except BadRecord as error:
                value = BadRecord(f"{error}; --column caption leaves the tags out")
        yield number, value, size
