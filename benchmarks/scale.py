"""Costs that must not grow faster than the job. The model is tiny, and stores have one-value tensors.

planning  `hachimi extract --dry-run` on 1 and 10 million distinct captions: reading, tokenizing and placing
pool      the whole job on 1 and 8 simulated GPUs, with encoding replaced by a wait of --seconds
flat-out  the same on 8 actors and 10 million captions, without the wait: the most that this machine can feed
append    100 rows appended to a store of 100,000 rows and to one of 10 million, in turns
sources   100 rows appended to stores of 20, 200 and 1,000 input files
requests  the requests that planning sends to a local S3 server, for 1 and 10 million rows (needs the dev packages)
"""

import contextlib
import functools
import logging
import math
import os
import statistics
import tempfile
import threading
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil

from benchmarks.cache import CAPTIONS, generated_model
from benchmarks.processes import in_fresh_process, peak_host_bytes, run_python
from benchmarks.report import megabytes, print_heading, print_table
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions
from hachimi_ray.store.shard import write_shard
from testbed.prompts import write_captions

SECTIONS = ("planning", "pool", "flat-out", "append", "sources", "requests")


def write_blank_shard(root, identity: str, precision: str, storage, keys) -> int:
    text, pooled = np.zeros((len(keys), 77, 1), np.float16), np.zeros((len(keys), 1), np.float16)
    return write_shard(root, identity, precision, storage, keys, {"text_embeds": text, "pooled_text_embeds": pooled})


def sized_for_blanks() -> contextlib.AbstractContextManager:
    """Without this, a run would stop because the disk can't hold real embeddings."""
    return mock.patch("hachimi_ray.batch.steps.plan.window_bytes", lambda *sizes: 172)


def plan(file: Path, model: Path) -> tuple[float, int, int]:
    from hachimi_ray.batch.run import run_extract

    logging.disable()  # a dry run warns that this disk could not hold the result
    start = time.perf_counter()
    options = ModelOptions(model=str(model)), InputOptions(), RunOptions(dry_run=True)
    summary = run_extract([file], file.with_suffix(""), *options)
    return time.perf_counter() - start, peak_host_bytes(), summary.encoded


class Waiting:
    """Stands in for an EncoderActor on a device that does `rate` windows per second."""

    hardware = "a wait"

    def __init__(self, spec, *, rate: float, actors: int, folder: Path, **share) -> None:
        self.identity, self.rate, self.device = spec.identity, rate, threading.Lock()
        # Actors that share a few cores start one after another, so the clock starts when all are up.
        (folder / uuid.uuid4().hex).touch()
        while len(list(folder.iterdir())) < actors:
            time.sleep(0.02)

    def write_shard(self, root, storage, keys, ids, on_batch) -> int:
        with self.device:
            time.sleep(len(keys) / self.rate)
        return write_blank_shard(root, self.identity, "fp16", storage, keys)


@dataclass(frozen=True)
class Job:
    rate: float  # windows per second, while encoding
    seconds: float
    shards: int
    table_bytes: int
    scratch_bytes: int
    driver_bytes: int
    growth: float  # the driver's, in bytes per window


def folder_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def run_job(source: Path, model: Path, folder: Path, rate: float, actors: int, count: int) -> Job:
    from hachimi_ray.batch.run import run_extract
    from hachimi_ray.batch.steps.encode import encode_on_ray
    from hachimi_ray.cluster import connect

    with (
        tempfile.TemporaryDirectory(dir=folder) as name,
        mock.patch.dict(
            "os.environ", CUDA_VISIBLE_DEVICES=",".join(map(str, range(actors))), HACHIMIMT_AUTO_ALL_GPUS="1"
        ),
        mock.patch.object(connect, "cuda_device_count", lambda: actors),
        sized_for_blanks(),
    ):
        folder = Path(name)
        (folder / "up").mkdir()
        file = write_captions(source, count, folder / "captions.txt")
        actor = functools.partial(Waiting, rate=rate, actors=actors, folder=folder / "up")
        options = ModelOptions(model=str(model)), InputOptions(), RunOptions(actors=str(actors))
        store, scratch, memory = folder / "store", [], {}

        def on_progress(done, total):
            if done > total / 10:
                info = psutil.Process().memory_info()
                memory[done] = info.rss - info.shared

        def encode(work, session):
            scratch.append(folder_bytes(store))
            return encode_on_ray(work, session, make_actor=actor)

        start = time.perf_counter()
        with mock.patch("hachimi_ray.batch.steps.encode.encode_on_ray", encode):
            summary = run_extract([file], store, *options, on_progress=on_progress)
        seconds, peak = time.perf_counter() - start, peak_host_bytes()
        tables = folder_bytes(store / "index") + folder_bytes(store / "keys")
        shards, growth = len(list(store.glob("shards/*/*"))), np.polyfit(list(memory), list(memory.values()), 1)[0]
        return Job(summary.steady_rate, seconds, shards, tables, scratch[0], peak, growth)


