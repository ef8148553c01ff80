"""Encoded windows, by key, within a budget of bytes."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np


class Encoded(NamedTuple):
    """One window's result. Each array owns its memory, so that keeping it never keeps its batch."""

    text: np.ndarray  # [77, D]
    pooled: np.ndarray  # [P]

    @property
    def size(self) -> int:
        return self.text.nbytes + self.pooled.nbytes


class WindowCache:
    """Forgets the least recently used window first. For use from one event loop."""

    def __init__(self, budget: int) -> None:
        self.size = 0
        self._budget = budget
        self._windows: OrderedDict[bytes, Encoded] = OrderedDict()

    def get(self, key: bytes) -> Encoded | None:
        window = self._windows.get(key)
        if window is not None:
            self._windows.move_to_end(key)
        return window

    def put(self, key: bytes, window: Encoded) -> None:
        if key not in self._windows:
            self._windows[key] = window
            self.size += window.size
        while self.size > self._budget:
            self.size -= self._windows.popitem(last=False)[1].size
