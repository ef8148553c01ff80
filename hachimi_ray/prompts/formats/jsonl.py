"""JSON Lines: one object or string a line."""

import json
from collections.abc import Iterable, Iterator

import pyarrow as pa

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.formats import objects
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import MAX_RECORD_BYTES, RECORD_TOO_LONG, BadRecord, batches
from hachimi_ray.prompts.streams import lines, text_chunks

# Not strict: a tab typed into a string is that tab.
DECODER = json.JSONDecoder(strict=False)


def read(location: Location, options: InputOptions, notices: Notices) -> Iterator[pa.RecordBatch]:
    values = _values(text_chunks(location, options.encoding), notices.source)
    return batches(objects.records(values, options, notices, "line"))


def _values(chunks: Iterable[str], source: str) -> Iterator[objects.Item]:
    first = True
    for number, line in lines(chunks, MAX_RECORD_BYTES):
        if line is None:
            yield number, BadRecord(RECORD_TOO_LONG), MAX_RECORD_BYTES
            continue
        if not line or line.isspace():
            continue
        if first and line.lstrip().startswith("["):
            raise InputError(
                f"{source} starts with a JSON list, not with one record a line. Rename it to end in .json."
            )
        first = False
        try:
            value = DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            value = BadRecord(invalid(error, line))
        if type(value) is list:
            value = BadRecord("the line is a list, not an object or a string")
        yield number, value, len(line)


def invalid(error: Exception, text: str) -> str:
    """Why `text` is not JSON."""
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply"
    if not isinstance(error, json.JSONDecodeError):
        return "the JSON holds a number of thousands of digits"
    rest = text[error.pos : error.pos + 30].partition("\n")[0]
    hint = "; if the file is UTF-16, add --encoding utf-16-le" if "\0" in rest else ""
    return f"not valid JSON ({error.msg.removesuffix(' at')} at {repr(rest) if rest else 'its end'}){hint}"
