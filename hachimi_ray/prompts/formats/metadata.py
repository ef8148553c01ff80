"""kohya's metadata files, which give each image a `caption`, `tags` or both.

One layout is a JSON object whose keys are the images. The other is JSON Lines, with the image in `image_path`.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from hachimi_ray.errors import InputError
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.columns import normalized, prompt_names
from hachimi_ray.prompts.formats import objects
from hachimi_ray.prompts.formats.json_cursor import Cursor
from hachimi_ray.prompts.formats.objects import Item, by_name
from hachimi_ray.prompts.image_paths import is_image
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import BadRecord, Record

IMAGE_KEY = "image_key"  # the column that holds an entry's key
_LINE_KEYS = {"image_path", "caption", "tags", "image_size", "train_resolution"}


def is_keyed(members: dict[str, Any], options: InputOptions) -> bool:
    """Whether these members of a JSON object are images with their captions."""
    wanted = {*prompt_names(options), "tags"}
    entries = [value for value in members.values() if isinstance(value, dict)]
    # Under keys that name no image, lists could be the columns of splits, as in {"train": {"caption": [...]}}.
    texts = (value for entry in entries for key, value in by_name(entry).items() if key in wanted)
    has_captions = len(entries) == len(members) and any(isinstance(text, str) for text in texts)
    return has_captions or (any(map(is_image, members)) and not wanted & by_name(members).keys())


def keyed_items(cursor: Cursor) -> Iterator[Item]:
    """Each entry as a record. An entry that is not an object is the caption itself."""
    if cursor.peek() != "{":
        cursor.fail("kohya's metadata must be an object whose keys are the images, or else be named .jsonl")
    for number, key in enumerate(cursor.keys(), 1):
        value, size = cursor.value()
        yield number, (value if isinstance(value, dict) else {"caption": value}) | {IMAGE_KEY: key}, size
    cursor.require_end("object")


def keyed_records(cursor: Cursor, options: InputOptions, notices: Notices) -> Iterator[Record]:
    items, names = _peek(keyed_items(cursor))
    if options.column is None and names & set(prompt_names(options)) <= {"caption"}:
        items = _with_tags(items, options, notices, "record")
    options = dataclasses.replace(options, id_column=options.id_column or IMAGE_KEY)
    return objects.records(items, options, notices, "record")


def table_records(items: Iterator[Item], options: InputOptions, notices: Notices, unit: str) -> Iterator[Record]:
    """Tags are added only in JSON Lines that have no keys but kohya's. Elsewhere they are just a column."""
    ahead, found = objects.look_ahead(items)
    items, names = itertools.chain(ahead, items), set(map(normalized, found))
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


def _peek(items: Iterator[Item]) -> tuple[Iterator[Item], set[str]]:
    ahead, names = objects.look_ahead(items)
    return itertools.chain(ahead, items), set(map(normalized, names))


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
