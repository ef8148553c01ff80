"""The plan step: look up each window's key in the store, to find its place (shard and offset) or that it is missing.

Keys are looked up one bucket at a time, and the results are regrouped by part. Before encoding, this gives the list
of windows to encode. It is repeated afterwards to give the places for the index.
"""

import dataclasses
import functools
import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from rich.filesize import decimal

from hachimi_ray.batch.context import Run
from hachimi_ray.batch.scratch import PLACES, WANTED_KEYS, WINDOWS
from hachimi_ray.batch.steps.append import check_kept_keys
from hachimi_ray.batch.steps.catalog import Catalog, StoredKeys, discard_corrupt, scan_shards
from hachimi_ray.batch.steps.tokenize import PartFiles, Tokens
from hachimi_ray.encoder.spec import EncoderSpec
from hachimi_ray.errors import HachimiError, StoreError
from hachimi_ray.location import Location
from hachimi_ray.store.shard import window_bytes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WindowCounts:
    """The windows of the input's rows, as the run found them. The empty prompt is not counted."""

    missing: int
    stored: int
    duplicate: int


@dataclass(frozen=True)
class RunPlan:
    spec: EncoderSpec
    storage: str
    tokens: Tokens
    catalog: Catalog
    counts: WindowCounts
    missing: np.ndarray  # the number of windows to encode in each part

    @property
    def window_bytes(self) -> int:
        return window_bytes(self.spec.layout, self.storage)

    @property
    def bytes_needed(self) -> int:
        return int(self.missing.sum()) * self.window_bytes


def make_plan(run: Run, spec: EncoderSpec, tokens: Tokens) -> RunPlan:
    """Find the windows that the store lacks, and check that the disk has room for them."""
    listed, corrupt = run.previous_with(spec.identity), set[str]()
    if run.options.verify:
        listed, corrupt = discard_corrupt(run, spec.identity, listed)
    if run.appending_to and listed and not listed.tokenizers:
        check_kept_keys(run.root, listed, tokens)
    catalog = scan_shards(run.root, spec.identity, listed, tokens, ignore=corrupt)
    if catalog.lost and not run.options.verify:
        logger.warning(
            f"{len(catalog.lost)} of the store's shards are missing or cut short, such as {catalog.lost[0]}. "
            "Their windows will be encoded again."
        )
    storage = run.options.storage or (run.previous.storage if run.previous else "fp16")
    windows, distinct, missing = _look_up(tokens, catalog, run.model.precision, storage)
    counts = WindowCounts(*(int(each[:-1].sum()) for each in (missing, distinct - missing, windows - distinct)))
    plan = RunPlan(spec, storage, tokens, catalog, counts, missing)
    _check_room(run.root, plan.bytes_needed, storage, refuse=not run.options.dry_run)
    return plan


def update_plan(run: Run, plan: RunPlan) -> RunPlan:
    """After encoding, find the new shards in the same way as those of a crashed run. No window may be missing now."""
    if not plan.missing.any():
        return plan
    catalog = scan_shards(run.root, plan.spec.identity, plan.catalog.listed, plan.tokens)
    _, _, missing = _look_up(plan.tokens, catalog, run.model.precision, plan.storage)
    if missing.any():
        raise HachimiError(
            f"Shards that this run wrote are not in {run.root}. Check that nothing else removes files there, "
            "and run again."
        )
    return dataclasses.replace(plan, catalog=catalog, missing=missing)


def place(keys: pa.ChunkedArray, stored: pa.Table) -> pa.Table:
    """For each key, the shard and offset of its first copy in `stored` (or nulls), and whether it is new in `keys`."""
    places = stored.select(["shard", "offset"]).take(pc.index_in(keys, value_set=stored["key"]))
    first = pc.equal(pc.index_in(keys, value_set=keys), pa.array(np.arange(len(keys), dtype=np.int32)))
    return places.append_column("first", first)


def places_of(files: PartFiles, part: int) -> pa.Table:
    """The places of one part's windows, in order."""
    return pa.concat_tables(files.scratch.gather(PLACES, range(files.buckets), part)).sort_by("position")


def missing_windows(files: PartFiles, part: int, block: int) -> Iterator[pa.Table]:
    """The keys and ids of one part's windows that must be encoded, `block` windows at a time."""
    windows = files.scratch.get(WINDOWS, files.parts[part].name)
    positions = np.flatnonzero(_is_missing(places_of(files, part)))
    for start in range(0, len(positions), block):
        yield windows.take(positions[start : start + block])


def _look_up(tokens: Tokens, catalog: Catalog, precision: str, storage: str) -> np.ndarray:
    """Write the places of all keys. Returns the counts of all, distinct and missing windows, as [3, parts]."""
    task = functools.partial(_look_up_bucket, tokens.files, catalog.keys, catalog.error_ranks(precision, storage))
    return np.sum(tokens.mapper(task, range(tokens.files.buckets)), axis=0)


def _look_up_bucket(files: PartFiles, stored: StoredKeys, error_ranks: np.ndarray, bucket: int) -> np.ndarray:
    held = stored.read(bucket)
    shards = held["shard"].to_numpy()
    best_first = np.lexsort((shards, error_ranks[shards]))
    held = held.take(best_first[error_ranks[shards[best_first]] >= 0])
    pieces = files.scratch.gather(WANTED_KEYS, [part.name for part in files.parts], bucket)
    wanted = pa.concat_tables(pieces)
    places = place(wanted["key"], held).append_column("position", wanted["position"])
    ends = np.cumsum([len(piece) for piece in pieces])
    by_part = [places.slice(end - len(piece), len(piece)) for piece, end in zip(pieces, ends, strict=True)]
    files.scratch.put(PLACES, bucket, by_part)
    return np.array([(len(p), p["first"].to_numpy().sum(), _is_missing(p).sum()) for p in by_part]).T  # [3, parts]


def _is_missing(places: pa.Table) -> np.ndarray:
    return pc.and_(places["first"], places["shard"].is_null()).to_numpy()


def _check_room(root: Location, needed: int, storage: str, *, refuse: bool) -> None:
    if not root.is_local:
        return
    while not root.exists():
        root = root.parent
    if needed > (free := shutil.disk_usage(root.path).free):
        half = ", pass --storage int8 for half the size" if storage == "fp16" else ""
        message = (
            f"This run needs {decimal(needed)}, and the disk of {root} has {decimal(free)} free. "
            f"Make room{half}, or choose another --out."
        )
        if refuse:
            raise StoreError(message)
        logger.warning(message)
