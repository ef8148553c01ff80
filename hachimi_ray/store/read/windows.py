"""Reading windows from a store's shards, by byte range. Every read is checked."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import xxhash
from filelock import FileLock

from hachimi_ray.cache import cache_dir
from hachimi_ray.conditioning import Window, apply_weights, assemble
from hachimi_ray.errors import DamageError, HachimiError, StoreError
from hachimi_ray.families.family import TEXT, Layout
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import NO_REPAIR, Manifest, damaged_manifest, list_versions
from hachimi_ray.store.read.rows import Place
from hachimi_ray.store.record import repair_advice
from hachimi_ray.store.shard import ReadAt, ShardHeader, ShardReader, list_shards, read_header, shard_file
from hachimi_ray.store.tables import read_table
from hachimi_ray.store.verify import MISMATCH, Damage, checksum_problem, manifest_problem, size_problem
from hachimi_ray.text.dialects.registry import dialect_named

T = TypeVar("T")


REMOTE_READS = 16  # in flight in one reader, to hide object storage's latency
MAX_OPEN_SHARDS = 128  # in each process; each holds a file descriptor
_WAIT_SECONDS = 120  # for another process that is reading the same shard, which may have been suspended
_SEAL_BYTES = 8


class _Listed(NamedTuple):
    """A row of the shard table."""

    checksum: str
    size: int
    header: str | None  # its digest, which earlier releases did not record


def _connect(file: Location) -> tuple[ReadAt, int]:
    if sys.platform != "win32" and file.is_local:
        local = pa.OSFile(file.path)

        def read_at(size: int, offset: int) -> np.ndarray:
            # The caller gets this very buffer, and it is checked while it is still in the CPU's cache.
            buffer = np.empty(size, np.uint8)
            return buffer[: os.preadv(local.fileno(), [buffer.data], offset)]

        return read_at, local.size()
    stream = file.open()
    return file.ranged_reader(stream), stream.size()


class _Damaged(Exception):
    """Its text completes a sentence that starts with the shard's path."""


def _shard_opener(
    root: Location, identity: str, layout: Layout, shards: dict[int, _Listed]
) -> Callable[[int], tuple[ShardReader, bytes]]:
    # If the shards don't all stay open, shuffled reads reopen one for nearly every row. So headers and checksums are
    # kept even when their file is closed.
    seen: dict[int, tuple[Location, ShardHeader, bytes]] = {}
    first_reads: dict[int, threading.Lock] = {}

    @functools.lru_cache(MAX_OPEN_SHARDS)
    def open_shard(shard: int) -> tuple[ShardReader, bytes]:
        listed = shards[shard]
        file = seen[shard][0] if shard in seen else shard_file(root, identity, listed.checksum)
        read_at, size = _connect(file)
        if problem := size_problem(listed.size, size):
            raise _Damaged(problem)
        with first_reads.setdefault(shard, threading.Lock()):
            if shard not in seen:
                seen[shard] = file, *_first_read(file, read_at, listed, layout)
        _, header, checksums = seen[shard]
        return ShardReader(read_at, header, layout), checksums

    return open_shard


def _first_read(file: Location, read_at: ReadAt, listed: _Listed, layout: Layout) -> tuple[ShardHeader, bytes]:
    """A shard's header and the checksums of its windows, both known to belong to the file of this name."""
    try:
        header = read_header(read_at)
    except StoreError:  # the shard has a later format, unless its version number is what was damaged
        if problem := checksum_problem(file):
            raise _Damaged(problem) from None
        raise
    if header.checksums and header.digest == listed.header:
        return header, header.checksums
    if header.size != listed.size:
        raise ValueError("the tensors do not end where the file does")
    if checksums := _computed_checksums(file, header, ShardReader(read_at, header, layout)):
        return header, checksums
    raise _Damaged(MISMATCH)


def _computed_checksums(file: Location, header: ShardHeader, reader: ShardReader) -> bytes | None:
    """For a shard whose header has none that the shard table vouches for. None if it does not match its name.

    They are computed while the whole shard is checked, and kept in the cache folder. So a machine reads such a shard in
    full only once, whatever the number of workers, epochs and runs, and still notices later damage.
    """
    entry = None
    with contextlib.ExitStack() as stack:
        # A cache that can't be written or locked costs only time.
        with contextlib.suppress(OSError, NotImplementedError):
            # With the header's digest in the name, a header that is damaged later finds no entry.
            entry = cache_dir() / "checksums" / f"{Path(file.name).stem}-{header.digest}"
            if known := _cached(entry):
                return known
            entry.parent.mkdir(exist_ok=True)
            stack.enter_context(FileLock(entry.with_suffix(".lock"), timeout=_WAIT_SECONDS))
            if known := _cached(entry):
                return known
        whole, checksums = file.use(reader.scan)
        if not file.name.startswith(whole):
            return None
        if entry:
            with contextlib.suppress(OSError):
                entry.write_bytes(xxhash.xxh3_64_digest(checksums) + checksums)
        return checksums


def _cached(entry: Path) -> bytes | None:
    """An entry that is incomplete or damaged itself is ignored, or it would make an intact shard look damaged."""
    data = entry.read_bytes() if entry.exists() else b""
    return data[_SEAL_BYTES:] if data[:_SEAL_BYTES] == xxhash.xxh3_64_digest(data[_SEAL_BYTES:]) else None


