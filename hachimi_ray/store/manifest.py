"""Manifests: each is one complete state of a store, and the highest number is current."""

import dataclasses
import json
import re
import uuid
from dataclasses import dataclass, field
from typing import Any

import xxhash

from hachimi_ray.errors import DamageError, StoreError
from hachimi_ray.location import Location

MANIFEST_FORMAT = 2


@dataclass(frozen=True)
class EncoderRecord:
    """The encoder that wrote a store."""

    identity: str
    parts: dict[str, Any]  # what the identity is a hash of
    model: str
    widths: list[int]  # of each tower's hidden state
    pooled_width: int
    random_weights: bool
    backend: str
    method: str | None = None
    calibration: str | None = None  # a path in the store
    fidelity: dict[str, Any] | None = None


@dataclass(frozen=True)
class SourceRecord:
    """One input. The index's `source` column counts these from 0."""

    name: str
    kind: str
    rows: int
    digest: str  # of the rows read
    stamp: str  # of sizes and times: equal stamps spare `--append` from reading it again
    options: dict[str, Any]  # the InputOptions that it was read with


@dataclass(frozen=True)
class TableFile:
    path: str  # in the store
    rows: int


@dataclass(frozen=True)
class Manifest:
    version: int
    created: str
    encoder: EncoderRecord
    max_windows: int
    storage: str  # of new shards, and the most lossy that the index points to
    sources: list[SourceRecord]
    counts: dict[str, int]  # rows, windows, distinct, truncated, skipped, bytes
    empty: dict[str, int]  # the shard and offset of the empty prompt's window
    index: list[TableFile]  # in row order
    keys: list[TableFile]  # a power of two of them, split by the keys' leading bits
    shards: TableFile
    skipped: list[TableFile] = field(default_factory=list)
    run: dict[str, Any] = field(default_factory=dict)  # encoded, reused, duplicate, seconds, steady_rate, hardware
    store_id: str = field(default_factory=lambda: uuid.uuid4().hex)  # the same in later versions, and in copies
    image_ids: bool = False  # a row without an id takes its image's path; never in a store begun in format 1

    @property
    def table_paths(self) -> list[str]:
        paths = [table.path for table in (*self.index, *self.keys, self.shards, *self.skipped)]
        return paths + ([self.encoder.calibration] if self.encoder.calibration else [])


def manifest_file(root: Location, version: int) -> Location:
    return root / "manifests" / f"{version:06d}.json"


def list_versions(root: Location) -> list[int]:
    names = (info.base_name for info in (root / "manifests").list())
    return sorted(int(name[:-5]) for name in names if re.fullmatch(r"[0-9]{6,}\.json", name))


def read_manifest(root: Location, version: int | None = None) -> Manifest:
    """The current manifest, or the one numbered `version`."""
    try:
        versions = list_versions(root)
    except OSError as error:
        raise StoreError(f"Can't read a store at {root}: {error}.") from None
    if not versions:
        unfinished = (root / "shards").exists()
        fix = "Its first run has not finished: run it again." if unfinished else "Name the --out of `hachimi extract`."
        raise StoreError(f"There is no store at {root}. {fix}")
    if version is not None and version not in versions:
        raise StoreError(f"{root} has no version {version}. It has: {', '.join(map(str, versions))}.")
    file = manifest_file(root, version or versions[-1])
    try:
        data = json.loads(file.read())
        format_version = data.pop("format_version")
        if format_version > MANIFEST_FORMAT:
            raise StoreError(
                f"{root} was written in a later store format than this release reads. Upgrade hachimi-ray."
            )
        if format_version == 1:
            # Format 1 has no id. No two runs share these facts, and the next commit carries the result on.
            facts = [data["created"], data["encoder"]["identity"], data.get("run")]
            data["store_id"] = xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())
        data["encoder"] = EncoderRecord(**data["encoder"])
        data["sources"] = [SourceRecord(**source) for source in data["sources"]]
        data["shards"] = TableFile(**data["shards"])
        for name in ("index", "keys", "skipped"):
            data[name] = [TableFile(**table) for table in data[name]]
        return Manifest(**data)
    except StoreError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamageError(
            f"{file} is not a valid manifest ({error!r}). Move it away and run `hachimi extract` again: "
            "the shards will be reused."
        ) from None


def write_manifest(root: Location, manifest: Manifest) -> None:
    file = manifest_file(root, manifest.version)
    if file.exists():
        raise StoreError(f"Another run committed {file} first. Run again: this run's shards will be reused.")
    data = {"format_version": MANIFEST_FORMAT, **dataclasses.asdict(manifest)}
    file.publish(json.dumps(data, indent=1).encode())
