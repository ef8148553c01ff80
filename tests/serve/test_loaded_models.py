"""Which models a replica keeps in memory. Each stand-in model takes 1 MiB."""

import asyncio
import platform
import random

import psutil
import pytest

from hachimi_ray.serve.options import MIB
from tests.serve.devices import Device

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


async def test_the_least_recently_used_model_is_freed_before_the_next_one_loads():
    device = Device(models_mb=2)
    for number, name in enumerate("abacab", 1):
        assert await device.ask(name, number) == [number]
    assert (device.loads, device.most_alive, device.value("model_bytes")) == (list("abcb"), 2, 2 * MIB)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc that keeps freed memory")
async def test_an_evicted_models_memory_goes_back_to_the_system():
    device, survivors = Device(models_mb=1), []
    await device.ask("b", 1)
    for actor in device.alive:  # small objects that outlive a model lie between its weights
        actor.weights = [(b"w" * 100_000, survivors.append(b"s" * (1000 + n)))[0] for n in range(2000)]
    del actor
    loaded = psutil.Process().memory_info().rss
    await device.ask("c", 1)
    assert loaded - psutil.Process().memory_info().rss > 100 * MIB


async def test_a_model_that_is_larger_than_the_bound_is_loaded_alone():
    device = Device(models_mb=0)
    assert [await device.ask(name, 1) for name in "ba"] == [[1], [1]]
    assert device.most_alive == 1


async def test_a_cached_reply_does_not_load_its_model_again():
    device = Device(models_mb=1)
    for name in "aba":
        await device.ask(name, 1)
    assert device.loads == ["a", "b"]


async def test_an_evicted_model_finishes_what_it_has_accepted_and_later_requests_wait_their_turn():
    device = Device(models_mb=1, batch_size=1, held=True)
    tasks = await device.start([1, 2], ["b", 3], ["c", 4])
    await asyncio.sleep(0.01)
    tasks += await device.start([5], ["b", 6])
    assert await device.finish(tasks) == [[1, 2], [3], [4], [5], [6]]
    assert (device.variants, device.loads, device.most_alive) == (list("aabbca"), list("abca"), 1)


async def test_on_a_cpu_the_loaded_models_keep_encoding_while_another_loads():
    device = Device(models_mb=2)
    device.disk.clear()
    tasks = await device.start(["b", 1])
    await until(lambda: "b" in device.loads)
    assert await device.ask(2) == [2]
    assert await device.finish(tasks) == [[1]]


async def test_on_a_gpu_no_batch_runs_while_a_model_loads():
    device = Device(models_mb=2, kind="cuda", held=True)
    device.disk.clear()
    tasks = await device.start([1], ["b", 2])
    await asyncio.sleep(0.05)
    assert device.loads == ["a"]
    device.open.set()
    await until(lambda: "b" in device.loads)
    tasks += await device.start([3])
    await asyncio.sleep(0.05)
    assert device.batches == [[1]]
    assert await device.finish(tasks) == [[1], [2], [3]]


async def test_a_model_whose_clients_have_left_is_not_loaded():
    device = Device(models_mb=2)
    device.disk.clear()
    staying, leaving = await device.start(["b", 1], ["c", 2])
    leaving.cancel()
    assert await device.finish([staying]) == [[1]]
    assert await device.ask("d", 3) == [3]
    assert device.loads == ["a", "b", "d"]


async def test_a_model_that_does_not_load_fails_only_its_own_requests_and_is_tried_again():
    device = Device(models_mb=2, unloadable={"b"})
    refused, answered = await device.finish(await device.start(["b", 1], ["c", 2]))
    assert (refused.status, refused.code, answered, device.batcher.failure) == (503, "model_unavailable", [2], None)
    assert device.value("model_bytes") == 2 * MIB
    device.unloadable.clear()
    assert await device.ask("b", 1) == [1]


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
async def test_clients_that_come_and_go_at_any_moment_leave_nothing_stuck(kind):
    device, draw, tasks = Device(kind=kind, models_mb=2, cache_mb=1, unloadable={"e"}), random.Random(0), {}
    for _ in range(150):
        request = [draw.choice("abcde") + draw.choice(["", "+ink"]), *draw.choices(range(1, 9), k=draw.randint(1, 5))]
        tasks[asyncio.create_task(device.ask(*request))] = request
        await asyncio.sleep(draw.choice([0, 0, 0.002]))
        if draw.random() < 0.4:
            draw.choice(list(tasks)[-5:]).cancel()
    for result, (name, *numbers) in zip(await device.finish(tasks), tasks.values(), strict=True):
        if not isinstance(result, asyncio.CancelledError):
            assert result.code == "model_unavailable" if name[0] == "e" else result == numbers
    assert await device.finish(await device.start(*[[name, 50] for name in "abcd"])) == [[50]] * 4
    assert (device.most_alive, device.value("queued_requests")) == (2, 0)
