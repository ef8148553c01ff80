"""The dialect of AUTOMATIC1111's web UI: `(more)`, `[less]`, `(text:1.3)`, `BREAK` and `<lora:name:0.8>`."""

import html
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from hachimi_ray.errors import PromptError, WeightError
from hachimi_ray.options import MOST_WINDOWS
from hachimi_ray.text.dialects.dialect import Dialect, Loaded, Loras, Piece, Span, Syntax, fix_text, needs_no_repair
from hachimi_ray.text.display import shortened
from hachimi_ray.text.syntax import joined

_EMPHASIS = 1.1
_LARGEST_FACTOR = 4  # by which restoring the mean may scale a window, up or down
_COMMA_REACH = 20  # a full window ends at its last comma if that is among this many of its last tokens

# No pattern can start again inside text that it has just failed on, so every search takes linear time.
_TAG = re.compile(r"<(\w+):([^>]+)>")
_AND = re.compile(r"\bAND\b")
_BREAK = re.compile(r"\bBREAK\b")
_NUMBER = r"\s*[+-]?(?:\d+(?:\.\d*)?|\.\d+)"
_GUIDANCE_WEIGHT = re.compile(rf":{_NUMBER}\s*\Z")
_SCHEDULE_END = re.compile(rf":{_NUMBER}(?:[eE][+-]?\d+)?\s*\]")
_HUGE_ENTITY = re.compile(r"&#[0-9]{100,}")
_LEXEME = re.compile(
    r"(?P<text>[^][():\\]+)|\\(?P<escaped>[][()\\]?)|:\s*(?P<factor>[+-]?[\d.]+)\s*\)|(?P<mark>[][():])"
)


@dataclass
class _Group:
    """A pair of brackets. Its factor is known only once it closes."""

    outer: "_Group | None"  # the enclosing group with the same kind of bracket
    factor: float
    rounds: "_Group | None" = None  # for square brackets, the round group in which they opened


def parse(prompt: str, loaded: Loaded) -> list[Piece]:
    text = prompt
    if loaded.loras is not None:  # in a negative prompt, tags are text
        _require_loras(prompt, loaded.loras)
        tagged, rest = _up_to_last_tag(prompt)
        text = _TAG.sub("", tagged) + rest
        if found := _GUIDANCE_WEIGHT.search(text):
            raise PromptError(
                prompt,
                f"ends in {shortened(found[0].strip())!r}, which A1111's sampler takes as a weight for the whole "
                "prompt. Remove it, or put a comma after it to make it text",
            )
    if _AND.search(text):
        raise PromptError(
            prompt, "has AND, which needs a sampler to combine prompts. Encode each part on its own, or write 'and'"
        )
    pieces = []
    for weight, fragments in itertools.groupby(_weighted_fragments(text, prompt), lambda fragment: fragment[1]):
        words = "".join(words for words, _ in fragments)
        pieces.append(Piece(words, weight, "break" if (words, weight) == ("BREAK", -1) else "text"))
    return pieces


def lora_tags(prompt: str) -> list[tuple[str, float]]:
    """The name and the text encoders' scale of each `<lora:name:scale>` in a prompt."""
    tags = []
    for kind, arguments in _TAG.findall(_up_to_last_tag(prompt)[0]):
        if kind in ("lora", "lyco"):
            name, *values = arguments.split(":")
            named = [value.removeprefix("te=") for value in values if value.startswith("te=")]
            scale = [*named, *(value for value in values if "=" not in value), "1"][0]
            tags.append((name, _number(scale, prompt)))
    return tags


def _up_to_last_tag(prompt: str) -> tuple[str, str]:
    """After the last ">", every "<a:" would make the search for tags read on to the end."""
    end = prompt.rfind(">") + 1
    return prompt[:end], prompt[end:]


def _require_loras(prompt: str, loras: Loras) -> None:
    scales: dict[str, float] = {}
    for name, scale in lora_tags(prompt):
        scales[name] = scales.get(name, 0) + scale
    for name, scale in scales.items():
        if not math.isclose(scale, loras.get(name, 0)):
            state = f"is loaded at scale {loras[name]:g}" if name in loras else "is not loaded"
            raise PromptError(
                prompt,
                f"asks for the LoRA {shortened(name)!r} at scale {scale:g}, which {state}. "
                f"Load a file of that name at that scale (--lora FILE:{scale:g}), or remove the tag",
            )


