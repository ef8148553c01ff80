"""Checking and tokenizing the prompts of one `encode` call, for `Encoder` and the server."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from hachimi_ray.conditioning import NEGATIVE, Scattered, Window, assemble
from hachimi_ray.errors import InputError
from hachimi_ray.text.windows import Windower, Windows

Places = list[list[int] | None]  # for each prompt, its windows as rows of `Request.ids`; None for zeros


@dataclass(frozen=True, eq=False)
class Request:
    ids: np.ndarray  # [N, encoders, length], the distinct windows to encode
    sides: dict[str, Places]  # the prompts and any negative prompts, by the prefix of their outputs' names
    longest: int  # every prompt is padded to this many windows
    empty: int | None  # the row of the empty prompt's window, if any prompt needs padding
    windows: np.ndarray  # [B] int32
    truncated: np.ndarray  # [B] bool
    negatives_truncated: int

    def first_windows(self) -> "Request":
        """The same request with only each prompt's first window, for a caller that does not want `text_embeds`."""
        used = sorted({own[0] for places in self.sides.values() for own in places if own})
        renumbered = {old: new for new, old in enumerate(used)}
        sides = {prefix: [own and [renumbered[own[0]]] for own in places] for prefix, places in self.sides.items()}
        return dataclasses.replace(self, ids=self.ids[used], sides=sides, longest=1, empty=None)

    def answer(self, encoded: Sequence[Window], zeros: Window) -> dict[str, Scattered]:
        """The outputs that `zeros` has, for both sides, given the encoded windows of `ids`."""
        empty = None if self.empty is None else encoded[self.empty]
        tensors: dict[str, Scattered] = {}
        for prefix, places in self.sides.items():
            prompts = [None if own is None else [encoded[place] for place in own] for own in places]
            tensors |= {prefix + name: tensor for name, tensor in assemble(prompts, zeros, empty, self.longest).items()}
        return tensors


def plan_request(
    windower: Windower,
    prompts: str | Iterable[str],
    prompts_2: str | Iterable[str | None] | None = None,
    negative_prompts: str | Iterable[str | None] | None = None,
) -> Request:
    """Tokenize the prompts, and find the distinct windows that they and their padding need."""
    firsts = _texts("prompts", prompts, nullable=False)
    if not firsts:
        raise InputError("prompts is empty: give at least one prompt.")
    seconds = None
    if prompts_2 is not None:
        seconds = _one_or_each("prompts_2", prompts_2, len(firsts))
        seconds *= len(firsts) // len(seconds)
    positive = windower(firsts, seconds)

    negatives, negative = [], None
    if negative_prompts is not None:
        negatives = _one_or_each("negative_prompts", negative_prompts, len(firsts))
        negative = windower([text or "" for text in negatives])
    longest = max(int(part.counts.max()) for part in (positive, negative) if part is not None)

    seen: dict[bytes, int] = {}

    def place(window: np.ndarray) -> int:
        return seen.setdefault(window.astype(np.int32, copy=False).tobytes(), len(seen))

    empty = None

    def lay_out(texts: list[Any], windows: Windows) -> Places:
        nonlocal empty
        places: Places = []
        for text, own in zip(texts, np.split(windows.ids, np.cumsum(windows.counts)[:-1]), strict=True):
            places.append(None if text is None else [place(window) for window in own])
            if text is not None and len(own) < longest:
                empty = place(windower.empty)
        return places * (len(firsts) // len(texts))

    sides = {"": lay_out(firsts, positive)}
    if negative is not None:
        sides[NEGATIVE] = lay_out(negatives, negative)
    ids = np.frombuffer(bytearray().join(seen), np.int32).reshape(-1, *windower.empty.shape)
    cut_negatives = 0 if negative is None else int(negative.truncated.sum())
    return Request(ids, sides, longest, empty, positive.counts, positive.truncated, cut_negatives)


def _one_or_each(name: str, given: object, prompts: int) -> list[Any]:
    texts = _texts(name, given, nullable=True)
    if len(texts) not in (1, prompts):
        raise InputError(f"{name} has {len(texts)} items for {prompts} prompts: give one for all, or one each.")
    return texts


def _texts(name: str, given: object, *, nullable: bool) -> list[Any]:
    if isinstance(given, str):
        given = [given]
    if not isinstance(given, Iterable) or isinstance(given, bytes | Mapping | Set):
        raise InputError(f"{name} must be a string or a list of strings, not {type(given).__name__}.")
    texts = list(given)
    for n, text in enumerate(texts):
        if text is None and nullable:
            continue
        if not isinstance(text, str):
            raise InputError(f"{name}[{n}] must be a string, not {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{name}[{n}] holds half of a surrogate pair at character {error.start}: remove it."
            ) from None
    return texts
