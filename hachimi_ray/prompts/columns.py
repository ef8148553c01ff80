"""Which of a table's columns hold the prompt, the second prompt, the id and the image."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from hachimi_ray.errors import InputError
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.rows import is_image
from hachimi_ray.prompts.streams import BOM

COLUMN_OPTIONS = ("column", "column_2", "id_column")
PROMPT_NAMES = ("prompt", "caption", "text", "prompts", "captions", "texts")
ID_NAMES = ("id", "key", "file_name", "filename")  # the first that is there wins
_IMAGE = "(image|img|photo|picture)"
_FILE = "(file_?path|file_?name|path|file)"
# Columns that name a row's image, from the surest to the least sure.
_IMAGE_NAMES = (f"{_IMAGE}[_-]?({_FILE}|name)", _FILE, _IMAGE, f"{_IMAGE}[_-]?id", f"(local|rel(ative)?|full)_?{_FILE}")
MAX_PATH = 4096
FAILED_DOWNLOAD = "left out rows whose status says that img2dataset failed to fetch the image"


class Columns(NamedTuple):
    """Positions among the table's columns."""

    prompt: int
    prompt_2: int | None
    id: int | None
    status: int | None  # img2dataset's: "success", "failed_to_download" or "failed_to_resize"
    image: int | None


def plain(name: str) -> str:
    """A column's name without the differences that people don't see as differences."""
    return "_".join(name.replace(BOM, "").casefold().split())


def prompt_names(options: InputOptions) -> tuple[str, ...]:
    return PROMPT_NAMES if options.column is None else (plain(options.column),)


def choose(names: Sequence[str], options: InputOptions, source: str, not_ids: Collection[int] = ()) -> Columns:
    """Apply the options, then the usual names. Columns in `not_ids` become the id only when asked for."""
    plains = [plain(name) for name in names]

    def named(name: str | None, flag: str) -> int | None:
        if name is None:
            return None
        found = [i for i, n in enumerate(names) if n == name] or [i for i, n in enumerate(plains) if n == plain(name)]
        if not found:
            raise InputError(f"{source} has no column {name!r} for {flag}. Its columns are: {listed(names)}.")
        if len(found) > 1:
            raise InputError(f"{source} has {len(found)} columns named {name!r}: rename all but one.")
        return found[0]

    prompt = named(options.column, "--column")
    prompt_2 = named(options.column_2, "--column-2")
    id = named(options.id_column, "--id-column")
    if prompt is None:
        found = [i for i, name in enumerate(plains) if name in PROMPT_NAMES]
        found = [i for i in found if i not in (prompt_2, id)] or found
        if len(found) != 1:
            problem = "several columns that may hold the prompt" if found else "no column named prompt, caption or text"
            raise InputError(f"{source} has {problem}. Choose one with --column. Its columns are: {listed(names)}.")
        prompt = found[0]
    status = plains.index("status") if "status" in plains and "key" in plains else None
    if id is None:
        # img2dataset's key names the sample in the tar beside it; an id there was carried over from its input.
        usual = ID_NAMES if status is None else ("key",)
        id = next((i for name in usual for i, n in enumerate(plains) if n == name and i not in not_ids), None)
    # img2dataset names its images by key, whatever they were called before.
    free = [i for i in range(len(names)) if i not in (prompt, prompt_2, id, *not_ids) and status is None]
    image = next((i for pattern in _IMAGE_NAMES for i in free if re.fullmatch(pattern, plains[i])), None)
    return Columns(prompt, prompt_2, id, status, image)


def image_name(value: object, column: str) -> str | None:
    """A cell of the image column, unless it holds a URL, the image itself or, under a name like `path`, no image."""
    if not isinstance(value, str | int) or isinstance(value, bool):
        return None
    name = str(value).strip()
    if not name or len(name) > MAX_PATH or name.startswith(("http://", "https://", "data:")):
        return None
    return name if is_image(name) or re.match(_IMAGE, plain(column)) else None


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name if len(name) <= 60 else name[:60] + "...") for name in names[:50]) or "none"
    return shown + (f" and {len(names) - 50:,} more" if len(names) > 50 else "")
