"""Prints notices and errors to standard error, and sets the exit status."""

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

from hachimi_ray.errors import HachimiError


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
        sys.exit(130)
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
