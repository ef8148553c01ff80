"""Packing a batch of windows into one matrix, which has only the rows that must be computed.

Every layer but attention treats each row alone. Attention gathers the rows of windows of similar length again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hachimi_ray.text.prefixes import common_lengths, sharing_order
from hachimi_ray.text.windows import ABSENT, MASKED

# Windows share a call of attention while that pads it by fewer scores, for each head, than another call would cost.
_SPARE_SCORES = {"cpu": 512, "cuda": 1 << 18}


class Group(NamedTuple):
    """Windows that share a call of attention. A slice stands for rows that follow one another."""

    shape: tuple[int, int, int]  # windows, queries and keys
    queries: Tensor | slice
    keys: Tensor | slice  # among the known rows, followed by the packed ones
    results: Tensor | slice  # like `queries`, but one that only fills up the shape goes to a spare last row
    unseen: Tensor | None  # bool [windows, 1, queries or 1, keys]


class Packing:
    """The real tokens' rows come first. Those of masked padding follow, and nothing attends to them."""

    def __init__(
        self, ids: np.ndarray, device: torch.device, *, causal: bool, known: Sequence[int] = (), reach: int = 0
    ) -> None:
        """In a `causal` model, windows share the rows of a common prefix, and those of `known` are not packed at all.

        With a `reach`, the masked rows that are at least so far from the text are all the same.
        """
        self.device, self._causal, self.known = device, causal, len(known)
        order = sharing_order(ids) if causal else np.argsort(-(ids >= 0).sum(1), kind="stable")
        order = np.arange(len(ids)) if order is None else order
        ids, position = ids[order], np.arange(ids.shape[1])
        real = (ids >= 0).sum(1)
        kept = np.where(real, (ids != ABSENT).sum(1), 0)
        stop = np.minimum(kept, real + reach) if reach else kept
        given = np.logical_and.accumulate(ids[:, : len(known)] == known[: len(position)], axis=1).sum(1)
        shared = common_lengths(ids) if causal else np.zeros_like(real)
        start = np.maximum(given, shared)

        own = (position >= start[:, None]) & (position < stop[:, None])
        windows, positions = np.concatenate([np.nonzero(own & (ids >= 0)), np.nonzero(own & (ids == MASKED))], axis=1)
        self.ids, self.positions = self._sent(ids[windows, positions]), self._sent(positions)
        self.rows, self.real_rows = len(windows), int((own & (ids >= 0)).sum())

        # For each token, its row among the known and the packed ones.
        places = np.where(position < given[:, None], position, 0)
        places[windows, positions] = self.known + np.arange(self.rows)
        owners = np.maximum.accumulate(np.where(position < shared[:, None], 0, np.arange(len(ids))[:, None]))
        places = np.take_along_axis(places[owners, position], np.minimum(position, stop[:, None] - 1), axis=1)
        places[position >= kept[:, None]] = self.known + self.rows
        self._places = places[np.argsort(order)]
        self.groups = [
            self._group(places[each], start[each], stop[each], real[each])
            for each in _similar(stop - start, real, _SPARE_SCORES[device.type])
        ]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, run: Callable[[int, Tensor, Tensor, Tensor], Tensor]) -> Tensor:
        """From rows to rows. `run` gets a group's number, and maps [windows, rows, ...] to the shape of its q."""
        result = q.new_empty(self.rows + 1, *q.shape[1:])
        for n, group in enumerate(self.groups):
            parts = (_taken(q, group.queries), _taken(k, group.keys), _taken(v, group.keys))
            rows = run(n, *(part.unflatten(0, (group.shape[0], -1)) for part in parts)).flatten(0, 1)
            if not isinstance(group.results, slice):
                result.index_copy_(0, group.results, rows)
            elif len(self.groups) == 1:
                return rows[: self.rows].flatten(1)
            else:
                result[group.results] = rows
        return result[:-1].flatten(1)

    def unpacked(self, states: Sequence[Tensor], dropped: int) -> Tensor:
        """[B, length - dropped, total width] from states with the known rows and the packed ones. Absent rows are 0."""
        places = self._places[:, dropped:]
        rows = states[0].new_zeros(self.known + self.rows + 1, sum(state.shape[1] for state in states))
        torch.cat(list(states), dim=1, out=rows[:-1])
        return rows.index_select(0, self._sent(places.ravel())).unflatten(0, places.shape)

    def repeated(self, rows: Tensor) -> Tensor:
        """The first packed `rows`, each as often as the windows have it."""
        places = self._places - self.known
        return rows[self._sent(places[(places >= 0) & (places < len(rows))])]

    def _group(self, places: np.ndarray, start: np.ndarray, stop: np.ndarray, real: np.ndarray) -> Group:
        shape = len(places), int((stop - start).max()), int(real.max())
        wanted = start[:, None] + np.arange(shape[1])
        positions = np.minimum(wanted, stop[:, None] - 1)
        queries = np.take_along_axis(places, positions, axis=1) - self.known
        keys = np.take_along_axis(places, np.minimum(np.arange(shape[2]), real[:, None] - 1), axis=1)
        seen = np.minimum(positions + 1, real[:, None]) if self._causal else real[:, None]
        unseen = None
        if (seen < shape[2]).any():
            unseen = torch.arange(shape[2], device=self.device) >= self._sent(seen)[:, None, :, None]
        results = np.where(wanted == positions, queries, self.rows)
        return Group(shape, self._index(queries), self._index(keys), self._index(results), unseen)

    def _index(self, rows: np.ndarray) -> Tensor | slice:
        rows = rows.ravel()
        is_run = (np.diff(rows) == 1).all()
        return slice(int(rows[0]), int(rows[-1]) + 1) if is_run else self._sent(rows)

    def _sent(self, values: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(values.astype(np.int64))
        # From page-locked memory, the copy does not wait for the batch that is running.
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor


def _similar(queries: np.ndarray, keys: np.ndarray, spare: int) -> Iterator[np.ndarray]:
    """The windows that have queries, in groups that need at most `spare` scores more than each would alone."""
    left = np.lexsort((-queries, -keys))
    left = left[queries[left] > 0]
    while len(left):
        padded = np.arange(1, len(left) + 1) * np.maximum.accumulate(queries[left]) * keys[left[0]]
        group, left = np.split(left, [np.searchsorted(padded - np.cumsum(queries[left] * keys[left]), spare, "right")])
        yield group


def _taken(rows: Tensor, index: Tensor | slice) -> Tensor:
    return rows[index] if isinstance(index, slice) else rows.index_select(0, index)
