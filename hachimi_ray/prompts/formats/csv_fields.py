"""Splitting the lines of a CSV or TSV file into cells."""

import ast
import collections
import csv
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator

from hachimi_ray.prompts.rows import MAX_RECORD_BYTES, RECORD_TOO_LONG, BadRecord

Line = tuple[int, str | None]
SplitRow = tuple[int, list[str] | BadRecord]

MAX_LINES = 1_000  # per row; this limits how far a stray quote makes the parser read ahead
QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_STRING = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""")
_LIST = re.compile(rf"\[\s*(?:(?:{_STRING.pattern})\s*+,?\s*+)++\]")


def split(
    lines: Iterable[Line], delimiter: str, *, literal_quotes: bool, on_doubt: Callable[[int], None] | None = None
) -> Iterator[SplitRow]:
    """Each row, with the number of its first line.

    With `literal_quotes`, a field counts as quoted only if all of it is one well-formed quoted field. Otherwise, any
    other field that starts with a quote makes a bad record. In both cases a stray quote affects only its own line.
    `on_doubt` is called for each line whose quote is read as text although it could start a multi-line cell.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    lines = iter(lines)
    again: collections.deque[Line] = collections.deque()
    taken: list[Line] = []
    spaced = delimiter + " "

    # A quoted field, which may go on in the next line, and any spaces between it and the next field.
    mark = re.escape(delimiter)
    padded = re.compile(rf'(?:^|(?<={mark}))( *+"(?:[^"]|"")*+"?)(?: ++(?={mark}|$))?')

    def tidied(line: str) -> str:
        return padded.sub(r"\1", line) if not literal_quotes and '" ' in line else line

    def continued(line: str) -> Iterator[str]:
        yield tidied(line) + "\n"
        size = len(line)
        while len(taken) < MAX_LINES and size < MAX_RECORD_BYTES:
            item = again.popleft() if again else next(lines, None)
            if item is None:
                return
            taken.append(item)
            if item[1] is None:
                return
            size += len(item[1])
            yield tidied('"' + item[1])[1:] + "\n"  # the parser asks for more only inside a quoted field

    while item := again.popleft() if again else next(lines, None):
        number, line = item
        if line is None:
            yield number, BadRecord(RECORD_TOO_LONG)
        elif '"' not in line:
            cells = line.split(delimiter)
            if not literal_quotes and (spaced in line or line.startswith(" ")):
                cells = [cell.lstrip(" ") for cell in cells]
            yield number, cells
        else:
            taken.clear()
            try:
                reader = csv.reader(
                    continued(line), delimiter=delimiter, strict=True, skipinitialspace=not literal_quotes
                )
                quoted: list[str] | None = next(reader)
            except csv.Error:
                quoted = None
            if quoted is not None and not (literal_quotes and _are_whole_rows(line, taken, len(quoted), delimiter)):
                yield number, quoted
                continue
            if quoted is not None and on_doubt:
                on_doubt(number)
            again.extendleft(reversed(taken))
            if literal_quotes:
                yield number, [_unquoted(cell) for cell in line.split(delimiter)]
            else:
                reason = 'a quoted field is not closed, or text follows its closing quote (inside one, write " as "")'
                yield number, BadRecord(reason)


def _are_whole_rows(first: str, more: list[Line], width: int, delimiter: str) -> bool:
    """Whether the lines between two quotes are each a full row, which means that the quotes pair up by chance."""
    texts = [first, *(text for _, text in more if text)]
    counts = {text.count(delimiter) for text in texts}
    return len(texts) > 1 and len(counts) == 1 and counts.pop() >= max(width - 1, 1)


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if QUOTED.fullmatch(cell) else cell


def listed_captions(cell: str) -> list[str] | None:
    """The captions in a cell that holds a list of strings, as JSON, Python or NumPy writes one."""
    if not _LIST.fullmatch(cell):
        return None
    try:
        return [_string(literal) for literal in _STRING.findall(cell)]
    except (SyntaxError, ValueError):
        return None


def _string(literal: str) -> str:
    try:
        return json.loads(literal)
    except ValueError:
        with warnings.catch_warnings(action="ignore"):  # about escapes such as \(, which stay as they are
            return ast.literal_eval(literal)
