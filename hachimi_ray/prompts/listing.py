"""Listing the files in a folder or those that match a pattern, on any file system, and noticing when they change.

A signature is a hash of file metadata. If it is the same as before, so is the content. If it differs, the content may
still be the same, and must be read to find out.
"""

import errno
import fnmatch
import functools
import os
import re
import stat
import uuid
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from typing import TypeVar

import pyarrow.fs as pafs
import xxhash

from hachimi_ray.location import Location
from hachimi_ray.prompts.image_paths import is_media

T = TypeVar("T")

_MAGIC = re.compile(r"[*?\[]|\{[0-9]+\.\.[0-9]+\}")
_RANGE = re.compile(r"\{([0-9]+)\.\.([0-9]+)\}")
_HIDDEN = re.compile(r"(?:^|/)(?:\.|(?:__MACOSX|lost\+found)(?:/|$))")
# The files that hachimi writes in a store's folder. The user's images and captions may be in the same folder.
STORE_FILE = (
    r"(?:index|keys|skipped)/[0-9a-f]+\.parquet|manifests/[0-9]{6,}\.json|leases/[0-9a-f]+\.lease"
    r"|encoders/[0-9a-f]+\.(?:json|safetensors)|shards/(?:unfinished\.json|[0-9a-f]+/[0-9a-f]+\.safetensors)"
    r"|exports/.+\.(?:parquet|tar|pt|safetensors)|commands/(?:extract|export-[a-z0-9-]+)\.json"
)
_SIGN_OF_STORE = re.compile(r"(.*/)?(?:manifests/[0-9]{6,}\.json|shards/unfinished\.json)")

REQUESTS = 32  # concurrent requests to object storage
_CLOCK_STEP_NS = 10**9  # S3 gives times in whole seconds


def files_under(folder: Location) -> dict[str, pafs.FileInfo]:
    """The files at any depth, sorted by relative path. Hidden files and those of a store are left out."""
    files = {path: info for path, info in sorted(_children(folder, recursive=True), key=itemgetter(0)) if info.is_file}
    for store in {sign[1] or "" for path in files if (sign := _SIGN_OF_STORE.fullmatch(path))}:
        own = re.compile(f"{re.escape(store)}(?:{STORE_FILE})")
        files = {path: info for path, info in files.items() if not own.fullmatch(path)}
    return files


def files_in(folder: Location) -> dict[str, pafs.FileInfo]:
    """The files directly in a folder, sorted by name. Hidden files are left out."""
    return {name: info for name, info in sorted(_children(folder, recursive=False), key=itemgetter(0)) if info.is_file}


def folders_in(folder: Location) -> list[str]:
    """The names of the folders directly in a folder, sorted. Hidden ones are left out."""
    return sorted(name for name, info in _children(folder, recursive=False) if info.type == pafs.FileType.Directory)


def is_store(folder: Location) -> bool:
    paths = (f"{name}/{info.base_name}" for name in ("manifests", "shards") for info in (folder / name).list())
    return any(map(_SIGN_OF_STORE.fullmatch, paths))


def without_stores(pattern: Location, found: list[tuple[Location, T]]) -> list[tuple[Location, T]]:
    """Remove a store's files from a pattern's matches, unless the pattern's literal prefix leads into the store."""
    top = pattern
    while is_pattern(top):
        top = top.parent
    holds_store = functools.cache(lambda folder: is_store(top / folder if folder else top))

    def is_own(path: str) -> bool:
        starts = [0, *(slash.end() for slash in re.finditer("/", path))]
        return any(re.fullmatch(STORE_FILE, path[start:]) and holds_store(path[:start].rstrip("/")) for start in starts)

    return [match for match in found if not is_own(match[0].path.removeprefix(top.path).lstrip("/"))]


def is_pattern(location: Location) -> bool:
    return bool(_MAGIC.search(location.path))


def expand_ranges(pattern: Location) -> list[Location] | None:
    """The files that WebDataset's `shard-{000..009}.tar` names, or None if the name has no range."""
    found = _RANGE.search(pattern.name)
    if not found or not 0 <= int(found[2]) - int(found[1]) < 1_000_000:
        return None
    before, after = pattern.name[: found.start()], pattern.name[found.end() :]
    numbers = range(int(found[1]), int(found[2]) + 1)
    return [pattern.parent / f"{before}{number:0{len(found[1])}}{after}" for number in numbers]


