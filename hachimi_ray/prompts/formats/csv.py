"""CSV and TSV: the records below the header."""

import dataclasses
import itertools
from collections.abc import Iterator

import pyarrow as pa

from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.columns import FAILED_DOWNLOAD, choose, choose_kept, image_name
from hachimi_ray.prompts.formats.csv_fields import SplitRow, listed_captions
from hachimi_ray.prompts.formats.csv_header import FENCE, HeaderRow, find_header, positions, read_head, stated_delimiter
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import MAX_RECORD_BYTES, BadRecord, Record, bad_record, batches
from hachimi_ray.prompts.streams import lines, text_chunks

_DOUBT = "read quotes as text that could also enclose a cell of several lines (for that, save the file as CSV)"


def read(location: Location, options: InputOptions, notices: Notices, delimiter: str) -> Iterator[pa.RecordBatch]:
    rest = lines(text_chunks(location, options.encoding), MAX_RECORD_BYTES)
    head = read_head(rest)
    if not head:
        return
    if options.no_header:
        if stated := stated_delimiter(head):
            head = head[1:]
        header = positions(head, delimiter, stated, options, notices)
        options = dataclasses.replace(options, column=options.column or "1")
    else:
        header = find_header(head, delimiter, options, notices.source)
    if head and header.line > head[0][0]:
        notices.say(f"the header is on line {header.line}; the lines above it were left out.")
    below = itertools.chain((line for line in head if line[0] >= header.line), rest)
    rows = header.rows(below, lambda line: notices.count(_DOUBT, f"line {line}"))
    if head and (head[0][1] or "").startswith(FENCE):
        rows = (row for row in rows if row[1] != [FENCE])
    yield from batches(_records(rows, header, options, notices))


def _records(rows: Iterator[SplitRow], header: HeaderRow, options: InputOptions, notices: Notices) -> Iterator[Record]:
    prompt, prompt_2, id, status, image = choose(header.names, options, notices.source)
    kept, width = choose_kept(header.names, options, notices.source), header.width

    def captions(cell: str, line: int) -> list[str]:
        if cell.startswith("[") and (found := listed_captions(cell)):
            notices.count("read cells that hold a list of strings as several captions", f"line {line}")
            return found
        return [cell]

    for line, cells in rows:
        if isinstance(cells, BadRecord):
            yield bad_record(line, cells)
            continue
        if not "".join(cells).strip():
            continue
        if header.line and width > 1 and cells == header.names:
            notices.count("left out repeats of the header", f"line {line}")
            continue
        # Editors trim a line's last tabs, and with them its empty cells. Without a header, the line may be a title.
        if header.line and header.delimiter == "\t" and prompt < len(cells) < width:
            notices.count("treated missing cells at the end of a row as empty", f"line {line}")
            cells += [""] * (width - len(cells))
        if len(cells) != width:
            others = "the header" if header.line else "the others"
            count = f"the row has {len(cells)} cell{'s' * (len(cells) > 1)} and {others} {len(header.names)}"
            yield bad_record(
                line, f"{count}; a cell that holds {header.delimiter!r} or a line break needs quotes around it"
            )
        elif status is not None and cells[status].startswith("fail"):
            notices.count(FAILED_DOWNLOAD, f"line {line}")
        else:
            yield Record(
                None if id is None else cells[id].strip() or None,
                line,
                captions(cells[prompt], line),
                None if prompt_2 is None else captions(cells[prompt_2], line),
                image=None if image is None else image_name(cells[image], header.names[image]),
                kept={name: cells[i] or None for name, i in kept.items()} if kept else None,
            )
