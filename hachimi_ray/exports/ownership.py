"""Decides which of the files in an export's folder belong to this store, and which need --overwrite."""

import contextlib
from typing import NamedTuple

from hachimi_ray.errors import HachimiError
from hachimi_ray.exports.plan import ExportPlan, Output, Stored, in_parallel
from hachimi_ray.exports.stamps import Stamp, path_hash
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import list_versions, read_manifest

Stamps = dict[Location, Stamp]


class Ownership(NamedTuple):
    ours: set[Location]  # exported from this store, possibly with an earlier encoder
    of_other_encoder: set[Location]  # these may be neither replaced nor removed without --overwrite
    of_other_store: set[Location]  # nor may these


def find_ownership(plan: ExportPlan, stored: Stored, stamps: Stamps) -> Ownership:
    planned, identity = {output.file: output for output in plan.outputs}, stored.manifest.encoder.identity
    ours, other_encoder = _legacy_files(plan, stored, {file: s for file, s in stamps.items() if s.is_legacy})
    ids, own_folder = {stored.manifest.store_id, *stored.manifest.former_ids}, f"{stored.root}/exports/"
    for file, stamp in stamps.items():
        # A former id may still be that of the store that this one was copied from, so it counts only in our own folder.
        if stamp.store == stored.manifest.store_id or (stamp.store in ids and str(file).startswith(own_folder)):
            ours.add(file)
        if not stamp.is_legacy and stamp.encoder != identity:
            other_encoder.add(file)
    foreign = stamps.keys() - ours
    if not plan.has_our_values:
        in_the_way = {file for file in foreign if file in planned or plan.exclusive}
        return Ownership(ours, other_encoder & (ours | in_the_way), in_the_way)

    # In a shared cache, another store's file is in the way only if it holds other values.
    # Two stores can have an identical shard, so a legacy file that was recognised by its digest is compared too.
    path = path_hash(stored.root)
    unsure = (foreign | {file for file, s in stamps.items() if s.is_legacy and s.store != path}) - other_encoder
    shared = [output for file, output in planned.items() if file in unsure]
    differing = _with_other_values(plan, stored, [o for o in shared if stamps[o.file].digest != o.digest])
    # A legacy stamp names no encoder, so a store's encoder is judged by the first file that both stores have.
    first = {stamps[output.file].store: output.file for output in reversed(shared) if stamps[output.file].is_legacy}
    other_encoder |= {file for file in foreign if first.get(stamps[file].store) in differing}
    return Ownership(ours, other_encoder, differing)


def _with_other_values(plan: ExportPlan, stored: Stored, outputs: list[Output]) -> set[Location]:
    assert plan.has_our_values
    stored.windows.verify(place for output in outputs for place in output.places)
    verdicts = zip(outputs, in_parallel(plan.has_our_values, outputs), strict=True)
    return {output.file for output, is_same in verdicts if not is_same}


def _legacy_files(plan: ExportPlan, stored: Stored, stamps: Stamps) -> tuple[set[Location], set[Location]]:
    """Among the files with legacy stamps: those of this store, and those that it made with another encoder.

    A legacy stamp holds a hash of the path that the store had at the time. After a rename, that hash is recovered from
    any file that lies inside the store, or whose digest matches one of the store's versions.
    """
    current, own_folder = stored.manifest, f"{stored.root}/exports/"
    inside = {file for file in stamps if str(file).startswith(own_folder)}
    if not stamps or current.former_ids:  # legacy stamps date from before the store changed its id
        return inside, set()
    identity, hashes = current.encoder.identity, {path_hash(stored.root)}
    all_known = all(stamp.store in hashes for stamp in stamps.values())
    # Every SimpleTuner export has a file for the empty caption, so that file says nothing about its store.
    encoders = {output.digest: identity for output in plan.outputs if not output.trainer_rewrites}
    for version in list_versions(stored.root):
        for max_tokens in (None, 75, 150, 225):
            with contextlib.suppress(HachimiError):  # the version is damaged, or allows no export of this length
                earlier = read_manifest(stored.root, version).encoder.identity
                if not all_known or earlier != identity:
                    encoders.update(dict.fromkeys(plan.digests(Stored(stored.root, version), max_tokens), earlier))
    hashes |= {stamp.store for file, stamp in stamps.items() if stamp.digest in encoders or file in inside}
    ours = {file for file, stamp in stamps.items() if stamp.store in hashes}
    return ours, {file for file in ours if encoders.get(stamps[file].digest, identity) != identity}
