"""`make bench`: the GPU tests and the main measurements, within ten minutes and without a network.

Without a GPU the same steps run on the CPU, with smaller counts. Each row is printed and saved as soon as it is
measured. A step that fails or runs out of time is reported, and the others still run; the exit status is then 1.
"""

import asyncio
import collections
import math
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks import targets
from benchmarks.cache import generated_model
from benchmarks.processes import Worker
from benchmarks.report import hardware_line, weights_line
from benchmarks.steps import Record, Row, Step, run_steps
from hachimi_ray.cli.console import stop_signals_interrupt
from hachimi_ray.errors import HachimiError
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.options import FAMILY_NAMES
from testbed.prompts import captions

if TYPE_CHECKING:
    from benchmarks.race import Result

# Each step's share of the time, on a GPU and on a CPU. Time that a step does not use goes to later steps.
STEPS = {
    "tests": (170, 30),
    "checkpoint": (25, 40),
    "ceilings": (25, 25),
    "diffusers": (65, 90),
    "ours": (40, 40),
    "prefixes": (30, 70),
    "shapes": (40, 40),
    "quantized": (60, 100),
    "extract": (75, 105),
    "start-up": (45, 45),
    "latency": (35, 45),
    "server": (70, 95),
}
# These share the time that is left at the end.
OPTIONAL_STEPS = {
    "to-memory": (80, 20),
    "prefix-jobs": (110, 150),
    "openvino": (20, 150),
    "trained": (60, 80),
    "compiled": (100, 60),
}
# The other families need about as long again, so they run only with --families or --only.
FAMILY_STEPS = {
    "wan": (120, 220),
    "z-image": (110, 160),
    "flux1": (80, 80),
    "flux2-klein": (70, 80),
    "krea2": (70, 80),
    "anima": (50, 50),
    "chroma": (70, 100),
    "t5-int8": (100, 5),
}
SECTIONS = (*STEPS, *OPTIONAL_STEPS, *FAMILY_STEPS)

_OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "RAY_USAGE_STATS_ENABLED": "0", "PYTHONUNBUFFERED": "1"}
_TESTS = Path(__file__).parent.parent / "tests"
_ROUNDS = 3
_LAYERS = {False: 1, True: 6}  # of a language model, by whether there is a GPU. More would not finish in time.
_JOB_START_UP = 40  # seconds to allow for starting Ray and its actor, and for the timing after the job
_MEMORY = Path("/dev/shm")
_MIN_MEMORY_BYTES = (8e9, 0.5e9)  # on a GPU and on a CPU: the job may fill half, and has to last some seconds


