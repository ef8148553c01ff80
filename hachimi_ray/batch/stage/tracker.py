"""The ledger: a small actor beside the driver that knows what became of every batch."""

import logging
import time
from dataclasses import dataclass, field

ATTEMPTS = 3


@dataclass
class Progress:
    encoded: int = 0  # windows, those still being written included
    written: int = 0  # bytes
    begun: bool = False  # whether any actor has taken a batch
    started: float = 0.0  # when the first encoder was ready
    ended: float = 0.0
    hardware: set[str] = field(default_factory=set)
    notices: dict[str, int] = field(default_factory=dict)  # message: level


class Ledger:
    def __init__(self) -> None:
        self._progress = Progress()
        self._finished: set[bytes] = set()
        self._attempts: dict[bytes, list[str]] = {}  # the nodes on which an unfinished batch was begun
        self._partial: dict[bytes, int] = {}

    def begin(self, batch: bytes, node: str) -> str:
        """Answers "go"; "done" if its shard is written already; "fatal" if it has killed too many actors."""
        if batch in self._finished:
            return "done"
        earlier = self._attempts.setdefault(batch, [])
        self._progress.encoded -= self._partial.pop(batch, 0)
        # An attempt that ended with its node is not the batch's fault.
        if len(earlier) >= ATTEMPTS and sum(map(_alive_nodes().__contains__, earlier)) >= ATTEMPTS:
            return "fatal"
        if earlier:
            self.notice(logging.INFO, "An actor was lost. Its unfinished batches are being encoded again.")
        earlier.append(node)
        self._progress.begun = True
        return "go"

    def ready(self, hardware: str) -> None:
        self._progress.started = self._progress.started or time.monotonic()
        self._progress.hardware.add(hardware)

    def notice(self, level: int, message: str) -> None:
        self._progress.notices[message] = level

    def advance(self, batch: bytes, windows: int) -> None:
        if batch in self._attempts:
            self._partial[batch] = self._partial.get(batch, 0) + windows
            self._progress.encoded += windows

    def finish(self, batch: bytes, windows: int, size: int) -> None:
        if self._attempts.pop(batch, None) is not None:
            self._finished.add(batch)
            self._progress.encoded += windows - self._partial.pop(batch, 0)
            self._progress.written += size
            self._progress.ended = time.monotonic()

    def progress(self) -> Progress:
        return self._progress


def _alive_nodes() -> set[str]:
    import ray

    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}
