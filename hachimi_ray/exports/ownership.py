"""Decides which of the files in an export's folder belong to this store, and which need --overwrite."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from hachimi_ray.errors import HachimiError
from hachimi_ray.exports.disk_dict import DiskDict
from hachimi_ray.exports.existing import Existing
from hachimi_ray.exports.plan import ExportPlan
from hachimi_ray.exports.stamps import Stamp, path_hash
from hachimi_ray.exports.stored import Output, Stored
from hachimi_ray.exports.workers import Workers
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import list_versions, read_manifest

Conflict = Literal["encoder", "store"]


class Verdict(NamedTuple):
    file: Location
    stamp: Stamp | None
    output: Output | None  # the one that is planned in its place
    is_ours: bool  # exported from this store, possibly with an earlier encoder
    conflict: Conflict | None  # it is another's, and may be neither replaced nor removed without --overwrite


class _Origin(NamedTuple):
    is_ours: bool
    has_other_encoder: bool


_FindOrigin = Callable[[Location, Stamp], _Origin]


def judge(plan: ExportPlan, stored: Stored, existing: DiskDict[Existing], workers: Workers) -> Iterator[Verdict]:
    """Yields a verdict on each existing file."""
    origin = _origin_finder(plan, stored, existing)
    differing, other_encoders = _compare_shared(plan, stored, existing, origin, workers)
    for file, _, stamp in existing.values():
        output = plan.outputs.get(file)
        if stamp is None:
            yield Verdict(file, None, output, False, None)
            continue
        is_ours, has_other_encoder = origin(file, stamp)
        if plan.has_our_values:  # in a shared cache, another store's file is in the way only if it holds other values
            has_other_encoder = has_other_encoder or (not is_ours and stamp.store in other_encoders)
            in_the_way = file in differing
        else:
            in_the_way = not is_ours and bool(output or plan.loaded_as)
            has_other_encoder = has_other_encoder and (is_ours or in_the_way)
        yield Verdict(file, stamp, output, is_ours, "encoder" if has_other_encoder else "store" if in_the_way else None)


def _origin_finder(plan: ExportPlan, stored: Stored, existing: DiskDict[Existing]) -> _FindOrigin:
    manifest, own_folder = stored.manifest, f"{stored.root}/exports/"
    identity, legacy = manifest.encoder.identity, functools.cache(lambda: _legacy_names(plan, stored, existing))

    def origin(file: Location, stamp: Stamp) -> _Origin:
        is_inside = str(file).startswith(own_folder)
        if stamp.is_legacy:
            hashes, encoders = legacy()
            is_ours = is_inside or stamp.store in hashes
            return _Origin(is_ours, is_ours and encoders.get(stamp.digest) not in (None, identity))
        # A former id may still be that of the store that this one was copied from, so it counts only in our own folder.
        is_ours = stamp.store == manifest.store_id or (is_inside and stamp.store in manifest.former_ids)
        return _Origin(is_ours, stamp.encoder != identity)

    return origin


def _compare_shared(
    plan: ExportPlan, stored: Stored, existing: DiskDict[Existing], origin: _FindOrigin, workers: Workers
) -> tuple[DiskDict[bool], set[str]]:
    """In a shared cache: the planned files that hold other values, and the legacy stores of another encoder."""
    unsure, differing, path = DiskDict[Output](), DiskDict[bool](), path_hash(stored.root)
    if not plan.has_our_values:
        return differing, set()
    first: dict[str, Location] = {}
    for output in plan.outputs.values():
        if not (found := existing.get(output.file)) or not (stamp := found.stamp):
            continue
        is_ours, has_other_encoder = origin(output.file, stamp)
        # Two stores can have an identical shard, so a legacy file that was recognised by its digest is compared too.
        if not has_other_encoder and (not is_ours or (stamp.is_legacy and stamp.store != path)):
            if stamp.is_legacy:
                first.setdefault(stamp.store, output.file)
            if stamp.digest != output.digest:
                unsure[output.file] = output
    stored.verify({shard for output in unsure.values() for shard in output.shards}, workers)
    compare = functools.partial(plan.has_our_values, stored)
    for output, is_same in workers(compare, unsure.values(), size=lambda output: output.size, folders=plan.folders):
        if not is_same:
            differing[output.file] = True
    # A legacy stamp names no encoder, so a store's encoder is judged by the first file that both stores have.
    return differing, {store for store, file in first.items() if file in differing}


def _legacy_names(plan: ExportPlan, stored: Stored, existing: DiskDict[Existing]) -> tuple[set[str], DiskDict[str]]:
    """The hashes by which legacy stamps name this store, and the encoder of each digest that it may have exported.

    A legacy stamp holds a hash of the path that the store had at the time. After a rename, that hash is recovered from
    any file that lies inside the store, or whose digest matches one of the store's versions.
    """
    encoders, own_folder = DiskDict[str](), f"{stored.root}/exports/"
    if stored.manifest.former_ids:  # legacy stamps date from before the store changed its id
        return set(), encoders

    def stamps() -> Iterator[tuple[Location, Stamp]]:
        return ((file, stamp) for file, _, stamp in existing.values() if stamp and stamp.is_legacy)

    identity, path = stored.manifest.encoder.identity, path_hash(stored.root)
    all_known = all(stamp.store == path for _, stamp in stamps())
    for output in plan.outputs.values():
        # Every SimpleTuner export has a file for the empty caption, so that file says nothing about its store.
        if not output.trainer_rewrites:
            encoders[output.digest] = identity
    for version in list_versions(stored.root):
        for max_tokens in (None, 75, 150, 225):
            with contextlib.suppress(HachimiError):  # the version is damaged, or allows no export of this length
                earlier = read_manifest(stored.root, version).encoder.identity
                if not all_known or earlier != identity:
                    for digest in plan.digests(Stored(stored.root, version), max_tokens):
                        encoders[digest] = earlier
    named = (stamp.store for file, stamp in stamps() if stamp.digest in encoders or str(file).startswith(own_folder))
    return {path, *named}, encoders
