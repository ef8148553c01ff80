"""Calibrations that are kept in the cache folder, because one of a large model takes many minutes."""

import contextlib
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hachimi_ray.cache import cache_dir
from hachimi_ray.hashing import digest
from hachimi_ray.location import Location

log = logging.getLogger(__name__)


def kept_calibration(question: object, calibrate: Callable[[], Any]) -> Any:
    """Return `calibrate()`, a JSON value that depends only on `question`. Processes that start together share it."""
    key, file = digest(question), None
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a cache that can't be used costs only time
            file = cache_dir() / "calibrations" / f"{key}.json"
            if (found := _read(file, key)) is not None:
                return found
            lock = FileLock(file.with_suffix(".lock"))
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except Timeout:
                log.info("Waiting for another process, which is calibrating the same encoder.")
                stack.enter_context(lock)
            if (found := _read(file, key)) is not None:
                return found
        value = calibrate()
        if file:
            with contextlib.suppress(OSError):
                Location(file).write(json.dumps({"checksum": digest([key, value]), "value": value}).encode())
        return value


def _read(file: Path, key: str) -> Any:
    """None if the file is absent or damaged."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        entry = json.loads(file.read_bytes())
        if entry["checksum"] == digest([key, entry["value"]]):
            log.info("Using the calibration in %s.", file)
            return entry["value"]
    return None
