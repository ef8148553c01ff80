"""A store as an iterable dataset whose rows are divided among ranks and DataLoader workers."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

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


class Stream(IterableDataset[dict[str, Any]]):
    """What `Store.stream` returns. Its length is the number of rows for this rank.

    `fetch` reads rows by number. `shuffle_seed` returns the seed of the current epoch; without it, rows come in order.
    """

    def __init__(
        self,
        total: int,
        fetch: Callable[[Sequence[int]], list[dict[str, Any]]],
        shuffle_seed: Callable[[], int] | None,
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
        self._total, self._fetch, self._shuffle_seed = total, fetch, shuffle_seed
        self._positions = _share(range(total - (total % world_size if even else 0)), rank, world_size)

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = get_worker_info()
        rows = self._rows(_share(self._positions, worker.id, worker.num_workers) if worker else self._positions)
        while numbers := list(itertools.islice(rows, READ_ROWS)):
            yield from self._fetch(numbers)

    def _rows(self, positions: range) -> Iterator[int]:
        """The rows at these positions of the epoch's order, which is the same in every rank and worker."""
        if self._shuffle_seed is None:
            yield from positions
            return
        total, entropy = self._total, self._shuffle_seed()
        starts = np.random.default_rng(entropy).permutation(np.arange(0, total, RANGE_ROWS))
        bounds = np.concatenate([[0], np.minimum(RANGE_ROWS, total - starts).cumsum()])
        for first in positions[::MIXED_ROWS]:
            places = np.arange(first, min(first + MIXED_ROWS, positions.stop))
            ranges = bounds.searchsorted(places, "right") - 1
            rows = starts[ranges] + places - bounds[ranges]
            yield from np.random.default_rng([entropy, first]).permutation(rows).tolist()
