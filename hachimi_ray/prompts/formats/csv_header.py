"""Finding a table's header and separator. The file's extension only decides which separator is tried first."""

import collections
import itertools
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hachimi_ray.errors import InputError
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.columns import ID_NAMES, PROMPT_NAMES, is_label, normalized, prompt_names, quoted_names
from hachimi_ray.prompts.formats.csv_fields import QUOTED, Line, SplitRow, split
from hachimi_ray.prompts.image_paths import is_media
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import MAX_RECORD_BYTES
from hachimi_ray.prompts.streams import lines

HEAD_LINES = 60
TITLE_LINES = 30
FENCE = "```"  # around a table that was copied out of Markdown
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\ud800"  # never occurs in decoded text, so each line is one cell
_BY_POSITION = "--no-header, and --column with the position of the prompts, from 1"


class HeaderRow(NamedTuple):
    line: int  # 0 with --no-header, where the names are the columns' positions
    names: list[str]
    delimiter: str
    width: int  # the number of cells in a row

    def rows(self, lines: Iterator[Line], on_doubt: Callable[[int], None]) -> Iterator[SplitRow]:
        """The rows below the header, given the file's lines from the header's on."""
        # A one-column table needs no separator, so programs leave the commas in it unquoted.
        rows = _split(lines, self.delimiter if self.width > 1 else _NO_DELIMITER, on_doubt)
        if self.line:
            next(rows)
        return rows


def read_head(rest: Iterator[Line]) -> list[Line]:
    head: list[Line] = []
    size = 0
    for line in itertools.dropwhile(lambda line: line[1] is not None and not line[1].strip(), rest):
        head.append(line)
        size += MAX_RECORD_BYTES if line[1] is None else len(line[1])
        if len(head) >= HEAD_LINES or size >= MAX_RECORD_BYTES:
            break
    return head


def find_header(head: Sequence[Line], usual_delimiter: str, options: InputOptions, source: str) -> HeaderRow:
    """The first row that names the prompt column and is neither a title nor a row of another table."""
    delimiters = _delimiters(usual_delimiter)
    if stated := stated_delimiter(head):
        delimiters, head = [stated], head[1:]
    tables = {delimiter: _table(head, delimiter) for delimiter in delimiters}
    wanted = prompt_names(options)
    found = [
        HeaderRow(line, cells, delimiter, _width(cells, table[index + 1 :]))
        for delimiter, table in tables.items()
        for index, (line, cells) in enumerate(table[:TITLE_LINES])
        if any(normalized(cell) in wanted for cell in cells) and _starts_table(table, index)
    ]
    found.sort(key=lambda header: (header.line, -_filled(header.names)))
    for header in found:
        if not any(_is_title_of(header, later, tables[later.delimiter]) for later in found):
            if wanted[0] not in PROMPT_NAMES and _is_data(header.names):  # --column gave a cell of the first row
                break
            return header
    if any("\0" in (text or "") for _, text in head):
        raise InputError(f"{source} holds NUL characters. If it is UTF-16, add --encoding utf-16-le.")
    names = max((_likely_names(table) for table in tables.values()), key=len)
    if _is_data(names):
        raise InputError(f"{source} has no header row. Add {_BY_POSITION}. Its first row is: {_numbered(names)}.")
    problem = "named prompt, caption or text" if options.column is None else f"{options.column!r}"
    raise InputError(
        f"{source} has no column {problem}. Choose one with --column. Its columns are: {quoted_names(names)}. "
        f"If that is a row of data, add {_BY_POSITION}."
    )


def _delimiters(usual: str) -> list[str]:
    return list(dict.fromkeys(usual + _DELIMITERS))


def stated_delimiter(head: Sequence[Line]) -> str | None:
    stated = re.fullmatch(r'"?sep=([^"\s]|\t)"?\W*', head[0][1] or "", re.IGNORECASE)  # Excel's hint
    return stated and stated[1]


def _is_data(cells: list[str]) -> bool:
    """Whether a row holds a web address or the name of an image or video, which no column is named after."""
    return any(re.fullmatch(r"\s*https?://\S+", cell) or is_media(cell.partition("#")[0].strip()) for cell in cells)


