"""What a command shows on standard error: notices, errors and progress. It also sets the exit status."""

import contextlib
import datetime
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from hachimi_ray.errors import HachimiError

INTERRUPTED = 130  # the exit status
_LOG_SECONDS = 15


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        # Look up sys.stderr each time, because a live progress bar replaces it to print messages above itself.
        print(label + record.getMessage(), file=sys.stderr, flush=True)


def run_guarded(action: Callable[[], object]) -> None:
    """Run a command. A failure that the user can act on becomes one message and an exit status."""
    logger, handler = logging.getLogger("hachimi_ray"), _Notices()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        action()
    except BrokenPipeError:
        # The reader of the pipe, such as `head`, has exited. Without this, Python's final flush prints an error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (HachimiError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status if isinstance(error, HachimiError) else 1)
    except MemoryError:
        print("Error: Out of memory. Free some memory or raise this process's limit, and try again.", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Interrupted.", file=sys.stderr)
        sys.exit(INTERRUPTED)
    finally:
        logger.removeHandler(handler)


@contextlib.contextmanager
def stop_signals_interrupt() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP like Ctrl-C. If SIGHUP is ignored, as it is under `nohup`, it stays ignored."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    before: dict[int, Any] = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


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
