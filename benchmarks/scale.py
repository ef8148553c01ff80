"""How planning grows with the input, and how encoding grows with the pool.

planning  `hachimi extract --dry-run` on 1 and 10 million distinct captions: reading, tokenizing and placing.
pool      The whole job on 1 and 8 simulated GPUs, with encoding replaced by a wait and one-value tensors.
flat-out  The same on 8 actors and 10 million captions, without the wait: the most that this machine can feed.
"""

import argparse
import functools
import logging
import math
import tempfile
import threading
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from benchmarks.processes import in_fresh_process, peak_host_bytes
from benchmarks.report import generated_model, hardware_line, print_table
from hachimi_ray.cli.console import run_guarded
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions
from hachimi_ray.store.shard import write_shard
from testbed.prompts import DATA, write_captions

SECTIONS = ("planning", "pool", "flat-out")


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
        text, pooled = np.zeros((len(keys), 77, 1), np.float16), np.zeros((len(keys), 1), np.float16)
        return write_shard(
            root, self.identity, "fp16", storage, keys, {"text_embeds": text, "pooled_text_embeds": pooled}
        )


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


def run_job(source: Path, model: Path, rate: float, actors: int, count: int) -> Job:
    from unittest import mock

    from benchmarks.scale import Waiting  # under the name by which workers import it
    from hachimi_ray.batch.run import run_extract
    from hachimi_ray.batch.steps.encode import encode_on_ray
    from hachimi_ray.cluster import connect

    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.dict(
            "os.environ", CUDA_VISIBLE_DEVICES=",".join(map(str, range(actors))), HACHIMIMT_AUTO_ALL_GPUS="1"
        ),
        mock.patch.object(connect, "cuda_device_count", lambda: actors),
        mock.patch("hachimi_ray.batch.steps.plan.window_bytes", lambda *sizes: 172),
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


def planning(source: Path, model: Path, smaller: int) -> None:
    rows, times = [], []
    for count in (smaller, 10 * smaller):
        with tempfile.TemporaryDirectory() as folder:
            file = write_captions(source, count, Path(folder) / "captions.txt")
            seconds, peak, windows = in_fresh_process(plan, file, model)
        times.append(seconds)
        rows.append([f"{count:,}", f"{windows:,}", f"{seconds:.0f} s", f"{seconds / times[0]:.1f}", megabytes(peak)])
    print_table(["prompts", "windows to encode", "time", "ratio", "driver's peak memory"], rows)


def pool(source: Path, model: Path, seconds: int) -> None:
    rows = []
    for rate in (1000, 4900):
        one, eight = (in_fresh_process(run_job, source, model, rate, n, rate * n * seconds).rate for n in (1, 8))
        rows.append([f"{rate:,}", f"{one:,.0f}", f"{eight:,.0f}", f"{eight / one / 8:.0%}"])
    print_table(["each device's windows per second", "1 actor", "8 actors", "scaling"], rows)


def flat_out(source: Path, model: Path, count: int) -> None:
    job = in_fresh_process(run_job, source, model, math.inf, 8, count)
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


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", type=Path, default=DATA / "prompts" / "coco.tsv", metavar="FILE")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--rows", type=int, default=1_000_000, help="Rows in the smaller plan; the larger has 10x.")
    parser.add_argument("--seconds", type=int, default=25, help="Seconds of simulated encoding per actor.")
    arguments = parser.parse_args()
    model = generated_model("tiny")
    print(f"Hardware: {hardware_line()}.\n")
    if "planning" in arguments.only:
        planning(arguments.prompts, model, arguments.rows)
    if "pool" in arguments.only:
        pool(arguments.prompts, model, arguments.seconds)
    if "flat-out" in arguments.only:
        flat_out(arguments.prompts, model, 10 * arguments.rows)


if __name__ == "__main__":
    run_guarded(main)
