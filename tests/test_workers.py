import itertools

import pytest

from hachimi_ray.workers import THREADS, bounded_map, in_threads


def test_threads_take_only_a_bounded_number_of_items_ahead():
    items = itertools.count()
    results = in_threads(str, items)
    assert list(itertools.islice(results, 3)) == [(0, "0"), (1, "1"), (2, "2")]
    assert next(items) <= 16 * THREADS + 3


def test_a_failed_job_cancels_those_that_were_started_and_starts_no_more():
    started, cancelled = [], []

    def finish(running):
        job = min(running)
        return job, 1 / (job - 2)

    def start(item):
        started.append(item)
        return item

    with pytest.raises(ZeroDivisionError):
        list(bounded_map(range(10), start=start, finish=finish, cancel=cancelled.append, limit=lambda: 3))
    assert (started, cancelled) == ([0, 1, 2, 3, 4], [2, 3, 4])
