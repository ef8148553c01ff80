"""Checking and tokenizing the prompts of one `encode` call, for `Encoder` and the server."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from hachimi_ray.conditioning import NEGATIVE, Scattered, Window, apply_weights, assemble, assemble_trimmed
from hachimi_ray.errors import InputError
from hachimi_ray.text.dialects.dialect import Weighting
from hachimi_ray.text.windows import Windower, Windows

Places = list[list[int] | None]  # for each prompt, the numbers of its windows; None for zeros


@dataclass(frozen=True, eq=False)
class Request:
    """Windows are numbered by their rows in `ids`, and the weighted ones follow those."""

    ids: np.ndarray  # [N, encoders, length], the distinct windows to encode
    sides: dict[str, Places]  # the prompts and any negative prompts, by the prefix of their outputs' names
    longest: int  # every prompt is padded to this many windows
    empty: int | None  # the row of the empty prompt's window, if padding or weights need it
    windows: np.ndarray  # [B] int32
    truncated: np.ndarray  # [B] bool
    negatives_truncated: int
    weights: Sequence[tuple[int, np.ndarray]] = ()  # of each weighted window: its row, and weights [encoders, length]
    weighting: Weighting | None = None
    trimmed: bool = False
    clip_truncated: int = 0  # of the truncated prompts and negative prompts, those that no option keeps more of

    def first_windows(self) -> "Request":
        """The same request with only each prompt's first window, for a caller that does not want `text_embeds`."""
        row = [*range(len(self.ids)), *(row for row, _ in self.weights)]
        used = sorted({row[own[0]] for places in self.sides.values() for own in places if own})
        renumbered = {old: new for new, old in enumerate(used)}
        sides = {prefix: [own and [renumbered[row[own[0]]]] for own in places] for prefix, places in self.sides.items()}
        return dataclasses.replace(self, ids=self.ids[used], sides=sides, longest=1, empty=None, weights=())

    def weighted(self, encoded: Sequence[Window]) -> dict[str, list[list[Window] | None]]:
        """For both sides, each prompt's own windows with their weights applied, given the encoded windows of `ids`."""
        if self.weighting and self.empty is not None:
            empty = encoded[self.empty]
            encoded = [
                *encoded,
                *(apply_weights(encoded[row], own, empty, self.weighting) for row, own in self.weights),
            ]
        return {
            prefix: [None if own is None else [encoded[place] for place in own] for own in places]
            for prefix, places in self.sides.items()
        }

    def answer(self, encoded: Sequence[Window], zeros: Window) -> dict[str, Scattered]:
        """The outputs that `zeros` has, for both sides, weighted and padded."""
        return self._padded(self.weighted(encoded), encoded, zeros, self.longest)

    def lengths(self) -> list[int]:
        """For each prompt, the windows that it would be padded to in a request of its own."""
        return [max(len(own or ()) for own in sides) for sides in zip(*self.sides.values(), strict=True)]

    def answer_each(self, encoded: Sequence[Window], zeros: Window) -> list[dict[str, Scattered]]:
        """For each prompt, the `answer` to a request that has only this prompt and its negative."""
        sides = self.weighted(encoded)
        return [
            self._padded({prefix: [prompts[row]] for prefix, prompts in sides.items()}, encoded, zeros, length)
            for row, length in enumerate(self.lengths())
        ]

    def _padded(
        self, sides: dict[str, list[list[Window] | None]], encoded: Sequence[Window], zeros: Window, length: int
    ) -> dict[str, Scattered]:
        empty = None if self.empty is None else encoded[self.empty]
        return {
            prefix + name: tensor
            for prefix, prompts in sides.items()
            for name, tensor in (
                assemble_trimmed(prompts, zeros) if self.trimmed else assemble(prompts, zeros, empty, length)
            ).items()
        }


def plan_request(
    windower: Windower,
    prompts: str | Iterable[str],
    prompts_2: str | Iterable[str | None] | None = None,
    negative_prompts: str | Iterable[str | None] | None = None,
) -> Request:
    """Tokenize the prompts, and find the distinct windows that they, their weights and their padding need."""
    firsts = _texts("prompts", prompts, nullable=False)
    if not firsts:
        raise InputError("prompts is empty: give at least one prompt.")
    seconds = None
    if prompts_2 is not None:
        seconds = _one_or_each("prompts_2", prompts_2, len(firsts))
        seconds *= len(firsts) // len(seconds)
    return plan_windows(windower, windower(firsts, seconds), negative_prompts)


def plan_windows(
    windower: Windower, positive: Windows, negative_prompts: str | Iterable[str | None] | None = None
) -> Request:
    """Like `plan_request`, for prompts that are already tokenized."""
    count = len(positive.counts)
    given = {"": (positive, [False] * count)}  # each side's windows, and which of its prompts are zeros
    if negative_prompts is not None:
        texts = list(map(windower.dialect.negative, _one_or_each("negative_prompts", negative_prompts, count)))
        given[NEGATIVE] = windower.for_negatives()([text or "" for text in texts]), [text is None for text in texts]
    longest = max(int(windows.counts.max()) for windows, _ in given.values())

    seen: dict[bytes, int] = {}

    def place(window: np.ndarray) -> int:
        return seen.setdefault(window.astype(np.int32, copy=False).tobytes(), len(seen))

    empty, sides = None, {}
    weighted: list[tuple[list[int], int, np.ndarray]] = []  # a prompt's places, a position in them, and the weights
    for prefix, (windows, are_zeros) in given.items():
        places: Places = []
        for is_zeros, stop, size in zip(are_zeros, windows.counts.cumsum().tolist(), windows.counts, strict=True):
            own = [] if is_zeros else [place(window) for window in windows.ids[stop - size : stop]]
            places.append(own or None)
            if own and windows.weights is not None:
                weighted += [(own, n, w) for n, w in enumerate(windows.weights[stop - size : stop]) if (w != 1).any()]
            if empty is None and (weighted or 0 < len(own) < longest):
                empty = place(windower.empty)
        sides[prefix] = places * (count // len(places))
    weights: list[tuple[int, np.ndarray]] = []
    for own, position, each in weighted:
        row, own[position] = own[position], len(seen) + len(weights)
        weights.append((row, each))
    ids = np.frombuffer(bytearray().join(seen), np.int32).reshape(-1, *windower.empty.shape)
    cut = int(given[NEGATIVE][0].truncated.sum()) if NEGATIVE in given else 0
    return Request(
        ids,
        sides,
        longest,
        empty,
        positive.counts,
        positive.truncated,
        cut,
        weights,
        windower.weighting,
        windower.trimmed,
        sum(int(windows.clip_truncated.sum()) for windows, _ in given.values()),
    )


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