def _number(text: str, prompt: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise PromptError(prompt, f"has the weight {shortened(text)!r}, which is not a finite number. Correct it")
    return number


def _weighted_fragments(text: str, prompt: str) -> Iterator[tuple[str, float]]:
    """A fragment notes only its innermost groups, so closing a group never revisits the text inside it."""
    no_round, no_square = rounds, squares = _Group(None, 1.0), _Group(None, 1.0)
    last_square = text.rfind("]")
    opened: list[_Group] = []
    fragments: list[tuple[str, float, _Group, _Group]] = []
    for found in _LEXEME.finditer(text):
        lexeme, in_squares = found[0], squares is not no_square
        if lexeme == "(":
            opened.append(rounds := _Group(rounds, _EMPHASIS))
        elif lexeme == "[":
            opened.append(squares := _Group(squares, 1 / _EMPHASIS, rounds))
        elif rounds is not no_round and (lexeme == ")" or found["factor"]):
            if found["factor"]:
                rounds.factor = _number(found["factor"], prompt)
            rounds = rounds.outer or no_round
        elif in_squares and lexeme == "]":
            squares = squares.outer or no_square
        elif in_squares and lexeme == ":" and _SCHEDULE_END.match(text, found.start()):
            raise _needs_sampler(prompt, "a schedule, [from:to:step]")
        elif in_squares and squares.rounds is rounds and "|" in lexeme and found.end() <= last_square:
            raise _needs_sampler(prompt, "alternating words, [a|b]")
        else:
            first, *others = _BREAK.split(lexeme if found["escaped"] is None else found["escaped"])
            fragments.append((first, 1.0, rounds, squares))
            for other in others:
                # As in A1111, BREAK is a word of weight -1, so inside brackets it turns into ordinary text.
                fragments += ("BREAK", -1.0, rounds, squares), (other, 1.0, rounds, squares)
    for group in opened:  # outer groups come first
        group.factor *= group.outer.factor if group.outer else 1
    return ((words, sign * inner.factor * square.factor) for words, sign, inner, square in fragments)


def _needs_sampler(prompt: str, what: str) -> PromptError:
    return PromptError(
        prompt,
        f"has {what}, which needs a sampler to change the prompt between steps. "
        "Encode each step's text on its own, or put a backslash before both square brackets",
    )


def repair(text: str) -> str:
    """open_clip, which tokenizes for bigG, also decodes entities twice, and reads transformers' markers as text."""
    if not needs_no_repair(text):
        text = _unescape(_unescape(fix_text(text))).lower()
    return re.sub(r"(?i)<\|(?=(?:start|end)oftext)", "<| ", text) if "<|" in text else text


def _unescape(text: str) -> str:
    # `html` calls int(), which refuses thousands of digits. Any number that is too large gives U+FFFD.
    return html.unescape(_HUGE_ENTITY.sub("&#9999999", text))


def split(spans: Sequence[Span], room: int, comma: int) -> list[int]:
    """BREAK ends a window. A full window ends at a comma near its end, and never inside an embedding."""
    lengths: list[int] = []
    section: list[Span] = []
    for span in spans:
        if span.kind == "break":
            lengths += _split_section(section, room, comma)
            section = []
        else:
            section.append(span)
    last = _split_section(section, room, comma)
    return lengths + last if any(last) or not lengths else lengths


def _split_section(spans: Sequence[Span], room: int, comma: int) -> list[int]:
    ids: list[int] = []
    embedding_start: dict[int, int] = {}  # for each token of an embedding but its first
    for span in spans:
        if span.kind == "embedding":
            embedding_start |= dict.fromkeys(range(len(ids) + 1, len(ids) + len(span.ids)), len(ids))
        ids += span.ids
    lengths, start = [], 0
    while (stop := start + room) < len(ids):
        if embedding_start.get(stop, start) > start:
            stop = embedding_start[stop]
        elif ids[stop] != comma and comma in (tail := ids[stop - _COMMA_REACH : stop]):
            stop -= tail[::-1].index(comma)
        lengths.append(stop - start)
        start = stop
    return [*lengths, len(ids) - start]


def weigh(hidden: np.ndarray, weights: np.ndarray, empty: np.ndarray, *, is_stored: bool = False) -> np.ndarray:
    """Scale each row, and then restore the window's mean. The mean is near zero, so it is summed in fp64."""
    weighted = hidden * weights
    factor = hidden.mean(dtype=np.float64) / weighted.mean(dtype=np.float64)
    if not (is_stored or 1 / _LARGEST_FACTOR <= factor <= _LARGEST_FACTOR):
        raise WeightError(
            f"With a prompt's weight of {weights.flat[np.abs(weights - 1).argmax()]:g}, A1111's emphasis would "
            f"multiply all of that prompt by {factor:.3g}, because it divides by a mean that can be near zero. Use its "
            f'"No norm" mode, which does not: --dialect {A1111_NO_NORM.name}'
        )
    return weighted * np.float32(factor)


def _weigh_without_norm(hidden: np.ndarray, weights: np.ndarray, empty: np.ndarray) -> np.ndarray:
    return hidden * weights


def _negative(text: str | None) -> str | None:
    return text or None


def _notice(prompts: Iterable[str | None]) -> str | None:
    if "embedding:" in joined(prompts):
        return "embedding: is encoded as plain text, as in A1111, where an embedding's name alone triggers it."
    return None


A1111 = Dialect(
    "a1111",
    _notice,
    MOST_WINDOWS,
    _negative,
    repair=repair,
    repaired_encoders=("clip_g",),
    syntax=Syntax(parse, split, weigh, bare_embeddings=True, weigh_stored=partial(weigh, is_stored=True)),
)
A1111_NO_NORM = replace(
    A1111, name="a1111-no-norm", syntax=Syntax(parse, split, _weigh_without_norm, bare_embeddings=True)
)
