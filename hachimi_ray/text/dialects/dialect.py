"""What the rest of the package needs to know about a dialect."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from hachimi_ray.errors import PromptError
from hachimi_ray.text.display import shortened

Loras = Mapping[str, float]  # the scale of each LoRA that is loaded, by its name

# Applies weights [rows, 1] to one encoder's hidden states [rows, width], given those of the empty prompt. All are fp32.
Weigh = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

_LARGEST_WEIGHT = float(np.finfo(np.float32).max)


class Loaded(NamedTuple):
    """The adapters that a prompt may name."""

    loras: Loras | None  # None for a negative prompt, which can't name any
    embeddings: Sequence[str]  # their trigger words, in lower case


class Piece(NamedTuple):
    """A part of a prompt that has one weight and is tokenized on its own."""

    text: str
    weight: float = 1.0
    kind: Literal["text", "embedding", "break"] = "text"  # an embedding's text is its name


class Run(NamedTuple):
    """A piece's token ids for one encoder."""

    ids: list[int]
    kind: str = "text"


@dataclass(frozen=True)
class Syntax:
    """How a dialect with prompt weights gets from text to windows, and what a weight does."""

    parse: Callable[[str, Loaded], list[Piece]]
    # Takes a prompt's runs, the number of tokens that fit in a window and the comma's id. Returns each window's length.
    split: Callable[[Sequence[Run], int, int], list[int]]
    weigh: Weigh
    bare_embeddings: bool = False  # whether an embedding's name triggers it wherever it occurs in the text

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

    def weighting(self, widths: Sequence[int]) -> Weighting | None:
        return Weighting(self.syntax.weigh, tuple(widths)) if self.syntax else None
