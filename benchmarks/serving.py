"""`hachimi serve` under load, on loopback, with the clients on the same machine.

load       distinct prompts from 1, 16 and 64 clients, beside a plain FastAPI app and our in-process rate
cached     one repeated prompt
overload   ten times the in-process rate, with the server's memory over time
abandoned  a small request and /metrics, beside eight clients that send very long prompts and hang up
readers    the replica's memory, and a small request, while 32 clients read replies of FLUX.1's size slowly
"""

import asyncio
import contextlib
import itertools
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import aiohttp
import httpx2
import numpy as np
import psutil

from benchmarks.cache import CAPTIONS, model_of
from benchmarks.processes import in_fresh_process
from benchmarks.report import print_heading, print_table
from hachimi_ray.errors import HachimiError
from hachimi_ray.serve.deploy.proxy import reserve_address
from hachimi_ray.serve.options import MIB
from testbed.prompts import captions

CLIENTS = (1, 16, 64)
SECTIONS = ("load", "cached", "overload", "abandoned", "readers")
OVERLOAD_WAIT, OVERLOAD_CACHE_MB = 10, 4
MAX_ARRIVAL_RATE = 200  # requests per second that one client process can send while reading the replies
READERS, READER_PROMPTS, READER_BYTES_PER_SECOND = 32, 64, 256 << 10


@dataclass(frozen=True)
class Reply:
    status: int  # 0: no reply
    seconds: float
    size: int


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process

    def megabytes(self) -> float:
        """Resident memory, summed over the server's processes."""
        total = 0
        for process in (self.process, *self.process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        return total / 2**20

    def replica(self) -> psutil.Process:
        return next(each for each in self.process.children(recursive=True) if "ServeReplica" in each.cmdline()[0])


@contextlib.contextmanager
def started(*arguments: object, checkout: Path | None = None) -> Iterator[Server]:
    """Runs `python -m ARGUMENTS PORT` until the block ends, from this source or from another `checkout`."""
    environment = os.environ | ({"PYTHONPATH": str(checkout.absolute())} if checkout else {})
    with contextlib.ExitStack() as stack, tempfile.TemporaryFile("w+") as log:
        _, port = reserve_address("127.0.0.1", 0, stack)
        command = [sys.executable, "-m", *map(str, arguments), str(port)]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, cwd=checkout)
        try:
            url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 600
            while not is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise HachimiError(f"{arguments[0]} did not start:\n{log.read()[-4000:]}")
                time.sleep(0.5)
            yield Server(url, psutil.Process(process.pid))
        finally:
            process.terminate()
            process.wait()


def is_healthy(url: str) -> bool:
    with contextlib.suppress(httpx2.TransportError):
        return httpx2.get(f"{url}/health", trust_env=False).is_success
    return False


def in_process_rate(model: str, prompts: list[str], seconds: float) -> tuple[float, float]:
    """Prompts per second from `Encoder.encode`, with whole batches and with one prompt at a time."""
    from hachimi_ray import Encoder

    encoder = Encoder.load(model)
    engine = encoder._engine
    count = engine.batch_size * (4 if engine.profile.has_cuda else 1)  # a GPU overlaps one batch's copy with the next
    source = distinct(prompts)

    def rate(size: int) -> float:
        encoder.encode(itertools.islice(source, size))
        start, done = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            done += len(encoder.encode(itertools.islice(source, size)).text_embeds)
        return done / (time.perf_counter() - start)

    return rate(count), rate(1)


def distinct(prompts: list[str]) -> Iterator[str]:
    return (f"{number} {prompt}" for number, prompt in enumerate(itertools.cycle(prompts)))


def session_for(server: Server) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        server.url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(300), read_bufsize=2**19
    )


async def post(session: aiohttp.ClientSession, prompts: list[str]) -> Reply:
    start, status, size = time.perf_counter(), 0, 0
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with session.post("/v1/encode", json={"prompts": prompts}) as response:
            size = sum([len(chunk) async for chunk, _ in response.content.iter_chunks()])
            status = response.status
    return Reply(status, time.perf_counter() - start, size)


async def closed_loop(server: Server, prompts: Iterator[str], clients: int, seconds: float, most: float) -> list[str]:
    """Each client sends its next request on a reply, until the time is up or `most` have been sent."""
    replies: list[Reply] = []
    sent = itertools.count(clients)

    async def client() -> None:
        replies.append(await post(session, [next(prompts)]))
        while time.perf_counter() - start < seconds and next(sent) < most:
            replies.append(await post(session, [next(prompts)]))

    async with session_for(server) as session:
        await post(session, [next(prompts)])
        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(clients)))
        rate = len(replies) / (time.perf_counter() - start)
    if failed := [reply.status for reply in replies if reply.status != 200]:
        raise HachimiError(f"{len(failed)} of {len(replies)} requests failed, the first with status {failed[0]}.")
    return [f"{len(replies)} x {replies[0].size / 1000:.0f} KB", f"{rate:.2f}", *percentiles(replies)]


