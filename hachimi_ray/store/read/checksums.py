"""The checksums of the windows of a shard whose header has none, or none that the shard table vouches for.

They are computed while the whole shard is checked against its name, and kept in the cache folder. So a machine reads
such a shard in full only once, whatever the number of workers, epochs and runs, and still notices later damage.
"""

import contextlib
from pathlib import Path

import xxhash
from filelock import FileLock

from hachimi_ray.cache import cache_dir
from hachimi_ray.location import Location
from hachimi_ray.store.shard import ShardHeader, ShardReader

_WAIT_SECONDS = 120  # for another process that is reading the same shard, which may have been suspended
_SEAL_BYTES = 8


def computed_checksums(file: Location, header: ShardHeader, reader: ShardReader) -> bytes | None:
    """None if the shard does not match its name."""
    entry = None
    with contextlib.ExitStack() as stack:
        # A cache that can't be written or locked costs only time.
        with contextlib.suppress(OSError, NotImplementedError):
            # With the header's digest in the name, a header that is damaged later finds no entry.
            entry = cache_dir() / "checksums" / f"{Path(file.name).stem}-{header.digest}"
            if known := _load(entry):
                return known
            entry.parent.mkdir(exist_ok=True)
            stack.enter_context(FileLock(entry.with_suffix(".lock"), timeout=_WAIT_SECONDS))
            if known := _load(entry):
                return known
        whole, checksums = file.use(reader.scan)
        if not file.name.startswith(whole):
            return None
        if entry:
            with contextlib.suppress(OSError):
                entry.write_bytes(xxhash.xxh3_64_digest(checksums) + checksums)
        return checksums


def _load(entry: Path) -> bytes | None:
    """An entry that is incomplete or damaged itself is ignored, or it would make an intact shard look damaged."""
    data = entry.read_bytes() if entry.exists() else b""
    return data[_SEAL_BYTES:] if data[:_SEAL_BYTES] == xxhash.xxh3_64_digest(data[_SEAL_BYTES:]) else None