def _numbered(cells: list[str]) -> str:
    return ", ".join(f"{number}: {quoted_names([cell])}" for number, cell in enumerate(cells[:20], 1))


def _first_row(head: Sequence[Line], delimiters: list[str], needs_two: bool, source: str) -> tuple[str, list[str]]:
    """The separator that gives the most rows the same number of cells, and the first such row."""
    unquoted = [QUOTED.sub("", text or "") for _, text in head]
    ranked = collections.defaultdict(list)
    for delimiter in (each for each in delimiters if any(each in text for text in unquoted)):
        rows = [cells for _, cells in _table(head, delimiter) if _filled(cells)]
        for width, count in collections.Counter(map(len, rows)).most_common(1):
            first = next(cells for cells in rows if len(cells) == width)
            # Captions are full of commas, so those need more evidence than a separator that captions rarely hold.
            is_prose = _is_prose(delimiter, unquoted[0])
            is_plausible = not is_prose or delimiter == delimiters[0] or needs_two or _is_data(first)
            if width > 1 and 2 * count > len(rows) and is_plausible:
                ranked[delimiter == "\t", _is_data(first), count, not is_prose].append((delimiter, first))
    if not ranked:
        return delimiters[0], [(head[0][1] or "") if head else ""]
    best, *others = ranked[max(ranked)]
    if others:
        one, other = best[0], others[0][0]
        raise InputError(
            f"The separator of {source} could be {one!r} or {other!r}. Name it in a new first line: sep={one} or "
            f"sep={other}"
        )
    return best


def positions(
    head: Sequence[Line], usual_delimiter: str, stated: str | None, options: InputOptions, notices: Notices
) -> HeaderRow:
    """Stand in for a header, with the columns' positions as their names."""
    needs_two = options.column not in (None, "1") or bool(options.column_2 or options.id_column or options.keep_column)
    delimiters = [stated] if stated else _delimiters(usual_delimiter)
    delimiter, first = _first_row(head, delimiters, needs_two, notices.source)
    names = [str(number) for number in range(1, len(first) + 1)]
    given = [options.column or "1" * (len(names) == 1), options.column_2, options.id_column, *options.keep_column]
    if any(name is not None and name not in names for name in given):
        raise InputError(
            f"With --no-header, --column and the other column options take a position. The first row of "
            f"{notices.source} is: {_numbered(first)}."
        )
    if len(first) > 1:
        rows = [cells for _, cells in _table(head, delimiter) if len(cells) == len(first) and _filled(cells)]
        column = names.index(options.column or "1")
        # Where the cell after the caption is quoted or has a use, the comma before it is a separator.
        is_unsure = delimiter == "," != delimiters[0] and str(column + 2) not in given
        if problem := _misreading(rows, column, is_unsure and not any('"' in (text or "") for _, text in head)):
            raise InputError(f"{notices.source}: {problem} Its first row is: {_numbered(first)}.")
    notices.say(f"read without a header. The first row is: {_numbered(first)}.")
    return HeaderRow(0, names, delimiter, len(names))


def _misreading(rows: list[list[str]], column: int, may_cut: bool) -> str | None:
    """Why this column of a table without a header can't be taken for the prompts."""
    if all(_is_data([row[column]]) for row in rows):
        found = "web addresses or names of images or videos"
        return f"column {column + 1} holds {found}. Give --column the prompts' position."
    if normalized(rows[0][column]) in PROMPT_NAMES and not any(map(_is_value, rows[0])):
        return "it starts with a header. Leave out --no-header, and give --column the name of the prompts' column."
    if not _is_data(rows[0]) and rows[1:] and all(map(_is_data, rows[1:])):
        return "it starts with a title or a header, which would be read as a prompt. Delete that line."
    if may_cut and not all(_is_value(cell) for row in rows for cell in row[column + 1 : column + 2] if cell):
        return (
            "splitting its lines at commas may cut the captions short. If it is a CSV file, rename it to end in .csv. "
            "If every line is a prompt, read it without --column."
        )
    return None


