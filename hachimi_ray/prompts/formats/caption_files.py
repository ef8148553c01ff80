"""Caption files and JSON files, beside images in a folder or in a tar."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow.fs as pafs

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location, is_utf8
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.columns import PROMPT_NAMES, matching, normalized, quoted_names
from hachimi_ray.prompts.formats import objects
from hachimi_ray.prompts.formats.json_cursor import parse
from hachimi_ray.prompts.listing import REQUESTS
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import MAX_PROMPT_BYTES, MAX_RECORD_BYTES, BadRecord
from hachimi_ray.prompts.streams import BOM, error_text, undecodable

CAPTION_EXTENSIONS = ("txt", "caption")  # in order of preference
OTHER_EXTENSIONS = ("cap", "tags")  # of caption files that are read only if a dataset config says so
NOT_UTF8 = "its path is not valid UTF-8, so the file or its folder must be renamed"


def check_size(name: str, size: int, limit: int = MAX_PROMPT_BYTES) -> None:
    if size > limit:
        raise BadRecord(f"{name} is over the limit of {limit >> 20} MB")


def fetch_each(
    folder: Location, files: Mapping[str, pafs.FileInfo], paths: Sequence[str | None]
) -> Iterator[bytes | BadRecord]:
    """The content of each of a folder's files, or why it can't be read. None gives no bytes."""

    def fetch(path: str | None) -> bytes | BadRecord:
        if path is None:
            return b""
        if not is_utf8(path):
            return BadRecord(NOT_UTF8)
        try:
            check_size(path, files[path].size, MAX_RECORD_BYTES if path.lower().endswith(".json") else MAX_PROMPT_BYTES)
            return (folder / path).read()
        except BadRecord as error:
            return error
        except (PermissionError, FileNotFoundError) as error:
            return BadRecord(f"can't read {path}: {error_text(error)}")

    with ThreadPoolExecutor(REQUESTS) as pool:
        each = map if folder.is_local else pool.map
        for start in range(0, len(paths), 8 * REQUESTS):
            yield from each(fetch, paths[start : start + 8 * REQUESTS])


def decode(data: bytes, name: str, encoding: str) -> str:
    """The file's text, with CRLF and CR turned into LF."""
    try:
        return data.decode(encoding).removeprefix(BOM).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeError as error:
        raise BadRecord(f"in {name}, {undecodable(error, encoding, name)}") from None


def caption_lines(data: bytes, name: str, options: InputOptions, notices: Notices) -> list[str]:
    """The file's captions, stripped of white space as trainers do. A blank file gives an empty list."""
    whole = decode(data, name, options.encoding).strip()
    lines = [text for line in whole.split("\n") if (text := line.strip())]
    if len(lines) < 2:
        return lines
    if options.caption_lines is None:  # not a bad record, or --on-error skip would drop every long caption
        raise InputError(
            f"{notices.source}: {name} has {len(lines):,} lines. Say how to read such files with --caption-lines whole "
            "(one caption with its line breaks, as in musubi-tuner), join (one caption, with spaces for them), first "
            "(only the first line, as in kohya) or variants (a caption per line, as in SimpleTuner)."
        )
    return {"whole": [whole], "join": [" ".join(lines)], "first": lines[:1], "variants": lines}[options.caption_lines]


def json_fields(data: bytes, name: str, encoding: str) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if it holds something else."""
    fields = parse(decode(data, name, encoding))
    if isinstance(fields, BadRecord):
        raise BadRecord(f"{name}: {fields}")
    return fields if isinstance(fields, dict) else {}


def json_captions(fields: dict[str, Any], name: str, column: str | None, options: InputOptions) -> list[str] | None:
    """The value of the key `column`, or else of the key with a usual name for the prompt."""
    keys = list(fields)
    if column is None:
        found = [key for key in keys if normalized(key) in PROMPT_NAMES and key != options.column_2]
    else:
        found = [keys[i] for i in matching(keys, column)]
    if len(found) > 1:
        raise BadRecord(f"{name} has several keys that may hold the prompt ({quoted_names(found)}); add --column")
    return objects.captions(fields[found[0]]) if found else None
