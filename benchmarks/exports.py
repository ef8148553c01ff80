"""How long `hachimi update` takes after one edit, and how an export's memory grows with its rows.

update  The whole command on a folder of --count captioned images with a kohya export, on the tiny model, in turns
        with `hachimi extract` followed by `hachimi export`.
memory  The exporting process's peak memory, without mapped files, for a store of --rows and for a tenth. The
        embeddings are 4 wide instead of 2,048 so that they fit on a disk, and files are not flushed to it.
"""

import dataclasses
import logging
import resource
import shutil
import statistics
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from benchmarks.cache import CAPTIONS, generated_model
from benchmarks.processes import in_fresh_process, run_python
from benchmarks.report import megabytes, print_hardware, print_table
from hachimi_ray.errors import HachimiError
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions
from testbed.prompts import write_captions

SECTIONS = ("update", "memory")


def timed(*commands: list[object]) -> tuple[float, float]:
    """The seconds that these hachimi commands take, on the clock and on the CPU."""

    def cpu_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = cpu_seconds()
    return sum(run_python("-m", "hachimi_ray", *command).seconds for command in commands), cpu_seconds() - before


def update(source: Path, count: int, rounds: int, folder: Path) -> None:
    images, store = folder / "images", folder / "store"
    images.mkdir()
    for number, caption in enumerate(write_captions(source, count, folder / "all.txt").read_text().splitlines()):
        (images / f"{number}.png").write_bytes(b"pixels")
        (images / f"{number}.txt").write_text(caption)
    by_hand: list[list[object]] = [
        ["extract", images, "--out", store, "--model", generated_model("tiny"), "--dialect", "kohya", "--no-exports"],
        ["export", store, "--format", "kohya"],
    ]
    timed(*by_hand)
    ways = {"`hachimi update`": [["update", store]], "`extract`, then `export`": by_hand}
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in ways}
    cache = images / "0_te_outputs.npz"
    for turn, name in enumerate(list(ways) * rounds):
        (images / "0.txt").write_text(f"an edited caption, number {turn}")
        before = cache.read_bytes()
        times[name].append(timed(*ways[name]))
        if cache.read_bytes() == before:
            raise HachimiError(f"{name} did not rewrite the edited caption's cache.")
    rows = []
    for name, timings in times.items():
        clock, cpu = zip(*timings, strict=True)
        rows.append(
            [name, *(f"{value:.1f} s" for value in (statistics.median(clock), max(clock), statistics.median(cpu)))]
        )
    print_table([f"one edit among {count:,} captions", f"median of {rounds}", "slowest", "CPU time"], rows)


def narrow_store(file: Path, store: Path) -> None:
    """A real run, except that the model is 4 wide and its outputs are zeros."""
    from hachimi_ray.batch.run import run_extract
    from hachimi_ray.batch.steps.encode import unpack
    from hachimi_ray.batch.tracker import EncodeStats
    from hachimi_ray.checkpoint import generate
    from hachimi_ray.store.shard import write_shard

    def encode(work, session):
        for part in np.flatnonzero(work.missing):
            for batch in work.batches(int(part), 768):
                keys, shapes = unpack(batch, work.spec.layout)[0], work.spec.layout.outputs
                outputs = {name: np.zeros((len(keys), *shape), np.float16) for name, shape in shapes.items()}
                write_shard(work.root, work.spec.identity, "fp16", work.storage, keys, outputs)
        return EncodeStats()

    logging.disable()
    clip_l, clip_g = (dataclasses.replace(tower, width=2, heads=1) for tower in generate.SIZES["tiny"])
    with mock.patch.dict(generate.SIZES, tiny=(clip_l, dataclasses.replace(clip_g, projection=2))):
        model = generate.generate_checkpoint(store.with_name("model"))
    with mock.patch("hachimi_ray.batch.steps.encode.encode_on_ray", encode):
        run_extract([file], store, ModelOptions(model=str(model)), InputOptions(), RunOptions())


def export_memory(store: Path, format: str, out: Path, address: str | None) -> tuple[int, float]:
    """Returns the peak of this process's own memory, and the seconds that the export took."""
    from hachimi_ray.batch.export import run_export

    process, peak, finished = psutil.Process(), 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not finished.wait(0.02):
            info = process.memory_info()
            peak = max(peak, info.rss - info.shared)

    logging.disable()
    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    with mock.patch("os.fsync", lambda descriptor: None):
        run_export(str(store), format, str(out), address=address)
    finished.set()
    return peak, time.perf_counter() - start


def memory(source: Path, largest: int, formats: Sequence[str], address: str | None, folder: Path) -> None:
    counts, rows = (largest // 10, largest), []
    for count in counts:
        in_fresh_process(narrow_store, write_captions(source, count, folder / f"{count}.txt"), folder / str(count))
    for format in formats:
        first, again = [], []
        for count in counts:
            for results in (first, again):
                results.append(in_fresh_process(export_memory, folder / str(count), format, folder / "out", address))
            shutil.rmtree(folder / "out")
        for name, results in ((format, first), (f"{format}, with nothing to write", again)):
            cells = [f"{megabytes(peak)} ({seconds:,.0f} s)" for peak, seconds in results]
            rows.append([name, *cells, f"{results[1][0] / results[0][0]:.2f}"])
    print_table(["export", *(f"{count:,} rows" for count in counts), "ratio of memory"], rows)


def run(
    *,
    only: Sequence[str] = SECTIONS,
    prompts: Path = CAPTIONS,
    count: int = 10_000,
    rounds: int = 5,
    rows: int = 1_000_000,
    formats: Sequence[str] = ("parquet", "files"),
    address: str | None = None,
    scratch: Path,
) -> None:
    print_hardware("Model: tiny, with random weights")
    if "update" in only:
        update(prompts, count, rounds, scratch)
    if "memory" in only:
        memory(prompts, rows, formats, address, scratch)
