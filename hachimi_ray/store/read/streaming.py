"""A store as an iterable dataset whose rows are divided among ranks and DataLoader workers."""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch.distributed
from torch.utils.data import IterableDataset, get_worker_info

from hachimi_ray.errors import InputError

RANGE_ROWS = 128  # adjacent rows share a shard and a row group of the index
MIXED_ROWS = 64 * RANGE_ROWS  # rows shuffled together; few enough ranges that their shards stay open
READ_ROWS = 32  # rows fetched in one call


def _share(span: range, part: int, parts: int) -> range:
    return span[len(span) * part // parts : len(span) * (part + 1) // parts]


def _process_group() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    # torchrun sets these before the script has made its process group.
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Order(NamedTuple):
    epoch: int | None
    entropy: int  # decides that epoch's shuffled order


class Stream(IterableDataset[dict[str, Any]]):
    """What `Store.stream` returns. Its length is the number of rows for this rank.

    `fetch` reads rows by number. `order` describes the current epoch, and follows from `seed`. Without a seed,
    rows come in order.
    """

    def __init__(
        self,
        total: int,
        fetch: Callable[[Sequence[int]], list[dict[str, Any]]],
        order: Callable[[], Order],
        *,
        seed: int | None,
        rank: int | None,
        world_size: int | None,
        even: bool,
    ) -> None:
        if rank is None and world_size is None:
            rank, world_size = _process_group()
        if rank is None or world_size is None or not 0 <= rank < world_size:
            raise InputError(
                f"Give both rank and world_size, with 0 <= rank < world_size, not {rank} and {world_size}."
            )
        self._total, self._fetch, self._order, self._shuffle = total, fetch, order, seed is not None
        self._positions = _share(range(total - (total % world_size if even else 0)), rank, world_size)
        # A saved position means the same rows only if all of these are the same.
        self._settings = {"rows": total, "shuffle": self._shuffle, "seed": seed}
        self._settings |= {"world_size": world_size, "rank": rank, "even": even}
        self._progress: dict[str, Any] = {"epoch": None, "yielded": 0}  # of the latest iterator
        self._loaded: dict[str, Any] | None = None

    def __len__(self) -> int:
        return len(self._positions)

    def state_dict(self) -> dict[str, Any]:
        """How far this process has read. torchdata's `StatefulDataLoader` collects one from each of its workers."""
        return dict(self._loaded or self._identify() | self._progress)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration continue from `state`, without reading the earlier rows. Later ones start over."""
        self._require_same_settings(state)
        self._loaded = dict(state)

    def _require_same_settings(self, state: Mapping[str, Any]) -> None:
        for name, value in self._identify().items():
            if state.get(name) != value:
                raise InputError(
                    f"This state was saved from a stream with {name}={state.get(name)!r}, not {value!r}, so it would "
                    "repeat or skip rows. Resume with the same settings, or start the epoch again."
                )

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # Not a generator: torchdata uses up a finished epoch's state by making an iterator that it never advances.
        worker = get_worker_info()
        positions = _share(self._positions, worker.id, worker.num_workers) if worker else self._positions
        self._progress = {"epoch": self._order().epoch, "yielded": self._resume_at(len(positions))}
        self._loaded = None
        return self._items(positions, self._progress)

    def _identify(self) -> dict[str, Any]:
        worker = get_worker_info()
        return self._settings | {"num_workers": worker.num_workers if worker else 0, "worker": worker and worker.id}

    def _resume_at(self, length: int) -> int:
        if self._loaded is None:
            return 0
        self._require_same_settings(self._loaded)  # this may be a worker of the process that loaded it
        epoch, yielded = self._loaded["epoch"], self._loaded["yielded"]
        if epoch == self._order().epoch:
            return yielded
        if 0 < yielded < length:
            fix = "Don't call set_epoch" if epoch is None else f"Call store.set_epoch({epoch})"
            raise InputError(f"This state was saved in the middle of another epoch. {fix} before you resume from it.")
        return 0

    def _items(self, positions: range, progress: dict[str, Any]) -> Iterator[dict[str, Any]]:
        progress["epoch"], entropy = self._order()
        rows = itertools.islice(self._rows(positions, entropy), progress["yielded"], None)
        while numbers := list(itertools.islice(rows, READ_ROWS)):
            for item in self._fetch(numbers):
                progress["yielded"] += 1
                yield item

    def _rows(self, positions: range, entropy: int) -> Iterator[int]:
        """The rows at these positions of the epoch's order, which is the same in every rank and worker."""
        if not self._shuffle:
            yield from positions
            return
        total = self._total
        starts = np.random.default_rng(entropy).permutation(np.arange(0, total, RANGE_ROWS))
        bounds = np.concatenate([[0], np.minimum(RANGE_ROWS, total - starts).cumsum()])
        for first in positions[::MIXED_ROWS]:
            places = np.arange(first, min(first + MIXED_ROWS, positions.stop))
            ranges = bounds.searchsorted(places, "right") - 1
            rows = starts[ranges] + places - bounds[ranges]
            yield from np.random.default_rng([entropy, first]).permutation(rows).tolist()
