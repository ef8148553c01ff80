"""Finding damaged files, either quickly from their names and sizes or thoroughly from their checksums."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.errors import DamageError, StoreError
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import Manifest, manifest_file
from hachimi_ray.store.shard import ShardHeader, file_checksum, list_shards, read_header, read_rows, shard_file
from hachimi_ray.store.tables import KEY, read_table
from hachimi_ray.text.clip_tokenizer import ROWS
from hachimi_ray.text.windows import window_keys

MISMATCH = "does not match its checksum"
_MISPLACED = "does not point to the empty prompt's window"
_CLIP_START = 49406


@dataclass(frozen=True)
class Damage:
    path: str
    problem: str  # completes a sentence that starts with the path


def size_problem(expected: int, found: int | None) -> str | None:
    if found is None:
        return "is missing"
    return None if found == expected else f"has {found:,} bytes, not {expected:,}"


def checksum_problem(file: Location) -> str | None:
    """What is wrong with a file that is named by its checksum, or None if it is intact."""
    try:
        return None if file.name.startswith(file_checksum(file)) else MISMATCH
    except FileNotFoundError:
        return "is missing"


def find_damage(root: Location, manifest: Manifest, *, checksums: bool) -> list[Damage]:
    """The shards that are missing or of the wrong size; with `checksums`, also every file that has changed."""
    identity, damage, whole = manifest.encoder.identity, [], [root / path for path in manifest.table_paths]
    if problem := checksum_problem(root / manifest.shards.path):
        return [Damage(str(root / manifest.shards.path), problem)]
    if problem := manifest_problem(root, manifest):
        damage.append(Damage(str(manifest_file(root, manifest.version)), problem))
    sizes = list_shards(root, identity)
    for shard in read_table(root, manifest.shards, ["checksum", "size", "used"]).to_pylist():
        file, size = shard_file(root, identity, shard["checksum"]), sizes.get(shard["checksum"])
        if size is None and not shard["used"]:
            continue  # removed by `gc`
        if problem := size_problem(shard["size"], size):
            damage.append(Damage(str(file), problem))
        else:
            whole.append(file)
    if checksums:
        with ThreadPoolExecutor(8) as pool:
            problems = zip(whole, pool.map(checksum_problem, whole), strict=True)
            damage += [Damage(str(file), problem) for file, problem in problems if problem]
    return damage


def manifest_problem(root: Location, manifest: Manifest) -> str | None:
    """Format 1 has no checksum, so check such a manifest against the files that it points to.

    Returns a phrase to follow its path. Damage to other files is not reported.
    """
    if manifest.format_version > 1:
        return None
    try:
        shards = read_table(root, manifest.shards, ["shard", "checksum", "used"]).to_pylist()
        used = {shard["shard"]: shard["checksum"] for shard in shards if shard["used"]}
        if manifest.empty["shard"] not in used:
            return _MISPLACED
        file = shard_file(root, manifest.encoder.identity, used[manifest.empty["shard"]])
        problem = _disagreement(root, manifest, *file.use(_header_and_keys), list(used))
        return problem if problem and file.name.startswith(file_checksum(file)) else None
    except (DamageError, StoreError, OSError, ValueError, KeyError, IndexError, TypeError):
        return None


def _header_and_keys(file: pa.NativeFile) -> tuple[ShardHeader, np.ndarray]:
    header = read_header(file.read_at)
    return header, read_rows(file.read_at, header, "keys", 0, header.windows)


def _disagreement(
    root: Location, manifest: Manifest, header: ShardHeader, keys: np.ndarray, used: list[int]
) -> str | None:
    text = "text_embeds" if header.storage == "fp16" else "text_embeds_int8"
    widths = [header.tensors[name].shape[-1] for name in (text, "pooled_text_embeds")]
    if widths != [sum(manifest.encoder.widths), manifest.encoder.pooled_width]:
        return "gives widths that differ from those of the shards"
    if not 0 <= manifest.empty["offset"] < len(keys):
        return _MISPLACED
    key = keys[manifest.empty["offset"]]
    candidates: list[bytes] = []
    for some in _empty_keys(len(manifest.encoder.widths)):
        if (some == key).all(axis=1).any():
            return None
        candidates += map(bytes, some)
    # Either the position is wrong or the tokenizer is unusual. Only reading the tables can show which.
    for table in manifest.keys:
        stored = read_table(root, table)
        found = stored.filter(pc.is_in(stored["key"], pa.array(candidates, KEY)))
        if set(found["shard"].to_pylist()) & set(used):
            return _MISPLACED
    return _MISPLACED if _holds_text(root, manifest) else None


def _empty_keys(towers: int) -> Iterator[np.ndarray]:
    """The keys that the empty window has under any tokenizer of CLIP's kind, SDXL's first.

    Format 1 does not record its tokenizer. But the end token follows the start token, and the padding is
    the end token or "!", which is 0.
    """
    for starts in [np.array([_CLIP_START]), *np.arange(1 << 16).reshape(-1, 1024)]:
        for pads_with_end in itertools.product((1, 0), repeat=towers):
            ids = np.empty((len(starts), towers, ROWS), np.int32)
            ids[:] = np.outer(starts + 1, pads_with_end)[:, :, None]
            ids[:, :, 0], ids[:, :, 1] = starts[:, None], starts[:, None] + 1
            yield window_keys(ids)


def _holds_text(root: Location, manifest: Manifest) -> bool:
    """Whether a non-empty prompt points to the window that the manifest gives for the empty prompt."""
    for table in manifest.index:
        index = read_table(root, table, ["tokens", "places"])
        with_text = pc.list_flatten(index["places"]).filter(pc.greater(pc.list_flatten(index["tokens"]), 0))
        shards, offsets = (column.to_numpy() for column in pc.list_flatten(with_text).flatten())
        if ((shards == manifest.empty["shard"]) & (offsets == manifest.empty["offset"])).any():
            return True
    return False
