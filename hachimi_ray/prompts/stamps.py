"""Stamps: hashes of file metadata that show, without reading a source, that it is unchanged.

If two stamps differ, the content may still be the same, and the source must be read to find out.
"""

import os
import uuid
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

import pyarrow.fs as pafs
import xxhash

from hachimi_ray.location import Location

REQUESTS = 32  # concurrent requests to object storage
_CLOCK_STEP_NS = 10**9  # S3 gives times in whole seconds


def file_stamp(file: Location) -> str:
    return _digest([_version(file)])


def folder_stamp(folder: Location, images: Iterable[str], captions: Mapping[str, pafs.FileInfo]) -> str:
    """The stamp covers the caption files and the names of the images, but not their content."""
    if folder.is_local:
        return _digest([*images, *((path, _version(folder / path)) for path in captions)])
    # Fetching an ETag costs one request, as much as reading the caption. But the server sets modification times,
    # so only the newest objects can be rewritten without their time changing. Only those need their ETag.
    times = {path: info.mtime_ns or 0 for path, info in captions.items()}
    settled = max(times.values(), default=0) - _CLOCK_STEP_NS
    with ThreadPoolExecutor(REQUESTS) as pool:
        etags = list(pool.map(_version, [folder / path for path, time in times.items() if time >= settled]))
    return _digest([*images, *((path, info.size, times[path]) for path, info in captions.items()), *etags])


def joined_stamp(stamps: Iterable[str]) -> str:
    return _digest(stamps)


def _version(file: Location) -> object:
    try:
        if not file.is_local:
            return file.etag() or uuid.uuid4()
        # Some tools preserve mtime, but none can set ctime. Repointing a symbolic link changes the inode.
        status = os.stat(file.path)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
    except OSError:  # the reader will report the error
        return uuid.uuid4()


def _digest(facts: Iterable[object]) -> str:
    digest = xxhash.xxh3_128()
    for fact in facts:
        digest.update(ascii(fact).encode())
    return digest.hexdigest()
