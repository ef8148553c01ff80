"""Where an export reads and writes its files: in threads of this process, or on a cluster (see batch/export.py)."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, TypeVar

from hachimi_ray.location import Location

T = TypeVar("T")
R = TypeVar("R")

THREADS = 8


class Workers(Protocol):
    def __call__(
        self,
        step: Callable[[T], R],
        items: Iterable[T],
        *,
        size: Callable[[T], int] | None = None,
        folders: Sequence[Location] = (),
    ) -> Iterator[tuple[T, R]]:
        """Yields each item with its result, in any order, and takes only a bounded number of items ahead.

        A step may run twice. `size` gives the bytes that it moves for an item, and `folders` are those that it uses
        outside the store.
        """


def in_threads(
    step: Callable[[T], R],
    items: Iterable[T],
    *,
    size: Callable[[T], int] | None = None,
    folders: Sequence[Location] = (),
) -> Iterator[tuple[T, R]]:
    if size is None and folders and all(folder.is_local for folder in folders):
        # Steps that move almost nothing on a local disk would spend most of their time waiting for the GIL.
        yield from ((item, step(item)) for item in items)
        return
    pool, running = ThreadPoolExecutor(THREADS), deque[tuple[T, Future[R]]]()
    try:
        for item in items:
            running.append((item, pool.submit(step, item)))
            if len(running) > 16 * THREADS:
                oldest, future = running.popleft()
                yield oldest, future.result()
        yield from ((item, future.result()) for item, future in running)
    finally:
        pool.shutdown(cancel_futures=True)
