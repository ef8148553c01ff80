"""Maps a step over a stream of items, taking only a bounded number ahead. cluster/tasks.py does so with Ray tasks."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, TypeVar

from hachimi_ray.location import Location

T = TypeVar("T")
R = TypeVar("R")
Job = TypeVar("Job")

THREADS = 8


def bounded_map(
    items: Iterable[T],
    *,
    start: Callable[[T], Job],
    finish: Callable[[Collection[Job]], tuple[Job, R]],
    cancel: Callable[[Job], object],
    limit: Callable[[], float],
) -> Generator[tuple[T, R], None, None]:
    """Yields each item with its result. `finish` waits for one of the running jobs, of which there are up to `limit()`.

    An error, or closing the generator, cancels the rest.
    """
    running: dict[Job, T] = {}

    def finish_one() -> tuple[T, R]:
        job, result = finish(running)
        return running.pop(job), result

    try:
        for item in items:
            while running and len(running) >= limit():
                yield finish_one()
            running[start(item)] = item
        while running:
            yield finish_one()
    finally:
        for job in running:
            cancel(job)


class Workers(Protocol):
    """Where an export reads and writes its files: `in_threads`, or on a cluster (see batch/export.py)."""

    def __call__(
        self,
        step: Callable[[T], R],
        items: Iterable[T],
        *,
        size: Callable[[T], int] | None = None,
        folders: Sequence[Location] = (),
    ) -> Iterator[tuple[T, R]]:
        """Yields each item with its result, in any order.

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

    def finish_oldest(running: Collection[Future[R]]) -> tuple[Future[R], R]:
        oldest = next(iter(running))
        return oldest, oldest.result()

    with ThreadPoolExecutor(THREADS) as pool:
        yield from bounded_map(
            items,
            start=lambda item: pool.submit(step, item),
            finish=finish_oldest,
            cancel=Future.cancel,
            limit=lambda: 16 * THREADS,
        )
