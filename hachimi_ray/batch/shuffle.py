"""Regroups the rows of scratch files, from parts to buckets and back, in few reads.

If each bucket read its rows from each part, the number of reads would grow with the square of the input. Instead, tasks
merge small pieces and split them into ranges of destinations, and repeat that until each range is one destination.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hachimi_ray.batch.scratch import FileKind, Piece, Scratch, task_keys
from hachimi_ray.cluster.tasks import Mapper

_MOST_RANGES = 32


class _Task(NamedTuple):
    name: str
    pieces: list[Piece]
    bounds: tuple[int, ...]  # of the ranges of destinations that it splits its rows into


def shuffle(mapper: Mapper, scratch: Scratch, kind: FileKind, pieces: Sequence[Piece], count: int) -> list[list[Piece]]:
    """For each destination from 0 to `count`, the pieces with the rows whose column `to` names it, in their order."""
    ranges = {(0, count): list(pieces)}
    for turn in itertools.count():
        tasks: list[_Task] = []
        for first, end in [(first, end) for first, end in ranges if end - first > 1]:
            runs = list(_task_sized(ranges.pop((first, end))))
            # As many ranges as tasks, so that one task can finish each range in the next turn.
            ways = end - first if len(runs) <= 2 else min(end - first, len(runs), _MOST_RANGES)
            bounds = tuple(first + (end - first) * way // ways for way in range(ways + 1))
            tasks += [_Task(f"shuffled-{turn}-{first}-{number}", run, bounds) for number, run in enumerate(runs)]
        if not tasks:
            break
        for task, written in zip(tasks, mapper(functools.partial(_split, scratch, kind), tasks), strict=True):
            for destinations, piece in zip(itertools.pairwise(task.bounds), written, strict=True):
                if piece.rows:
                    ranges.setdefault(destinations, []).append(piece)
    return [ranges.get((destination, destination + 1), []) for destination in range(count)]


def _task_sized(pieces: list[Piece]) -> Iterator[list[Piece]]:
    run, rows = list[Piece](), 0
    for piece in pieces:
        if run and rows + piece.rows > task_keys():
            yield run
            run, rows = [], 0
        run.append(piece)
        rows += piece.rows
    if run:
        yield run


def _split(scratch: Scratch, kind: FileKind, task: _Task) -> list[Piece]:
    table = scratch.gather(kind, task.pieces)
    ways = np.searchsorted(task.bounds, table["to"].to_numpy(), "right") - 1
    return scratch.put(kind, task.name, _divided(table, ways, len(task.bounds) - 1))


def _divided(table: pa.Table, numbers: np.ndarray, count: int) -> list[pa.Table]:
    ordered = table.take(np.argsort(numbers, kind="stable"))
    sizes = np.bincount(numbers, minlength=count)
    return [ordered.slice(end - size, size) for size, end in zip(sizes, sizes.cumsum(), strict=True)]
