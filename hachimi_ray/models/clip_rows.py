"""Which rows of a batch CLIP computes. Attention is causal, so windows that start alike have those rows in common.

Everything but attention treats each row alone, so the blocks run on a matrix of just the distinct rows. Attention
spreads them out to whole windows again. Positions count from the row after the start row.
"""

from __future__ import annotations

import itertools
import operator
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from cachetools import LRUCache
from torch import Tensor

_KEPT_ROWS = 256  # a row of both SDXL's encoders takes 0.4 MB in fp32
_RECENT_WINDOWS = 32
_SHORTEST_KEPT = 4
_LEAST_SAVING = 0.02  # about what spreading the rows out costs

Tokens = tuple[int, ...]


class Rows:
    """Every row of every window, as [B, length, channels]."""

    def __init__(self, visible: Tensor | None = None) -> None:
        self.visible = visible  # [B]: if padding is masked, the number of each window's keys, with the start row's

    def pack(self, whole: Tensor) -> Tensor:
        """The rows that are computed, from whole windows [B, length, channels]."""
        return whole

    def spread(self, x: Tensor, queries: int = 0) -> Tensor:
        """The reverse of `pack`. In a row that is not computed, the first `queries` channels may hold anything."""
        return x

    def take(self, x: Tensor, position: Tensor) -> Tensor:
        """One computed row of each window: [B, channels]."""
        return x[torch.arange(len(x), device=x.device), position]

    def cut(self, length: int) -> Rows:
        """Those of the windows' first positions."""
        return self


EVERY_ROW = Rows()


class SharedRows(Rows):
    """Each window's rows from its position `first` on, as [count, channels]. It has the rest from the window before."""

    def __init__(self, first: Tensor, length: int, count: int, visible: Tensor | None = None) -> None:
        """`count` may be more than is needed. No shape then depends on the ids, so a CUDA graph can capture this."""
        super().__init__(visible)
        own = torch.arange(length, device=first.device) >= first[:, None]
        so_far = own.flatten().cumsum(0)
        self.first = first  # [B]
        self.index = (own * (so_far.view_as(own) - 1)).cummax(0).values  # [B, length]: the row at each position
        wanted = torch.arange(1, count + 1, device=first.device)
        self._source = torch.searchsorted(so_far, wanted).clamp_max(len(so_far) - 1)  # [count]

    def pack(self, whole: Tensor) -> Tensor:
        return whole.flatten(0, 1).index_select(0, self._source)

    def spread(self, x: Tensor, queries: int = 0) -> Tensor:
        return F.embedding(self.index, x)

    def take(self, x: Tensor, position: Tensor) -> Tensor:
        return F.embedding(super().take(self.index, position), x)

    def cut(self, length: int) -> Rows:
        return SharedRows(self.first, length, _count(self.first, length), self.visible)


def common_positions(ids: Tensor) -> Tensor:
    """For ids [B, length], how many of each window's first ids are those of the window before it."""
    return F.pad((ids[1:] == ids[:-1]).cumprod(1).sum(1), (1, 0))


def _count(first: Tensor, length: int) -> int:
    return int((length - first).clamp_min(0).sum())


class _Reused(NamedTuple):
    window: int
    length: int
    steps: Iterator[Tensor]


class _New(NamedTuple):
    window: int
    tokens: Tokens
    steps: list[Tensor]  # its rows at each call of `spread`: every block's keys and values, and the hidden state


class _RowsAfterPrefixes(SharedRows):
    """Shared rows, without those that earlier batches left. They serve one pass through a tower."""

    def __init__(
        self, first: Tensor, length: int, visible: Tensor | None, reused: Sequence[_Reused], new: Sequence[_New]
    ) -> None:
        super().__init__(first, length, _count(first, length), visible)
        self._reused, self.new = reused, new

    def spread(self, x: Tensor, queries: int = 0) -> Tensor:
        whole = super().spread(x)
        for window, length, steps in self._reused:
            whole[window, :length, queries:] = next(steps)[:length]
        for window, tokens, kept in self.new:
            kept.append(whole[window, : len(tokens), queries:].clone())
        return whole

    def cut(self, length: int) -> Rows:
        return _RowsAfterPrefixes(self.first, length, self.visible, self._reused, self.new)


class KeptPrefixes:
    """The rows of the prefixes that different windows have lately had in common. Any thread may use it.

    A CPU's batches are too small to share much among themselves. Each prefix belongs to the tower object that computed
    it, so a copy of a tower with other weights shares this bound on memory, and none of the rows.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent: deque[Tokens] = deque(maxlen=_RECENT_WINDOWS)
        self._kept: LRUCache[tuple[weakref.ref[object], Tokens], list[Tensor]]
        self._kept = LRUCache(_KEPT_ROWS, getsizeof=lambda steps: len(steps[0]))

    def rows(self, tower: object, ids: Tensor, ends: Tensor, visible: Tensor | None) -> Rows:
        """For ids [B, length]. A prefix stops before the end token, whose row the pooled vector needs."""
        first, reused, new = common_positions(ids), list[_Reused](), list[_New]()
        with self._lock:
            kept = [tokens for owner, tokens in self._kept if owner() is tower]
            for window, (whole, end) in enumerate(zip(ids.tolist(), ends.tolist(), strict=True)):
                tokens = tuple(whole[:end])
                length, prefix = _longest_match(tokens, kept)
                if length:
                    reused.append(_Reused(window, length, iter(self._kept[weakref.ref(tower), prefix])))
                    first[window].clamp_min_(length)
                covered = max(length, _longest_match(tokens, [each.tokens for each in new])[0])
                common, _ = _longest_match(tokens, [each for each in self._recent if each != tokens])
                # Keeping a prefix copies all of its rows, which a few more tokens would not pay for.
                if common >= covered + max(_SHORTEST_KEPT, covered // 2):
                    new.append(_New(window, tokens[:common], []))
                self._recent.append(tokens)
        if not new and first.sum() < _LEAST_SAVING * ids.numel():
            return Rows(visible)
        return _RowsAfterPrefixes(first, ids.shape[1], visible, reused, new)

    def keep(self, tower: object, rows: Rows) -> None:
        """Call this once the tower has computed the `rows`."""
        for _, tokens, steps in rows.new if isinstance(rows, _RowsAfterPrefixes) else ():
            # A NaN later in the window reaches the prefix, since a masked value is multiplied by zero.
            if steps[-1].isfinite().all():
                with self._lock:
                    self._kept[weakref.ref(tower), tokens] = steps


def _longest_match(tokens: Tokens, others: Sequence[Tokens]) -> tuple[int, Tokens]:
    matches = ((sum(itertools.takewhile(bool, map(operator.eq, tokens, other))), other) for other in others)
    return max(matches, default=(0, ()))
