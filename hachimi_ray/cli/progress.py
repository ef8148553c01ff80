"""One progress bar on a terminal, and a line now and then in a log."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator

_LOG_SECONDS = 15


class _Pace:
    """Rate and time left, counted from the first finished batch so that start-up does not spoil them."""

    def __init__(self) -> None:
        self.first: tuple[float, int] | None = None
        self.last = (0.0, 0)

    def describe(self, done: int, total: int) -> str:
        if done != self.last[1]:
            self.last = (time.monotonic(), done)
            self.first = self.first or self.last
        if not self.first:
            return "starting the encoders"
        if self.last[1] <= self.first[1]:
            return ""
        rate = (self.last[1] - self.first[1]) / max(self.last[0] - self.first[0], 1e-6)
        left = datetime.timedelta(seconds=round((total - done) / rate))
        return f"{rate:,.{2 if rate < 100 else 0}f} a second, {left} left"


@contextlib.contextmanager
def show_progress() -> Iterator[Callable[[int, int], None]]:
    """Yields a function to call with the windows done and in all. Nothing shows before its first call."""
    with _bar(_Pace()) if sys.stderr.isatty() else contextlib.nullcontext(_lines(_Pace())) as update:
        yield update


def _lines(pace: _Pace) -> Callable[[int, int], None]:
    due = 0.0

    def update(done: int, total: int) -> None:
        nonlocal due
        note = pace.describe(done, total)
        if time.monotonic() >= due and done < total:
            due = time.monotonic() + _LOG_SECONDS
            print(f"Encoding: {done:,} of {total:,} windows{', ' if note else ''}{note}", file=sys.stderr, flush=True)

    return update


@contextlib.contextmanager
def _bar(pace: _Pace) -> Iterator[Callable[[int, int], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    columns = ("Encoding", BarColumn(), "{task.completed:,}/{task.total:,}", "{task.description}")
    bar = Progress(*columns, console=Console(stderr=True), refresh_per_second=4, redirect_stdout=False)
    task = bar.add_task("", total=0)

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total, description=pace.describe(done, total))
        bar.start()

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()
