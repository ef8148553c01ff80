import asyncio
from types import SimpleNamespace

import pytest

from hachimi_ray.serve.batching import batcher as batcher_module
from hachimi_ray.serve.refusal import Refusal
from tests.serve.devices import WINDOW_BYTES, Device, variant, windows


@pytest.fixture
def anyio_backend():
    return "asyncio"


pytestmark = pytest.mark.anyio


async def test_a_lone_request_starts_at_once_and_those_behind_it_fill_batches_by_windows():
    device = Device(held=True)
    requests = [[1], [2, 3, 4], [5, 6, 7, 8, 9, 10], [11]]
    assert await device.finish(await device.start(*requests)) == requests
    assert device.batches == [[1], [2, 3, 4, 5], [6, 7, 8, 9], [10, 11]]
    assert (device.value("batch_windows_count"), device.value("batch_windows_sum")) == (4, 11)


async def test_identical_windows_in_flight_are_computed_once_even_without_a_cache():
    device = Device(held=True, cache_mb=0)
    requests = [[1], [1, 2, 2], [2, 1]]
    assert await device.finish(await device.start(*requests)) == requests
    assert device.batches == [[1], [2]]
    assert (device.value("cache_shared_total"), device.value("cache_bytes")) == (3, 0)


async def test_the_cache_keeps_within_its_bytes_and_forgets_the_least_recently_used():
    device = Device(cache_mb=1)  # three windows
    for number in (1, 2, 3, 1, 4, 1, 3, 2):
        assert await device.ask(number) == [number]
    assert device.batches == [[1], [2], [3], [4], [2]]
    assert (device.value("cache_bytes"), device.value("cache_hits_total")) == (3 * WINDOW_BYTES, 3)


async def test_a_cached_window_does_not_keep_its_batch_alive():
    answer = await Device().batcher.encode(variant("a"), windows(1, 2))
    assert [(window["text"].base, window["pooled"].base) for window in answer.windows] == [(None, None)] * 2


async def test_a_full_queue_refuses_new_work_but_still_answers_from_the_cache():
    device = Device(max_queue=2)
    await device.ask(9)
    device.open.clear()
    tasks = await device.start([1], [2])
    with pytest.raises(Refusal, match="queue is full") as refused:
        await device.ask(3)
    assert (refused.value.status, int(refused.value.headers["Retry-After"]) >= 1) == (503, True)
    assert await device.ask(9) == [9]
    assert await device.finish(tasks) == [[1], [2]]
    assert await device.ask(3) == [3]


async def test_the_queue_is_bounded_in_windows_too():
    device = Device(held=True, max_queue=2)
    tasks = await device.start(range(1, 40))
    with pytest.raises(Refusal, match="35 windows"):
        await device.ask(50)
    assert await device.finish(tasks) == [list(range(1, 40))]


