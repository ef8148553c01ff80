"""ComfyUI's dialect: `(text)` and `(text:1.3)` set weights, and `embedding:name` inserts a textual inversion."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from hachimi_ray.errors import PromptError
from hachimi_ray.options import MOST_WINDOWS
from hachimi_ray.text.dialects.dialect import Dialect, Loaded, Piece, Span, Syntax
from hachimi_ray.text.display import shortened
from hachimi_ray.text.syntax import has_break, joined, lora_notice

_EMPHASIS = 1.1
_SHORT_SPAN = 7  # a span of up to this many tokens is never divided between two windows
_BRACKET = re.compile(r"(?<!\\)[()]")
_EMBEDDING = re.compile(r"(?<![^ \n])embedding:(\S*)")
_EMBEDDING_SUFFIXES = (".safetensors", ".pt", ".bin")


class _Span(NamedTuple):
    """A stretch of the prompt that is still to be parsed."""

    start: int
    stop: int
    first: int  # the range of its brackets, in the list of all brackets
    last: int
    weight: float


def parse(prompt: str, loaded: Loaded) -> list[Piece]:
    """Brackets that don't pair up are text."""
    return [
        piece._replace(text=_trigger_word(piece.text, loaded, prompt)) if piece.kind == "embedding" else piece
        for text, weight in _weighted_texts(prompt)
        for piece in _with_embeddings(text, weight)
    ]


def _weighted_texts(prompt: str) -> Iterator[tuple[str, float]]:
    """Each bracket is visited once, and a stack replaces recursion, so nesting of any depth takes linear time."""
    places = [found.start() for found in _BRACKET.finditer(prompt)]
    partners = _partners([prompt[place] for place in places])
    waiting = [_Span(0, len(prompt), 0, len(places), 1.0)]
    while waiting:
        start, stop, first, last, weight = waiting.pop()
        opening = _first_opening(prompt, places, first, last)
        text_stop = stop if opening is None else places[opening]
        yield prompt[start:text_stop], weight
        if opening is None:
            continue
        closing = partners.get(opening, last)
        if closing < last:
            waiting.append(_Span(places[closing] + 1, stop, closing + 1, last, weight))
        elif places[last - 1] == stop - 1 and prompt[stop - 1] == ")":  # unbalanced, but it looks like a group
            closing = last - 1
        else:
            yield prompt[text_stop:stop], weight
            continue
        # A number holds no bracket, so its colon can only come after the bracket before the closing one.
        colon = prompt.rfind(":", max(places[closing - 1], text_stop + 1) + 1, places[closing])
        number = _number(prompt[colon + 1 : places[closing]]) if colon >= 0 else None
        inner_stop, inner_weight = (places[closing], weight * _EMPHASIS) if number is None else (colon, number)
        waiting.append(_Span(text_stop + 1, inner_stop, opening + 1, closing, inner_weight))


def _partners(brackets: Sequence[str]) -> dict[int, int]:
    """For each opening bracket that is closed, the position of the one that closes it."""
    partners, unclosed = {}, []
    for position, bracket in enumerate(brackets):
        if bracket == "(":
            unclosed.append(position)
        elif unclosed:
            partners[unclosed.pop()] = position
    return partners


def _first_opening(prompt: str, places: Sequence[int], first: int, last: int) -> int | None:
    """The first bracket that starts a group. Each stray closing bracket makes one later opening bracket text."""
    strays = 0
    for position in range(first, last):
        if prompt[places[position]] == ")":
            strays += 1
        elif strays:
            strays -= 1
        else:
            return position
    return None


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _with_embeddings(text: str, weight: float) -> Iterator[Piece]:
    text, position = text.replace("\\(", "(").replace("\\)", ")"), 0
    for found in _EMBEDDING.finditer(text):
        name = found[1].rstrip(",")
        yield Piece(text[position : found.start()], weight)
        yield Piece(name, weight, "embedding")
        position = found.start(1) + len(name)
    if position < len(text):
        yield Piece(text[position:], weight)


def _trigger_word(name: str, loaded: Loaded, prompt: str) -> str:
    """In ComfyUI an embedding's name is a file's path, so it may have a folder and an extension."""
    path = PurePosixPath(name.lower().replace("\\", "/"))
    for word in (path.name, path.stem if path.suffix in _EMBEDDING_SUFFIXES else path.name):
        if word in loaded.embeddings:
            return word
    raise PromptError(
        prompt,
        f"names the embedding {shortened(name)!r}, which is not loaded. Load it with --embedding FILE, or remove it",
    )


def split(spans: Sequence[Span], room: int, comma: int) -> list[int]:
    """A short span that does not fit moves to the next window. A long one is cut wherever the window ends."""
    lengths = [0]
    for span in spans:
        if len(span.ids) <= _SHORT_SPAN and lengths[-1] + len(span.ids) > room:
            lengths.append(0)
        lengths[-1] += len(span.ids)
        while lengths[-1] > room:
            lengths[-1:] = room, lengths[-1] - room
    return lengths


def weigh(hidden: np.ndarray, weights: np.ndarray, empty: np.ndarray) -> np.ndarray:
    """Scale each row's distance from the empty prompt's row."""
    rows = np.flatnonzero(weights != 1)
    weighted = hidden.copy()
    weighted[rows] = empty[rows] + weights[rows] * (hidden[rows] - empty[rows])
    return weighted


def _negative(text: str | None) -> str:
    return text or ""


def _notice(prompts: Iterable[str | None]) -> str | None:
    text = joined(prompts)
    breaks = "BREAK is encoded as a word, as in ComfyUI: it starts a new window only with --dialect a1111."
    return " ".join(filter(None, [breaks if has_break(text) else None, lora_notice(text)])) or None


COMFYUI = Dialect("comfyui", _notice, MOST_WINDOWS, _negative, syntax=Syntax(parse, split, weigh))
