"""What a dialect is, the plain one, which is diffusers', and the repairs that others make to text."""

import html
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from hachimi_ray.errors import PromptError
from hachimi_ray.text.display import shortened
from hachimi_ray.text.syntax import unsupported_syntax_notice, weighting_notice

Loras = Mapping[str, float]  # the scale of each LoRA that is loaded, by its name

# Applies weights [rows, 1] to one encoder's hidden states [rows, width], given those of the empty prompt. All are fp32.
Weigh = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

_LARGEST_WEIGHT = float(np.finfo(np.float32).max)
# ftfy repeats its fixes until nothing changes, which takes quadratic time on text such as "&amp;amp;amp;". A line
# that is longer than this is therefore repaired in parts.
_MOST_CHARS = 4096


class Loaded(NamedTuple):
    """The adapters that a prompt may name."""

    loras: Loras | None  # None for a negative prompt, which can't name any
    embeddings: Sequence[str]  # their trigger words, in lower case


class Piece(NamedTuple):
    """A part of a prompt that has one weight and is tokenized on its own."""

    text: str
    weight: float = 1.0
    kind: Literal["text", "embedding", "break"] = "text"  # an embedding's text is its name


class Span(NamedTuple):
    """A piece's token ids for one encoder."""

    ids: list[int]
    kind: str = "text"


@dataclass(frozen=True)
class Syntax:
    """How a dialect with prompt weights gets from text to windows, and what a weight does."""

    parse: Callable[[str, Loaded], list[Piece]]
    # Takes a prompt's spans, the number of tokens that fit in a window and the comma's id. Gives each window's length.
    split: Callable[[Sequence[Span], int, int], list[int]]
    weigh: Weigh
    bare_embeddings: bool = False  # whether an embedding's name triggers it wherever it occurs in the text
    # If `weigh` can refuse any weight: its form that does not, for stores, since earlier releases refused none.
    weigh_stored: Weigh | None = field(default=None, compare=False)

    def pieces(self, prompt: str, loaded: Loaded) -> list[Piece]:
        """Raises PromptError if the prompt can't be encoded. Nothing after this refuses it before assembly."""
        pieces = self.parse(prompt, loaded)
        for text, weight, _ in pieces:
            if not abs(weight) <= _LARGEST_WEIGHT:
                raise PromptError(
                    prompt, f"gives {shortened(text)!r} the weight {weight:g}, which is not finite in fp32. Correct it"
                )
        return pieces


class Weighting(NamedTuple):
    """What assembly needs to apply a window's weights."""

    weigh: Weigh
    widths: tuple[int, ...]  # of each encoder's hidden state


def _unchanged(negative: str | None) -> str | None:
    return negative


@dataclass(frozen=True)
class Dialect:
    name: str  # recorded in stores, so it must never change
    notice: Callable[[Iterable[str | None]], str | None]  # what to tell the user about syntax that is only text here
    default_windows: int = 1
    negative: Callable[[str | None], str | None] = _unchanged  # the text to encode for a negative prompt; None is zeros
    repair: Callable[[str], str] | None = None  # cleans up text before it is tokenized
    repaired_encoders: tuple[str, ...] | None = None  # None means all CLIP encoders
    t5_text: Callable[[str], str] | None = None  # what T5's tokenizer is given for a prompt, which is never repaired
    syntax: Syntax | None = None

    def window_limit(self, max_windows: int | None) -> int:
        """The number of windows that a prompt may have, given the value of `--max-windows`."""
        return max_windows or self.default_windows

    def weighting(self, widths: Sequence[int], *, is_stored: bool = False) -> Weighting | None:
        if self.syntax is None:
            return None
        return Weighting((is_stored and self.syntax.weigh_stored) or self.syntax.weigh, tuple(widths))


def or_empty(negative: str | None) -> str:
    return negative or ""


PLAIN = Dialect("plain", weighting_notice)
# For a family that has no dialect with weights, and whose pipeline encodes "" in place of a missing negative prompt.
BASIC_PLAIN = Dialect("plain", unsupported_syntax_notice, negative=or_empty)


def needs_no_repair(text: str) -> bool:
    """A quick test that most captions pass. ftfy takes longer than all the rest of tokenizing."""
    return text.isascii() and text.isprintable() and "&" not in text


def fix_text(text: str) -> str:
    """Repair mojibake, straighten quotes, narrow full-width letters and decode HTML entities."""
    import ftfy  # reading a store does not need it

    return ftfy.fix_text(text, max_decode_length=_MOST_CHARS)


def clean_for_wan(prompt: str) -> str:
    """Wan was trained on text that ftfy had repaired. diffusers skips that step if ftfy is not installed."""
    if not needs_no_repair(prompt):
        prompt = html.unescape(html.unescape(fix_text(prompt)))
    return " ".join(prompt.split())
