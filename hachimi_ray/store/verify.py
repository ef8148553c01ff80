"""Finding damaged files, either quickly from their names and sizes or thoroughly from their checksums."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from hachimi_ray.location import Location
from hachimi_ray.store.format1 import manifest_problem
from hachimi_ray.store.manifest import Manifest, manifest_file
from hachimi_ray.store.shard import file_checksum, list_shards, shard_file
from hachimi_ray.store.tables import read_table

MISMATCH = "does not match its checksum"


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