@dataclass
class Measurements:
    """Each public method is a step. It imports only what it needs, so a broken package fails only its own steps."""

    step: str
    record: Record
    deadline: float  # when the step will be stopped, by `time.monotonic`
    model: str | None
    size: str
    file: Path | None  # of captions
    seconds: float
    scratch: Path

    @cached_property
    def _on_gpu(self) -> bool:
        return detect_hardware_profile().has_cuda

    @cached_property
    def _model(self) -> str:
        return self.model or str(generated_model(self.size, small_tokenizer=True))

    @cached_property
    def _prompts(self) -> list[str]:
        from benchmarks.race import PROMPTS

        return captions(self.file, PROMPTS)

    @cached_property
    def _precision(self) -> str:
        from benchmarks.race import default_precision

        return default_precision()

    def _add(self, name: str, value: float | None = None, unit: str = "", note: str = "") -> None:
        self.record.add(Row(self.step, name, value, unit, note))

    def _left(self) -> float:
        return self.deadline - time.monotonic()

    def tests(self) -> None:
        import pytest

        counts: collections.Counter[str] = collections.Counter()
        add = self._add

        class OnlyGpuTests:
            def pytest_collection_modifyitems(self, items: list[Any]) -> None:
                items[:] = [item for item in items if _needs_gpu(item)]

            def pytest_runtest_logreport(self, report: Any) -> None:
                if report.when == "call" or not report.passed:
                    counts[report.outcome] += 1
                if report.failed:  # report it now, since the step may run out of time later
                    print(report.longreprtext, flush=True)
                    add("a test failed", note=report.nodeid)

        files = [str(file) for file in sorted(_TESTS.glob("**/test_*.py")) if _may_hold_gpu_tests(file)]
        flags = ["-v", "-rs", "-o", "addopts=", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
        status = pytest.main([*flags, *files], plugins=[OnlyGpuTests()])
        self._add("GPU tests", note=", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
        if status:
            raise HachimiError(f"pytest ended with status {int(status)}.")
        if self._on_gpu and not counts["passed"]:
            raise HachimiError("This machine has a GPU, but no GPU test ran.")

    def checkpoint(self) -> None:
        self._add("hardware", note=hardware_line())
        self._add("model", note=weights_line(self._model))

    def ceilings(self) -> None:
        from benchmarks.ceilings import measure

        for key, limit in measure(self._model, self._precision, self.scratch, self.seconds / 3).items():
            self._add(key, limit.rate, "prompts/s", f"{limit.name}: {limit.detail}")

    def _race(self, *names: str) -> list["Result"]:
        from benchmarks.race import obstacle, race, shown_errors, shown_setting

        for name in filter(obstacle, names):
            self._add(name, note=f"skipped: {obstacle(name)}")
            return []
        options = {"rounds": _ROUNDS, "seconds": self.seconds, "sweep_seconds": self._left() / 6}
        with race(names, self._model, self._prompts, **options) as results:
            for result in results.values():
                ran = result.setting.get("method")
                error = f"; error {shown_errors(result.errors)}" if result.errors else ""
                name = f"ours-{ran}" if ran else result.name
                self._add(name, result.rate, "prompts/s", shown_setting(result.setting) + error)
        return list(results.values())

    def diffusers(self) -> None:
        self._race(f"diffusers-{self._precision}")

    def ours(self) -> None:
        self._race("ours")

    def prefixes(self) -> None:
        from benchmarks import prefixes

        count = prefixes.ENCODER_COUNTS[True] if self._on_gpu else 12
        self._add_prefixes(prefixes.in_encoder(self._model, self.file, count, _ROUNDS if self._on_gpu else 1), count)

    def prefix_jobs(self) -> None:
        from benchmarks import prefixes

        rate = self.record.value("ours", "ours") or 1
        count = int(max(32, min(prefixes.JOB_COUNTS[self._on_gpu], rate * self._left() / 6)))
        self._add_prefixes(prefixes.in_jobs(self._model, self.file, count, 1, self.scratch), count)

    def _add_prefixes(self, results: dict[str, "Result"], count: int) -> None:
        from benchmarks.prefixes import leads

        for name, result in results.items():
            self._add(name, result.rate, "prompts/s", f"{count:,} prompts")
        for name, lead in leads(results).items():
            self._add(f"{name} over none", lead, note="timed in turns")

    def shapes(self) -> None:
        """A few layers are enough: a kernel that is planned for each shape costs the same at any depth."""
        from benchmarks.families import changing_shapes

        names, layers = (("wan", "z-image"), 6) if self._on_gpu else (("wan",), 1)
        for name in names:
            shapes = changing_shapes(name, self.size, layers, self._prompts, self.seconds)
            self._add(f"{name}, new shapes", shapes.new, "rows/s", f"depth {layers}, {shapes.setting}")
            self._add(f"{name}, over known shapes", shapes.new / shapes.repeated)

    def quantized(self) -> None:
        self._race("ours-fp8" if self._on_gpu else "ours-int8")

    def extract(self) -> None:
        self._extract(self.scratch, self.record.value("ceilings", "disk") or math.inf)

    def _extract(self, scratch: Path, most: float) -> None:
        """`most` is the highest rate that the storage can sustain, in prompts per second."""
        from benchmarks.jobs import GPU_JOB, beside_encoder

        def size(rate: float) -> int:
            seconds = min((6 if self._on_gpu else 25) * self.seconds, (self._left() - _JOB_START_UP) / 1.5)
            return int(min(max(seconds * min(rate, most), 32), GPU_JOB))

        job = beside_encoder(self._model, self.file, scratch, 1.5 * self.seconds, size)
        self._add("steady", job.steady, "prompts/s", f"{job.count:,} prompts; {job.path}")
        self._add("with start-up", job.count / job.run.seconds, "prompts/s", f"{job.run.seconds:.0f} s in all")
        self._add("share of the encoder alone", job.share, note=f"{job.before:,.2f} before, {job.after:,.2f} after")

    def start_up(self) -> None:
        from benchmarks.jobs import beside_script

        times = beside_script(self.file, self.scratch, rounds=2)
        self._add("extract over the script", times.lead, note=f"{min(times.first):.1f} s, {min(times.script):.1f} s")
        self._add("update, share of the script", times.share, note=f"{min(times.unchanged):.2f} s")

    def latency(self) -> None:
        from benchmarks.contenders import Diffusers, Ours
        from benchmarks.race import obstacle

        with closing(Worker(Ours, self._model, self._prompts)) as worker:
            worker.configure({})
            self._add("ours", 1e3 * worker.latency(self.seconds), "ms", "one prompt, from text to host memory")
        if reason := obstacle(name := f"diffusers-{self._precision}"):
            return self._add(name, note=f"skipped: {reason}")
        with closing(Worker(Diffusers, self._model, self._prompts, self._precision)) as worker:
            self._add(name, 1e3 * worker.latency(self.seconds), "ms")

    def server(self) -> None:
        from benchmarks import serving

        prompts, seconds = serving.distinct(self._prompts), 2 * self.seconds
        with serving.started("hachimi_ray", "serve", "--model", self._model, "--max-replicas", 1, "--port") as server:
            for clients in serving.CLIENTS if self._on_gpu else serving.CLIENTS[:2]:
                replies, rate, p50, p99 = asyncio.run(serving.closed_loop(server, prompts, clients, seconds, math.inf))
                self._add(f"clients: {clients}", float(rate), "requests/s", f"{replies}; p50 {p50} ms, p99 {p99} ms")

    def to_memory(self) -> None:
        """Repeat the job with its store in memory, if the disk was too slow to show Ray's overhead."""
        disk, ours = self.record.value("ceilings", "disk"), self.record.value("ours", "ours")
        if disk and ours and disk > 1.5 * ours:
            return self._add("extract", note="skipped: the disk keeps up")
        if not _MEMORY.is_dir():
            return self._add("extract", note=f"skipped: there is no {_MEMORY}")
        if shutil.disk_usage(_MEMORY).free < (needed := _MIN_MEMORY_BYTES[0 if self._on_gpu else 1]):
            return self._add("extract", note=f"skipped: {_MEMORY} needs {needed / 1e9:g} GB free (Docker: --shm-size)")
        with tempfile.TemporaryDirectory(dir=_MEMORY) as folder:
            self._extract(Path(folder), math.inf)

    def openvino(self) -> None:
        if results := self._race("ours", f"openvino-{'fp32' if self._on_gpu else self._precision}"):
            self._add("ours over OpenVINO", results[0].lead(results[1]), note="timed in turns")

    def trained(self) -> None:
        from benchmarks import accuracy
        from benchmarks.race import shown_errors

        for precision in accuracy.half_precisions():
            ours, theirs = accuracy.half_precision_errors(precision, self._prompts)
            name = f"{precision} error over diffusers'"
            if ours.skipped:
                return self._add(name, note=f"skipped: {ours.skipped}")
            note = f"GPT-2's weights; ours {shown_errors(ours.errors)}; diffusers {shown_errors(theirs.errors)}"
            self._add(name, accuracy.error_ratio(ours, theirs), note=note)

    def compiled(self) -> None:
        self._race(f"compiled-{self._precision}")

    def family(self) -> None:
        """The step is named after the family."""
        from benchmarks.families import speeds

        for speed in speeds(self.step, self.size, _LAYERS[self._on_gpu], self._prompts, self.seconds / 2):
            name, parts = speed.captions, ", ".join(f"{part} {share:.0%}" for part, share in speed.parts.items())
            self._add(f"{name}, ours", speed.ours, "prompts/s", f"random weights, {speed.setting}")
            for peer, rate in speed.peers.items():
                self._add(f"{name}, {peer}", rate, "prompts/s")
                self._add(f"{name}, ours over {peer}", speed.leads[peer], note="timed in turns")
            self._add(f"{name}, share of the best matmul", speed.of_ceiling, note=f"our time: {parts}")
            self._add(f"{name}, stored share", speed.stored_share, note="of the padded size")

    def t5_int8(self) -> None:
        from benchmarks.families import int8_peak_bytes

        if not self._on_gpu:
            return self._add("int8", note="skipped: on a CPU, run python -m benchmarks families --only int8")
        self._add("peak memory", int8_peak_bytes(self.size, None, self._prompts) / 1e9, "GB", "on the GPU")


def _may_hold_gpu_tests(file: Path) -> bool:
    """Collecting the whole suite would need its S3 servers and trainers' libraries."""
    return "gpu" in file.name or "torch.cuda.is_available()" in file.read_text()


def _needs_gpu(item: Any) -> bool:
    marked = any("GPU" in mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif"))
    return marked or "cuda" in item.name.partition("[")[2]  # or it has the device as a parameter


def evaluate_targets(record: Record, on_gpu: bool) -> Iterator[targets.Target]:
    """Evaluate the targets from the rows that were measured."""

    def ratio(above: float | None, below: float | None) -> float | None:
        return above / below if above and below else None

    ours = record.value("ours", "ours")
    peers = [row for row in record.rows() if row.step in ("diffusers", "compiled") and row.unit == "prompts/s"]
    leads = {row.name: lead for row in peers if (lead := ratio(ours, row.value))}
    if on_gpu:
        yield from targets.hopper_fp16(ratio(ours, record.value("ceilings", "matmul")), leads)
        yield targets.hopper_fp8(ratio(record.value("quantized", "ours-fp8"), ours))
        yield targets.hopper_latency(record.value("latency", "ours"))
    else:
        in_turns = record.value("openvino", "ours over OpenVINO")
        yield targets.cpu_float(leads | ({"openvino": in_turns} if in_turns else {}))
    in_memory = record.value("to-memory", "share of the encoder alone")
    on_disk = record.value("extract", "share of the encoder alone")
    yield targets.through_ray(on_gpu, in_memory or on_disk, "to memory" if in_memory else "to disk")
    yield from targets.against_script(
        record.value("start-up", "extract over the script"), record.value("start-up", "update, share of the script")
    )
    for family in ("wan", "z-image") if on_gpu else ():
        yield targets.new_shapes(family, record.value("shapes", f"{family}, over known shapes"))
    for precision in ("fp16", "bf16") if on_gpu else ("bf16",):
        yield targets.half_precision_error(precision, record.value("trained", f"{precision} error over diffusers'"))
    for step, where in (("prefixes", "`Encoder`"), ("prefix-jobs", "`hachimi extract`")):
        pony, quality = (record.value(step, f"{tags} tags over none") for tags in ("Pony's", "quality"))
        yield from targets.prefixes(where, pony, quality)
    figures: dict[tuple[str, str], tuple[dict[str, float], float | None]] = {}
    for row in record.rows():
        captions, is_lead, peer = row.name.partition(", ours over ")
        if row.step in FAMILY_STEPS and is_lead and row.value:
            share = record.value(row.step, f"{captions}, share of the best matmul")
            figures.setdefault((row.step, captions), ({}, share))[0][peer] = row.value
    stored, peak = record.value("wan", "short, stored share"), record.value("t5-int8", "peak memory")
    yield from targets.families(figures, stored, peak, on_gpu)


def run(
    *,
    only: Sequence[str] = (*STEPS, *OPTIONAL_STEPS),
    families: bool = False,
    model: str | None = None,
    size: str = "full",
    prompts: Path | None = None,
    seconds: float = 2,
    minutes: float = 9.4,
    out: Path = Path("bench-results"),
    scratch: Path,
    step: str | None = None,
) -> None:
    if not step:
        return _run_all(tuple(FAMILY_STEPS) if families else only, 60 * minutes, out, scratch)
    deadline = time.monotonic() + float(os.environ["BENCH_STEP_SECONDS"])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that half-written cache entries are removed
    measurements = Measurements(step, Record(out), deadline, model, size, prompts, seconds, scratch)
    getattr(measurements, "family" if step in FAMILY_NAMES else step.replace("-", "_"))()


def _run_all(names: Sequence[str], seconds: float, out: Path, scratch: Path) -> None:
    """Run this same command again for each step, with --step."""
    began, on_gpu = time.monotonic(), detect_hardware_profile().has_cuda
    out.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=out))
    record = Record(folder)
    print(f"Saving the rows to {record.file}, and the steps' output to {record.log.name} beside it.\n", flush=True)
    # A stopped step can't remove its files, so they go in folders that this process removes.
    with tempfile.TemporaryDirectory() as temporary:
        command = [sys.executable, "-m", "benchmarks", *sys.argv[1:], "--out", str(folder), "--scratch", str(scratch)]
        steps = [
            Step(name, [*command, "--step", name], shares[0 if on_gpu else 1], name in OPTIONAL_STEPS)
            for name, shares in (STEPS | FAMILY_STEPS | OPTIONAL_STEPS).items()
            if name in names
        ]
        environment = {"RAY_TMPDIR": tempfile.gettempdir(), **os.environ, **_OFFLINE, "TMPDIR": temporary}
        with stop_signals_interrupt():
            failed = run_steps(steps, seconds - (time.monotonic() - began), record, environment)
    print()
    targets.print_targets(found := list(evaluate_targets(record, on_gpu)))
    for what, wanted, measured, holds in found:
        record.add(Row("targets", what, note=f"{measured}; {wanted}" + ("; missed" if holds is False else "")))
    print("The GPU targets are set for Hopper." if on_gpu else "Not measured: every GPU target.")
    if failed:
        sys.exit(f"These steps failed: {', '.join(failed)}. See {record.log}.")
