"""WebDataset tars: neighbouring files that share a name up to its first dot are one sample."""

import io
import itertools
import re
import tarfile
from collections.abc import Iterator
from typing import Any, Self

import pyarrow as pa

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.columns import PROMPT_NAMES, matching, normalized, quoted_names
from hachimi_ray.prompts.formats import json, objects
from hachimi_ray.prompts.formats.captions import CAPTION_EXTENSIONS, caption_lines, check_size, decode
from hachimi_ray.prompts.kept import kept_names
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import MAX_RECORD_BYTES, BadRecord, Record, bad_record, batches
from hachimi_ray.prompts.streams import CHUNK_BYTES, compression, error_text, opened

_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_METADATA = re.compile(r"__[^/]*__($|/)|__MACOSX/")

# By extension: a file's content, None if it was not read, or why it could not be.
Files = dict[str, bytes | BadRecord | None]


class _CheckedHeader(tarfile.TarInfo):
    """tarfile treats a damaged or missing header as the end of the archive, which would silently drop samples."""

    @classmethod
    def fromtarfile(cls, tar: Any) -> Self:
        after_end, tar.after_end = tar.after_end, False
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            kind = type(error).__name__  # tarfile does not export these classes
            tar.after_end = kind == "EOFHeaderError"
            if tar.after_end or (after_end and kind in ("EmptyHeaderError", "TruncatedHeaderError")):
                raise
            raise tarfile.ReadError(f"{error} at byte {tar.offset:,}") from None


class _CheckedTar(tarfile.TarFile):
    tarinfo = _CheckedHeader
    after_end = False  # whether the last block was an end marker
    ignore_zeros = True  # read past end markers, to reach concatenated tars and gzip's checksum


def read(location: Location, options: InputOptions, notices: Notices) -> Iterator[pa.RecordBatch]:
    return batches(_records(location, options, notices))


def _records(location: Location, options: InputOptions, notices: Notices) -> Iterator[Record]:
    wanted = {
        *CAPTION_EXTENSIONS,
        *PROMPT_NAMES,
        "json",
        *(normalized(c) for c in (options.column, options.column_2) if c),
    }
    samples = itertools.groupby(_members(location, wanted), key=lambda member: member[0])
    seconds = number = 0
    kept, seen = kept_names(options), set[str]()
    for number, (key, members) in enumerate(samples, 1):
        files = {extension: content for _, extension, content in members}
        try:
            prompts = _captions(key, files, options.column, options, notices)
            if not prompts:
                what = "no caption" if options.column is None else f"no {options.column!r} for --column"
                raise BadRecord(
                    f"it has {what} in its neighbouring files ({quoted_names(list(files))}), or an empty one"
                )
            second = None if options.column_2 is None else _captions(key, files, options.column_2, options, notices)
            seconds += second is not None
            fields = _fields(key, files, options) if kept else {}
            seen.update(fields)
            yield Record(key, number, prompts, second, kept=_kept(fields, kept) if kept else None)
        except BadRecord as error:
            yield bad_record(number, error, key)
    if options.column_2 is not None and number and not seconds:
        raise InputError(
            f"No sample of {location} has a file extension or JSON key {options.column_2!r} for --column-2."
        )
    if number and (missing := [given for given in kept.values() if not matching(list(seen), given)]):
        raise InputError(
            f"No sample of {location} has a JSON key {missing[0]!r} for --keep-column. "
            f"Their keys are: {quoted_names(sorted(seen))}."
        )


def _kept(fields: dict[str, Any], kept: dict[str, str]) -> dict[str, Any]:
    keys = list(fields)
    return {name: next((fields[keys[i]] for i in matching(keys, given)), None) for name, given in kept.items()}


def _members(location: Location, wanted: set[str]) -> Iterator[tuple[str, str, bytes | BadRecord | None]]:
    # Seeking skips the images on a disk; on object storage it would cost a request for each file.
    seekable = location.is_local and not compression(location.name)
    with opened(location) as file:
        source = file if seekable else io.BufferedReader(file, CHUNK_BYTES)
        try:
            with _CheckedTar.open(fileobj=source, mode="r:" if seekable else "r|") as tar:
                while member := tar.next():
                    tar.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header
                    name = _NAME.fullmatch(member.name)
                    if name and member.isfile() and not _METADATA.match(member.name):
                        yield name[1], name[2].lower(), _content(tar, member) if name[2].lower() in wanted else None
        except tarfile.TarError as error:
            raise InputError(f"Can't read {location} as a tar: {error_text(error)}. Is it a whole tar file?") from None


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes | BadRecord:
    try:
        check_size(member.name, member.size, MAX_RECORD_BYTES)
    except BadRecord as error:
        return error
    file = tar.extractfile(member)
    return file.read() if file else b""


def _captions(key: str, files: Files, column: str | None, options: InputOptions, notices: Notices) -> list[str] | None:
    """Read the sample's file whose extension is `column`, or else that key of its JSON file."""
    extensions = (*CAPTION_EXTENSIONS, *PROMPT_NAMES) if column is None else (normalized(column),)
    for extension in extensions:
        if extension in files and extension != "json":
            return caption_lines(_bytes(files[extension]), f"{key}.{extension}", options, notices)
    fields = _fields(key, files, options)
    if column is None:
        found = [name for name in fields if normalized(name) in PROMPT_NAMES and name != options.column_2]
    else:
        found = [column] if column in fields else [name for name in fields if normalized(name) == normalized(column)]
    if len(found) > 1:
        raise BadRecord(f"{key}.json has several keys that may hold the prompt ({quoted_names(found)}); add --column")
    return objects.captions(fields[found[0]]) if found else None


def _fields(key: str, files: Files, options: InputOptions) -> dict[str, Any]:
    """The object in the sample's JSON file, or an empty one."""
    if "json" not in files:
        return {}
    fields = json.parse(decode(_bytes(files["json"]), f"{key}.json", options.encoding))
    if isinstance(fields, BadRecord):
        raise BadRecord(f"{key}.json: {fields}")
    return fields if isinstance(fields, dict) else {}


def _bytes(content: bytes | BadRecord | None) -> bytes:
    if isinstance(content, BadRecord):
        raise content
    return content or b""