def matches(pattern: Location) -> list[tuple[Location, pafs.FileInfo]]:
    """What a glob matches, by path. `**` crosses folders, and hidden names don't match."""
    is_bucket = not pattern.is_local and "/" not in pattern.path
    if is_bucket or not is_pattern(pattern) or pattern.exists():
        info = pattern.info()
        return [] if info.type == pafs.FileType.NotFound else [(pattern, info)]
    found = {}
    for folder, info in matches(pattern.parent):
        if info.type != pafs.FileType.Directory:
            continue
        if pattern.name == "**":
            found[folder] = info
        for path, child in _children(folder, recursive=pattern.name == "**"):
            if pattern.name in (path, "**") or fnmatch.fnmatchcase(path, pattern.name):
                found[folder / path] = child
    return sorted(found.items(), key=lambda item: item[0].path)


def _children(folder: Location, recursive: bool, above: tuple[str, ...] = ()) -> list[tuple[str, pafs.FileInfo]]:
    # Walk a local tree one level at a time, because pyarrow would loop on a symbolic link to a parent folder.
    by_level = recursive and folder.is_local
    if by_level and os.path.realpath(folder.path) in above:
        return []
    found = _scan(folder.path) if folder.is_local else _select(folder, recursive)
    children = [(path, info) for path, info in found if not _HIDDEN.search(path)]
    if by_level:
        above = (*above, os.path.realpath(folder.path))
        for name in [name for name, info in children if info.type == pafs.FileType.Directory]:
            children += [(f"{name}/{path}", info) for path, info in _children(folder / name, True, above)]
    return children


def _select(folder: Location, recursive: bool) -> list[tuple[str, pafs.FileInfo]]:
    selector = pafs.FileSelector(folder.path, allow_not_found=True, recursive=recursive)
    start = len(folder.path.rstrip("/")) + 1
    return [(info.path[start:], info) for info in folder.retrying(lambda: folder.fs.get_file_info(selector))]


def _scan(folder: str) -> Iterator[tuple[str, pafs.FileInfo]]:
    """List a local folder without pyarrow, which raises on a name that is not UTF-8."""
    kinds = {stat.S_IFREG: pafs.FileType.File, stat.S_IFDIR: pafs.FileType.Directory}
    top = folder.encode(errors="surrogateescape")  # as bytes, so that names are UTF-8 in any locale, as pyarrow's are
    prefix = os.path.join(top, b"")
    for name in os.listdir(top) if os.path.isdir(top) else ():
        path = prefix + name
        try:
            found = os.stat(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            # A broken symbolic link. If it stands for captions, listing it makes their reader report it.
            text = name.decode(errors="surrogateescape")
            if "." in text and not is_media(text) and os.path.islink(path):
                yield text, pafs.FileInfo(path, pafs.FileType.File, size=1)
            continue
        kind = kinds.get(stat.S_IFMT(found.st_mode), pafs.FileType.Unknown)
        info = pafs.FileInfo(path, kind, size=found.st_size, mtime_ns=found.st_mtime_ns)
        yield name.decode(errors="surrogateescape"), info


def file_signature(file: Location) -> str:
    return signature_of([_version(file)])


def folder_signature(folder: Location, images: Iterable[str], captions: Mapping[str, pafs.FileInfo]) -> str:
    """The signature covers the caption files and the names of the images, but not their content."""
    if folder.is_local:
        return signature_of([*images, *((path, _version(folder / path)) for path in captions)])
    # Fetching an ETag costs one request, as much as reading the caption. But the server sets modification times,
    # so only the newest objects can be rewritten without their time changing. Only those need their ETag.
    times = {path: info.mtime_ns or 0 for path, info in captions.items()}
    recent = max(times.values(), default=0) - _CLOCK_STEP_NS
    with ThreadPoolExecutor(REQUESTS) as pool:
        etags = list(pool.map(_version, [folder / path for path, time in times.items() if time >= recent]))
    return signature_of([*images, *((path, info.size, times[path]) for path, info in captions.items()), *etags])


def _version(file: Location) -> object:
    try:
        if not file.is_local:
            return file.etag() or uuid.uuid4()
        # Some tools preserve mtime, but none can set ctime. Repointing a symbolic link changes the inode.
        status = os.stat(file.path)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
    except OSError:  # the reader will report the error
        return uuid.uuid4()


def signature_of(facts: Iterable[object]) -> str:
    digest = xxhash.xxh3_128()
    for fact in facts:
        digest.update(ascii(fact).encode())
    return digest.hexdigest()
