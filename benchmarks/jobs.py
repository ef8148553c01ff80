"""Times whole jobs, each as a command of its own.

extract   `hachimi extract`, against the encoder alone just before and after: 500 prompts, or 60,000 on a GPU
dataset   the same for `encode_dataset` in a Ray Data pipeline
script    a first extract of 200 prompts and an unchanged update of 1,000, against a diffusers script (tiny model)
start-up  a small job on Ray against an empty Ray Data job, and --help (tiny model)
memory    memory against the number of prompts, and an unchanged rerun (tiny model)
"""

import json
import shutil
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.cache import CAPTIONS, generated_model, model_of
from benchmarks.contenders import Ours
from benchmarks.processes import Run, Worker, run_python
from benchmarks.race import PROMPTS
from benchmarks.report import print_heading, print_table, shown_rate
from benchmarks.targets import Target, against_script, at_least, through_ray
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.cluster.connect import temporary_environment
from hachimi_ray.errors import HachimiError
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.location import Location
from hachimi_ray.options import ModelOptions
from hachimi_ray.store.manifest import read_manifest
from hachimi_ray.store.shard import window_bytes
from testbed.prompts import captions

SECTIONS = ("extract", "dataset", "script", "start-up", "memory")
CPU_JOB, GPU_JOB = 500, 60_000  # prompts
_SMALL, _MEDIUM, _LARGE = 20, 5_000, 20_000
_FIRST, _UNCHANGED = 200, 1_000
_FEWEST_BLOCKS = 8  # an actor works on several at once, so with fewer the first would arrive too near the last
_FLAT = 0.1  # growth that still counts as flat


def extract(model: str, prompts: list[str], folder: Path, *, watch_memory: bool = False) -> Run:
    """Run one actor on an embedded Ray. The store is `folder / "store"`."""
    file, text = folder / "prompts.txt", "\n".join(prompts) + "\n"
    if not file.exists():
        folder.mkdir()
        file.write_text(text, encoding="utf-8")
    flags, profile = ["--out", folder / "store", "--model", model, "--address", "local"], detect_hardware_profile()
    if profile.has_cuda or profile.cpu_logical > profile.ct2_threads:  # the default might be several
        flags += ["--actors", 1]
    return run_python("-m", "hachimi_ray", "extract", file, *flags, watch_memory=watch_memory)


def finish(folder: Path, count: int) -> dict[str, Any]:
    """Return the statistics that the run recorded, and remove its store."""
    recorded = read_manifest(Location(str(folder / "store"))).run
    shutil.rmtree(folder)
    if recorded["encoded"] < 0.99 * count:
        raise HachimiError(f"Only {recorded['encoded']} of {count} prompts were distinct. Name others with --prompts.")
    return recorded


@dataclass(frozen=True)
class Job:
    """One timed job. Rates are in prompts per second, and a path names the precision and batch size used."""

    count: int
    run: Run
    steady: float
    path: str  # as the job's actor reported it
    before: float  # the encoder alone
    after: float
    alone_path: str

    @property
    def share(self) -> float:
        return 2 * self.steady / (self.before + self.after)


def beside_encoder(model: str, file: Path | None, scratch: Path, seconds: float, size: Callable[[float], int]) -> Job:
    """Time one job between two timings of the encoder alone. `size` maps the encoder's rate to a prompt count."""
    room = (
        shutil.disk_usage(scratch).free // 2 // window_bytes(open_checkpoint(ModelOptions(model=model)).layout, "fp16")
    )
    with closing(Worker(Ours, model, captions(file, PROMPTS))) as alone:
        alone.configure({})
        before = alone.rate(seconds)
        count = min(size(before), room)
        timed = extract(model, captions(file, count), scratch / "extract", watch_memory=True)
        after, setting = alone.rate(seconds), alone.describe()
    recorded, alone_path = finish(scratch / "extract", count), f"{setting['precision']}, batch {setting['batch']}"
    return Job(count, timed, recorded["steady_rate"], "; ".join(recorded["hardware"]), before, after, alone_path)


