"""The steps of `make bench`. Each imports only what it needs, so a broken package fails only its own steps."""

import argparse
import asyncio
import collections
import math
import shutil
import tempfile
import time
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks.processes import Worker
from benchmarks.report import ROOT, generated_model, hardware_line, weights_line
from benchmarks.steps import Record, Row
from hachimi_ray.errors import HachimiError
from hachimi_ray.hardware import detect_hardware_profile
from testbed.prompts import captions

if TYPE_CHECKING:
    from benchmarks.race import Result

_ROUNDS = 3
_CPU_LAYERS = 2  # of a language model. More would not finish in time.
_JOB_START_UP = 40  # seconds to allow for starting Ray and its actor, and for the timing after the job
_MEMORY = Path("/dev/shm")
_MIN_MEMORY_BYTES = (8e9, 0.5e9)  # on a GPU and on a CPU: the job may fill half, and has to last some seconds


class Measurements:
    """Each public method is a step. `deadline`, by `time.monotonic`, is when the step will be stopped."""

    def __init__(self, arguments: argparse.Namespace, deadline: float) -> None:
        self._arguments, self._deadline, self._seconds = arguments, deadline, arguments.seconds
        self._record, self._on_gpu = Record(arguments.out), detect_hardware_profile().has_cuda

    @cached_property
    def _model(self) -> str:
        return self._arguments.model or str(generated_model(self._arguments.size, small_tokenizer=True))

    @cached_property
    def _prompts(self) -> list[str]:
        from benchmarks.race import PROMPTS

        return captions(self._arguments.prompts, PROMPTS)

    @cached_property
    def _precision(self) -> str:
        from benchmarks.race import default_precision

        return default_precision()

    def _add(self, name: str, value: float | None = None, unit: str = "", note: str = "") -> None:
        self._record.add(Row(self._arguments.step, name, value, unit, note))

    def _left(self) -> float:
        return self._deadline - time.monotonic()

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

        files = [str(file) for file in sorted(ROOT.glob("tests/**/test_*.py")) if _may_hold_gpu_tests(file)]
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

        for key, limit in measure(self._model, self._precision, self._arguments.scratch, self._seconds / 3).items():
            self._add(key, limit.rate, "prompts/s", f"{limit.name}: {limit.detail}")

    def _race(self, *names: str) -> list["Result"]:
        from benchmarks.race import obstacle, race, shown_errors, shown_setting

        for name in filter(obstacle, names):
            self._add(name, note=f"skipped: {obstacle(name)}")
            return []
        options = {"rounds": _ROUNDS, "seconds": self._seconds, "sweep_seconds": self._left() / 6}
        with race(names, self._model, self._prompts, **options) as results:
            for result in results.values():
                ran = result.setting.get("method")  # a GPU without fp8 units falls back to another method
                error = f"; error {shown_errors(result.errors)}" if result.errors else ""
                name = f"ours-{ran}" if ran else result.name
                self._add(name, result.rate, "prompts/s", shown_setting(result.setting) + error)
        return list(results.values())

    def diffusers(self) -> None:
        self._race(f"diffusers-{self._precision}")

    def ours(self) -> None:
        self._race("ours")

    def shapes(self) -> None:
        """A few layers are enough: a kernel that is planned for each shape costs the same at any depth."""
        from benchmarks.families import changing_shapes

        names, layers = (("wan", "z-image"), 6) if self._on_gpu else (("wan",), 1)
        for name in names:
            shapes = changing_shapes(name, self._arguments.size, layers, self._prompts, self._seconds)
            self._add(f"{name}, new shapes", shapes.new, "prompts/s", f"depth {layers}, {shapes.setting}")
            self._add(f"{name}, over known shapes", shapes.new / shapes.repeated)

    def quantized(self) -> None:
        self._race("ours-fp8" if self._on_gpu else "ours-int8")

    def extract(self) -> None:
        self._extract(self._arguments.scratch, self._record.value("ceilings", "disk") or math.inf)

    def _extract(self, scratch: Path, most: float) -> None:
        """`most` is the highest rate that the storage can sustain, in prompts per second."""
        from benchmarks.jobs import GPU_JOB, beside_encoder

        def size(rate: float) -> int:
            seconds = min((6 if self._on_gpu else 25) * self._seconds, (self._left() - _JOB_START_UP) / 1.5)
            return int(min(max(seconds * min(rate, most), 32), GPU_JOB))

        job = beside_encoder(self._model, self._arguments.prompts, scratch, 1.5 * self._seconds, size)
        self._add("steady", job.steady, "prompts/s", f"{job.count:,} prompts; {job.path}")
        self._add("with start-up", job.count / job.run.seconds, "prompts/s", f"{job.run.seconds:.0f} s in all")
        self._add("share of the encoder alone", job.share, note=f"{job.before:,.2f} before, {job.after:,.2f} after")

    def latency(self) -> None:
        from benchmarks.contenders import Diffusers, Ours
        from benchmarks.race import obstacle

        with closing(Worker(Ours, self._model, self._prompts)) as worker:
            worker.configure({})
            self._add("ours", 1e3 * worker.latency(self._seconds), "ms", "one prompt, from text to host memory")
        if reason := obstacle(name := f"diffusers-{self._precision}"):
            return self._add(name, note=f"skipped: {reason}")
        with closing(Worker(Diffusers, self._model, self._prompts, self._precision)) as worker:
            self._add(name, 1e3 * worker.latency(self._seconds), "ms")

    def server(self) -> None:
        from benchmarks import serving

        prompts, seconds = serving.distinct(self._prompts), 2 * self._seconds
        with serving.started("hachimi_ray", "serve", "--model", self._model, "--max-replicas", 1, "--port") as server:
            for clients in serving.CLIENTS if self._on_gpu else serving.CLIENTS[:2]:
                replies, rate, p50, p99 = asyncio.run(serving.closed_loop(server, prompts, clients, seconds, math.inf))
                self._add(f"clients: {clients}", float(rate), "requests/s", f"{replies}; p50 {p50} ms, p99 {p99} ms")

    def to_memory(self) -> None:
        """Repeat the job with its store in memory, if the disk was too slow to show Ray's overhead."""
        disk, ours = self._record.value("ceilings", "disk"), self._record.value("ours", "ours")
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
        from benchmarks import trained
        from benchmarks.race import shown_errors

        for precision in trained.half_precisions():
            ours, theirs = trained.half_precision_errors(precision, self._prompts)
            name = f"{precision} error over diffusers'"
            if ours.skipped:
                return self._add(name, note=f"skipped: {ours.skipped}")
            note = f"GPT-2's weights; ours {shown_errors(ours.errors)}; diffusers {shown_errors(theirs.errors)}"
            self._add(name, trained.error_ratio(ours, theirs), note=note)

    def compiled(self) -> None:
        self._race(f"compiled-{self._precision}")

    def wan(self) -> None:
        self._family("wan")

    def z_image(self) -> None:
        self._family("z-image")

    def flux1(self) -> None:
        self._family("flux1")

    def _family(self, name: str) -> None:
        from benchmarks import families

        size = self._arguments.size
        layers = families.layers_that_fit(name, size) if self._on_gpu else _CPU_LAYERS
        speed = families.speed(name, size, layers, self._prompts, self._seconds)
        self._add("ours", speed.ours, "prompts/s", f"random weights, {speed.setting}")
        self._add("diffusers", speed.theirs, "prompts/s")
        self._add("ours over diffusers", speed.lead, note="timed in turns")
        self._add("stored share", speed.stored_share, note="of the padded size")

    def t5_int8(self) -> None:
        from benchmarks.families import int8_peak_bytes

        if not self._on_gpu:
            return self._add("int8", note="skipped: on a CPU, run python -m benchmarks.families --only int8")
        self._add("peak memory", int8_peak_bytes(self._arguments.size, None, self._prompts) / 1e9, "GB", "on the GPU")


def _may_hold_gpu_tests(file: Path) -> bool:
    """Collecting the whole suite would need its S3 servers and trainers' libraries."""
    return "gpu" in file.name or "torch.cuda.is_available()" in file.read_text()


def _needs_gpu(item: Any) -> bool:
    marked = any("GPU" in mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif"))
    return marked or "cuda" in item.name.partition("[")[2]  # or it has the device as a parameter
