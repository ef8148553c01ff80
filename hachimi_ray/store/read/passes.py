"""Counting the passes over a store, which take the place of epochs until `set_epoch` is called."""

import os
from typing import Any

import torch

_MOST_COUNTERS = 1 << 20  # containers have little shared memory. Rows that share a counter only draw anew more often.
# Successive looks at one row that share a draw. Without a limit, a dataset of one row would never get another.
_LOOKS = 12


class Passes:
    """A counter for each row or reader. They are in shared memory, as a DataLoader's workers may last only one pass."""

    def __init__(self, size: int) -> None:
        self._counts = torch.zeros(min(max(size, 1), _MOST_COUNTERS), dtype=torch.int32, device="cpu").share_memory_()
        self._latest: tuple[object, int, int] = None, 0, 0  # what was looked at, its pass, and how often

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._counts.share_memory_()

    def begin(self, key: int, number: int | None = None) -> int:
        """The number of the pass that now begins for `key`: the next one from 0, unless `number` resumes another."""
        counts = self._counts.numpy()
        number = int(counts[key % len(counts)]) if number is None else number
        counts[key % len(counts)] = number + 1
        return number

    def look(self, row: int, repeat: int) -> int:
        """Like `begin`, but `store[row]["text_embeds"]` and then `store[row]["pooled_text_embeds"]` get one draw."""
        wanted, (latest, number, looks) = (os.getpid(), row, repeat), self._latest
        if latest != wanted or looks == _LOOKS:
            number, looks = self.begin(row), 0
        self._latest = wanted, number, looks + 1
        return number