def dataset_beside_encoder(model: str, file: Path | None, scratch: Path, seconds: float, count: int) -> Job:
    """Like `beside_encoder`, for `encode_dataset`. The steady rate runs from the first block's arrival to the last."""
    source, result = scratch / "captions.parquet", scratch / "arrivals.json"
    pq.write_table(pa.table({"caption": captions(file, count)}), source)
    with closing(Worker(Ours, model, captions(file, PROMPTS))) as alone:
        alone.configure({})
        before = alone.rate(seconds)
        timed = run_python("-m", "benchmarks.ray_data_jobs", "dataset", model, source, result)
        after, setting = alone.rate(seconds), alone.describe()
    times, rows = zip(*json.loads(result.read_text()), strict=True)
    if sum(rows) != count or len(rows) < _FEWEST_BLOCKS:
        raise HachimiError(
            f"{sum(rows)} of {count} rows came in {len(rows)} block(s). Raise --count for a steady rate."
        )
    path = f"{setting['precision']}, batch {setting['batch']}"
    return Job(count, timed, sum(rows[1:]) / (times[-1] - times[0]), f"blocks of {max(rows)}", before, after, path)


def _print_job(name: str, job: Job) -> None:
    rows = [
        ("the encoder alone, before", job.alone_path, shown_rate(job.before)),
        (f"{name}, {job.count:,} prompts, steady", job.path, shown_rate(job.steady)),
        (f"with start-up, {job.run.seconds:.0f} s in all", "", shown_rate(job.count / job.run.seconds)),
        ("the encoder alone, after", job.alone_path, shown_rate(job.after)),
    ]
    print_table(["", "path", "prompts/s"], rows)


class BesideScript(NamedTuple):
    """The seconds of whole commands, by round."""

    script: list[float]
    first: list[float]
    unchanged: list[float]

    @property
    def lead(self) -> float:
        return statistics.median(script / first for script, first in zip(self.script, self.first, strict=True))

    @property
    def share(self) -> float:
        return statistics.median(ours / script for ours, script in zip(self.unchanged, self.script, strict=True))


def beside_script(file: Path | None, scratch: Path, rounds: int) -> BesideScript:
    """With default settings, in turns. Each first `extract` also has an empty cache folder, so it hashes the model."""
    model, prompts, images = generated_model("tiny"), scratch / "first.txt", scratch / "images"
    prompts.write_text("\n".join(captions(file, _FIRST)) + "\n", encoding="utf-8")
    images.mkdir()
    for number, caption in enumerate(captions(file, _UNCHANGED)):
        (images / f"{number}.png").write_bytes(b"pixels")
        (images / f"{number}.txt").write_text(caption, encoding="utf-8")

    def hachimi(*arguments: object) -> float:
        return run_python("-m", "hachimi_ray", *arguments).seconds

    hachimi("extract", images, "--out", store := scratch / "unchanged", "--model", model)
    times = BesideScript([], [], [])
    for turn in range(rounds):
        times.script.append(run_python("-m", "benchmarks.plain_script", model, prompts, scratch / "plain").seconds)
        with temporary_environment({"HACHIMIMT_CACHE": str(scratch / f"cache-{turn}")}):
            times.first.append(hachimi("extract", prompts, "--out", scratch / f"first-{turn}", "--model", model))
        times.unchanged.append(hachimi("update", store))
    _require_same_embeddings(scratch / "plain", scratch / "first-0")
    return times


def _require_same_embeddings(plain: Path, store: Path) -> None:
    from safetensors.torch import load_file

    from hachimi_ray import Store

    rows = Store(store)
    for name, tensor in load_file(plain).items():
        for row, theirs in zip(rows, tensor.float(), strict=True):
            if (row[name] - theirs).norm() > 0.05 * theirs.norm():  # one of them may compute in bf16
                raise HachimiError(f"The script and the store differ in the {name} of {row['prompt']!r}.")


