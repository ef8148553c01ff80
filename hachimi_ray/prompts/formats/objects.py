"""Turning Python values into records. The values come from parsed JSON or from a caller's list."""

import itertools
import math
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hachimi_ray.errors import InputError
from hachimi_ray.options import InputOptions, flag_name
from hachimi_ray.prompts.columns import COLUMN_OPTIONS, FAILED_DOWNLOAD, choose, choose_kept, image_name, normalized
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import BATCH_BYTES, BadRecord, Record, bad_record

LOOK_AHEAD = 10_000

_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxdict, _SHORT.maxlist, _SHORT.maxstring = 3, 6, 2, 40

# A value's number, the value or the BadRecord that it gave, and the length of its text.
Item = tuple[int, Any, int]


def records(items: Iterable[Item], options: InputOptions, notices: Notices, unit: str) -> Iterator[Record]:
    """Each item is a prompt, a list of captions, or an object whose keys are columns."""
    items = iter(items)
    ahead, names = look_ahead(items)
    asked = [flag_name(name) for name in COLUMN_OPTIONS if getattr(options, name) not in (None, ())]
    if asked and not names and any(isinstance(value, str | list | tuple) for _, value, _ in ahead):
        raise InputError(f"{asked[0]} doesn't apply to {notices.source}, which holds only prompts and has no columns.")
    try:
        keys = _keys(names, options, notices.source) if names else None
    except InputError as error:
        first = next(value for _, value, _ in ahead if isinstance(value, Mapping))
        nested = any(isinstance(each, dict) for v in first.values() for each in (v if isinstance(v, list) else [v]))
        advice = " --column can't reach text in a nested object: copy it to a key of the record itself." * nested
        raise InputError(f"{error} Its first record is {excerpt(first)}.{advice}") from None
    kept_keys = {name: names[i] for name, i in choose_kept(names, options, notices.source).items()} if names else {}
    for number, value, _ in itertools.chain(ahead, items):
        id = None
        try:
            if isinstance(value, BadRecord):
                raise value
            if type(value) is not dict and not isinstance(value, Mapping):
                if names and not isinstance(value, str):
                    raise BadRecord(f"the record is {_kind(value)}, and the others are objects")
                yield Record(None, number, captions(value))
                continue
            keys = keys or _keys([key for key in value if isinstance(key, str)], options, notices.source)
            prompt, prompt_2, id_key, status, image_key = keys
            if status and str(value.get(status)).startswith("fail"):
                notices.count(FAILED_DOWNLOAD, f"{unit} {number}")
                continue
            id = identifier(value.get(id_key)) if id_key is not None else None
            if prompt not in value:
                raise BadRecord(f"the record has no {prompt!r}")
            second = captions(value.get(prompt_2)) if prompt_2 is not None else None
            image = image_name(value.get(image_key), image_key) if image_key else None
            kept = {name: value.get(key) for name, key in kept_keys.items()} if kept_keys else None
            yield Record(id, number, captions(value[prompt]), second, image=image, kept=kept)
        except BadRecord as error:
            yield bad_record(number, error, id)


def look_ahead(items: Iterator[Item]) -> tuple[list[Item], list[str]]:
    """The first items and all of their keys, since one record may lack some."""
    ahead: list[Item] = []
    names: dict[Any, None] = {}
    total = 0
    for item in items:
        ahead.append(item)
        if isinstance(item[1], Mapping):
            names.update(dict.fromkeys(item[1]))
        total += item[2]
        if len(ahead) >= LOOK_AHEAD or total >= BATCH_BYTES:
            break
    return ahead, [name for name in names if isinstance(name, str)]


def _keys(names: list[str], options: InputOptions, source: str) -> list[str | None]:
    return [None if position is None else names[position] for position in choose(names, options, source)]


def by_name(fields: dict[str, Any]) -> dict[str, Any]:
    """The object with normalized keys."""
    return {normalized(key): value for key, value in fields.items()}


def excerpt(value: Any) -> str:
    """Enough of a value to recognize it in a message."""
    text = _SHORT.repr(value)
    return text if len(text) <= 400 else text[:400] + "..."


def captions(value: Any) -> list[str] | None:
    if isinstance(value, str):
        return [value]
    if is_null(value):
        return None
    if not isinstance(value, list | tuple):
        raise BadRecord(f"the prompt is {_kind(value)}, not text: {excerpt(value)}")
    for item in value:
        if not isinstance(item, str):
            raise BadRecord(f"the list of captions holds {_kind(item)}, not text: {excerpt(value)}")
    return list(value)


def identifier(value: Any) -> str | None:
    if isinstance(value, str):
        return value or None
    if is_null(value):
        return None
    if isinstance(value, list | tuple | Mapping):
        raise BadRecord(f"the id is {_kind(value)}, not text or a number; choose another with --id-column")
    # pandas turns whole numbers into floats as soon as one of them is missing.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _kind(value: Any) -> str:
    if is_null(value):
        return "null"
    kinds = {bool: "true or false", int: "a number", float: "a number", list: "a list", dict: "an object"}
    return kinds.get(type(value), f"of type {type(value).__name__}")