def percentiles(replies: list[Reply]) -> list[str]:
    if not replies:
        return ["-", "-"]
    return [f"{1000 * value:,.1f}" for value in np.percentile([reply.seconds for reply in replies], [50, 99])]


def load_rows(server: Server, prompts: list[str], rate: float, seconds: float) -> list[list[str]]:
    source = distinct(prompts)
    return [asyncio.run(closed_loop(server, source, n, seconds, 1.5 * rate * seconds)) for n in CLIENTS]


async def overload(server: Server, prompts: list[str], rate: float, seconds: float) -> None:
    """Send requests at a fixed rate, without waiting for earlier ones to finish."""
    each = math.ceil(10 * rate / MAX_ARRIVAL_RATE)
    arrivals, source = 10 * rate / each, distinct(prompts)
    tasks, memory = [], [(0.0, server.megabytes())]
    async with session_for(server) as session:
        start = time.perf_counter()
        while (now := time.perf_counter() - start) < seconds:
            while len(tasks) <= now * arrivals:
                tasks.append(asyncio.create_task(post(session, list(itertools.islice(source, each)))))
            if now >= len(memory) * seconds / 8:
                memory.append((now, await asyncio.to_thread(server.megabytes)))
            await asyncio.sleep(1 / arrivals)
        replies = await asyncio.gather(*tasks)
        memory.append((time.perf_counter() - start, server.megabytes()))
    offered = len(tasks) * each / seconds
    print(
        f"Overload: {offered:.1f} prompts per second ({offered / rate:.1f} times "
        f"the in-process rate) for {seconds:.0f} s, {each} per request, "
        f"with `--max-wait {OVERLOAD_WAIT} --cache-mb {OVERLOAD_CACHE_MB}`.\n"
    )
    groups = {
        "answered": [reply for reply in replies if reply.status == 200],
        "refused (503)": [reply for reply in replies if reply.status == 503],
        "anything else": [reply for reply in replies if reply.status not in (200, 503)],
    }
    print_table(["outcome", "requests", "p50 ms", "p99 ms"], [[k, len(v), *percentiles(v)] for k, v in groups.items()])
    print_table(["second", *(f"{at:.0f}" for at, _ in memory)], [["resident MiB", *(f"{mb:,.0f}" for _, mb in memory)]])


async def abandoned(server: Server, prompts: list[str]) -> None:
    """Eight clients each send 25 prompts of 20,000 characters, and hang up after two seconds."""
    small, draw = prompts[:20], random.Random(0)
    # Text without spaces is the slowest to tokenize, since no word of it has been seen before.
    alphabet = [chr(0x4E00 + n) for n in range(50)] + ["!"] * 20
    large = [["".join(draw.choices(alphabet, k=20_000)) for _ in range(25)] for _ in range(16)]

    async def scrape() -> float:
        start = time.perf_counter()
        async with session.get("/metrics", raise_for_status=True) as response:
            await response.read()
        return time.perf_counter() - start

    async def probe() -> list[str]:
        reply, scraping = await asyncio.gather(post(session, small), scrape())
        if reply.status != 200:
            raise HachimiError(f"The small request failed with status {reply.status}.")
        return [f"{1000 * seconds:,.0f}" for seconds in (reply.seconds, scraping)]

    async def send(bodies: list[list[str]]) -> list[asyncio.Task[aiohttp.ClientResponse]]:
        encoded = [json.dumps({"prompts": body}, ensure_ascii=False).encode() for body in bodies]
        clients = [asyncio.create_task(session.post("/v1/encode", data=body)) for body in encoded]
        await asyncio.sleep(2)
        return clients

    async def hang_up(clients: list[asyncio.Task[aiohttp.ClientResponse]]) -> None:
        for client in clients:
            if client.done():
                client.result().raise_for_status()
                client.result().close()
            client.cancel()
        await asyncio.gather(*clients, return_exceptions=True)

    async with session_for(server) as session:
        await probe()  # fills the cache
        rows = [["idle", *await probe()]]
        await hang_up(await send(large[:8]))
        rows.append(["the eight have just hung up", *await probe()])
        clients = await send(large[8:])
        rows.append(["eight more are still waiting", *await probe()])
        await hang_up(clients)
    print("A cached request of 20 prompts, beside eight clients that each send 25 prompts of 20,000 characters:\n")
    print_table(["when", "the request, ms", "/metrics, ms"], rows)


def thin_flux(folder: Path) -> Path:
    """A tiny FLUX.1 whose T5 has the real width. Its replies have the real size, but take little time to compute."""
    from testbed.random_models import LANGUAGE_SIZES, generate_family

    width = LANGUAGE_SIZES["full"]["t5"][0]
    with mock.patch.dict(LANGUAGE_SIZES["tiny"], t5=(width, *LANGUAGE_SIZES["tiny"]["t5"][1:])):
        return generate_family(folder / "flux", "flux1", layers=1)


