"""The files of models and LoRAs: finding them, reading them off the event loop, and noticing changes."""

import asyncio
import contextlib
import glob
import logging
import math
import os
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

from cachetools import LRUCache

from hachimi_ray.cluster.shared_paths import model_paths
from hachimi_ray.errors import CheckpointError, InputError
from hachimi_ray.location import redact
from hachimi_ray.options import ModelOptions
from hachimi_ray.serve.refusal import Refusal

logger = logging.getLogger(__name__)

_LORA_SUFFIX = ".safetensors"
_PEFT_SETTINGS = "adapter_config.json"
_HUB_DOWNLOADS = "/.cache/huggingface/download/*/*"  # where `hf download --local-dir` writes until a file is whole

Stamp = tuple[int, ...] | None  # None if there is no such file
_Paths = dict[str, list[str]]  # by a LoRA's name, the files that have it
Value = TypeVar("Value")


class FileReads(Generic[Value]):
    """Threads that read files. Requests for the same key share one reading, and recent results are remembered."""

    def __init__(self, most_waiting: int, remembered: int = 0) -> None:
        self._most_waiting = most_waiting
        self._threads = ThreadPoolExecutor(4, thread_name_prefix="reader")
        self._running: dict[Hashable, asyncio.Future[Value]] = {}
        self._results: LRUCache[Hashable, Value] = LRUCache(remembered)
        self._waiting = 0

    async def get(self, key: Hashable, read: Callable[[], Value]) -> Value:
        if (result := self._results.get(key)) is not None:
            return result
        if max(self._waiting, len(self._running)) >= self._most_waiting:
            message = "Too many requests are waiting for models or LoRAs to be read. Retry in 1 s."
            raise Refusal(503, "overloaded", message, headers={"Retry-After": "1"})
        if key not in self._running:
            self._running[key] = asyncio.get_running_loop().run_in_executor(self._threads, read)
            self._running[key].add_done_callback(lambda _: self._finish(key))
        self._waiting += 1
        try:
            return await asyncio.shield(self._running[key])
        finally:
            self._waiting -= 1

    async def fresh(self, key: Hashable, read: Callable[[], Value]) -> Value:
        """The result of a reading that begins after this call, and so sees every earlier change."""
        if earlier := self._running.get(key):
            await asyncio.wait([earlier])
        return await self.get(key, read)

    def _finish(self, key: Hashable) -> None:
        if (done := self._running.pop(key)).exception() is None and self._results.maxsize:
            self._results[key] = done.result()


class LoraPath(NamedTuple):
    path: str
    stamp: Stamp
    settings: Stamp  # of the file beside it that a PEFT adapter takes its alpha from

    def is_current(self) -> bool:
        return _lora_at(self.path) == self


def _lora_at(path: str) -> LoraPath:
    return LoraPath(path, stamp_of(path), stamp_of(os.path.join(os.path.dirname(path), _PEFT_SETTINGS)))


def stamp_of(path: str) -> Stamp:
    """Changes whenever the file does. It takes one system call, since every request pays for it."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    # Two versions of a LoRA have the same size, and the same times if they were copied together to a mounted bucket.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def model_files(options: ModelOptions, patterns: tuple[str, ...] = ("", "/*", "/*/*")) -> list[str]:
    """The local files that a model may be read from, with their folders, whose stamps show added files."""
    roots = [glob.escape(path) for _, path in model_paths(options)]
    return [path for root in roots for below in patterns for path in glob.glob(root + below)]


def last_change(options: ModelOptions) -> float:
    """When a model's files were last changed. For one that has no local files, that could be any time."""
    return max(map(_changed_at, model_files(options)), default=math.inf)


def require_settled(options: ModelOptions, seconds: float) -> None:
    """A model's files are replaced one after another, and in between they hold a mixture that nobody trained."""
    if path := _changing(options, seconds):
        raise CheckpointError(f"{path} has just changed. New files are used once they have settled for {seconds:g} s.")
    if seconds and (unfinished := _unfinished(model_files(options))):
        raise CheckpointError(f"There is an unfinished copy, {unfinished[0]}. Let rsync finish, or delete that file.")


