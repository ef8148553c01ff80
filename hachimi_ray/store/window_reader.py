"""Windows out of a store's shards: memory maps locally, ranged reads on object storage."""

import functools
import mmap
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from hachimi_ray.errors import DamageError, HachimiError
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import Manifest
from hachimi_ray.store.row_reader import Place
from hachimi_ray.store.shard import ROWS, ReadAt, ShardHeader, list_shards, read_header, read_windows, shard_file
from hachimi_ray.store.tables import read_table
from hachimi_ray.store.verify import Damage, size_problem

MAX_OPEN_SHARDS = 128  # in each process; a map holds a file descriptor


def damage_error(damage: Damage) -> DamageError:
    return DamageError(
        f"{damage.path} {damage.problem}. Run `hachimi extract --verify` on the store's inputs to encode it again."
    )


def _map(file: Location) -> tuple[ReadAt, int]:
    with open(file.path, "rb", buffering=0) as stream:
        if not os.fstat(stream.fileno()).st_size:  # an empty file can't be mapped
            return (lambda size, offset: b""), 0
        mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    view = memoryview(mapped)

    def read_at(size: int, offset: int) -> memoryview:
        # One request for just this range; page faults alone would fetch it piecemeal, with its neighbours.
        slack = offset % mmap.PAGESIZE
        mapped.madvise(mmap.MADV_WILLNEED, offset - slack, size + slack)
        return view[offset : offset + size]

    return read_at, len(mapped)


def _connect(file: Location) -> tuple[ReadAt, int]:
    stream = file.open()
    return (lambda size, offset: file.retrying(lambda: stream.read_at(size, offset))), stream.size()


def _open_shard(file: Location, expected_size: int) -> tuple[ReadAt, ShardHeader]:
    read_at, size = _map(file) if file.is_local else _connect(file)
    if problem := size_problem(expected_size, size):
        raise damage_error(Damage(str(file), problem))
    return read_at, read_header(read_at)


class WindowReader:
    """Safe in threads, and in processes made by fork or spawn."""

    def __init__(self, root: Location, manifest: Manifest) -> None:
        self._root, self._identity = root, manifest.encoder.identity
        self.width, self.pooled_width = sum(manifest.encoder.widths), manifest.encoder.pooled_width
        self.empty: Place = manifest.empty["shard"], manifest.empty["offset"]
        table = read_table(root, manifest.shards, ["shard", "checksum", "size", "used"]).to_pydict()
        self._shards = {
            shard: (checksum, size) for shard, checksum, size, used in zip(*table.values(), strict=True) if used
        }
        self._pid: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pid": None, "_open": None}

    def checksum(self, shard: int) -> str:
        return self._shards[shard][0]

    def absent(self) -> list[Damage]:
        """The shards in use that are missing or of the wrong size, from one listing of their folder."""
        found = list_shards(self._root, self._identity)
        return [
            Damage(str(shard_file(self._root, self._identity, checksum)), problem)
            for checksum, size in self._shards.values()
            if (problem := size_problem(size, found.get(checksum)))
        ]

    def read(self, places: Sequence[Place]) -> tuple[np.ndarray, np.ndarray]:
        """A prompt's windows joined [77 * len(places), D] and its first window's pooled vector [P], as copies."""
        text, pooled = np.empty((len(places), ROWS, self.width), np.float16), np.empty(self.pooled_width, np.float16)
        for number, place in enumerate(places):
            text[number : number + 1], vector = self._window(*place)
            if number == 0:
                pooled[:] = vector[0]
        return text.reshape(-1, self.width), pooled

    def _window(self, shard: int, offset: int) -> tuple[np.ndarray, np.ndarray]:
        if self._pid != os.getpid():  # a parent's connections are of no use after a fork
            self._open = functools.lru_cache(MAX_OPEN_SHARDS)(_open_shard)
            self._pid = os.getpid()
        checksum, size = self._shards[shard]
        file = shard_file(self._root, self._identity, checksum)
        try:
            return read_windows(*self._open(file, size), offset)
        except HachimiError:
            raise
        except FileNotFoundError:
            raise damage_error(Damage(str(file), "is missing")) from None
        except ValueError:
            raise damage_error(Damage(str(file), "has a damaged header")) from None
        except OSError as error:
            raise HachimiError(f"Can't read {file}: {error}") from None
