"""WebDataset tars: neighbouring files that share a name up to its first dot are one sample."""

import io
import itertools
import re
import tarfile
from collections.abc import Iterable, Iterator
from typing import Any, Self

import pyarrow as pa

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.columns import PROMPT_NAMES, matching, normalized, quoted_names
from hachimi_ray.prompts.formats.caption_files import (
    CAPTION_EXTENSIONS,
    caption_lines,
    check_size,
    json_captions,
    json_fields,
)
from hachimi_ray.prompts.image_paths import is_media
from hachimi_ray.prompts.kept import kept_names
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import MAX_RECORD_BYTES, BadRecord, Record, bad_record, batches
from hachimi_ray.prompts.streams import CHUNK_BYTES, compression, error_text, opened

_TEXT_EXTENSIONS = (*CAPTION_EXTENSIONS, *PROMPT_NAMES)
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_METADATA = re.compile(r"__[^/]*__($|/)|__MACOSX/")
_DOTS = "the first dot ends a sample's name; rename the files without that dot, or name an extension with --column"
_WITHOUT_LINKS = "pack the tar again with --dereference --hard-dereference"

# By extension: a file's content, None if it was not read, or why it could not be.
Files = dict[str, bytes | BadRecord | None]


class _CheckedMember(tarfile.TarInfo):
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
    tarinfo = _CheckedMember
    after_end = False  # whether the last block was an end marker
    ignore_zeros = True  # read past end markers, to reach concatenated tars and gzip's checksum


def read(location: Location, options: InputOptions, notices: Notices) -> Iterator[pa.RecordBatch]:
    return batches(_records(location, options, notices))


def _records(location: Location, options: InputOptions, notices: Notices) -> Iterator[Record]:
    wanted = {*_TEXT_EXTENSIONS, "json", *(normalized(c) for c in (options.column, options.column_2) if c)}
    samples = itertools.groupby(_members(location, wanted), key=lambda member: member[0])
    seconds = number = 0
    kept, seen = kept_names(options), set[str]()
    for number, (key, members) in enumerate(samples, 1):
        files = _files(key, members)
        try:
            prompts = _captions(key, files, options.column, options, notices)
            if not prompts:
                what = "no caption" if options.column is None else f"no {options.column!r} for --column"
                dotted = [extension for extension in files if "." in extension and _is_caption(extension)]
                hint = f"; {key}.{dotted[0]} is not its caption, because {_DOTS}" if dotted else ""
                raise BadRecord(f"it has {what} in its neighbouring files ({quoted_names(list(files))}){hint}")
            _note_unread(key, files, options, notices)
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


def _files(key: str, members: Iterable[tuple[str, str, bytes | BadRecord | None]]) -> Files:
    files: Files = {}
    for _, extension, content in members:
        if files.setdefault(extension, content) != content:
            files[extension] = BadRecord(f"the tar has different files named {key}.{extension}; give each its own name")
    return files


def _is_caption(extension: str) -> bool:
    return extension.rpartition(".")[2] in CAPTION_EXTENSIONS


def _note_unread(key: str, files: Files, options: InputOptions, notices: Notices) -> None:
    """Name the caption files that were left out. `a.v2.txt` beside `a.v2.png` is meant as another sample."""
    default = next((extension for extension in (*_TEXT_EXTENSIONS, "json") if extension in files), "")
    used = {normalized(options.column or default), normalized(options.column_2 or "")}
    for extension in files:
        if extension in used:
            continue
        stem, dot, kind = extension.rpartition(".")
        if dot and kind in (*_TEXT_EXTENSIONS, "json"):
            has_image = any(is_media(other) and other.rpartition(".")[0] == stem for other in files)
            if has_image and kind == default and options.column is None:
                raise BadRecord(f"{key}.{extension} and its image would be lost, because {_DOTS}")
            if has_image or ((kind != "json" or default == "json") and options.column is None):
                notices.count(f"left out caption files, because {_DOTS}", f"{key}.{extension}", warning=True)
        elif kind in CAPTION_EXTENSIONS and options.column is None:
            notices.count("left out the other caption files of samples that have a .txt file", f"{key}.{extension}")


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
                    if not name or _METADATA.match(member.name):
                        continue
                    key, extension = name[1], name[2].lower()
                    if member.isfile():
                        yield key, extension, _content(tar, member) if extension in wanted else None
                    elif extension in wanted and (member.islnk() or member.issym()):
                        yield key, extension, BadRecord(f"{member.name} is a link; {_WITHOUT_LINKS}")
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
    extensions = _TEXT_EXTENSIONS if column is None else (normalized(column),)
    for extension in extensions:
        if extension in files and extension != "json":
            return caption_lines(_bytes(files[extension]), f"{key}.{extension}", options, notices) or [""]
    return json_captions(_fields(key, files, options), f"{key}.json", column, options)


def _fields(key: str, files: Files, options: InputOptions) -> dict[str, Any]:
    """The object in the sample's JSON file, or an empty one."""
    return json_fields(_bytes(files["json"]), f"{key}.json", options.encoding) if "json" in files else {}


def _bytes(content: bytes | BadRecord | None) -> bytes:
    if isinstance(content, BadRecord):
        raise content
    return content or b""