@pytest.fixture
def timed(monkeypatch):
    """Makes a device that has seen one window of each named model take that many seconds."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(batcher_module, "time", clock)

    async def device_with(**seconds):
        device = Device(held=True, max_wait=25)
        for name, each in seconds.items():
            tasks = await device.start([name, 1])
            while name not in device.variants:
                await asyncio.sleep(0.005)
            clock.now += each
            await device.finish(tasks)
            device.open.clear()
        return device

    return device_with


async def outcomes(device, *requests):
    results = await device.finish(await device.start(*requests))
    return [result.code if isinstance(result, Refusal) else "answered" for result in results]


async def test_a_request_that_would_wait_too_long_is_refused_on_arrival(timed):
    assert await outcomes(await timed(a=10), [2], [3], [4], [5], [6]) == ["answered"] * 4 + ["overloaded"]


async def test_a_fast_model_does_not_hide_the_wait_for_a_slow_one(timed):
    device = await timed(b=10, a=0.01, c=0.01, d=0.01)
    assert await outcomes(device, *[["b", number] for number in range(2, 7)]) == ["answered"] * 4 + ["overloaded"]


async def test_a_long_queue_for_a_slow_model_does_not_turn_away_a_fast_one(timed):
    device = await timed(a=0.01, b=5)
    results = await outcomes(device, ["b", *range(2, 40)], ["b", 50], ["a", *range(2, 100)])
    assert results == ["answered", "overloaded", "answered"]


async def test_a_request_that_joins_a_queue_counts_its_own_windows(timed):
    assert await outcomes(await timed(a=10), [2], [3], range(4, 40), [50]) == ["answered"] * 2 + [
        "overloaded",
        "answered",
    ]


async def test_a_model_that_has_not_run_yet_is_judged_by_its_operations(timed):
    results = await outcomes(await timed(a=0.1), *[["large", number] for number in range(1, 5)])
    assert results == ["answered"] * 3 + ["overloaded"]


async def test_the_default_queue_holds_hundreds_of_requests():
    device = Device(held=True, batch_size=64, cache_mb=0)
    requests = [[1 + number % 50] for number in range(500)]
    assert await device.finish(await device.start(*requests)) == requests


async def test_the_same_ids_are_cached_apart_for_each_model_and_adaptation():
    device = Device()
    for name in ("a", "b", "a+ink", "a", "b", "a+ink"):
        await device.ask(name, 1)
    assert device.variants == ["a", "b", "a+ink"]


async def test_a_flood_for_one_variant_delays_each_other_by_one_batch():
    device = Device(batch_size=2)
    await device.ask("b", 99)
    device.open.clear()
    await device.finish(await device.start(range(1, 11), ["a+ink", 1, 2, 3], ["b", 1, 2, 3]))
    assert device.variants[1:] == ["a", "b", "a", "b", "a+ink", "a", "a+ink", "a", "a"]


async def test_a_client_that_leaves_takes_only_its_own_windows_from_the_queue():
    device = Device(held=True)
    first, leaving, staying = await device.start([1], [1, 2, 3], [3])
    leaving.cancel()
    await asyncio.wait([leaving])
    assert await device.finish([first, staying]) == [[1], [3]]
    assert device.batches == [[1], [3]]
    assert device.value("queued_requests") == 0
    assert await device.ask(2) == [2]


async def test_one_bad_window_fails_its_own_request_and_no_other_in_the_batch():
    device = Device(held=True)
    device.poison = 4
    first, second, bad, last = await device.finish(await device.start([1], [2], [3, 4], [5]))
    assert [2, 3, 4, 5] in device.batches
    assert (first, second, last) == ([1], [2], [5])
    assert (bad.status, bad.code) == (500, "encoding_failed")
    assert device.batcher.failure is None


async def test_a_failed_device_sends_its_requests_elsewhere_and_asks_to_be_replaced():
    device = Device(held=True)
    device.broken = True
    results = await device.finish(await device.start([1], [2], [3]))
    assert [(result.status, result.headers["Retry-After"]) for result in results] == [(503, "1")] * 3
    assert device.batcher.failure == "CUDA error"
    assert device.batches == [[1], [0]]


async def test_a_hung_device_asks_to_be_replaced(monkeypatch):
    device = Device(held=True)
    tasks = await device.start([1])
    assert device.batcher.failure is None
    monkeypatch.setattr(batcher_module, "STALL_SECONDS", -1)
    assert "running for over" in device.batcher.failure
    await device.finish(tasks)


async def test_two_lanes_run_two_batches_at_once():
    device = Device(held=True, kind="cuda")
    tasks = await device.start([1], [2], [3], [4])
    async with asyncio.timeout(60):
        while len(device.batches) < 2:
            await asyncio.sleep(0.01)
    assert sorted(device.batches) == [[1], [2]]
    assert await device.finish(tasks) == [[1], [2], [3], [4]]


def test_a_broken_model_fails_when_it_loads():
    with pytest.raises(RuntimeError, match="NaN"):
        Device(unloadable={"a"})
