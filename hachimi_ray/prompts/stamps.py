"""Stamps: equal ones mean that a source is unchanged. Different ones only mean that it must be read to tell."""

import os
import uuid
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

import pyarrow.fs as pafs
import xxhash

from hachimi_ray.location import Location

REQUESTS = 32  # to object storage at once
_CLOCK_STEP_NS = 10**9  # S3 gives times in whole seconds


def file_stamp(file: Location) -> str:
    return _digest([_version(file)])


def folder_stamp(folder: Location, images: Iterable[str], captions: Mapping[str, pafs.FileInfo]) -> str:
    """Of the images only the names count."""
    if folder.is_local:
        return _digest([*images, *((path, _version(folder / path)) for path in captions)])
    # An ETag costs a request, as reading the caption would. But the server sets an object's time, so one that
    # is written from now on has at least the newest time here: only the newest can change and keep theirs.
    times = {path: info.mtime_ns or 0 for path, info in captions.items()}
    settled = max(times.values(), default=0) - _CLOCK_STEP_NS
    with ThreadPoolExecutor(REQUESTS) as pool:
        etags = list(pool.map(_version, [folder / path for path, time in times.items() if time >= settled]))
    return _digest([*images, *((path, info.size, times[path]) for path, info in captions.items()), *etags])


def _version(file: Location) -> object:
    try:
        if not file.is_local:
            return file.etag() or uuid.uuid4()
        # Tools preserve the time of modification. None can set ctime, and a link that is moved leads to another inode.
        status = os.stat(file.path)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
    except OSError:  # its reader will say what is wrong
        return uuid.uuid4()


def _digest(facts: Iterable[object]) -> str:
    digest = xxhash.xxh3_128()
    for fact in facts:
        digest.update(ascii(fact).encode())
    return digest.hexdigest()
