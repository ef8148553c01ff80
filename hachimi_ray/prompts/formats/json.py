"""JSON: either one record per line (JSON Lines), or a list of records that is parsed one item at a time.

Lists are streamed with the standard library's decoder because it accepts what Python programs write. ijson rejects
NaN, which pandas uses for a missing value, and its C parser silently turns a lone surrogate into "?".
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import pyarrow as pa

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.formats import objects
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import MAX_RECORD_BYTES, RECORD_TOO_LONG, BadRecord, batches
from hachimi_ray.prompts.streams import BOM, lines, text_chunks

_DECODER = json.JSONDecoder(strict=False)  # allows a literal tab inside a string
_CONTENT = re.compile(rf"[^ \t\n{BOM}]")


def read_lines(location: Location, options: InputOptions, notices: Notices) -> Iterator[pa.RecordBatch]:
    items = _line_items(text_chunks(location, options.encoding), notices.source)
    return batches(objects.records(items, options, notices, "line"))


def read_list(location: Location, options: InputOptions, notices: Notices) -> Iterator[pa.RecordBatch]:
    items = _list_items(_Cursor(text_chunks(location, options.encoding), notices.source))
    return batches(objects.records(items, options, notices, "record"))


def parse(text: str) -> Any:
    """The value that `text` holds, or a BadRecord that says why it is not JSON."""
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        return BadRecord(_explain(error, text))


def _explain(error: Exception, text: str) -> str:
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply"
    if not isinstance(error, json.JSONDecodeError):
        return "the JSON holds a number with thousands of digits"
    rest = text[error.pos : error.pos + 30].partition("\n")[0]
    hint = "; if the file is UTF-16, add --encoding utf-16-le" if "\0" in rest else ""
    return f"not valid JSON ({error.msg.removesuffix(' at')} at {repr(rest) if rest else 'its end'}){hint}"


def _line_items(chunks: Iterable[str], source: str) -> Iterator[objects.Item]:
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


def _list_items(cursor: "_Cursor") -> Iterator[objects.Item]:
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
    # Hugging Face datasets and Spark write one object per line, but name the file .json.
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
    """A position in a long text. Only the current value and the rest of its chunk are held in memory."""

    def __init__(self, chunks: Iterator[str], source: str) -> None:
        self.source = source
        self.position = 0
        self._chunks = chunks
        self._text = ""
        self._line = 1  # the line on which `_text` starts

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
                value, end = _DECODER.raw_decode(self._text, self.position)
            except (ValueError, RecursionError) as error:
                where = error.pos if isinstance(error, json.JSONDecodeError) else self.position
                # An error at the buffer's end, or in a string that reaches it, may go away with more text.
                cut = where > len(self._text) - 16 or "Unterminated string" in str(error)
                if cut and len(self._text) - self.position > MAX_RECORD_BYTES:
                    self.fail(f"{RECORD_TOO_LONG}; the file must be a list of records")
                if cut and self._extend():
                    continue
                self.position = where
                self.fail(_explain(error, self._text))
            if end > len(self._text) - 3 and self._extend():  # a number may continue in the next chunk
                continue
            size, self.position = end - self.position, end
            return value, size

    def fail(self, reason: str) -> NoReturn:
        line = self._line + self._text.count("\n", 0, self.position)
        raise InputError(f"{self.source}, line {line}: {reason}.")
