"""A store as an iterable dataset whose rows are divided among ranks and DataLoader workers."""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed
from torch.utils.data import IterableDataset, get_worker_info

from hachimi_ray.errors import InputError

RANGE_ROWS = 128  # adjacent rows share a shard and a row group of the index
MIXED_ROWS = 64 * RANGE_ROWS  # rows shuffled together; few enough ranges that their shards stay open
READ_ROWS = 32  # rows fetched in one call
_MOST_COUNTERS = 1 << 20  # containers have little shared memory. Rows that share a counter only draw anew more often.
# Successive looks at one row that share a draw. Without a limit, a dataset of one row would never get another.
_LOOKS = 12


class Passes:
    """For each row or reader, a count of its passes, which take the place of epochs until `set_epoch` is called.

    The counts are in shared memory, as a DataLoader's workers may last only one pass.
    """

    def __init__(self, size: int) -> None:
        self._counts = torch.zeros(min(max(size, 1), _MOST_COUNTERS), dtype=torch.int32, device="cpu").share_memory_()
        self._latest: tuple[object, int, int] = None, 0, 0  # what was looked at, its pass, and how often

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._counts.share_memory_()

    def begin(self, key: int, number: int | None = None) -> int:
        """The number of the pass that now begins for `key`: the next one from 0, unless `number` resumes another."""
        counts = self._counts.numpy()
        number = int(counts[key % len(counts)]) if number is None else number
        counts[key % len(counts)] = number + 1
        return number

    def look(self, row: int, repeat: int) -> int:
        """Like `begin`, but `store[row]["text_embeds"]` and then `store[row]["pooled_text_embeds"]` get one draw."""
        wanted, (latest, number, looks) = (os.getpid(), row, repeat), self._latest
        if latest != wanted or looks == _LOOKS:
            number, looks = self.begin(row), 0
        self._latest = wanted, number, looks + 1
        return number


