"""Planning: give every window its place in the store, or none.

Before encoding that yields the work, and after it the index. Parts are tokenized, their keys are
placed a bucket at a time, and the places are regrouped by part.
"""

import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.batch.scratch import Scratch
from hachimi_ray.batch.steps.buckets import fixed_width, split
from hachimi_ray.batch.steps.catalog import StoredKeys
from hachimi_ray.batch.steps.read import Part, put_part
from hachimi_ray.cluster.tasks import Mapper
from hachimi_ray.prompts.sizes import runs
from hachimi_ray.store.tables import INDEX
from hachimi_ray.text.syntax import weighting_notice
from hachimi_ray.text.windows import Windower, window_keys

logger = logging.getLogger(__name__)

_PROMPTS_A_CALL = 8192


def place(keys: pa.ChunkedArray, stored: pa.Table) -> pa.Table:
    """For each key: the shard and offset of its first copy in `stored`, or nulls; and whether it is new to `keys`."""
    places = stored.select(["shard", "offset"]).take(pc.index_in(keys, value_set=stored["key"]))
    first = pc.equal(pc.index_in(keys, value_set=keys), pa.array(np.arange(len(keys), dtype=np.int32)))
    return places.append_column("first", first)


@dataclass(frozen=True)
class Tally:
    """Windows by part. The last part is the empty prompt."""

    windows: np.ndarray
    distinct: np.ndarray
    missing: np.ndarray


@dataclass(frozen=True)
class Plan:
    scratch: Scratch
    parts: list[Part]  # the rows', and last the empty prompt's
    buckets: int
    truncated: int  # rows

    def place(self, stored: StoredKeys, losses: np.ndarray, run: Mapper) -> Tally:
        counts = run(functools.partial(self._place_bucket, stored, losses), range(self.buckets))
        return Tally(*np.sum(counts, axis=0))

    def _place_bucket(self, stored: StoredKeys, losses: np.ndarray, bucket: int) -> np.ndarray:
        held = stored.read(bucket)
        shards = held["shard"].to_numpy()
        best_first = np.lexsort((shards, losses[shards]))
        held = held.take(best_first[losses[shards[best_first]] >= 0])
        pieces = self.scratch.gather([f"keys-{part.name}" for part in self.parts], bucket)
        wanted = pa.concat_tables(pieces)
        places = place(wanted["key"], held).append_column("position", wanted["position"])
        ends = np.cumsum([len(piece) for piece in pieces])
        by_part = [places.slice(end - len(piece), len(piece)) for piece, end in zip(pieces, ends, strict=True)]
        self.scratch.put(f"places-{bucket}", by_part)
        return np.array([(len(p), p["first"].to_numpy().sum(), _is_work(p).sum()) for p in by_part]).T  # [3, parts]

    def places(self, number: int) -> pa.Table:
        """Those of one part's windows, in order."""
        pieces = self.scratch.gather([f"places-{bucket}" for bucket in range(self.buckets)], number)
        return pa.concat_tables(pieces).sort_by("position")

    def work(self, number: int, block: int) -> Iterator[pa.Table]:
        """The keys and ids of one part's windows that are yet to be encoded, `block` at a time."""
        windows = self.scratch.get(f"windows-{self.parts[number].name}")
        positions = np.flatnonzero(_is_work(self.places(number)))
        for start in range(0, len(positions), block):
            yield windows.take(positions[start : start + block])


def _is_work(places: pa.Table) -> np.ndarray:
    return pc.and_(places["first"], places["shard"].is_null()).to_numpy()


def make_plan(scratch: Scratch, parts: list[Part], windower: Windower, buckets: int, run: Mapper) -> Plan:
    empty = put_part(scratch, "empty", pa.Table.from_pylist([{"prompts": [""]}], INDEX))
    parts = [*parts, empty]
    results = run(functools.partial(_tokenize, scratch, windower, buckets), parts)
    if notice := next((notice for _, notice in results if notice), None):
        logger.warning(notice)
    return Plan(scratch, parts, buckets, sum(truncated for truncated, _ in results))


def _tokenize(scratch: Scratch, windower: Windower, buckets: int, part: Part) -> tuple[int, str | None]:
    rows = scratch.get(f"rows-{part.name}")
    prompts = pc.list_flatten(rows["prompts"])
    owners = pc.list_parent_indices(rows["prompts"]).to_numpy()
    has_second = rows["prompts_2"].null_count < len(rows)
    seconds = pc.list_flatten(pc.coalesce(rows["prompts_2"], rows["prompts"])) if has_second else None
    pieces, shapes, notice = [], [], None
    sizes = np.sum([pc.binary_length(column) for column in (prompts, seconds) if column is not None], axis=0)
    for run in list(runs(sizes, _PROMPTS_A_CALL)) or [slice(0, 0)]:
        texts = prompts[run].to_pylist()
        windows = windower(texts, None if seconds is None else seconds[run].to_pylist())
        pieces.append(pa.table({"key": fixed_width(window_keys(windows.ids)), "ids": fixed_width(windows.ids)}))
        shapes.append(pa.table({"windows": windows.counts, "tokens": windows.tokens, "cut": windows.cut}))
        notice = notice or weighting_notice(texts)
    table, shape = pa.concat_tables(pieces), pa.concat_tables(shapes)
    keys = pa.table({"key": table["key"], "position": np.arange(len(table), dtype=np.int32)})
    scratch.put(f"windows-{part.name}", [table])
    scratch.put(f"shape-{part.name}", [shape])
    scratch.put(f"keys-{part.name}", split(keys, buckets))
    return len(np.unique(owners[shape["cut"].to_numpy() >= 0])), notice
