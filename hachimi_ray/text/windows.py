"""Cutting prompts into windows: a start token, up to 75 tokens, an end token and padding."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields

import numpy as np
import xxhash

from hachimi_ray.checkpoint.config import WINDOW_TOKENS
from hachimi_ray.checkpoint.tokenizer import TokenizerData
from hachimi_ray.errors import InputError
from hachimi_ray.text.lexicon import Words, lexicon_for

# Prompts are taken about this many characters at a time, which keeps the words in the CPU's cache.
_STEP = 200_000


@dataclass(frozen=True)
class Windows:
    ids: np.ndarray  # int32 [W, towers, 77], in prompt order
    counts: np.ndarray  # int32 [B], the windows of each prompt
    tokens: np.ndarray  # int32 [B], before truncation, in the tower that has more
    cut: np.ndarray  # int32 [B], the character at which lost text starts, or -1

    @property
    def truncated(self) -> np.ndarray:
        return self.cut >= 0


class Windower:
    """Tokenizes prompts for every tower, and gives each tower the same number of windows."""

    def __init__(self, tokenizers: Sequence[TokenizerData], max_windows: int = 1) -> None:
        self.tokenizers = tuple(tokenizers)
        self.max_windows = max_windows
        self.end_id = self.tokenizers[-1].end.ids[0]
        self.empty = np.array(  # [towers, 77]
            [data.start.ids + data.end.ids + data.pad.ids * WINDOW_TOKENS for data in tokenizers],
            np.int32,
        )
        self._step = _STEP
        self._before_step: Callable[[], None] | None = None

    def in_steps(self, chars: int, before_step: Callable[[], None]) -> "Windower":
        """A copy that calls `before_step`, which may raise to stop it, about every `chars` characters."""
        stepping = copy.copy(self)
        stepping._step, stepping._before_step = chars, before_step
        return stepping

    def __call__(self, prompts: Sequence[str], prompts_2: Sequence[str | None] | None = None) -> Windows:
        """As in diffusers, bigG reads `prompts_2` where one is given, and the refiner never."""
        if prompts_2 is not None and len(prompts_2) != len(prompts):
            raise InputError(f"Got {len(prompts)} prompts but {len(prompts_2)} second prompts.")
        seconds = None
        if prompts_2 is not None and len(self.tokenizers) > 1 and any(prompts_2):
            seconds = [second or first for first, second in zip(prompts, prompts_2, strict=True)]
        parts = []
        for step in _steps([prompts, seconds] if seconds else [prompts], self._step):
            if self._before_step:
                self._before_step()
            parts.append(self._windows(list(prompts[step]), seconds[step] if seconds else None))
        return Windows(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(Windows)))

    def _windows(self, prompts: list[str], seconds: list[str] | None) -> Windows:
        lexicon = lexicon_for(self.tokenizers)
        sources = [lexicon.tokenize(prompts)] * len(self.tokenizers)
        if seconds is not None:
            sources[-1] = lexicon.tokenize(seconds)
        towers = [source.towers[index] for index, source in enumerate(sources)]
        lengths = np.stack([np.diff(tower.bounds) for tower in towers])  # [towers, B]
        tokens = lengths.max(axis=0)
        counts = np.clip(-(-tokens // WINDOW_TOKENS), 1, self.max_windows)

        prompt = np.repeat(np.arange(len(prompts)), counts)  # [W]
        window = np.arange(len(prompt))
        skipped = (window - (np.cumsum(counts) - counts)[prompt]) * WINDOW_TOKENS  # [W]
        ids = np.empty((len(prompt), *self.empty.shape), np.int32)
        for index, tower in enumerate(towers):
            start, end, pad = self.empty[index, :3]
            held = np.clip(lengths[index, prompt] - skipped, 0, WINDOW_TOKENS)  # [W]
            shift = tower.bounds[prompt] + skipped - (np.cumsum(held) - held)
            kept = tower.ids[np.repeat(shift, held) + np.arange(held.sum())]
            rows = ids[:, index]
            rows[:] = pad
            rows[:, 0] = start
            rows[:, 1:-1][np.arange(WINDOW_TOKENS) < held[:, None]] = kept
            rows[window, held + 1] = end
        cut = self._cuts(prompts, seconds, sources, lengths)
        return Windows(ids, counts.astype(np.int32), tokens.astype(np.int32), cut)

    def _cuts(
        self, prompts: list[str], seconds: list[str] | None, sources: list[Words], lengths: np.ndarray
    ) -> np.ndarray:
        limit = self.max_windows * WINDOW_TOKENS
        cut = np.full(len(prompts), -1, np.int32)
        for index, source in enumerate(sources):
            over = np.flatnonzero(lengths[index] > limit)
            if not len(over):
                continue
            offsets = source.offsets(index, over, limit)
            if index and seconds is not None:
                for row, prompt in enumerate(over):
                    if seconds[prompt] != prompts[prompt]:
                        offsets[row] = len(prompts[prompt])
            cut[over] = np.where(cut[over] < 0, offsets, np.minimum(cut[over], offsets))
        return cut


def window_keys(ids: np.ndarray) -> np.ndarray:
    """A 128-bit hash of each window's ids, as uint8 [W, 16]. Stores record it: never change it."""
    ids = np.ascontiguousarray(ids, "<i4")
    if not len(ids):
        return np.empty((0, 16), np.uint8)
    windows = ids.reshape(len(ids), -1).view(f"V{ids[0].nbytes}").ravel().tolist()
    keys = bytearray().join(map(xxhash.xxh3_128_digest, windows))
    return np.frombuffer(keys, np.uint8).reshape(-1, 16)


def _steps(columns: Sequence[Sequence[str]], chars: int) -> Iterator[slice]:
    ends = np.cumsum(sum(np.fromiter(map(len, texts), np.int64, len(texts)) + 1 for texts in columns))
    start = 0
    for stop in (np.flatnonzero(np.diff(ends // chars)) + 1).tolist():
        yield slice(start, stop)
        start = stop
    yield slice(start, None)
