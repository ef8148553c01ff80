"""What several models and per-request LoRAs cost `hachimi serve`, on loopback.

cached     the rate of cached replies for each kind of request, timed in turns
switching  the replica's memory while 12 clients ask for 3 models and 20 LoRAs, of which 2 models fit
"""

import asyncio
import contextlib
import itertools
import random
import re
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx2

from benchmarks.adapters import write_lora
from benchmarks.cache import model_of
from benchmarks.report import print_heading, print_table
from benchmarks.serving import Server, session_for, started
from hachimi_ray.checkpoint.generate import generate_checkpoint
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder.selection import resolve_spec
from hachimi_ray.encoder.sizing import model_bytes
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.options import ModelOptions

SECTIONS = ("cached", "switching")
SERVE = ("hachimi_ray", "serve", "--max-replicas", 1)
PLAIN = {"prompts": "blurry, low quality"}
LORAS, RANK = 20, 32


async def send(server: Server, bodies: Any, clients: int) -> int:
    """The clients share the iterator `bodies`. Returns how many it had."""

    async def client() -> int:
        count = 0
        for body in bodies:
            async with session.post("/v1/encode", json=body, raise_for_status=True) as response:
                async for _ in response.content.iter_chunks():
                    pass
            count += 1
        return count

    async with session_for(server) as session:
        return sum(await asyncio.gather(*(client() for _ in range(clients))))


def one_turn(server: Server, body: dict[str, Any], requests: int) -> tuple[float, float]:
    """Replies per second from 16 clients, and the replica's CPU seconds per reply."""
    replica = server.replica()
    start, cpu = time.perf_counter(), sum(replica.cpu_times()[:2])
    count = asyncio.run(send(server, itertools.repeat(body, requests), 16))
    return count / (time.perf_counter() - start), (sum(replica.cpu_times()[:2]) - cpu) / count


def cached(model: str, loras: Path, baseline: Path | None, rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        kinds = {}
        if baseline:
            other = stack.enter_context(started(*SERVE, "--model", model, "--port", checkout=baseline))
            kinds["plain, from --baseline"] = other, PLAIN
        one = stack.enter_context(started(*SERVE, "--model", model, "--lora-dir", loras, "--port"))
        named = stack.enter_context(started(*SERVE, "--checkpoint", f"base={model}", "--port"))
        kinds |= {
            "plain": (one, PLAIN),
            "with a LoRA": (one, PLAIN | {"loras": [{"name": "0", "scale": 0.8}]}),
            "with a weight": (one, {"prompts": "(blurry:1.2), low quality", "dialect": "comfyui"}),
            "for a --checkpoint": (named, PLAIN | {"model": "base"}),
        }
        for server, body in kinds.values():
            one_turn(server, body, 100)
        turns = [[one_turn(server, body, 800) for server, body in kinds.values()] for _ in range(rounds)]
    rows = [
        [
            kind,
            f"{statistics.median(turn[n][0] for turn in turns):,.0f}",
            f"{statistics.median(turn[n][0] / turn[0][0] for turn in turns):.0%}",
            f"{1000 * statistics.median(turn[n][1] for turn in turns):.2f}",
        ]
        for n, kind in enumerate(kinds)
    ]
    print(f"One cached prompt from 16 clients, medians of {rounds} turns:\n")
    print_table(["request", "replies/s", "of the first row", "the replica's CPU ms per reply"], rows)


def switching(size: str, loras: Path, folder: Path, rounds: int) -> None:
    models = {f"model{seed}": generate_checkpoint(folder / str(seed), size=size, seed=seed) for seed in range(3)}
    options = ModelOptions(model=models["model0"])
    spec = resolve_spec(options, open_checkpoint(options))
    bound = round(2.7 * model_bytes(spec, detect_hardware_profile()) / 2**20)  # two models and their LoRAs
    flags = [part for name, model in models.items() for part in ("--checkpoint", f"{name}={model}")]
    choices, draw, rows = list(itertools.product(models, range(LORAS))), random.Random(0), []
    with started(*SERVE, *flags, "--lora-dir", loras, "--models-mb", bound, "--cache-mb", 0, "--port") as server:
        for number in range(1, rounds + 1):
            draw.shuffle(choices)
            bodies = (PLAIN | {"model": model, "loras": [{"name": str(lora)}]} for model, lora in choices)
            start, count = time.perf_counter(), asyncio.run(send(server, bodies, 12))
            seconds, page = time.perf_counter() - start, httpx2.get(f"{server.url}/metrics", trust_env=False).text
            loads = sum(map(float, re.findall(r"^hachimi_model_loads_total\S* (\S+)", page, re.MULTILINE)))
            resident = server.replica().memory_info().rss >> 20
            rows.append([number, f"{count / seconds:.2f}", f"{loads:.0f}", f"{resident:,}"])
    print(f"Each round asks for all {len(choices)} pairs of a model and a LoRA, with `--models-mb {bound}`:\n")
    print_table(["round", "replies/s", "model loads so far", "the replica's resident MiB"], rows)


def run(
    *,
    only: Sequence[str] = SECTIONS,
    model: str | None = None,
    size: str = "full",
    rounds: int = 7,
    baseline: Path | None = None,
    scratch: Path,
) -> None:
    print_heading(model := model_of(model, size))
    (loras := scratch / "loras").mkdir()
    checkpoint = open_checkpoint(ModelOptions(model=model))
    for seed in range(LORAS if "switching" in only else 1):
        write_lora(loras / f"{seed}.safetensors", checkpoint, RANK, seed)
    if "cached" in only:
        cached(model, loras, baseline, rounds)
    if "switching" in only:
        switching(size, loras, scratch, rounds)
