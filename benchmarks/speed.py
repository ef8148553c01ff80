"""Checks the speed targets: compares our encoder with its peers and the hardware's limits, and times whole jobs.

Sections:
  encoders   the ceilings, the plain script, diffusers, OpenVINO and our encoder alone, in the default precision
  compile    the same, and diffusers under torch.compile
  quantized  on a CPU, our int8 with both back ends and OpenVINO's; on a GPU, our fp8 beside our fp16
  trained    the error of half precision on GPT-2, a trained model of the same architecture (550 MB)
  extract    `hachimi extract` as a command of its own, against the encoder alone just before and after
  dataset    `encode_dataset` in a Ray Data pipeline, against the encoder alone just before and after
  start-up   a small job against an empty Ray Data job, and --help (tiny model)
  growth     memory against the number of prompts, and an unchanged rerun (tiny model)
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing
from pathlib import Path

import torch

from benchmarks import ceilings, jobs, targets, trained
from benchmarks.contenders import Ours
from benchmarks.processes import Worker, in_fresh_process
from benchmarks.race import PROMPTS, Result, default_precision, print_results, race, shown_errors
from benchmarks.report import make_parser, model_of, print_heading, print_table, shown_rate
from benchmarks.targets import Target
from hachimi_ray.cli.console import run_guarded
from hachimi_ray.hardware import detect_hardware_profile, recommend_batch_size
from testbed.prompts import captions

SECTIONS = ("encoders", "compile", "quantized", "trained", "extract", "dataset", "start-up", "growth")


class Sections:
    def __init__(self, model: str, arguments: argparse.Namespace, scratch: Path) -> None:
        self.model, self.arguments, self.scratch = model, arguments, scratch
        self.prompts, self.seconds = captions(arguments.prompts, PROMPTS), arguments.seconds
        self.profile = detect_hardware_profile()

    def _race(self, *names: str) -> AbstractContextManager[dict[str, Result]]:
        return race(names, self.model, self.prompts, rounds=self.arguments.rounds, seconds=self.seconds)

    def encoders(self, compile_too: bool) -> Iterator[Target]:
        precision = default_precision()
        limits = in_fresh_process(ceilings.measure, self.model, precision, self.scratch, self.seconds / 5)
        rows = [(limit.name, limit.detail, shown_rate(limit.rate)) for limit in limits.values()]
        print_table(["ceiling", "", "prompts/s"], rows)
        kinds = ["script", "diffusers", *["compiled"] * compile_too, "openvino"]
        with self._race("ours", *(f"{kind}-{precision}" for kind in kinds)) as results:
            print_results(results)
            ours, *peers = (result for result in results.values() if result.rates)
            alone = [result for result in (ours, *peers) if result.name.startswith(("ours", "diffusers"))]
            latencies = {result.name: 1e3 * result.worker.latency(self.seconds / 2) for result in alone}
            small = self._small_gpu_bytes(ours.worker) if self.profile.has_cuda else None
        print_table(["one prompt", "ms"], [(name, f"{value:,.1f}") for name, value in latencies.items()])
        leads, share = {peer.name: ours.lead(peer) for peer in peers}, ours.rate / limits["matmul"].rate
        print(f"Our encoder alone runs at {share:.0%} of the matmul ceiling.\n")
        if small is None:
            yield targets.cpu_float(leads)
        else:
            yield from targets.hopper_fp16(share, leads)
            yield targets.hopper_latency(latencies["ours"])
            yield targets.at_most("GPU, an actor set for a 4 GB card, GB", 4, small / 1e9)

    def _small_gpu_bytes(self, observer: Worker) -> int:
        """The total GPU memory of one more process, including its CUDA context, at a 4 GB card's batch size."""
        free = observer.apply(_free_device_bytes)
        with closing(Worker(Ours, self.model, self.prompts)) as small:
            small.configure({"batch": str(recommend_batch_size(self.profile.cpu_logical, has_cuda=True, vram_gb=4))})
            return free - observer.apply(_free_device_bytes)

    def quantized(self) -> Iterator[Target]:
        if self.profile.has_cuda:
            with self._race("ours-fp8", "ours") as results:
                print_results(results)
            fp8 = results["ours-fp8"]  # a GPU without fp8 units falls back to another method
            yield targets.hopper_fp8(fp8.lead(results["ours"]) if fp8.setting["method"] == "fp8" else None)
            return
        backends, peers = ("ours-int8-torch", "ours-int8-ctranslate2"), ("openvino-w8", "openvino-w8a8")
        with self._race("ours-int8", *backends, *peers) as results:
            print_results(results)
        ours, *others = (result for result in results.values() if result.rates)
        as_exact = [each for each in others if each.name in peers and each.errors[:1] <= ours.errors[:1]]
        other = [
            each for each in others if each.name in backends and each.setting["backend"] != ours.setting["backend"]
        ]
        over_peers, over_backend = targets.cpu_int8(
            *({x.name: ours.lead(x) for x in some} for some in (as_exact, other))
        )
        if not as_exact and any(each.name in peers for each in others):
            over_peers = over_peers._replace(measured="every int8 peer has a larger error", holds=True)
        yield from (over_peers, over_backend)

    def trained(self) -> Iterator[Target]:
        for precision in trained.half_precisions():
            ours, theirs = pair = trained.half_precision_errors(precision, self.prompts)
            rows = [
                (each.name, f"skipped: {each.skipped}" if each.skipped else shown_errors(each.errors)) for each in pair
            ]
            print_table(["GPT-2's trained weights", "error: text, pooled"], rows)
            yield targets.half_precision_error(precision, None if ours.skipped else trained.error_ratio(ours, theirs))

    def extract(self) -> Iterator[Target]:
        file, count = self.arguments.prompts, self._job_size()
        job = jobs.beside_encoder(self.model, file, self.scratch, 3 * self.seconds, lambda _: count)
        _print_job("`hachimi extract`", job)
        print(f"The job's processes held {job.run.peak_bytes / 1e9:.1f} GB at most.\n")
        yield targets.through_ray(self.profile.has_cuda, job.share)
        yield Target("The job's path", job.alone_path, job.path, job.path.endswith(job.alone_path))

    def dataset(self) -> Iterator[Target]:
        file, count = self.arguments.prompts, self._job_size()
        job = jobs.dataset_beside_encoder(self.model, file, self.scratch, 3 * self.seconds, count)
        _print_job("`encode_dataset`", job)
        yield targets.at_least("`encode_dataset`, share of the encoder alone", 0.9, job.share)

    def _job_size(self) -> int:
        return self.arguments.count or (jobs.GPU_JOB if self.profile.has_cuda else jobs.CPU_JOB)


