"""The memory of open requests, with clients that don't read their replies. Each window of the model takes 193 KiB."""

import asyncio
import contextlib
import json
import tracemalloc

import numpy as np
import pytest

from hachimi_ray.conditioning import Scattered
from hachimi_ray.serve.http import replies
from hachimi_ray.serve.http.routes import create_api
from hachimi_ray.serve.options import MIB
from tests.serve.conftest import service_for

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("one_thread")]


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Clients(contextlib.AsyncExitStack):
    """Each takes the first chunk of its reply, and stays connected until the block ends."""

    def __init__(self, api):
        super().__init__()
        self._api = api

    async def post(self, body, route="/v1/encode", reads=False):
        """The status, and the first chunk."""
        messages, first = [], asyncio.Event()
        scope = {"type": "http", "method": "POST", "path": route, "headers": [], "query_string": b""}

        async def receive():
            return {"type": "http.request", "body": json.dumps(body).encode()}

        async def send(message):
            messages.append(message)
            if len(messages) == 2:
                first.set()
                if message.get("more_body") and not reads:
                    await asyncio.Future()

        request = asyncio.create_task(self._api(scope, receive, send))
        self.push_async_callback(asyncio.wait, [request])
        self.callback(request.cancel)
        await asyncio.wait_for(request if reads else first.wait(), 120)
        return messages[0]["status"], messages[1]["body"]


@pytest.fixture(scope="module")
def service(family_model, tiny_model, one_thread):
    return service_for({"model": family_model("flux1")}, checkpoint=f"small={tiny_model}", cache_mb=0, requests_mb=16)


def large(client, count=12):
    return {"prompts": [f"fox {client} {number}" for number in range(count)]}


def held(service):
    return service.metrics.registry.get_sample_value("hachimi_request_bytes")


@pytest.mark.slow
async def test_unread_replies_stay_within_the_bound_and_leave_room_for_a_small_request(service):
    api, small = create_api(service), {"prompts": "a fox", "model": "small"}
    async with Clients(api) as clients:
        await clients.post(small, reads=True)
        tracemalloc.start()
        clients.callback(tracemalloc.stop)
        answers = [await clients.post(large(client)) for client in range(12)]
        used, _ = tracemalloc.get_traced_memory()
        assert 8 * MIB < used < 16 * MIB
        assert [status for status, _ in answers] == [200] * 3 + [503] * 9
        assert b"waiting to be read" in answers[-1][1]
        assert (await clients.post(small, reads=True))[0] == 200
    assert held(service) == 0
    async with Clients(api) as clients:
        assert (await clients.post(large(0), reads=True))[0] == 200
    assert held(service) == 0


async def test_a_reply_that_could_never_fit_is_refused_for_good_before_any_work(service):
    before = service.metrics.registry.get_sample_value("hachimi_cache_misses_total")
    async with Clients(create_api(service)) as clients:
        status, body = await clients.post(large(0, 80))
    assert (status, json.loads(body)["error"]["code"]) == (413, "reply_too_large") and b"--requests-mb" in body
    assert service.metrics.registry.get_sample_value("hachimi_cache_misses_total") == before


async def test_the_weighted_copies_of_one_window_count_each(service):
    def weighted(count):
        return {"prompts": [f"(a:1.{n})" for n in range(1, count)], "model": "small", "dialect": "comfyui"}

    async with Clients(create_api(service)) as clients:
        statuses = [(await clients.post(weighted(200)))[0] for _ in range(2)]
    assert statuses == [200, 503]


async def test_bodies_count_too(service):
    body = {"prompts": "a fox", "model": "small"}
    async with Clients(create_api(service)) as clients:
        await clients.post(body | {"prompts": ["a fox"] * 100})
        before = held(service)
        await clients.post(body | {"prompts": ["a fox" + " " * 1000] * 100})
        assert held(service) - 2 * before == 100_000


@pytest.mark.parametrize("encode", [replies.as_safetensors, replies.as_json])
async def test_a_reader_of_a_huge_window_is_handed_only_a_small_part_at_a_time(encode):
    window, sizes = np.zeros((512, 4096), np.float16), []

    async def send(message):
        sizes.append(len(message.get("body", b"")))

    reply = encode({"text_embeds": Scattered(window.shape, [window])}, {"identity": "x"}, {})
    await reply({}, None, send)
    assert sum(sizes) == int(reply.headers["Content-Length"]) and max(sizes) <= MIB
