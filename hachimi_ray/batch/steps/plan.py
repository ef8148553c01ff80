"""The plan step: look up each window's key in the store, to find its place (shard and offset) or that it is missing.

Keys are looked up one bucket at a time, and the results are regrouped by part. Before encoding, this gives the list
of windows to encode. It is repeated afterwards to give the places for the index.
"""

import dataclasses
import functools
import logging
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from rich.filesize import decimal

from hachimi_ray.batch.context import Run
from hachimi_ray.batch.scratch import (
    LENGTHS,
    PART_ROWS,
    PLACES,
    WANTED_KEYS,
    WINDOWS,
    Piece,
    Scratch,
    as_numpy,
    shuffle,
)
from hachimi_ray.batch.steps.append import check_kept_keys
from hachimi_ray.batch.steps.inventory import Inventory, StoredKeys, discard_corrupt, error_ranks, scan_shards
from hachimi_ray.batch.steps.tokenize import Tokens
from hachimi_ray.encoder.identity import EncoderSpec
from hachimi_ray.encoder.ordering import window_order
from hachimi_ray.errors import HachimiError, StoreError
from hachimi_ray.families.family import Layout
from hachimi_ray.location import Location
from hachimi_ray.store.shard import suits_int8, window_bytes
from hachimi_ray.store.tables import hash_texts
from hachimi_ray.store.write.lineage import unlisted_index

logger = logging.getLogger(__name__)

# The share of the work for which windows leave the input's order. In that order, consecutive rows are read together.
_LEAST_GAIN = 0.1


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
    inventory: Inventory
    counts: WindowCounts
    missing: np.ndarray  # the number of windows to encode in each part
    found: list[Piece]  # of PLACES, one per bucket

    @functools.cached_property
    def places(self) -> list[list[Piece]]:
        """The pieces of PLACES, by part. Most dry runs do not need them."""
        return shuffle(self.tokens.mapper, self.inventory.keys.scratch, PLACES, self.found, len(self.tokens.parts))

    @property
    def missing_windows(self) -> Callable[[int, int], Iterator[pa.Table]]:
        """Given a part's number and a size, this yields the keys and ids of its windows to encode, in such blocks."""
        names = [part.name for part in self.tokens.parts]
        return functools.partial(_missing_windows, self.inventory.keys.scratch, self.spec, names, self.places)

    @functools.cached_property
    def mean_rows(self) -> float:
        """Of the windows to encode."""
        layout, parts = self.spec.layout, np.flatnonzero(self.missing).tolist()
        if not layout.trimmed or not parts:
            return layout.rows
        task = functools.partial(_missing_rows, self.inventory.keys.scratch, layout)
        items = [(self.tokens.parts[part].name, self.places[part]) for part in parts]
        return sum(self.tokens.mapper(task, items)) / int(self.missing.sum())

    @property
    def window_bytes(self) -> float:
        """On average."""
        return window_bytes(self.spec.layout, self.storage, self.mean_rows)

    @property
    def bytes_needed(self) -> int:
        return round(int(self.missing.sum()) * self.window_bytes)


def make_plan(run: Run, spec: EncoderSpec, tokens: Tokens) -> RunPlan:
    """Find the windows that the store lacks, and check that the disk has room for them."""
    listed, corrupt = run.previous_with(spec.identity), set[str]()
    if run.options.verify:
        listed, corrupt = discard_corrupt(run, spec.identity, listed)
    if run.appending_to and listed and not listed.tokenizers:
        check_kept_keys(run, listed, tokens)
    inventory = scan_shards(run, spec.identity, listed, tokens, ignore=corrupt)
    _check_unchanged(run, tokens, inventory)
    if inventory.lost and not run.options.verify:
        logger.warning(
            f"{len(inventory.lost)} of the store's shards are missing or cut short, such as {inventory.lost[0]}. "
            "Their windows will be encoded again."
        )
    plan = RunPlan(spec, run.storage, tokens, inventory, *_look_up(run, tokens, inventory))
    if run.base.is_unreadable and not run.options.overwrite:
        _check_repair(run, plan)
    _check_room(
        run.root, plan.bytes_needed, plan.storage == "fp16" and suits_int8(spec.layout), refuse=not run.options.dry_run
    )
    return plan


def update_plan(run: Run, plan: RunPlan) -> RunPlan:
    """After encoding, find the new shards in the same way as those of a crashed run. No window may be missing now."""
    if not plan.missing.any():
        return plan
    inventory = scan_shards(run, plan.spec.identity, plan.inventory.listed, plan.tokens)
    _check_unchanged(run, plan.tokens, inventory)
    _, missing, found = _look_up(run, plan.tokens, inventory)
    if missing.any():
        raise HachimiError(
            f"Shards that this run wrote are not in {run.root}. Check that nothing else removes files there, "
            "and run again."
        )
    return dataclasses.replace(plan, inventory=inventory, missing=missing, found=found)


def _check_unchanged(run: Run, tokens: Tokens, inventory: Inventory) -> None:
    """The rows of an extended version are not looked up, so a shard that they use must not be lost during the run."""
    if tokens.rows.extended and inventory.lost:
        raise HachimiError(
            f"{inventory.lost[0]} was removed or changed during this run. Check that nothing else changes files in "
            f"{run.root}, and run again."
        )