def _share(span: range, part: int, parts: int) -> range:
    return span[len(span) * part // parts : len(span) * (part + 1) // parts]


def process_group() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    # torchrun sets these before the script has made its process group.
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def _refuse_dividing_again(epoch: int) -> None:
    raise InputError(
        "This stream is already divided among the ranks, so `accelerator.prepare` would lose most of its rows. Leave "
        "its loader unprepared, or make it with store.stream(rank=0, world_size=1). To set the epoch, call "
        "store.set_epoch."
    )


def _shuffled(total: int, entropy: int | list[int]) -> Callable[[np.ndarray], np.ndarray]:
    """A function from positions to the numbers below `total` that are there, once whole ranges are shuffled."""
    starts = np.random.default_rng(entropy).permutation(np.arange(0, total, RANGE_ROWS))
    bounds = np.concatenate([[0], np.minimum(RANGE_ROWS, total - starts).cumsum()])

    def at(positions: np.ndarray) -> np.ndarray:
        ranges = bounds.searchsorted(positions, "right") - 1
        return starts[ranges] + positions - bounds[ranges]

    return at


class Origin(NamedTuple):
    rows: int
    version: int
    content: str  # a digest of the rows, in their order


class Order(NamedTuple):
    epoch: int | None
    entropy: int  # decides that epoch's shuffled order


class Stream(IterableDataset[dict[str, Any]]):
    """What `Store.stream` returns. Its length is the number of rows for this rank.

    `fetch` reads rows by number, for a pass. `order` describes the current epoch, and follows from `seed`. Without a
    seed, rows come in order.
    """

    def __init__(
        self,
        origin: Origin,
        fetch: Callable[[Sequence[int], int], list[dict[str, Any]]],
        order: Callable[[], Order],
        passes: Passes,
        *,
        seed: int | None,
        rank: int | None,
        world_size: int | None,
        even: bool,
    ) -> None:
        if rank is None and world_size is None:
            rank, world_size = process_group()
        if rank is None or world_size is None or not 0 <= rank < world_size:
            raise InputError(
                f"Give both rank and world_size, with 0 <= rank < world_size, not {rank} and {world_size}."
            )
        self._origin, self._fetch, self._order, self._passes = origin, fetch, order, passes
        self._shuffle, total = seed is not None, origin.rows
        used = total - (total % world_size if even else 0)
        self._positions = _share(range(used), rank, world_size)
        self._spare = range(used, total)[rank : rank + 1]  # this rank's part of the remainder that `even` drops
        if world_size > 1:  # Accelerate's loaders call this if it exists, which is the only sign of being in one
            self.set_epoch = _refuse_dividing_again
        # A saved position means the same rows only if all of these are the same.
        self._settings: dict[str, Any] = {"rows": total, "shuffle": self._shuffle, "seed": seed}
        self._settings |= {"world_size": world_size, "rank": rank, "even": even}
        self._progress: dict[str, Any] = {"epoch": None, "pass": 0, "yielded": 0}  # of the latest iterator
        self._loaded: dict[str, Any] | None = None

    def __len__(self) -> int:
        return len(self._positions)

    def state_dict(self) -> dict[str, Any]:
        """How far this process has read. torchdata's `StatefulDataLoader` collects one from each of its workers."""
        saved_from = {"version": self._origin.version, "content": self._origin.content}
        return dict(self._loaded or self._identify() | saved_from | self._progress)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration continue from `state`, without reading the earlier rows. Later ones start over."""
        self._require_same_rows(state)
        self._loaded = dict(state)

    def _require_same_rows(self, state: Mapping[str, Any]) -> None:
        for name, value in self._identify().items():
            if state.get(name) != value:
                raise InputError(
                    f"This state was saved from a stream with {name}={state.get(name)!r}, not {value!r}, so it would "
                    "repeat or skip rows. Resume with the same settings, or start the epoch again."
                )
        # The states of earlier releases don't say which rows they were saved from.
        if self._is_midway(state) and state.get("content", self._origin.content) != self._origin.content:
            raise InputError(
                "The store's rows were edited or reordered after this state was saved, so it could repeat or skip "
                f"rows. Finish the epoch on the store as it was, with Store(path, version={state['version']}), or "
                "start the epoch again."
            )

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # Not a generator: torchdata uses up a finished epoch's state by making an iterator that it never advances.
        resumed, worker = self._resumed(), get_worker_info()
        reader = self._settings["rank"] + self._settings["world_size"] * (worker.id if worker else 0)
        number = self._passes.begin(reader, resumed.get("pass"))
        self._progress = {"epoch": self._order().epoch, "pass": number, "yielded": resumed.get("yielded", 0)}
        self._loaded = None
        return self._items(self._own_positions(), range(0) if worker and worker.id else self._spare, self._progress)

    def _identify(self) -> dict[str, Any]:
        worker = get_worker_info()
        return self._settings | {"num_workers": worker.num_workers if worker else 0, "worker": worker and worker.id}

    def _own_positions(self) -> range:
        worker = get_worker_info()
        return _share(self._positions, worker.id, worker.num_workers) if worker else self._positions

    def _is_midway(self, state: Mapping[str, Any]) -> bool:
        return bool(0 < state["yielded"] < len(self._own_positions()))

    def _resumed(self) -> dict[str, Any]:
        """The loaded state, if this iteration continues it."""
        if self._loaded is None:
            return {}
        self._require_same_rows(self._loaded)  # this may be a worker of the process that loaded it
        if (epoch := self._loaded["epoch"]) == self._order().epoch:
            return {"pass": 0} | self._loaded
        if self._is_midway(self._loaded):
            fix = "Don't call set_epoch" if epoch is None else f"Call store.set_epoch({epoch})"
            raise InputError(f"This state was saved in the middle of another epoch. {fix} before you resume from it.")
        return {}

    def _items(self, positions: range, spare: range, progress: dict[str, Any]) -> Iterator[dict[str, Any]]:
        progress["epoch"], entropy = self._order()
        if not self._shuffle:
            order = iter(positions)
        elif progress["epoch"] is None and progress["pass"]:
            order = self._rows_again(positions, spare, entropy, progress["pass"])
        else:
            order = self._rows(positions, entropy)
        rows = itertools.islice(order, progress["yielded"], len(positions))
        while numbers := list(itertools.islice(rows, READ_ROWS)):
            for item in self._fetch(numbers, progress["pass"]):
                progress["yielded"] += 1
                yield item

    def _rows(self, positions: range, entropy: int) -> Iterator[int]:
        """The rows at these positions of the epoch's order, which is the same in every rank and worker."""
        rows_at = _shuffled(self._origin.rows, entropy)
        for first in positions[::MIXED_ROWS]:
            rows = rows_at(np.arange(first, min(first + MIXED_ROWS, positions.stop)))
            yield from np.random.default_rng([entropy, first]).permutation(rows).tolist()

    def _rows_again(self, positions: range, spare: range, entropy: int, number: int) -> Iterator[int]:
        """The same rows and the spare one, in another order for each pass.

        Without an epoch, ranks can't agree on a new order of all rows, because one may have begun more passes than
        the others, if only to look at a batch. Keeping each reader's rows still yields every row once.
        """
        count, seed = len(positions) + len(spare), [entropy, positions.start, number]
        rows_at, own_at = _shuffled(self._origin.rows, entropy), _shuffled(count, seed)
        for first in range(0, count, MIXED_ROWS):
            own = own_at(np.arange(first, min(first + MIXED_ROWS, count)))
            rows = rows_at(np.where(own < len(positions), positions.start + own, spare.start))
            yield from np.random.default_rng([*seed, first]).permutation(rows).tolist()
