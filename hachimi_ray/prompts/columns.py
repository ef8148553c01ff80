"""Choosing which of a table's columns hold the prompt, the second prompt, the id and the image."""

import functools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from hachimi_ray.errors import InputError
from hachimi_ray.location import redact
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.image_paths import is_media
from hachimi_ray.prompts.kept import kept_names
from hachimi_ray.prompts.streams import BOM

COLUMN_OPTIONS = ("column", "column_2", "id_column", "keep_column")
PROMPT_NAMES = ("prompt", "caption", "text", "prompts", "captions", "texts")
ID_NAMES = ("id", "key", "file_name", "filename")  # in order of preference
_IMAGE = "(image|img|photo|picture)"
_FILE = "(file_?path|file_?name|path|file)"
# Patterns for the column that names a row's image or video, with the most reliable first.
_IMAGE_NAMES = (
    *(f"{_IMAGE}[_-]?({_FILE}|name)", _FILE, _IMAGE, f"{_IMAGE}[_-]?id", f"(local|rel(ative)?|full)_?{_FILE}"),
    f"(video|media)([_-]?({_FILE}|name))?",
)
MAX_PATH = 4096
FAILED_DOWNLOAD = "left out rows whose status says that img2dataset failed to fetch the image"


class Columns(NamedTuple):
    """Positions among the table's columns."""

    prompt: int
    prompt_2: int | None
    id: int | None
    status: int | None  # img2dataset's: "success", "failed_to_download" or "failed_to_resize"
    image: int | None


@functools.lru_cache(maxsize=256)  # some readers call it for every key of every record
def normalized(name: str) -> str:
    """A column name without differences in case, white space or byte order mark."""
    return "_".join(name.replace(BOM, "").casefold().split())


def prompt_names(options: InputOptions) -> tuple[str, ...]:
    return PROMPT_NAMES if options.column is None else (normalized(options.column),)


def is_label(name: str) -> bool:
    """Whether a column of this name says which row or image a prompt belongs to."""
    return normalized(name) in ID_NAMES or any(re.fullmatch(pattern, normalized(name)) for pattern in _IMAGE_NAMES)


def choose(names: Sequence[str], options: InputOptions, source: str, not_ids: Collection[int] = ()) -> Columns:
    """Choose by the options, or else by the usual names. Only --id-column can make a column in `not_ids` the id."""
    normal_names = [normalized(name) for name in names]

    def named(name: str | None, flag: str) -> int | None:
        return None if name is None else _position(names, name, flag, source)

    prompt = named(options.column, "--column")
    prompt_2 = named(options.column_2, "--column-2")
    id = named(options.id_column, "--id-column")
    if prompt is None:
        found = [i for i, name in enumerate(normal_names) if name in PROMPT_NAMES]
        found = [i for i in found if i not in (prompt_2, id)] or found
        if len(found) != 1:
            problem = "several columns that may hold the prompt" if found else "no column named prompt, caption or text"
            raise InputError(
                f"{source} has {problem}. Choose one with --column. Its columns are: {quoted_names(names)}."
            )
        prompt = found[0]
    status = normal_names.index("status") if "status" in normal_names and "key" in normal_names else None
    if id is None:
        # img2dataset's key names the sample in the tar beside it; an id there was carried over from its input.
        usual = ID_NAMES if status is None else ("key",)
        id = next((i for name in usual for i, n in enumerate(normal_names) if n == name and i not in not_ids), None)
    # img2dataset names its images by key, whatever they were called before.
    free = [i for i in range(len(names)) if i not in (prompt, prompt_2, id, *not_ids) and status is None]
    image = next((i for pattern in _IMAGE_NAMES for i in free if re.fullmatch(pattern, normal_names[i])), None)
    return Columns(prompt, prompt_2, id, status, image)


def choose_kept(names: Sequence[str], options: InputOptions, source: str) -> dict[str, int]:
    """The position of each kept column, by its name in the store."""
    return {name: _position(names, given, "--keep-column", source) for name, given in kept_names(options).items()}


def matching(names: Sequence[str], name: str) -> list[int]:
    """The positions of the names that equal this one, or else of those that differ only in case or spacing."""
    exact = [i for i, each in enumerate(names) if each == name]
    return exact or [i for i, each in enumerate(names) if normalized(each) == normalized(name)]


def _position(names: Sequence[str], name: str, flag: str, source: str) -> int:
    found = matching(names, name)
    if not found:
        raise InputError(f"{source} has no column {name!r} for {flag}. Its columns are: {quoted_names(names)}.")
    if len(found) > 1:
        raise InputError(f"{source} has {len(found)} columns named {name!r}: rename all but one.")
    return found[0]


def image_name(value: object, column: str) -> str | None:
    """The image or video in a cell. None for a URL, inline image data, or another kind of file in a `path` column."""
    if not isinstance(value, str | int) or isinstance(value, bool):
        return None
    name = redact(str(value).strip())
    if not name or len(name) > MAX_PATH or name.startswith(("http://", "https://", "data:")):
        return None
    return name if is_media(name) or re.match(_IMAGE, normalized(column)) else None


def quoted_names(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name if len(name) <= 60 else name[:60] + "...") for name in names[:50]) or "none"
    return shown + (f" and {len(names) - 50:,} more" if len(names) > 50 else "")
