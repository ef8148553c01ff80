"""Messages from a reader to the user. Each is logged once per source."""

import itertools
import logging

logger = logging.getLogger(__name__)

_MOST_SHOWN = 20


class Notices:
    def __init__(self, source: str, *, quiet: bool = False) -> None:
        self.source, self._quiet = source, quiet
        self._seen: dict[tuple[str, bool], tuple[int, str]] = {}

    def say(self, message: str, level: int = logging.INFO) -> None:
        if not self._quiet:
            logger.log(level, "%s: %s", self.source, message)

    def warn(self, message: str) -> None:
        """For something that probably makes the prompts differ from what the user meant."""
        self.say(message, logging.WARNING)

    def count(self, message: str, where: str, times: int = 1, *, warning: bool = False) -> None:
        """Note something that may happen in many rows; `flush` reports how often, and the first place."""
        before, first = self._seen.get((message, warning), (0, where))
        self._seen[message, warning] = (before + times, first)

    def flush(self) -> None:
        # Some messages quote the input, so there may be any number of them.
        for (message, warning), (times, first) in itertools.islice(self._seen.items(), _MOST_SHOWN):
            more = f" and {times - 1:,} more" if times > 1 else ""
            (self.warn if warning else self.say)(f"{message} ({first}{more}).")
        if len(self._seen) > _MOST_SHOWN:
            self.warn(f"{len(self._seen) - _MOST_SHOWN:,} more notices are not shown.")
        self._seen.clear()