def _print_beside_script(times: BesideScript) -> None:
    names = f"a diffusers script, {_FIRST} prompts", "a first `extract` of them", f"`update`, {_UNCHANGED:,} unchanged"
    rows = [(name, f"{statistics.median(each):.2f}") for name, each in zip(names, times, strict=True)]
    print_table([f"Whole commands, tiny model, median of {len(times.script)}", "seconds"], rows)


def start_up(file: Path, scratch: Path) -> list[Target]:
    model, empty, small = str(generated_model("tiny")), [], []
    for _ in range(2):
        empty.append(run_python("-m", "benchmarks.ray_data_jobs", "empty").seconds)
        small.append(extract(model, captions(file, _SMALL), scratch / "small").seconds)
        finish(scratch / "small", _SMALL)
    helping = min(run_python("-m", "hachimi_ray", "--help").seconds for _ in range(5))
    print_table(
        ["Start-up, tiny model, best of two", "seconds"],
        [
            ("an empty one-actor Ray Data job", f"{min(empty):.1f}"),
            (f"extracting {_SMALL} prompts", f"{min(small):.1f}"),
        ],
    )
    extra = min(small) - min(empty)
    return [
        Target("A small job on Ray, beyond an empty Ray Data job", "at most 8 s", f"{extra:.1f} s", extra <= 8),
        Target("`hachimi --help`", "at most 0.5 s", f"{helping:.2f} s", helping <= 0.5),
    ]


def memory(file: Path, scratch: Path) -> list[Target]:
    model, peaks = str(generated_model("tiny")), {}
    for count in (_MEDIUM, _LARGE):
        prompts = captions(file, count)
        peaks[count] = extract(model, prompts, scratch / "memory", watch_memory=True).peak_bytes
        if count == _MEDIUM:
            rerun = extract(model, prompts, scratch / "memory").seconds
        finish(scratch / "memory", count)
    print_table(
        ["Prompts, tiny model", "peak memory of all processes, GB"],
        [(f"{count:,}", f"{peak / 1e9:.2f}") for count, peak in peaks.items()],
    )
    grown = peaks[_LARGE] / peaks[_MEDIUM] - 1
    return [
        Target(f"An unchanged rerun of {_MEDIUM:,} prompts", "at most 15 s", f"{rerun:.1f} s", rerun <= 15),
        Target(
            f"Memory for {_LARGE // _MEDIUM} times the prompts", f"flat (+{_FLAT:.0%})", f"{grown:+.1%}", grown <= _FLAT
        ),
    ]


def run(
    *,
    only: Sequence[str] = SECTIONS,
    model: str | None = None,
    size: str = "full",
    prompts: Path = CAPTIONS,
    count: int | None = None,
    seconds: float = 9,
    rounds: int = 5,
    scratch: Path,
) -> Iterator[Target]:
    captions(prompts, 1)  # a wrong file is refused before a model is generated
    on_gpu = detect_hardware_profile().has_cuda
    count = count or (GPU_JOB if on_gpu else CPU_JOB)
    model = model_of(model, size) if "extract" in only or "dataset" in only else model_of(None, "tiny")
    print_heading(model)
    if "extract" in only:
        _print_job("`hachimi extract`", job := beside_encoder(model, prompts, scratch, seconds, lambda _: count))
        print(f"The job's processes held {job.run.peak_bytes / 1e9:.1f} GB at most.\n")
        yield through_ray(on_gpu, job.share)
        yield Target("The job's path", job.alone_path, job.path, job.path.endswith(job.alone_path))
    if "dataset" in only:
        _print_job("`encode_dataset`", job := dataset_beside_encoder(model, prompts, scratch, seconds, count))
        yield at_least("`encode_dataset`, share of the encoder alone", 0.9, job.share)
    if "script" in only:
        _print_beside_script(times := beside_script(prompts, scratch, rounds))
        yield from against_script(times.lead, times.share)
    if "start-up" in only:
        yield from start_up(prompts, scratch)
    if "memory" in only:
        yield from memory(prompts, scratch)
