"""Finding the header and the separator of a CSV or TSV file."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hachimi_ray.errors import InputError
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.columns import ID_NAMES, listed, plain, prompt_names
from hachimi_ray.prompts.formats.csv_fields import Line, Row, split

HEAD_LINES = 60
TITLE_LINES = 30
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\ud800"  # no decoded file holds it, so a line is one cell


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    width: int  # the number of cells in a row

    def rows(self, lines: Iterator[Line], on_doubt: Callable[[int], None]) -> Iterator[Row]:
        """The rows below the header, given the file's lines from the header's on."""
        # Nothing separates cells in a table of one column, so writers leave its commas unquoted.
        rows = _split(lines, self.delimiter if self.width > 1 else _NO_DELIMITER, on_doubt)
        next(rows)
        return rows


def find_header(head: Sequence[Line], usual_delimiter: str, options: InputOptions, source: str) -> Header:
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
        if any(plain(cell) in wanted for cell in cells) and _starts_table(table, index)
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
        f"Its columns are: {listed(names)}."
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
    """Whether a row is a table's first. A cell further down may well be the word "text"."""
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
    # Or `header` heads the only column, and `later` is a list of tags of which one is "text".
    above = next((row for line, row in table if line == later.line - 1), ["?"])
    return not _filled(above) or (later.line == header.line + 1 and plain(header.names[0]).endswith("s"))


def _has_id(header: Header) -> bool:
    return any(plain(name) in ID_NAMES for name in header.names)


def _likely_names(table: _Table) -> list[str]:
    """The first row of the commonest width, for an error to list."""
    rows = [cells for _, cells in table if _filled(cells)]
    widths = [len(cells) for cells in rows]
    return max(rows, key=lambda cells: widths.count(len(cells)), default=[])