def _check_repair(run: Run, plan: RunPlan) -> None:
    """A manifest that can't be read does not say which options are left out, so compare with what its run stored."""

    def refusal(problem: str) -> StoreError:
        return StoreError(
            f"The manifest of {run.root} is damaged, so its last run's options are unknown, and {problem}. Add any "
            "option or input that is left out. If the change is intended, add --overwrite: the shards will be reused."
        )

    def hashes(prompts: pa.ChunkedArray, windows: pa.ChunkedArray) -> np.ndarray:
        return hash_texts(pc.list_flatten(prompts).combine_chunks()) + windows.to_numpy().astype(np.uint64)

    if not run.previous and not len(plan.inventory.shards):
        raise refusal("the store holds no window of this encoder")
    get, names = run.scratch.get, [part.name for part in plan.tokens.rows.parts if part.rows]
    given = np.sort(np.concatenate([hashes(get(PART_ROWS, n)["prompts"], get(LENGTHS, n)["windows"]) for n in names]))
    for index in unlisted_index(run.root, ["prompts", "places"]):
        held = hashes(index["prompts"], pc.list_value_length(pc.list_flatten(index["places"])))
        if len(lost := np.flatnonzero(given.take(given.searchsorted(held), mode="clip") != held)):
            prompt = pc.list_flatten(index["prompts"])[lost[0]].as_py()
            raise refusal(f"this run would drop or change {prompt[:80]!r}")


def place(keys: pa.ChunkedArray, stored: pa.Table) -> pa.Table:
    """For each key, the shard and offset of its first copy in `stored` (or nulls), and whether it is new in `keys`."""
    places = stored.select(["shard", "offset"]).take(pc.index_in(keys, value_set=stored["key"]))
    first = pc.equal(pc.index_in(keys, value_set=keys), pa.array(np.arange(len(keys), dtype=np.int32)))
    return places.append_column("first", first)


def places_in(scratch: Scratch, pieces: list[Piece]) -> pa.Table:
    """The places of one part's windows, in order."""
    return scratch.gather(PLACES, pieces).sort_by("position")


def _missing_windows(
    scratch: Scratch, spec: EncoderSpec, names: list[str], places: list[list[Piece]], part: int, block: int
) -> Iterator[pa.Table]:
    windows = scratch.get(WINDOWS, names[part]).filter(_is_missing(places_in(scratch, places[part])))
    ids = as_numpy(windows["ids"], np.int32).reshape(len(windows), *spec.layout.ids)
    # Beside T5, whose windows share no rows, CLIP is too small a part of the work.
    if not spec.family.slots[-1].is_causal or (order := window_order(spec.family, ids, _LEAST_GAIN)) is None:
        order = np.arange(len(windows))
    for start in range(0, len(order), block):
        yield windows.take(order[start : start + block])


def _missing_rows(scratch: Scratch, layout: Layout, part: tuple[str, list[Piece]]) -> int:
    """For a trimmed layout, in which a prompt is one window."""
    tokens = scratch.get(LENGTHS, part[0])["tokens"].to_numpy()
    return int(layout.rows_for(tokens[_is_missing(places_in(scratch, part[1]))]).sum())


class _Found(NamedTuple):
    piece: Piece
    missing: np.ndarray  # by part
    windows: int  # without the empty prompt's, as is the next
    distinct: int  # without those that an extended version's rows have


def _look_up(run: Run, tokens: Tokens, inventory: Inventory) -> tuple[WindowCounts, np.ndarray, list[Piece]]:
    """Write the places of all keys. Returns the fields of the plan that depend on them."""
    rows, ranks = tokens.rows, error_ranks(inventory.shards, run.model.precision, run.storage)
    task = functools.partial(_look_up_bucket, inventory.keys, ranks, len(tokens.parts), bool(rows.extended))
    found = tokens.mapper(task, list(enumerate(tokens.wanted)))
    missing = np.sum([each.missing for each in found], axis=0)
    windows = rows.earlier_count("windows") + sum(each.windows for each in found)
    distinct = rows.earlier_count("distinct") + sum(each.distinct for each in found)
    absent = int(missing[:-1].sum())
    return WindowCounts(absent, distinct - absent, windows - distinct), missing, [each.piece for each in found]


def _look_up_bucket(
    stored: StoredKeys, ranks: np.ndarray, parts: int, extended: bool, item: tuple[int, list[Piece]]
) -> _Found:
    bucket, wanted = item[0], stored.scratch.gather(WANTED_KEYS, item[1])
    held = stored.read(bucket, len(stored.unlisted), wanted["key"] if extended else None)
    shards = held["shard"].to_numpy()
    best_first = np.lexsort((shards, ranks[shards]))
    places = place(wanted["key"], held.take(best_first[ranks[shards[best_first]] >= 0]))
    places = places.append_column("position", wanted["position"]).append_column("to", wanted["part"])
    (piece,) = stored.scratch.put(PLACES, bucket, [places])
    part, is_new = wanted["part"].to_numpy(), places["first"]
    if extended:
        is_new = pc.and_not(is_new, pc.is_in(wanted["key"], held["key"].filter(held["used"])))
    of_rows, missing = part < parts - 1, np.bincount(part[_is_missing(places)], minlength=parts).astype(np.int32)
    return _Found(piece, missing, int(of_rows.sum()), int((is_new.to_numpy() & of_rows).sum()))


def _is_missing(places: pa.Table) -> np.ndarray:
    return pc.and_(places["first"], places["shard"].is_null()).to_numpy()


def _check_room(root: Location, needed: int, can_halve: bool, *, refuse: bool) -> None:
    if not root.is_local:
        return
    while not root.exists():
        root = root.parent
    if needed > (free := shutil.disk_usage(root.path).free):
        half = ", pass --storage int8 for half the size" if can_halve else ""
        message = (
            f"This run needs {decimal(needed)}, and the disk of {root} has {decimal(free)} free. "
            f"Make room{half}, or choose another --out."
        )
        if refuse:
            raise StoreError(message)
        logger.warning(message)