class WindowReader:
    """Safe to use from several threads, and from processes started by fork or spawn."""

    def __init__(self, root: Location, manifest: Manifest, *, is_committed: bool = True) -> None:
        """Until a version is committed, its prompt weights are judged as when encoding."""
        if problem := manifest_problem(root, manifest):
            raise damaged_manifest(root, manifest.version, problem)
        self._root, self._manifest, self._identity = root, manifest, manifest.encoder.identity
        self.layout = manifest.encoder.layout
        self.empty = Place(manifest.empty["shard"], manifest.empty["offset"])
        self._dialect = manifest.dialect
        self._is_committed, self._weighting = is_committed, None
        if manifest.has_weights:
            self._weighting = dialect_named(self._dialect).weighting(self.layout.widths, is_stored=is_committed)
        self._shards = {
            row["shard"]: _Listed(row["checksum"], row["size"], row.get("header"))
            for row in read_table(root, manifest.shards).to_pylist()
            if row["used"]
        }
        self._pid: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pid": None, "_open": None}

    def error(self, damage: Damage) -> DamageError:
        if not self._is_committed:
            return DamageError(f"{damage.path} {damage.problem}. Run this again with --verify to encode it again.")
        is_current = list_versions(self._root)[-1:] == [self._manifest.version]
        advice = f"{repair_advice(self._root, self._manifest)} to encode it again." if is_current else NO_REPAIR
        return DamageError(f"{damage.path} {damage.problem}. {advice}")

    def checksum(self, shard: int) -> str:
        return self._shards[shard].checksum

    def content(self, place: Place) -> tuple[object, ...]:
        """What identifies a window's values without reading them. A shard never changes, so its checksum does."""
        stored = self.checksum(place.shard), place.offset
        return stored if place.weights is None else (*stored, self._dialect, place.weights, self.content(self.empty))

    def absent(self) -> list[Damage]:
        """The shards in use that are missing or of the wrong size, from one listing of their folder."""
        found = list_shards(self._root, self._identity)
        return [
            Damage(str(shard_file(self._root, self._identity, checksum)), problem)
            for checksum, size, _ in self._shards.values()
            if (problem := size_problem(size, found.get(checksum)))
        ]

    def verify(self, places: Iterable[Place]) -> None:
        """Raise unless the shards that hold these windows match their checksums. Each is read in full, once."""
        shards = sorted(
            {used.shard for place in places for used in ((place, self.empty) if place.weights else (place,))}
        )
        files = [self._file(shard) for shard in shards]
        pool = ThreadPoolExecutor(8)
        try:
            for file, problem in zip(files, pool.map(checksum_problem, files), strict=True):
                if problem:
                    raise self.error(Damage(str(file), problem))
        finally:
            pool.shutdown(cancel_futures=True)

    def read(self, places: Sequence[Place] | None) -> dict[str, np.ndarray]:
        """A copy of one prompt's outputs, with its windows weighted and joined. None gives one window of zeros."""
        if places and len(places) == 1:  # the usual case, with nothing to join
            window = self._weighted(places[0])
            return {name: output if output.flags.writeable else output.copy() for name, output in window.items()}
        if self.layout.trimmed:
            empty = self.read([self.empty])  # its token ids stay, since no prompt has none
            return empty | {TEXT: np.zeros_like(empty[TEXT])}
        windows = None if places is None else [self._weighted(place) for place in places]
        batch = assemble([windows], self.layout.zeros(), length=len(places) if places else 1)
        return {name: np.concatenate(parts) for name, (_, parts) in batch.items()}

    def key(self, place: Place) -> bytes:
        """The hash of the window's token ids."""
        return self._from_shard(place.shard, lambda reader, _: reader.key(place.offset))

    def _weighted(self, place: Place) -> Window:
        window = self._window(place.shard, place.offset)
        if place.weights is None or self._weighting is None:
            return window
        weights = np.frombuffer(place.weights, np.float32).reshape(self.layout.ids)
        return apply_weights(window, weights, self._empty_window, self._weighting)

    @functools.cached_property
    def _empty_window(self) -> Window:
        return self.read([self.empty])

    def _window(self, shard: int, offset: int) -> dict[str, np.ndarray]:
        return self._from_shard(shard, lambda reader, checksums: reader.window(offset, checksums))

    def _from_shard(self, shard: int, read: Callable[[ShardReader, bytes], T | None]) -> T:
        """`read` gives None if what it read does not match its checksum."""
        if self._pid != os.getpid():  # a parent's connections can't be used after a fork
            self._open = _shard_opener(self._root, self._identity, self.layout, self._shards)
            self._pid = os.getpid()
        try:
            if found := read(*self._open(shard)):
                return found
            problem = MISMATCH
        except HachimiError:
            raise
        except _Damaged as damaged:
            problem = str(damaged)
        except FileNotFoundError:
            problem = "is missing"
        except ValueError:
            problem = "has a damaged header"
        except OSError as error:
            raise HachimiError(f"Can't read {self._file(shard)}: {error}") from None
        raise self.error(Damage(str(self._file(shard)), problem))

    def _file(self, shard: int) -> Location:
        return shard_file(self._root, self._identity, self.checksum(shard))
