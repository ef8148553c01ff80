"""A small actor on the driver's node that tracks every batch.

It feeds the progress bar, stops a retried batch from being written twice, and distinguishes a batch that kills its
actor from a batch whose node was lost.
"""

import logging
import time
from dataclasses import dataclass, field
from typing import Literal

ATTEMPTS = 3


@dataclass
class EncodeStats:
    windows: int = 0  # encoded, including those that are still being written
    bytes: int = 0  # written
    nodes: set[str] = field(default_factory=set)  # on which an actor has taken a batch
    started: float = 0.0  # when the first encoder was ready
    ended: float = 0.0
    hardware: set[str] = field(default_factory=set)
    notices: dict[str, int] = field(default_factory=dict)  # the log level of each message


class BatchTracker:
    def __init__(self) -> None:
        self._stats = EncodeStats()
        self._finished: set[bytes] = set()
        self._attempts: dict[bytes, list[str]] = {}  # the nodes on which an unfinished batch was begun
        self._partial: dict[bytes, int] = {}

    def begin(self, batch: bytes, node: str) -> Literal["go", "done", "fatal"]:
        """Returns "done" if the batch's shard is already written, and "fatal" if it has killed too many actors."""
        if batch in self._finished:
            return "done"
        earlier = self._attempts.setdefault(batch, [])
        self._stats.windows -= self._partial.pop(batch, 0)
        # An attempt does not count against the batch if its node was lost.
        if len(earlier) >= ATTEMPTS and sum(map(alive_nodes().__contains__, earlier)) >= ATTEMPTS:
            return "fatal"
        if earlier:
            self.notice(logging.INFO, "An actor was lost. Its unfinished batches are being encoded again.")
        earlier.append(node)
        self._stats.nodes.add(node)
        return "go"

    def ready(self, hardware: str) -> None:
        self._stats.started = self._stats.started or time.monotonic()
        self._stats.hardware.add(hardware)

    def notice(self, level: int, message: str) -> None:
        self._stats.notices[message] = level

    def advance(self, batch: bytes, windows: int) -> None:
        if batch in self._attempts:
            self._partial[batch] = self._partial.get(batch, 0) + windows
            self._stats.windows += windows

    def finish(self, batch: bytes, windows: int, size: int) -> None:
        if self._attempts.pop(batch, None) is not None:
            self._finished.add(batch)
            self._stats.windows += windows - self._partial.pop(batch, 0)
            self._stats.bytes += size
            self._stats.ended = time.monotonic()

    def stats(self) -> EncodeStats:
        return self._stats


def alive_nodes() -> set[str]:
    import ray

    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}