def _print_job(name: str, job: jobs.Job) -> None:
    rows = [
        ("the encoder alone, before", job.alone_path, shown_rate(job.before)),
        (f"{name}, {job.count:,} prompts, steady", job.path, shown_rate(job.steady)),
        (f"with start-up, {job.run.seconds:.0f} s in all", "", shown_rate(job.count / job.run.seconds)),
        ("the encoder alone, after", job.alone_path, shown_rate(job.after)),
    ]
    print_table(["", "path", "prompts/s"], rows)


def _free_device_bytes(_: Ours) -> int:
    return torch.cuda.mem_get_info()[0]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS, metavar="SECTION")
    parser.add_argument("--rounds", type=int, default=5, help="How many times each contender is timed.")
    parser.add_argument("--seconds", type=float, default=3, help="The minimum duration of one timing.")
    parser.add_argument("--count", type=int, help=f"Prompts in a job: {jobs.CPU_JOB}, or {jobs.GPU_JOB} on a GPU.")
    parser.add_argument("--scratch", type=Path, help="A folder on the disk to write to. By default, the temporary one.")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1.")
    captions(arguments.prompts, 1)
    began, chosen, found = time.perf_counter(), set(arguments.only), []
    if not chosen & {"encoders", "compile", "quantized", "extract", "dataset"}:
        arguments.model, arguments.size = None, "tiny"
    model = model_of(arguments)
    print_heading(model)

    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        sections = Sections(model, arguments, Path(folder))
        if chosen & {"encoders", "compile"}:
            found += sections.encoders(compile_too="compile" in chosen)
        if "quantized" in chosen:
            found += sections.quantized()
        if "trained" in chosen:
            found += sections.trained()
        if "extract" in chosen:
            found += sections.extract()
        if "dataset" in chosen:
            found += sections.dataset()
        if "start-up" in chosen:
            found += jobs.start_up(arguments.prompts, Path(folder))
        if "growth" in chosen:
            found += jobs.growth(arguments.prompts, Path(folder))
    targets.print_targets(found)
    if not sections.profile.has_cuda:
        print("Not measured: every GPU target.")
    print(f"This took {time.perf_counter() - began:.0f} s.")


if __name__ == "__main__":
    run_guarded(main)
