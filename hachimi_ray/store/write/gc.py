"""Garbage collection: removing the files that the kept versions of a store do not use."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow.fs as pafs

from hachimi_ray.errors import DamageError
from hachimi_ray.location import TEMPORARY_NAME, Location
from hachimi_ray.store.manifest import Manifest, list_versions, manifest_file, read_manifest
from hachimi_ray.store.tables import read_table
from hachimi_ray.store.unfinished import SCRATCH, read_unfinished
from hachimi_ray.store.write.lock import writer_lock

_NAME = "[0-9a-f]{32}"
_TABLE = re.compile(rf"(index|keys|skipped)/{_NAME}\.parquet")
_TEMPORARY = re.compile(
    rf"(manifests|index|keys|skipped|encoders|shards|shards/{_NAME})/{TEMPORARY_NAME}"
    rf"|{re.escape(SCRATCH)}/.*"
)


@dataclass(frozen=True)
class Garbage:
    path: str  # in the store
    size: int


def collect(root: Location, *, keep: int, delete: bool) -> list[Garbage]:
    """List, and with `delete` remove, the files that the last `keep` versions do not use."""
    read_manifest(root, writing=True)  # check that this is a store before creating a lock in it
    with writer_lock(root) as check_lock:
        versions = list_versions(root)
        files = {_relative(root, info): info for info in root.list(recursive=True)}
        used, listed, identities = set[str](), set[str](), set[str]()
        for newer, version in enumerate(reversed(versions[-keep:])):
            try:
                manifest = read_manifest(root, version, writing=True)
                used |= {*manifest.table_paths, *_shards(root, manifest, used=True)}
                listed |= _shards(root, manifest)
                identities.add(manifest.encoder.identity)
            except DamageError:
                if not newer:
                    raise
                command = shlex.join(["hachimi", "gc", "--keep", str(newer), str(root), *["--yes"] * delete])
                raise DamageError(
                    f"Version {version} of {root} is damaged, so the files that it uses are unknown, and only the "
                    f"current version can be rebuilt. Run `{command}` to remove that version and all earlier ones."
                ) from None
        for version in versions[:-keep]:
            listed |= _once_listed(root, version, files, identities)
        # A shard that no version lists belongs to an unfinished run, which will reuse it when it resumes.
        # So does a listed shard that such a run wrote again after it had been lost or removed.
        listed &= files.keys()
        if run := read_unfinished(root, versions[-1]):
            listed -= {_shard_path(run.identity, checksum) for checksum in run.written(root)}
        # Shards are removed before the manifests that list them, so that an interrupted collection can be finished.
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
    return {_shard_path(manifest.encoder.identity, checksum) for checksum in checksums}


def _shard_path(identity: str, checksum: str) -> str:
    return f"shards/{identity}/{checksum}.safetensors"


def _once_listed(root: Location, version: int, files: Iterable[str], kept_identities: set[str]) -> set[str]:
    """The shards of a version that is being removed. If it is damaged or partly removed, some may be missed."""
    try:
        manifest = read_manifest(root, version)
    except DamageError:
        return set()
    try:
        return _shards(root, manifest)
    except DamageError:
        if manifest.encoder.identity in kept_identities:  # a kept version lists them too
            return set()
        return set(filter(re.compile(_shard_path(manifest.encoder.identity, _NAME)).fullmatch, files))
