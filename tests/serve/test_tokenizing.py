"""Long requests and the tokenizer's queues, without Ray. Serve cancels the task of a request whose client has left."""

import asyncio
import contextlib
import json
import threading

import httpx2
import pytest

from hachimi_ray.serve.http.routes import create_api
from hachimi_ray.text.lexicon import Lexicon
from tests.serve.conftest import service_over

pytestmark = pytest.mark.anyio

SMALL = {"prompts": [f"a red fox number {number}" for number in range(20)]}
ROUTES = {"/v1/encode": "prompts", "/v1/embeddings": "input", "/v1/tokenize": "prompts"}


def long_prompts(client, count=25):
    return [f"long {client} {number} ".ljust(20_000) for number in range(count)]


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Held:
    """Lists the long prompts that reach the tokenizer, and holds them there until `open` is set."""

    def __init__(self):
        self.prompts, self.open = [], threading.Event()

    async def reached(self):
        async with asyncio.timeout(60):
            while not self.prompts:
                await asyncio.sleep(0.01)


@pytest.fixture
def held(monkeypatch):
    held, real = Held(), Lexicon.tokenize

    def tokenize(self, texts):
        if long := [text.strip() for text in texts if text.startswith("long ")]:
            held.prompts += long
            assert held.open.wait(60)
        return real(self, texts)

    monkeypatch.setattr(Lexicon, "tokenize", tokenize)
    return held


@contextlib.asynccontextmanager
async def client_of(actor, held, **options):
    transport = httpx2.ASGITransport(create_api(service_over(actor, **options)))
    try:
        async with asyncio.timeout(30), httpx2.AsyncClient(transport=transport, base_url="http://here") as http:
            yield http
    finally:
        held.open.set()


async def started(http, bodies, route="/v1/encode"):
    """Tasks for requests that have been read, and so queued or refused."""
    read = []

    async def content(body):
        yield json.dumps(body).encode()
        read.append(body)

    tasks = [asyncio.create_task(http.post(route, content=content(body))) for body in bodies]
    while len(read) < len(bodies):
        await asyncio.sleep(0)
    return tasks


async def test_small_requests_and_metrics_are_answered_while_long_ones_fill_their_queue(actor, held):
    async with client_of(actor, held, max_queue=40) as http:
        await http.post("/v1/encode", json=SMALL)
        long = await started(http, [{"prompts": long_prompts(client)} for client in range(40)])
        await held.reached()
        assert (await http.post("/v1/encode", json=SMALL)).headers["X-Cached-Windows"] == "20"
        assert (await http.post("/v1/encode", json={"prompts": ["a new fox " * 20] * 100})).status_code == 200
        assert 'hachimi_tokenizing_requests{replica="here"} 3.0' in (await http.get("/metrics")).text
        assert [task.result().status_code for task in long if task.done()] == [503] * 37


@pytest.mark.parametrize(("route", "field"), ROUTES.items())
async def test_tokenizing_stops_when_the_client_leaves_and_frees_its_place(actor, held, route, field):
    async with client_of(actor, held, max_queue=32) as http:
        leaving = await started(http, [{field: long_prompts(client)} for client in range(3)], route)
        await held.reached()
        for task in leaving:
            task.cancel()
        await asyncio.wait(leaving)
        held.open.set()
        assert (await http.post(route, json={field: long_prompts("last", 7)})).status_code == 200
    assert held.prompts == ["long 0 0", *(f"long last {number}" for number in range(7))]


async def test_one_long_second_prompt_counts_once_for_each_prompt(actor, held):
    body = {"prompts": ["a"] * 256, "prompts_2": long_prompts(0, 1)}
    async with client_of(actor, held, max_queue=100) as http:
        first, second = await started(http, [body, body])
        await held.reached()
        assert (await second).status_code == 503
        assert held.prompts == ["long 0 0"]
        first.cancel()


@pytest.mark.parametrize(("limit", "accepted"), [({"max_queue": 2}, 2), ({"max_wait": 0}, 1)])
async def test_requests_that_wait_for_the_tokenizer_count_against_the_limits(actor, held, limit, accepted):
    async with client_of(actor, held, **limit) as http:
        await http.post("/v1/tokenize", json={"prompts": " " * 20_000})  # shows the tokenizer's speed
        tasks = await started(http, [{"prompts": long_prompts(client, 1)} for client in range(4)], "/v1/tokenize")
        held.open.set()
        replies = await asyncio.gather(*tasks)
    assert [reply.status_code for reply in replies] == [200] * accepted + [503] * (4 - accepted)
    assert replies[-1].json()["error"]["code"] == "overloaded" and int(replies[-1].headers["Retry-After"]) >= 1
    assert len(held.prompts) == accepted
