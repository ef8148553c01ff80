"""Manifests. Each describes one complete version of a store, and the highest number is the current version."""

import contextlib
import dataclasses
import json
import re
import uuid
from dataclasses import dataclass, field
from typing import Any, TypeVar

from hachimi_ray.errors import DamageError, StoreError
from hachimi_ray.families.family import TOKEN_IDS, Layout
from hachimi_ray.families.registry import read_family_record
from hachimi_ray.hashing import digest
from hachimi_ray.location import Location
from hachimi_ray.prompts.image_paths import image_path
from hachimi_ray.store.shard import STORAGES, is_packed
from hachimi_ray.store.unfinished import describe_unfinished

T = TypeVar("T")

MANIFEST_FORMAT = 2
# The additions to format 2 that this release understands.
FEATURES: frozenset[str] = frozenset(
    {"dialect", "family", "headers", "kept", "weights", "kept_padding", "masks", "packed", "token_ids"}
)
IN_MEMORY = ("list", "dataset")  # the kinds of source that can't be read again
REPAIR = "Run `hachimi extract --verify` on all of the store's inputs"
WITHOUT_APPEND = "without --append, naming all inputs: only what the store lacks is encoded"
NO_REPAIR = "It belongs to an earlier version, which can't be rebuilt: use the current one, or restore the file."


@dataclass(frozen=True)
class EncoderRecord:
    """The encoder that wrote a store."""

    identity: str
    parts: dict[str, Any]  # the values that are hashed to give the identity
    model: str
    widths: list[int]  # of each encoder's hidden state
    pooled_width: int  # 0 if there is no pooled vector
    random_weights: bool
    backend: str
    method: str | None = None
    calibration: str | None = None  # a path in the store
    fidelity: dict[str, Any] | None = None
    family: dict[str, Any] | None = None  # its name and shapes; None for SDXL and its refiner

    @property
    def family_name(self) -> str:
        return read_family_record(self.family, self.widths, self.pooled_width)[0]

    @property
    def layout(self) -> Layout:
        return read_family_record(self.family, self.widths, self.pooled_width)[1]

    def as_json(self) -> dict[str, Any]:
        """Without an empty `family`, so that SDXL's records stay as earlier releases wrote and read them."""
        return {name: value for name, value in dataclasses.asdict(self).items() if value or name != "family"}


@dataclass(frozen=True)
class SourceRecord:
    """One input of the store. The index's `source` column is a position in the manifest's list of these."""

    name: str
    kind: str
    rows: int
    digest: str  # of the rows read
    stamp: str  # the input's signature: if it is unchanged, `--append` need not read the input again
    options: dict[str, Any]  # the InputOptions that it was read with
    has_settings: bool = False  # its URI had credentials or connection settings, which `name` leaves out
    subsets: list[dict[str, Any]] = field(default_factory=list)  # the settings of each, in kohya's dataset config

    def image_path(self, id: str) -> str | None:
        """The path or URI of the image that one of this source's rows belongs to, or None if its id names none."""
        return image_path(self.kind, self.name, id, self.options.get("base_dir"))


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
    storage: str  # the storage type of new shards; the index points to none that is less precise
    sources: list[SourceRecord]
    counts: dict[str, int]  # rows, windows, distinct, truncated, skipped, bytes
    empty: dict[str, int]  # the shard and offset of the empty prompt's window
    index: list[TableFile]  # in row order
    keys: list[TableFile]  # split by the keys' leading bits, so their number is a power of two
    shards: TableFile
    recent_keys: list[TableFile] = field(default_factory=list)  # what appends have added since `keys` was written
    skipped: list[TableFile] = field(default_factory=list)
    run: dict[str, Any] = field(default_factory=dict)  # encoded, reused, duplicate, seconds, steady_rate, hardware
    store_id: str = field(default_factory=lambda: uuid.uuid4().hex)  # kept by copies; see write/lineage.py
    former_ids: list[str] = field(default_factory=list)  # the ids that it had before its data was replaced
    image_ids: bool = False  # a row without an id takes its image's path; never in a store begun in format 1
    tokenizers: str | None = None  # their fingerprint, which format 1 lacks
    dialect: str = "plain"
    loaded: dict[str, Any] | None = None  # with weights: the `loras` and `embeddings` that prompts may name
    reader_features: list[str] = field(default_factory=list)  # additions that a reader must understand
    writer_features: list[str] = field(default_factory=list)  # additions that only a run or `gc` must understand
    format_version: int = MANIFEST_FORMAT
    kept_schema: str | None = None  # the types of the columns that --keep-column added; see kept.py
    recipe: dict[str, Any] | None = None  # the inputs and options of the run; see record.py

    @property
    def has_weights(self) -> bool:
        """Whether the index has the `weights` column."""
        return "weights" in self.reader_features

    @property
    def table_paths(self) -> list[str]:
        paths = [table.path for table in (*self.index, *self.keys, *self.recent_keys, self.shards, *self.skipped)]
        return paths + ([self.encoder.calibration] if self.encoder.calibration else [])


def manifest_file(root: Location, version: int) -> Location:
    return root / "manifests" / f"{version:06d}.json"


def list_versions(root: Location) -> list[int]:
    names = (info.base_name for info in (root / "manifests").list())
    return sorted(int(name[:-5]) for name in names if re.fullmatch(r"[0-9]{6,}\.json", name))


