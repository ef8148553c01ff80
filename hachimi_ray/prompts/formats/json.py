"""A JSON list of prompts or of objects, parsed an item at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import pyarrow as pa

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.formats import jsonl, objects
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import MAX_RECORD_BYTES, RECORD_TOO_LONG, batches
from hachimi_ray.prompts.streams import BOM, text_chunks

_CONTENT = re.compile(rf"[^ \t\n{BOM}]")


def read(location: Location, options: InputOptions, notices: Notices) -> Iterator[pa.RecordBatch]:
    items = _items(_Cursor(text_chunks(location, options.encoding), notices.source))
    return batches(objects.records(items, options, notices, "record"))


def _items(cursor: "_Cursor") -> Iterator[objects.Item]:
    number = 0
    if cursor.peek() == "[":
        cursor.position += 1
        while cursor.peek() != "]":
            number += 1
            yield number, *cursor.value()
            if cursor.peek() == ",":
                cursor.position += 1
            elif cursor.peek() != "]":
                cursor.fail("not valid JSON (a comma or ] is missing, or the file is cut short)")
        cursor.position += 1
        if cursor.peek():
            cursor.fail("not valid JSON (there is more after the list's end)")
        return
    # Hugging Face datasets and Spark write one object a line, and name it .json.
    while cursor.peek():
        number += 1
        value, size = cursor.value()
        if number == 1 and not cursor.peek() and not (isinstance(value, dict) and _is_flat(value)):
            raise InputError(
                f"{cursor.source} holds one JSON value that is not a list. Save a list of prompts or of objects, "
                "or, if this is one record, rename the file to end in .jsonl."
            )
        yield number, value, size


def _is_flat(record: dict[str, Any]) -> bool:
    # {"prompts": [...]} could be many rows, or one row's variants.
    return not any(isinstance(value, list | dict) for value in record.values())


class _Cursor:
    """A position in text of which only the current value and a little more is in memory."""

    def __init__(self, chunks: Iterator[str], source: str) -> None:
        self.source = source
        self.position = 0
        self._chunks = chunks
        self._text = ""
        self._line = 1  # that of the text's start

    def _extend(self) -> bool:
        chunk = next(self._chunks, None)
        if chunk is not None:
            self._line += self._text.count("\n", 0, self.position)
            self._text, self.position = self._text[self.position :] + chunk, 0
        return chunk is not None

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while not (found := _CONTENT.search(self._text, self.position)):
            self.position = len(self._text)
            if not self._extend():
                return ""
        self.position = found.start()
        return found[0]

    def value(self) -> tuple[Any, int]:
        """The value that starts here, and the length of its text."""
        while True:
            try:
                value, end = jsonl.DECODER.raw_decode(self._text, self.position)
            except (ValueError, RecursionError) as error:
                where = error.pos if isinstance(error, json.JSONDecodeError) else self.position
                # An error at the buffer's end, or in a string that reaches it, may go away with more text.
                cut = where > len(self._text) - 16 or "Unterminated string" in str(error)
                if cut and len(self._text) - self.position > MAX_RECORD_BYTES:
                    self.fail(f"{RECORD_TOO_LONG}; the file must be a list of records")
                if cut and self._extend():
                    continue
                self.position = where
                self.fail(jsonl.invalid(error, self._text))
            if end > len(self._text) - 3 and self._extend():  # a number may go on
                continue
            size, self.position = end - self.position, end
            return value, size

    def fail(self, reason: str) -> NoReturn:
        line = self._line + self._text.count("\n", 0, self.position)
        raise InputError(f"{self.source}, line {line}: {reason}.")