async def slow_readers(server: Server, seconds: float) -> None:
    """All clients ask at once. Those that are answered go on reading slowly until the end."""
    replica, sizes, statuses = server.replica(), set(), []

    def prompts_of(client: int) -> list[str]:
        return [f"a red fox {client} {number}" for number in range(READER_PROMPTS)]

    async def read_slowly(client: int) -> None:
        async with session.post("/v1/encode", json={"prompts": prompts_of(client)}) as response:
            statuses.append(response.status)
            sizes.add(response.content_length or 0)
            while await response.content.read(READER_BYTES_PER_SECOND // 4):
                await asyncio.sleep(0.25)

    async def ask_the_other_model(prompt: str) -> int:
        async with session.post("/v1/encode", json={"prompts": prompt, "model": "other"}) as response:
            await response.read()
            return response.status

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        await ask_the_other_model("loads it")
        await post(session, prompts_of(-1)[:8])  # so that the working memory of a batch is in use
        limits = (await (await session.get("/info")).json())["limits"]
        peak = idle = replica.memory_info().rss
        readers, small = [asyncio.create_task(read_slowly(client)) for client in range(READERS)], []
        last_start = math.inf
        while time.perf_counter() < last_start + seconds:
            small.append(await ask_the_other_model(f"a small request {len(small)}"))
            peak = max(peak, replica.memory_info().rss)
            for reader in readers:
                if reader.done():
                    reader.result()
            if len(statuses) == READERS:
                last_start = min(last_start, time.perf_counter())
            await asyncio.sleep(0.5)
        reading = sum(not reader.done() for reader in readers)
        for reader in readers:
            reader.cancel()
        await asyncio.gather(*readers, return_exceptions=True)
    bound = idle + limits["request_bytes"] + limits["cache_bytes"]
    print(
        f"{READERS} clients each ask for {max(sizes) / 1e6:.0f} MB, and read {READER_BYTES_PER_SECOND >> 10} KiB/s:\n"
    )
    counts = [reading, statuses.count(503), f"{small.count(200)} of {len(small)}"]
    print_table(
        ["still reading", "refused (503)", "small requests answered", "idle MiB", "peak MiB", "bound MiB"],
        [[*counts, *(f"{size // MIB:,}" for size in (idle, peak, bound))]],
    )
    if peak > bound or set(small) != {200}:
        raise HachimiError("The replica went over its bound, or did not answer a small request.")


def run(
    *,
    only: Sequence[str] = SECTIONS,
    model: str | None = None,
    size: str = "full",
    prompts: Path = CAPTIONS,
    seconds: float = 12,
    scratch: Path,
) -> None:
    texts, model = captions(prompts, 5000), model_of(model, size)
    print_heading(model)
    ours = ("hachimi_ray", "serve", "--model", model, "--max-replicas", 1)
    columns = ["replies", "requests/s", "p50 ms", "p99 ms"]

    if {"load", "overload"} & set(only):
        rate, alone = in_fresh_process(in_process_rate, model, texts, seconds)
        print(f"In-process: {rate:.2f} prompts per second, or {alone:.2f} one at a time.\n", flush=True)

    if {"load", "cached"} & set(only):
        with started(*ours, "--port") as server:
            if "cached" in only:
                same = itertools.repeat("blurry, low quality")
                rows = [[n, *asyncio.run(closed_loop(server, same, n, seconds / 3, math.inf))] for n in CLIENTS]
                print("One cached prompt:\n")
                print_table(["clients", *columns], rows)
            if "load" in only:
                served = load_rows(server, texts, rate, seconds)

    if "load" in only:
        after = in_fresh_process(in_process_rate, model, texts, seconds)
        print("In-process again, since machines drift: {:.2f} and {:.2f}.\n".format(*after), flush=True)
        rate = (rate + after[0]) / 2
        with started("benchmarks.plain_app", model) as server:
            plain = load_rows(server, texts, rate, seconds)
        rows = []
        for clients, own, peer in zip(CLIENTS, served, plain, strict=True):
            ratios = [f"{float(own[1]) / float(peer[1]):.2f}", f"{float(own[1]) / rate:.0%}"]
            rows += [[clients, "hachimi serve", *own, *ratios], [clients, "FastAPI + diffusers", *peer, "", ""]]
        print("Distinct prompts, one per request:\n")
        print_table(["clients", "server", *columns, "times the plain app", "of in-process"], rows)

    if "overload" in only:
        # A cache that is still filling would look like a leak.
        with started(*ours, "--max-wait", OVERLOAD_WAIT, "--cache-mb", OVERLOAD_CACHE_MB, "--port") as server:
            asyncio.run(overload(server, texts, rate, 4 * seconds))

    if "abandoned" in only:
        with started(*ours, "--port") as server:
            asyncio.run(abandoned(server, texts))

    if "readers" in only:
        models = ("--checkpoint", f"flux={thin_flux(scratch)}", "--checkpoint", f"other={model}")
        # Only memory is to refuse a request, however slow this machine is.
        with started("hachimi_ray", "serve", *models, "--max-replicas", 1, "--max-wait", 1e6, "--port") as server:
            asyncio.run(slow_readers(server, seconds))