def wait_until_settled(options: ModelOptions, seconds: float) -> bool:
    """Returns whether it had to wait."""
    if path := _changing(options, seconds):
        logger.info("%s has just changed. Waiting for the model's files to settle (--settle-seconds).", path)
        while _changing(options, seconds):
            time.sleep(1)
    return path is not None


def _changing(options: ModelOptions, seconds: float) -> str | None:
    files = model_files(options)
    written = (*files, *_unfinished(files), *model_files(options, ("/.*", "/*/.*", _HUB_DOWNLOADS)))
    # A file server's clock may be ahead.
    return next((path for path in written if abs(time.time() - _changed_at(path)) < seconds), None)


def _unfinished(files: list[str]) -> list[str]:
    """The new versions that rsync is writing."""
    patterns = (os.path.join(folder, f".{name}.??????") for folder, name in map(os.path.split, map(glob.escape, files)))
    return [path for pattern in patterns for path in glob.glob(pattern)]


def _changed_at(path: str) -> float:
    with contextlib.suppress(OSError):
        return max(os.stat(path).st_ctime, os.lstat(path).st_ctime)  # copying can restore the mtime, but not this
    return 0


def checked_lora_dir(folder: str | None) -> str | None:
    if folder is None:
        return None
    if not os.path.isdir(path := os.path.expanduser(folder)):
        raise InputError(f"--lora-dir {redact(folder)} is not a folder. Give a local folder that every node has.")
    return os.path.abspath(path)


class LoraFolder:
    """The `.safetensors` files in `--lora-dir` and its subfolders, which may come and go.

    A request's name is only ever looked up in the listing, and never becomes part of a path.
    """

    def __init__(self, folder: str | None, most_waiting: int) -> None:
        self.folder = checked_lora_dir(folder)
        self._listings: FileReads[_Paths] = FileReads(most_waiting)
        self._paths: _Paths = {}

    async def stamps(self) -> dict[str, list[LoraPath]]:
        await self._list_again()
        return await asyncio.to_thread(lambda: {name: [*map(_lora_at, paths)] for name, paths in self._paths.items()})

    async def find(self, name: str) -> LoraPath:
        if self.folder is None:
            raise _not_found(f"There is no LoRA {name!r}, because this server was started without --lora-dir.")
        if found := self._listed(name):
            return found
        await self._list_again()
        if found := self._listed(name):
            return found
        if len(paths := self._paths.get(name, [])) > 1:
            first, second = (os.path.relpath(path, self.folder) for path in paths[:2])
            message = f"Two files in --lora-dir have the name {name!r}: {first} and {second}. Rename one of them."
            raise Refusal(409, "lora_ambiguous", message, param="loras")
        raise _not_found(
            f"There is no LoRA {name!r}. A LoRA's name is that of a {_LORA_SUFFIX} file in --lora-dir, without any "
            "folder or extension. GET /v1/models lists the names."
        )

    def _listed(self, name: str) -> LoraPath | None:
        paths = self._paths.get(name, [])
        return found if len(paths) == 1 and (found := _lora_at(paths[0])).stamp else None

    async def _list_again(self) -> None:
        if folder := self.folder:
            self._paths = await self._listings.fresh(folder, lambda: _list(folder))


def _list(root: str) -> _Paths:
    paths: _Paths = {}
    visited = set()
    for folder, subfolders, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:  # links may form a loop
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for file in sorted(files):
            if file.endswith(_LORA_SUFFIX) and not file.startswith(".") and _is_text(file):
                paths.setdefault(file.removesuffix(_LORA_SUFFIX), []).append(os.path.join(folder, file))
    return paths


def _is_text(name: str) -> bool:
    """A file name that is not UTF-8 can't be written in JSON."""
    return name.encode(errors="replace").decode() == name


def _not_found(message: str) -> Refusal:
    return Refusal(404, "lora_not_found", message, param="loras")
