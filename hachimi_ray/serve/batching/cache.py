"""An LRU cache of encoded windows, limited by its size in bytes."""

from collections import OrderedDict

import numpy as np

# One window's outputs by name. Each array owns its memory, so that caching it does not keep its whole batch alive.
Encoded = dict[str, np.ndarray]


def _size(window: Encoded) -> int:
    return sum(output.nbytes for output in window.values())


class WindowCache:
    """Evicts the least recently used window first. For use from one event loop."""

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
            self.size += _size(window)
        while self.size > self._budget:
            self.size -= _size(self._windows.popitem(last=False)[1])
