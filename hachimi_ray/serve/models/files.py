"""Finding the LoRA that a request names, and noticing that a model's or a LoRA's files have changed."""

import asyncio
import glob
import os
from typing import NamedTuple

from hachimi_ray.cluster.shared_paths import model_paths
from hachimi_ray.errors import InputError
from hachimi_ray.options import ModelOptions
from hachimi_ray.serve.models.readers import Readers
from hachimi_ray.serve.refusal import Refusal

_LORA_SUFFIX = ".safetensors"

Stamp = tuple[int, ...] | None  # None if there is no such file
_Paths = dict[str, list[str]]  # by a LoRA's name, the files that have it


class LoraPath(NamedTuple):
    path: str
    stamp: Stamp

    def is_current(self) -> bool:
        return stamp_of(self.path) == self.stamp


def stamp_of(path: str) -> Stamp:
    """Changes whenever the file does. It takes one system call, since every request pays for it."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    # Two versions of a LoRA have the same size, and the same times if they were copied together to a mounted bucket.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def model_files(options: ModelOptions) -> list[str]:
    """The local files that a model may be read from, with their folders, whose stamps show added files."""
    roots = [glob.escape(path) for _, path in model_paths(options)]
    return [path for root in roots for below in ("", "/*", "/*/*") for path in glob.glob(root + below)]


def checked_lora_dir(folder: str | None) -> str | None:
    if folder is None:
        return None
    if not os.path.isdir(path := os.path.expanduser(folder)):
        raise InputError(f"--lora-dir {folder} is not a folder. Give a local folder that every node has.")
    return os.path.abspath(path)


class LoraFolder:
    """The `.safetensors` files in `--lora-dir` and its subfolders, which may come and go.

    A request's name is only ever looked up in the listing, and never becomes part of a path.
    """

    def __init__(self, folder: str | None, most_waiting: int) -> None:
        self.folder = checked_lora_dir(folder)
        self._listings: Readers[_Paths] = Readers(most_waiting, remembered=0)
        self._paths: _Paths = {}

    async def stamps(self) -> dict[str, list[Stamp]]:
        await self._list_again()
        return await asyncio.to_thread(lambda: {name: [*map(stamp_of, paths)] for name, paths in self._paths.items()})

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
        return LoraPath(paths[0], stamp) if len(paths) == 1 and (stamp := stamp_of(paths[0])) else None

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
