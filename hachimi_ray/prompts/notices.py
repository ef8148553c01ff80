"""Messages from a reader to the user. Each is logged once per source."""

import logging

logger = logging.getLogger(__name__)


class Notices:
    def __init__(self, source: str, *, quiet: bool = False) -> None:
        self.source, self._quiet = source, quiet
        self._seen: dict[str, tuple[int, str]] = {}

    def say(self, message: str) -> None:
        if not self._quiet:
            logger.info("%s: %s", self.source, message)

    def count(self, message: str, where: str, times: int = 1) -> None:
        """Note something that may happen in many rows; `flush` reports how often, and the first place."""
        before, first = self._seen.get(message, (0, where))
        self._seen[message] = (before + times, first)

    def flush(self) -> None:
        for message, (times, first) in self._seen.items():
            self.say(f"{message} ({first}" + (f" and {times - 1:,} more)." if times > 1 else ")."))
        self._seen.clear()
