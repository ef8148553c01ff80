"""The plain dialect, which is diffusers': every character of a prompt is text."""

from hachimi_ray.text.dialects.dialect import Dialect
from hachimi_ray.text.syntax import unsupported_syntax_notice, weighting_notice


def _or_empty(negative: str | None) -> str:
    return negative or ""


PLAIN = Dialect("plain", weighting_notice)
# For the families that have no other dialect. Their pipelines encode "" in place of a missing negative prompt.
PLAIN_ONLY = Dialect("plain", unsupported_syntax_notice, negative=_or_empty)