def planning(source: Path, model: Path, scratch: Path, largest: int) -> None:
    rows, times = [], []
    for count in (largest // 10, largest):
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            file = write_captions(source, count, Path(folder) / "captions.txt")
            seconds, peak, windows = in_fresh_process(plan, file, model)
        times.append(seconds)
        rows.append([f"{count:,}", f"{windows:,}", f"{seconds:.0f} s", f"{seconds / times[0]:.1f}", megabytes(peak)])
    print_table(["prompts", "windows to encode", "time", "ratio", "driver's peak memory"], rows)


def pool(source: Path, model: Path, scratch: Path, seconds: float) -> None:
    rows = []
    for rate in (1000, 4900):
        jobs = [in_fresh_process(run_job, source, model, scratch, rate, n, int(rate * n * seconds)) for n in (1, 8)]
        one, eight = (job.rate for job in jobs)
        rows.append([f"{rate:,}", f"{one:,.0f}", f"{eight:,.0f}", f"{eight / one / 8:.0%}"])
    print_table(["each device's windows per second", "1 actor", "8 actors", "scaling"], rows)


def flat_out(source: Path, model: Path, scratch: Path, count: int) -> None:
    job = in_fresh_process(run_job, source, model, scratch, math.inf, 8, count)
    figures = {
        "windows per second": f"{job.rate:,.0f}",
        "shards": f"{job.shards:,}",
        "time before and after encoding": f"{job.seconds - count / job.rate:.0f} s",
        "driver's peak memory": megabytes(job.driver_bytes),
        "its growth while encoding": f"{job.growth:.1f} bytes per prompt",
        "tables": f"{job.table_bytes / count:.0f} bytes per prompt",
        "scratch files": f"{job.scratch_bytes / count:.0f} bytes per prompt",
    }
    print_table([f"{count:,} prompts", ""], figures.items())


class Planned(Exception):
    pass


def write_blanks(work, session):
    from hachimi_ray.batch.steps.encode import encode_in_process

    def blanks(root, storage, keys, ids, on_batch):
        yield functools.partial(write_blank_shard, root, work.spec.identity, "fp32", storage, keys)

    actor = SimpleNamespace(hardware="none", profile=SimpleNamespace(has_cuda=False), encode_shards=blanks)
    return encode_in_process(work, actor, 768)


def only_fetch_work(work, session):
    for part in np.flatnonzero(work.missing):
        next(work.batches(int(part), 768))
    raise Planned


def extract(inputs: list[Path], out: Path | str, model: Path, append: bool = False, encode=write_blanks) -> float:
    """The seconds that a run takes without its imports and without an encoder."""
    from hachimi_ray.batch.run import run_extract

    logging.disable()
    with (
        mock.patch("hachimi_ray.batch.steps.encode.encode_on_ray", encode),
        sized_for_blanks(),
        contextlib.suppress(Planned),
    ):
        start = time.perf_counter()
        run_extract(inputs, out, ModelOptions(model=str(model)), InputOptions(), RunOptions(append=append))
    return time.perf_counter() - start


def new_rows(folder: Path) -> Path:
    file = folder / f"{uuid.uuid4().hex}.txt"
    file.write_text("".join(f"a photo of {file.stem}, number {number}\n" for number in range(100)))
    return file


def append_without_encoder(store: Path, model: Path) -> float:
    return in_fresh_process(extract, [new_rows(store.parent)], store, model, True)


def append_as_command(store: Path, model: Path) -> float:
    arguments = ["extract", new_rows(store.parent), "--out", store, "--model", model, "--append"]
    return run_python("-m", "hachimi_ray", *arguments).seconds


def append(source: Path, model: Path, folder: Path, largest: int) -> None:
    stores = {count: folder / f"store-{count}" for count in (largest // 100, largest)}
    for count, store in stores.items():
        in_fresh_process(extract, [write_captions(source, count, folder / f"{count}.txt")], store, model)
    rows = []
    for name, timed in (
        ("`hachimi extract --append`", append_as_command),
        ("planning and commit", append_without_encoder),
    ):
        rounds = [[timed(store, model) for store in stores.values()] for _ in range(3)]
        small, large = (f"{statistics.median(each):.2f} s" for each in zip(*rounds, strict=True))
        rows.append([name, small, large, f"{statistics.median(large / small for small, large in rounds):.2f}"])
    print_table(["appending 100 rows", *(f"to {count:,}" for count in stores), "ratio"], rows)


def sources(model: Path, folder: Path) -> None:
    rows = []
    for count in (20, 200, 1000):
        in_fresh_process(extract, [new_rows(folder) for _ in range(count)], store := folder / f"sources-{count}", model)
        rows.append(
            [f"{count:,}", f"{statistics.median(append_without_encoder(store, model) for _ in range(3)):.2f} s"]
        )
    print_table(["earlier inputs", "planning and commit of an append"], rows)


def requests(source: Path, model: Path, folder: Path, largest: int) -> None:
    from testbed.s3_proxy import FlakyProxy
    from testbed.s3_server import running_server

    counts = {}
    with (
        running_server(folder) as server,
        FlakyProxy(server.port) as proxy,
        mock.patch.dict(os.environ, server.environment, AWS_ENDPOINT_URL=proxy.endpoint),
    ):
        for count in (largest // 10, largest):
            file, out = write_captions(source, count, folder / f"{count}.txt"), f"s3://{server.new_bucket()}/store"
            proxy.requests.clear()
            in_fresh_process(extract, [file], out, model, False, only_fetch_work)
            counts[count] = len(proxy.requests)
    rows = [[f"{rows:,}", f"{sent:,}", f"{sent / counts[largest // 10]:.1f}"] for rows, sent in counts.items()]
    print_table(["rows", f"requests to {server.kind}", "ratio"], rows)


def run(
    *,
    only: Sequence[str] = SECTIONS,
    prompts: Path = CAPTIONS,
    rows: int = 10_000_000,
    seconds: float = 25,
    scratch: Path,
) -> None:
    print_heading(model := generated_model("tiny"))
    if "planning" in only:
        planning(prompts, model, scratch, rows)
    if "pool" in only:
        pool(prompts, model, scratch, seconds)
    if "flat-out" in only:
        flat_out(prompts, model, scratch, rows)
    if "append" in only:
        append(prompts, model, scratch, rows)
    if "sources" in only:
        sources(model, scratch)
    if "requests" in only:
        requests(prompts, model, scratch, rows)