def read_manifest(root: Location, version: int | None = None, *, writing: bool = False) -> Manifest:
    """The current manifest, or the one numbered `version`. Pass `writing` if the store is to be changed."""
    try:
        versions = list_versions(root)
    except OSError as error:
        raise StoreError(f"Can't read a store at {root}: {error}.") from None
    if not versions:
        if unfinished := describe_unfinished(root):
            raise StoreError(f"The first run into {root} has not finished. {unfinished}")
        raise StoreError(f"There is no store at {root}. Give the folder that was the --out of `hachimi extract`.")
    if version is not None and version not in versions:
        raise StoreError(f"{root} has no version {version}. It has: {', '.join(map(str, versions))}.")
    version = version or versions[-1]
    try:
        data = json.loads(manifest_file(root, version).read())
        if data["format_version"] > MANIFEST_FORMAT:
            # Every format after the first has a checksum, and it covers the format version.
            is_format_1 = "checksum" not in data and "index" in data
            if is_format_1 or data.pop("checksum", None) == digest(data | {"format_version": MANIFEST_FORMAT}):
                raise damaged_manifest(root, version, "has a damaged format version")
            raise StoreError(
                f"{root} was written in a later store format than this release reads. Upgrade hachimi-ray."
            )
        if data["format_version"] == 1 and "store_id" not in data:
            data["store_id"] = _derived_id(data)
        elif data.pop("checksum") != digest(data):
            raise damaged_manifest(root, version, "does not match its checksum")
        needed = {*data.get("reader_features", ()), *(data.get("writer_features", ()) if writing else ())}
        if unknown := sorted(needed - FEATURES):
            raise StoreError(f"{root} uses {', '.join(unknown)}, which this release lacks. Upgrade hachimi-ray.")
        manifest = _parse(data | {"version": version})  # the file name decides the version
        if manifest.format_version == 1 and (problem := _contradiction(manifest)):
            raise damaged_manifest(root, version, problem)
        return manifest
    except StoreError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged_manifest(root, version, f"is not a valid manifest ({type(error).__name__}: {error})") from None


def damaged_manifest(root: Location, version: int, problem: str) -> DamageError:
    repair = f"{REPAIR}, with the same options and without --append, to rebuild it: the shards will be reused."
    advice = repair if version == list_versions(root)[-1] else NO_REPAIR
    return DamageError(f"{manifest_file(root, version)} {problem}. {advice}")


def _parse(data: dict[str, Any]) -> Manifest:
    data["encoder"] = _record(EncoderRecord, data["encoder"])
    data["sources"] = [_record(SourceRecord, source) for source in data["sources"]]
    data["shards"] = _record(TableFile, data["shards"])
    for name in ("index", "keys", "skipped"):
        data[name] = [_record(TableFile, table) for table in data[name]]
    data["recent_keys"] = [_record(TableFile, table) for table in data.get("recent_keys", ())]
    return _record(Manifest, data)


def _record(kind: type[T], data: dict[str, Any]) -> T:
    """Unknown fields are ignored. A later release lists a field as a feature if ignoring it is unsafe."""
    return kind(**{name: value for name, value in data.items() if name in kind.__dataclass_fields__})  # type: ignore[attr-defined]


def _derived_id(data: dict[str, Any]) -> str:
    """Format 1 has no store id, so derive one from values that no two runs share. The next commit stores it."""
    return digest([data["created"], data["encoder"]["identity"], data.get("run")])


def salvage(root: Location, version: int) -> tuple[str | None, bool]:
    """Recover `store_id` and `image_ids` from a damaged manifest, so that exports and row ids survive a repair."""
    content, store_id = manifest_file(root, version).read(), None
    if found := re.search(rb'"store_id": "([0-9a-f]{32})"', content):
        store_id = found[1].decode()
    else:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            store_id = _derived_id(json.loads(content))
    return store_id, not re.search(rb'"format_version": [0-9]+,\s*"version"|"image_ids": false', content)


def _contradiction(manifest: Manifest) -> str | None:
    """Format 1 has no checksum, so compare the values that it records twice. `verify.py` checks the others."""
    rows = (sum(table.rows for table in manifest.index), sum(source.rows for source in manifest.sources))
    if set(rows) != {manifest.counts["rows"]}:
        return "has row counts that disagree"
    if digest(manifest.encoder.parts) != manifest.encoder.identity:
        return "describes an encoder that does not match its identity"
    if manifest.storage not in STORAGES:
        return "names an unknown storage type"
    if any(type(manifest.empty[name]) is not int for name in ("shard", "offset")):
        return "gives no position for the empty prompt"
    return None


def write_manifest(root: Location, manifest: Manifest) -> None:
    file = manifest_file(root, manifest.version)
    if file.exists():
        raise StoreError(f"Another run committed {file} first. Run again: this run's shards will be reused.")
    # The fields that `salvage` needs come first, so that a truncated file still has them.
    data = dict.fromkeys(("format_version", "store_id", "image_ids")) | dataclasses.asdict(manifest)
    data["encoder"] = manifest.encoder.as_json()
    layout = manifest.encoder.layout
    to_read: dict[str, object] = {
        "family": manifest.encoder.family,  # a reader that ignored it would take the store for SDXL's
        "kept_padding": layout.kept_padding,
        "packed": is_packed(layout) and not layout.trimmed,
        "token_ids": TOKEN_IDS in layout.outputs,
        "masks": "padding" in manifest.encoder.parts,  # an export that ignored it would give them to kohya as unmasked
    }
    to_write: dict[str, object] = {"kept": manifest.kept_schema}  # an --append that ignored it would drop those columns
    for name, features in (("reader_features", to_read), ("writer_features", to_write)):
        data[name] = sorted({*getattr(manifest, name), *filter(features.get, features)})
    data = json.loads(json.dumps(data | {"format_version": MANIFEST_FORMAT}))  # hash it as a reader will see it
    file.publish(json.dumps(data | {"checksum": digest(data)}, indent=1).encode())
