"""The plain dialect, which is diffusers': every character of a prompt is text."""

from hachimi_ray.text.dialects.dialect import Dialect
from hachimi_ray.text.syntax import unsupported_syntax_notice, weighting_notice


def or_empty(negative: str | None) -> str:
    return negative or ""


PLAIN = Dialect("plain", weighting_notice)
# For the families other than SDXL, which have no dialect with weights. Their pipelines encode "" in place of a
# missing negative prompt.
PLAIN_FOR_OTHERS = Dialect("plain", unsupported_syntax_notice, negative=or_empty)
