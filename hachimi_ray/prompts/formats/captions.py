"""Caption files, beside images in a folder or in a tar."""

import re

from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import MAX_PROMPT_BYTES, BadRecord
from hachimi_ray.prompts.streams import BOM, undecodable

CAPTION_EXTENSIONS = ("txt", "caption")  # in order of preference


def check_size(name: str, size: int, limit: int = MAX_PROMPT_BYTES) -> None:
    if size > limit:
        raise BadRecord(f"{name} is over the limit of {limit >> 20} MB")


def decode(data: bytes, name: str, encoding: str) -> str:
    try:
        return data.decode(encoding).removeprefix(BOM)
    except UnicodeError as error:
        raise BadRecord(f"in {name}, {undecodable(error, encoding)}") from None


def caption_lines(data: bytes, name: str, options: InputOptions, notices: Notices) -> list[str]:
    """The file's captions, stripped of white space as trainers do. A blank file gives an empty list."""
    lines = [text for line in re.split("[\r\n]", decode(data, name, options.encoding)) if (text := line.strip())]
    if len(lines) > 1 and options.caption_lines == "first":
        notices.count("used only the first line of longer captions; --caption-lines variants keeps every line", name)
        return lines[:1]
    return lines
