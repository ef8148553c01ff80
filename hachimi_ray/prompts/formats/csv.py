"""CSV and TSV: finding the header and the separator, then reading the records below the header.

The file's extension only decides which separator is tried first.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.columns import (
    FAILED_DOWNLOAD,
    ID_NAMES,
    choose,
    choose_kept,
    image_name,
    normalized,
    prompt_names,
    quoted_names,
)
from hachimi_ray.prompts.formats.csv_fields import Line, Row, listed_captions, split
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import MAX_RECORD_BYTES, BadRecord, Record, bad_record, batches
from hachimi_ray.prompts.streams import lines, text_chunks

HEAD_LINES = 60
TITLE_LINES = 30
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\ud800"  # never occurs in decoded text, so each line is one cell
_FENCE = "```"
_DOUBT = "read quotes as text that could also enclose a cell of several lines (for that, save the file as CSV)"
_TOTALS = ("total", "totals", "grand total", "sum")


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    width: int  # the number of cells in a row

    def rows(self, lines: Iterator[Line], on_doubt: Callable[[int], None]) -> Iterator[Row]:
        """The rows below the header, given the file's lines from the header's on."""
        # A one-column table needs no separator, so programs leave the commas in it unquoted.
        rows = _split(lines, self.delimiter if self.width > 1 else _NO_DELIMITER, on_doubt)
        next(rows)
        return rows


def read(location: Location, options: InputOptions, notices: Notices, delimiter: str) -> Iterator[pa.RecordBatch]:
    rest = lines(text_chunks(location, options.encoding), MAX_RECORD_BYTES)
    head = _head(rest)
    if not head:
        return
    header = _find_header(head, delimiter, options, notices.source)
    if header.line > head[0][0]:
        notices.say(f"the header is on line {header.line}; the lines above it were left out.")
    below = itertools.chain((line for line in head if line[0] >= header.line), rest)
    rows = header.rows(below, lambda line: notices.count(_DOUBT, f"line {line}"))
    if (head[0][1] or "").startswith(_FENCE):  # copied out of Markdown
        rows = (row for row in rows if row[1] != [_FENCE])
    yield from batches(_records(rows, header, options, notices))


def _head(rest: Iterator[Line]) -> list[Line]:
    head: list[Line] = []
    size = 0
    for line in itertools.dropwhile(lambda line: line[1] is not None and not line[1].strip(), rest):
        head.append(line)
        size += MAX_RECORD_BYTES if line[1] is None else len(line[1])
        if len(head) >= HEAD_LINES or size >= MAX_RECORD_BYTES:
            break
    return head


def _records(rows: Iterator[Row], header: Header, options: InputOptions, notices: Notices) -> Iterator[Record]:
    prompt, prompt_2, id, status, image = choose(header.names, options, notices.source)
    kept, width = choose_kept(header.names, options, notices.source), header.width

    def captions(cell: str, line: int) -> list[str]:
        if cell.startswith("[") and (found := listed_captions(cell)):
            notices.count("read cells that hold a list of strings as several captions", f"line {line}")
            return found
        return [cell]

    last_line, last_label = 0, ""
    for line, cells in rows:
        if isinstance(cells, BadRecord):
            yield bad_record(line, cells)
            continue
        if not "".join(cells).strip():
            continue
        if width > 1 and cells == header.names:
            notices.count("left out repeats of the header", f"line {line}")
            continue
        # Editors trim the tabs at a line's end, and with them its empty cells.
        if header.delimiter == "\t" and prompt < len(cells) < width:
            notices.count("treated missing cells at the end of a row as empty", f"line {line}")
            cells += [""] * (width - len(cells))
        if len(cells) != width:
            count = f"the row has {len(cells)} cell{'s' * (len(cells) > 1)} and the header {len(header.names)}"
            yield bad_record(
                line, f"{count}; a cell that holds {header.delimiter!r} or a line break needs quotes around it"
            )
        elif status is not None and cells[status].startswith("fail"):
            notices.count(FAILED_DOWNLOAD, f"line {line}")
        else:
            last_line, last_label = line, cells[0]
            yield Record(
                None if id is None else cells[id].strip() or None,
                line,
                captions(cells[prompt], line),
                None if prompt_2 is None else captions(cells[prompt_2], line),
                image=None if image is None else image_name(cells[image], header.names[image]),
                kept={name: cells[i] or None for name, i in kept.items()} if kept else None,
            )
    # The row is kept, because it may be a real prompt.
    if width > 1 and last_label.strip(" :").casefold() in _TOTALS:
        notices.say(
            f"line {last_line} looks like a row of totals, but was read as a prompt. If it is not one, delete it."
        )


def _find_header(head: Sequence[Line], usual_delimiter: str, options: InputOptions, source: str) -> Header:
    """The first row that names the prompt column and is neither a title nor a row of another table."""
    delimiters = list(dict.fromkeys(usual_delimiter + _DELIMITERS))
    if stated := re.fullmatch(r'"?sep=([^"\s]|\t)"?\W*', head[0][1] or "", re.IGNORECASE):  # Excel's hint
        delimiters, head = [stated[1]], head[1:]
    tables = {delimiter: _table(head, delimiter) for delimiter in delimiters}
    wanted = prompt_names(options)
    found = [
        Header(line, cells, delimiter, _width(cells, table[index + 1 :]))
        for delimiter, table in tables.items()
        for index, (line, cells) in enumerate(table[:TITLE_LINES])
        if any(normalized(cell) in wanted for cell in cells) and _starts_table(table, index)
    ]
    found.sort(key=lambda header: (header.line, -_filled(header.names)))
    for header in found:
        if not any(_is_title_of(header, later, tables[later.delimiter]) for later in found):
            return header
    if any("\0" in (text or "") for _, text in head):
        raise InputError(f"{source} holds NUL characters. If it is UTF-16, add --encoding utf-16-le.")
    names = max((_likely_names(table) for table in tables.values()), key=len)
    problem = "named prompt, caption or text" if options.column is None else f"{options.column!r}"
    raise InputError(
        f"{source} has no column {problem}. Choose one with --column, or add a header row if there is none. "
        f"Its columns are: {quoted_names(names)}."
    )


def _split(lines: Iterator[Line], delimiter: str, on_doubt: Callable[[int], None] | None = None) -> Iterator[Row]:
    return split(lines, delimiter, literal_quotes=delimiter in ("\t", _NO_DELIMITER), on_doubt=on_doubt)


_Table = list[tuple[int, list[str]]]


def _table(head: Sequence[Line], delimiter: str) -> _Table:
    return [(line, cells) for line, cells in _split(iter(head), delimiter) if isinstance(cells, list)]


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _width(names: list[str], below: _Table) -> int:
    rows = [cells for _, cells in below if _filled(cells)]
    # Some exporters end every row but the header with a separator.
    trailing = len(rows) > 1 and all(len(cells) == len(names) + 1 and not cells[-1].strip() for cells in rows)
    return len(names) + (trailing and len(names) > 1)


def _starts_table(table: _Table, index: int) -> bool:
    """Whether a row is the first of a table. This matters because a data cell may also be the word "text"."""
    names = table[index][1]
    if not any(_filled(cells) for _, cells in table[:index]):
        return True
    for _, cells in reversed(table[:index]):
        if not _filled(cells):
            break
        if _filled(cells) >= _filled(names):
            return False
    rows = [cells for _, cells in table[index + 1 :] if _filled(cells)]
    return bool(rows) and 2 * sum(len(cells) == len(names) for cells in rows) > len(rows)


def _is_title_of(header: Header, later: Header, table: _Table) -> bool:
    """Whether `header` is a line such as "Prompts" or "Captions, May" that stands above the real header."""
    if later.line <= header.line or any(header.line < line < later.line and _filled(row) > 2 for line, row in table):
        return False
    if _has_id(later) and not _has_id(header):
        return True
    if _filled(header.names) > 1 or not header.names[0].strip() or _filled(later.names) == 1:
        return False
    # The other possibility is that `header` names the only column, and `later` is a list of tags that includes "text".
    above = next((row for line, row in table if line == later.line - 1), ["?"])
    return not _filled(above) or (later.line == header.line + 1 and normalized(header.names[0]).endswith("s"))


def _has_id(header: Header) -> bool:
    return any(normalized(name) in ID_NAMES for name in header.names)


def _likely_names(table: _Table) -> list[str]:
    """The first row with the most common number of cells. An error message lists it as the column names."""
    rows = [cells for _, cells in table if _filled(cells)]
    widths = [len(cells) for cells in rows]
    return max(rows, key=lambda cells: widths.count(len(cells)), default=[])
