"""Cutting prompts into windows. A window is the token ids of one encoder call."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from hachimi_ray.errors import InputError
from hachimi_ray.text.clip_tokenizer import WINDOW_TOKENS
from hachimi_ray.text.dialects.dialect import PLAIN, Dialect, Loaded, Weighting

if TYPE_CHECKING:
    from typing_extensions import Self  # noqa: UP035 - Python 3.10 lacks it

ABSENT = -1  # in place of an id, after the last one that an encoder gets
MASKED = -2  # in place of the tokenizer's padding id, where that has a row but nothing attends to it

# Prompts are tokenized about this many characters at a time, which keeps the words in the CPU's cache.
_STEP = 200_000
CLIP_ALONE = f"for CLIP alone, which always stops at {WINDOW_TOKENS} tokens"


@dataclass(frozen=True)
class Windows:
    ids: np.ndarray  # int32 [W, encoders, length], in prompt order
    counts: np.ndarray  # int32 [B], the number of windows of each prompt
    tokens: np.ndarray  # int32 [B], the token count before truncation, for the encoder that has the most
    cut: np.ndarray  # int32 [B], the character at which lost text starts, or -1
    weights: np.ndarray | None = None  # float32, like ids; None if every weight is 1
    # bool [B], in a family that has a language model: whether the prompt was cut for the CLIP encoders and no other
    clip_alone: np.ndarray | None = None

    @property
    def truncated(self) -> np.ndarray:
        return self.cut >= 0

    @property
    def clip_truncated(self) -> np.ndarray:
        """Those of the truncated prompts that no option keeps more of."""
        return np.zeros(len(self.cut), bool) if self.clip_alone is None else self.clip_alone


class Windower(ABC):
    """Turns prompts into windows. A family subclasses this, and it is pickled to the tasks that tokenize."""

    dialect: Dialect = PLAIN
    trimmed = False  # whether the padding of its windows gives no rows
    weighting: Weighting | None = None  # set if its windows can have weights
    loaded = Loaded({}, ())  # set if its prompts can name adapters

    def __init__(self, empty: np.ndarray) -> None:
        self.empty = empty  # int32 [encoders, length], the window of the empty prompt
        self._step = _STEP
        self._before_step: Callable[[], None] | None = None

    def in_steps(self, chars: int, before_step: Callable[[], None]) -> Self:
        """A copy that calls `before_step` about every `chars` characters. That function may raise to cancel."""
        stepping = copy.copy(self)
        stepping._step, stepping._before_step = chars, before_step
        return stepping

    def for_negatives(self) -> Self:
        """The windower for negative prompts, which a dialect may read differently."""
        return self

    @abstractmethod
    def fault(self, encoder: int, ids: Sequence[int]) -> str | None:
        """Why an encoder can't take this window. It completes "The window ..."."""

    def __call__(self, prompts: Sequence[str], prompts_2: Sequence[str | None] | None = None) -> Windows:
        """As in diffusers, a second prompt that is None or "" is replaced by the first."""
        if prompts_2 is not None and len(prompts_2) != len(prompts):
            raise InputError(f"Got {len(prompts)} prompts but {len(prompts_2)} second prompts.")
        seconds = None
        if prompts_2 is not None and any(prompts_2):
            seconds = [second or first for first, second in zip(prompts, prompts_2, strict=True)]
        parts = []
        for step in _steps([prompts, seconds] if seconds else [prompts], self._step):
            if self._before_step:
                self._before_step()
            parts.append(self.cut(list(prompts[step]), seconds[step] if seconds else None))
        return _joined(parts)

    @abstractmethod
    def cut(self, prompts: list[str], seconds: list[str] | None) -> Windows:
        """Tokenize some prompts. `seconds` holds a second prompt for each, which a family may ignore."""


def window_keys(ids: np.ndarray) -> np.ndarray:
    """A 128-bit hash of each window's ids, as uint8 [W, 16]. Stores record it, so it must never change."""
    ids = np.ascontiguousarray(ids, "<i4")
    if not len(ids):
        return np.empty((0, 16), np.uint8)
    windows = ids.reshape(len(ids), -1).view(f"V{ids[0].nbytes}").ravel().tolist()
    keys = bytearray().join(map(xxhash.xxh3_128_digest, windows))
    return np.frombuffer(keys, np.uint8).reshape(-1, 16)


def _joined(parts: Sequence[Windows]) -> Windows:
    ids, counts, tokens, cut, clip_alone = map(
        np.concatenate, zip(*((p.ids, p.counts, p.tokens, p.cut, p.clip_truncated) for p in parts), strict=True)
    )
    if all(part.weights is None for part in parts):
        return Windows(ids, counts, tokens, cut, None, clip_alone)
    weights = [np.ones(part.ids.shape, np.float32) if part.weights is None else part.weights for part in parts]
    return Windows(ids, counts, tokens, cut, np.concatenate(weights), clip_alone)


def _steps(columns: Sequence[Sequence[str]], chars: int) -> Iterator[slice]:
    ends = np.cumsum(sum(np.fromiter(map(len, texts), np.int64, len(texts)) + 1 for texts in columns))
    start = 0
    for stop in (np.flatnonzero(np.diff(ends // chars)) + 1).tolist():
        yield slice(start, stop)
        start = stop
    yield slice(start, None)


def truncation_notice(truncated: int, clip_truncated: int, max_tokens: int, option: str) -> str | None:
    """`clip_truncated` counts those of the truncated prompts that only a CLIP encoder beside a language model cut."""
    sentences = []
    if others := truncated - clip_truncated:
        sentences.append(f"{others:,} prompt(s) were cut at {max_tokens} tokens. Raise {option} to keep more.")
    if clip_truncated:
        sentences.append(f"{clip_truncated:,} prompt(s) were cut {CLIP_ALONE}.")
    return " ".join(sentences) or None
