"""Parsing JSON, and walking through a list or object that is too large to parse at once.

This uses the standard library's decoder because it accepts what Python programs write. ijson rejects NaN, which pandas
uses for a missing value, and its C parser silently turns a lone surrogate into "?".
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from hachimi_ray.errors import InputError
from hachimi_ray.prompts.rows import MAX_RECORD_BYTES, RECORD_TOO_LONG, BadRecord
from hachimi_ray.prompts.streams import BOM

_DECODER = json.JSONDecoder(strict=False)  # allows a literal tab inside a string
_CONTENT = re.compile(rf"[^ \t\n{BOM}]")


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


class Cursor:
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

    def items(self) -> Iterator[tuple[Any, int]]:
        """The `value` of each item of the list that starts here."""
        return (self.value() for _ in self._elements("]"))

    def keys(self) -> Iterator[str]:
        """The keys of the object that starts here. After each, the caller must read or skip its value."""
        for _ in self._elements("}"):
            key = self.value()[0]
            if not isinstance(key, str) or self.peek() != ":":
                self.fail("not valid JSON (a key in quotes or its colon is missing, or the file is cut short)")
            self.position += 1
            self.peek()
            yield key

    def _elements(self, end: str) -> Iterator[None]:
        self.position += 1
        while self.peek() != end:
            yield
            if (after := self.peek()) == ",":
                self.position += 1
            elif after != end:
                self.fail(f"not valid JSON (a comma or {end} is missing, or the file is cut short)")
        self.position += 1

    def skip(self) -> None:
        """Pass over the value that starts here. A list may be of any length."""
        for _ in self.items() if self.peek() == "[" else [self.value()]:
            pass

    def require_end(self, kind: str) -> None:
        if self.peek():
            self.fail(f"not valid JSON (there is more after the {kind}'s end)")

    def fail(self, reason: str) -> NoReturn:
        line = self._line + self._text.count("\n", 0, self.position)
        raise InputError(f"{self.source}, line {line}: {reason}.")
