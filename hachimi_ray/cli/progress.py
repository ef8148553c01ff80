"""Shows progress as a bar on a terminal, and as periodic lines in a log."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator

_LOG_SECONDS = 15


class _RateEstimate:
    """Estimates the rate and the time left. It starts at the first finished batch, to exclude startup time."""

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
        return f"{rate:,.{2 if rate < 100 else 0}f} per second, {left} left"


@contextlib.contextmanager
def show_progress() -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that takes the finished and total numbers of windows. Nothing shows until it is called."""
    estimate = _RateEstimate()
    with _bar(estimate) if sys.stderr.isatty() else contextlib.nullcontext(_lines(estimate)) as update:
        yield update


def _lines(estimate: _RateEstimate) -> Callable[[int, int], None]:
    due = 0.0

    def update(done: int, total: int) -> None:
        nonlocal due
        note = estimate.describe(done, total)
        if time.monotonic() >= due and done < total:
            due = time.monotonic() + _LOG_SECONDS
            print(f"Encoding: {done:,} of {total:,} windows{', ' if note else ''}{note}", file=sys.stderr, flush=True)

    return update


@contextlib.contextmanager
def _bar(estimate: _RateEstimate) -> Iterator[Callable[[int, int], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    columns = ("Encoding", BarColumn(), "{task.completed:,}/{task.total:,}", "{task.description}")
    bar = Progress(*columns, console=Console(stderr=True), refresh_per_second=4, redirect_stdout=False)
    task = bar.add_task("", total=0)

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total, description=estimate.describe(done, total))
        bar.start()

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()
