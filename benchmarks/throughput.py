"""Prompts a second: the ceilings, diffusers at its best, our encoder alone, and through Ray to disk."""

import shutil
import statistics
import sys
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks import ceilings, jobs
from benchmarks.contenders import Diffusers, Ours
from benchmarks.processes import Worker, in_fresh_process
from benchmarks.setup import captions
from hachimi_ray.checkpoint.open import open_checkpoint
from hachimi_ray.hardware import detect_hardware_profile, recommend_batch_size
from hachimi_ray.options import ModelOptions

_ROUNDS = 3
_MOST_EXTRACTED = 60_000


@dataclass
class Row:
    name: str
    rate: float
    setting: str = ""
    latency: float | None = None
    host_bytes: int | None = None
    device_bytes: int | None = None
    errors: tuple[float, float] | None = None  # text without row 0, and pooled


@dataclass
class Results:
    """Rows by key: matmul, copy, disk, script, best_script, eager, compiled, ours, larger, steady, whole."""

    rows: dict[str, Row] = field(default_factory=dict)
    precision: str = ""
    their_errors: tuple[float, float] | None = None  # at our precision
    beside_extract: float | None = None  # our encoder alone, just before and after the Ray job
    small_gpu_bytes: int | None = None


class Throughput:
    """`seconds` is the length of one timing; the Ray job gets work for ten."""

    def __init__(self, model: str, file: Path, scratch: Path, seconds: float, workers: ExitStack) -> None:
        self.model, self.file, self.scratch, self.seconds, self._workers = model, file, scratch, seconds, workers
        self.profile = detect_hardware_profile()
        self.towers = open_checkpoint(ModelOptions(model=model)).towers
        self.prompts = captions(file, 2048)
        self.compared = 96 if self.profile.has_cuda else 8  # prompts on which the error is measured
        self.results = Results()
        _say("ceilings")
        self.flops = in_fresh_process(ceilings.matmul_flops, self.towers[-1], self.profile, seconds / 5)
        self.ours = self._start(Ours)
        self.results.precision, self.batch_size = self.ours.setting()
        self.our_embeddings = self.ours.embeddings(self.compared)
        self._record_ceilings()

    def _start(self, cls: type, *arguments: object) -> Worker:
        return self._workers.enter_context(closing(Worker(cls, self.model, self.prompts, *arguments)))

    def _record_ceilings(self) -> None:
        rows, size, precision = self.results.rows, ceilings.window_bytes(self.towers), self.results.precision
        rates = ", ".join(f"{name} {flops / 1e9:,.0f}" for name, flops in self.flops.items())
        limit = self.flops[precision] / ceilings.window_flops(self.towers)
        rows["matmul"] = Row(f"ceiling: matrix products in {precision}", limit, f"GFLOP/s: {rates}")
        if self.profile.has_cuda:
            copy = in_fresh_process(ceilings.copy_bytes_a_second, self.batch_size * size, self.seconds / 5)
            rows["copy"] = Row("ceiling: copying from the GPU", copy / size, f"{copy / 1e9:.1f} GB/s")
        disk = ceilings.disk_bytes_a_second(self.scratch, self.seconds / 2)
        rows["disk"] = Row("ceiling: writing to disk", disk / size, f"{disk / 1e9:.2f} GB/s")

    def encoders(self, compile_too: bool) -> None:
        rows, peers, embeddings, tried = self.results.rows, {}, {}, {}
        # Only precisions whose products are far slower than the best go untimed.
        timed = [name for name, flops in self.flops.items() if flops > max(self.flops.values()) / 3]
        for precision in dict.fromkeys(["fp32", self.results.precision, *timed]):
            _say(f"diffusers in {precision}")
            peers[precision] = peer = self._start(Diffusers, precision)
            embeddings[precision] = peer.embeddings(self.compared, 4)
            if precision in timed:
                tried |= {(precision, size): rate for size, rate in self._sweep(peer).items()}
            else:
                peer.close()
        (precision, size), exact = max(tried, key=tried.__getitem__), embeddings["fp32"]
        self.results.their_errors = _errors(embeddings[self.results.precision], exact)
        peer, setting = peers[precision], f"{precision}, batch {size}"
        self._script(peer, precision, _errors(embeddings[precision], exact))

        sizes = ", ".join(map(str, sorted({size for _, size in tried})))
        rows["eager"] = Row("diffusers at its best", 0, f"{setting} (of {sizes})")
        rows["eager"].errors = _errors(embeddings[precision], exact)
        racing = {"eager": (peer, size)}
        if compile_too:
            _say("diffusers under torch.compile")
            compiled = self._start(Diffusers, precision, True)
            errors = _errors(compiled.embeddings(self.compared, size), exact)
            rows["compiled"] = Row("diffusers under `torch.compile`", 0, setting, errors=errors)
            racing["compiled"] = (compiled, size)
        setting = f"{self.results.precision}, batch {self.batch_size}"
        rows["ours"] = Row("our encoder alone", 0, setting, errors=_errors(self.our_embeddings, exact))
        if size > self.batch_size and not self.profile.has_cuda:
            larger = self._start(Ours, size)
            errors = _errors(larger.embeddings(self.compared), exact)
            rows["larger"] = Row(
                "ours at diffusers' batch", 0, f"{self.results.precision}, batch {size}", errors=errors
            )
            racing["larger"] = (larger,)
        self._race(racing | {"ours": (self.ours,)})
        rows["eager"].latency, rows["ours"].latency = (each.latency(self.seconds / 3) for each in (peer, self.ours))
        for worker in (*peers.values(), *(entry[0] for entry in racing.values())):
            worker.close()
        if self.profile.has_cuda:
            self._small_gpu()

    def _sweep(self, peer: Worker) -> dict[int, float]:
        """Ever larger batches, until one would take as long as four timings."""
        rates: dict[int, float] = {}
        for size in (32, 96, 256, 512) if self.profile.has_cuda else (2, 4, 8, 16, 32, 64):
            if len(rates) >= 3 and size > 4 * self.seconds * max(rates.values()):
                break
            rates[size] = peer.rate(self.seconds, size)
        return rates

    def _script(self, peer: Worker, precision: str, errors: tuple[float, float]) -> None:
        sizes = (4, 32, 96, 256) if self.profile.has_cuda else (4,)
        rates = {size: peer.script_rate(self.seconds, size, self.scratch) for size in sizes}
        self.results.rows["script"] = Row("the plain script", rates[4], f"{precision}, batch 4", errors=errors)
        if self.profile.has_cuda:
            best = max(rates, key=rates.__getitem__)
            self.results.rows["best_script"] = Row("the script at its best", rates[best], f"{precision}, batch {best}")

    def _race(self, racing: dict[str, tuple]) -> None:
        """In turns, so that a drift in the machine's speed meets them all."""
        _say("timing them in turns")
        rounds = [
            {key: worker.rate(self.seconds, *size) for key, (worker, *size) in racing.items()} for _ in range(_ROUNDS)
        ]
        for key, (worker, *_) in racing.items():
            row = self.results.rows[key]
            row.rate = statistics.median(rates[key] for rates in rounds)
            row.host_bytes, row.device_bytes = worker.peak_bytes()

    def _small_gpu(self) -> None:
        """All that a second process takes from the GPU, CUDA's own share included, at a 4 GB card's batch size."""
        free = self.ours.free_device_bytes()
        small = self._start(Ours, recommend_batch_size(self.profile.cpu_logical, has_cuda=True, vram_gb=4))
        small.rate(0)
        self.results.small_gpu_bytes = free - self.ours.free_device_bytes()
        small.close()

    def extract(self) -> None:
        _say("hachimi extract")
        before = self.ours.rate(self.seconds)
        room = shutil.disk_usage(self.scratch).free // 2 // ceilings.window_bytes(self.towers)
        count = int(min(max(10 * self.seconds * before, 4 * self.batch_size), _MOST_EXTRACTED, room))
        run = jobs.extract(self.model, captions(self.file, count), self.scratch / "extract", watch_memory=True)
        recorded = jobs.finish(self.scratch / "extract", count)
        self.results.beside_extract = (before + self.ours.rate(self.seconds)) / 2
        rows, setting = self.results.rows, f"{count:,} prompts"
        rows["steady"] = Row("`hachimi extract`, steady", recorded["steady_rate"], setting, host_bytes=run.peak_bytes)
        rows["whole"] = Row("`hachimi extract`, with start-up", count / run.seconds, f"{run.seconds:.0f} s in all")


def _errors(actual: list[np.ndarray], exact: list[np.ndarray]) -> tuple[float, float]:
    pairs = (actual[0][:, 1:], exact[0][:, 1:]), (actual[1], exact[1])
    text, pooled = (float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted)) for got, wanted in pairs)
    return text, pooled


def _say(step: str) -> None:
    print(f"... {step}", file=sys.stderr, flush=True)
