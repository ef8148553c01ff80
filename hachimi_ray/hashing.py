"""Hashing JSON values, and caching what was computed from large files until those files change."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import xxhash

from hachimi_ray.cache import cache_dir
from hachimi_ray.errors import CheckpointError


def digest(value: object) -> str:
    """A JSON value's hash, as 32 hex digits. Stores record it, for example as an identity, so it must never change."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def file_state(path: Path) -> tuple[str, int, int, int]:
    """A value that changes whenever the file does."""
    # ctime catches a copy that restores the mtime (cp -p, rsync -t).
    status = path.stat()
    return os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def remembered(question: object, paths: Iterable[Path], answer: Callable[[], Any]) -> Any:
    """Return `answer()`, a JSON value. It is computed once per `question` and state of `paths`, and cached on disk."""
    paths = sorted(set(paths))
    file_states = [file_state(path) for path in paths]
    name = f"fingerprints/{digest([question, file_states])}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads((cache_dir() / name).read_bytes())
    text = json.dumps(answer())
    for path, before in zip(paths, file_states, strict=True):
        if file_state(path) != before:
            raise CheckpointError(f"{path} changed while it was read. Let its writer finish first.")
    # A cache that cannot be written costs only time.
    with contextlib.suppress(OSError):
        entry = cache_dir() / name
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_text(text)  # a partly written entry is invalid JSON, so it would be computed again
    return json.loads(text)
