"""Removing what no kept version of a store uses."""

import contextlib
import re
from dataclasses import dataclass

import pyarrow.fs as pafs

from hachimi_ray.errors import DamageError
from hachimi_ray.location import TEMPORARY_NAME, Location
from hachimi_ray.store.lock import writer_lock
from hachimi_ray.store.manifest import Manifest, list_versions, manifest_file, read_manifest
from hachimi_ray.store.scratch import FOLDER as SCRATCH
from hachimi_ray.store.tables import read_table

_NAME = "[0-9a-f]{32}"
_TABLE = re.compile(rf"(index|keys|skipped)/{_NAME}\.parquet")
_TEMPORARY = re.compile(
    rf"(manifests|index|keys|skipped|encoders|shards/{_NAME})/{TEMPORARY_NAME}"
    rf"|{re.escape(SCRATCH)}/.*"
)


@dataclass(frozen=True)
class Garbage:
    path: str  # in the store
    size: int


def collect(root: Location, *, keep: int, delete: bool) -> list[Garbage]:
    """List, and with `delete` remove, the files that the last `keep` versions do not use."""
    read_manifest(root)  # a folder that is no store is refused before a lock is put in it
    with writer_lock(root) as check_lock:
        versions = list_versions(root)
        kept = [read_manifest(root, version) for version in versions[-keep:]]
        files = {_relative(root, info): info for info in root.list(recursive=True)}
        used = {path for manifest in kept for path in (*manifest.table_paths, *_shards(root, manifest, used=True))}
        # A shard that no version lists belongs to an unfinished run, which will want it back.
        listed = {path for manifest in kept for path in _shards(root, manifest)}
        for version in versions[:-keep]:
            with contextlib.suppress(DamageError):  # an interrupted collection took its tables
                listed |= _shards(root, read_manifest(root, version))
        # So does one written since the last commit, though an earlier version may list the same content.
        committed = files[f"manifests/{manifest_file(root, versions[-1]).name}"].mtime_ns
        listed = {path for path in listed & files.keys() if files[path].mtime_ns <= committed}
        # Shards go before the manifests that list them, so that an interrupted collection can be finished.
        garbage = sorted(listed - used)
        garbage += [f"manifests/{manifest_file(root, version).name}" for version in versions[:-keep]]
        garbage += [path for path in files if _TABLE.fullmatch(path) and path not in used]
        garbage += [path for path in files if _TEMPORARY.fullmatch(path)]
        for number, path in enumerate(garbage if delete else []):
            if number % 256 == 0:
                check_lock()
            (root / path).delete()
        return [Garbage(path, files[path].size) for path in garbage]


def _relative(root: Location, info: pafs.FileInfo) -> str:
    return str(info.path).removeprefix(root.path).lstrip("/")


def _shards(root: Location, manifest: Manifest, *, used: bool = False) -> set[str]:
    table = read_table(root, manifest.shards, ["checksum", "used"])
    checksums = (table.filter(table["used"]) if used else table)["checksum"].to_pylist()
    return {f"shards/{manifest.encoder.identity}/{checksum}.safetensors" for checksum in checksums}