def _is_value(cell: str) -> bool:
    """Whether a cell is clearly neither a column's name nor a part of a caption."""
    return _is_data([cell]) or bool(re.fullmatch(r"\s*[-+]?[0-9.]+\s*", cell))


def header_in(start: str, options: InputOptions) -> HeaderRow | None:
    """The header of a table of several columns, if a file that is named like a text file starts with one."""
    try:
        head = read_head(lines([start], MAX_RECORD_BYTES))
        header = find_header(head, "\t", options, "") if head else None
    except InputError:
        return None
    if not header or header.width == 1:
        return None
    # A list of tags may include the word that --column gives for another input.
    widths = [len(cells) for line, cells in _table(head, header.delimiter) if line > header.line and _filled(cells)]
    is_tags = _is_prose(header.delimiter, dict(head)[header.line]) and not any(map(is_label, header.names))
    return None if is_tags and 2 * widths.count(header.width) <= len(widths) else header


def refuse_table(start: str, source: str) -> None:
    """Stop if a text file is probably a table: its other cells would be encoded too."""
    numbered = enumerate(start[: 1 << 16].split("\n")[:HEAD_LINES], 1)
    filled = [(number, line) for number, line in numbered if line.strip() and not line.startswith(FENCE)]
    for titles, delimiter in itertools.product(range(5), _delimiters("\t")):
        table = _table(head := filled[titles : titles + 5], delimiter)
        if not table or table[0][0] != head[0][0] or _filled(table[0][1]) < 2:
            continue
        first, *rows = ([cell.strip() for cell in cells] for _, cells in table)
        if titles and not (rows and all(map(_is_data, rows))):  # below the first line, it takes more evidence
            continue
        if advice := _table_advice(head[0][1], delimiter, first, *rows):
            raise InputError(f"{source} looks like {advice} If every line is a prompt, add only --no-header.")


def _table_advice(line: str, delimiter: str, first: list[str], *rows: list[str]) -> str | None:
    """How to read a file that starts with this line, if it looks like a table."""
    is_prose, is_even = _is_prose(delimiter, line), {len(row) for row in rows} == {len(first)}
    holds_data = bool(rows) and all(len(row) > 1 and _is_data(row) for row in rows)
    if not _is_data(first) and all(len(name) < 40 for name in first):
        column = next((name for name in first if normalized(name) in PROMPT_NAMES), None)
        has_label = any(map(is_label, first))
        # A list of tags may include "photo" and "text", but then it has other tags too, and more than the next line.
        only_names = all(is_label(name) or name == column for name in first)
        has_evidence = (is_even or only_names or not is_prose) if has_label else (is_even and not is_prose)
        if (holds_data and (column or has_label)) or (column and has_evidence):
            option = f"--column {shlex.quote(column)}" if column else "--column with the name of the prompts' column"
            return f"a table with the header {line!r}. Add {option}."
    is_data = _is_data(first) and (holds_data or not rows)
    # Prompts may start with a made-up file name, as in "IMG_0001.jpg, a fox", but they have a space after it.
    starts_with_image = is_media(first[0]) and not line.startswith(f"{first[0]}, ")
    if (is_even and delimiter == "\t") or (is_data and (starts_with_image or not is_prose)):
        return f"a table without a header. Add {_BY_POSITION}. Its first row is: {_numbered(first)}."
    return None


def _is_prose(delimiter: str, line: str | None) -> bool:
    return delimiter == "," and ", " in (line or "")


def _split(lines: Iterator[Line], delimiter: str, on_doubt: Callable[[int], None] | None = None) -> Iterator[SplitRow]:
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


def _is_title_of(header: HeaderRow, later: HeaderRow, table: _Table) -> bool:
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


def _has_id(header: HeaderRow) -> bool:
    return any(normalized(name) in ID_NAMES for name in header.names)


def _likely_names(table: _Table) -> list[str]:
    """The first row with the most common number of cells. An error message lists it as the column names."""
    rows = [cells for _, cells in table if _filled(cells)]
    widths = [len(cells) for cells in rows]
    return max(rows, key=lambda cells: widths.count(len(cells)), default=[])
