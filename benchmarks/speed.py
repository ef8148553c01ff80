"""Checks the speed targets of SDXL's encoder alone, against its peers and the hardware's limits.

encoders   the ceilings, the plain script, diffusers, OpenVINO and our encoder, in the default precision
compile    the same, and diffusers under torch.compile
quantized  on a CPU, our int8 with both back ends and OpenVINO's; on a GPU, our fp8 beside our fp16
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import torch

from benchmarks import ceilings, targets
from benchmarks.cache import CAPTIONS, model_of
from benchmarks.contenders import Ours
from benchmarks.processes import Worker, in_fresh_process
from benchmarks.race import PROMPTS, default_precision, print_results, race
from benchmarks.report import print_heading, print_table, shown_rate
from benchmarks.targets import Target
from hachimi_ray.hardware import detect_hardware_profile, recommend_batch_size
from testbed.prompts import captions

SECTIONS = ("encoders", "compile", "quantized")


def encoders(
    model: str, prompts: list[str], rounds: int, seconds: float, scratch: Path, compile_too: bool
) -> Iterator[Target]:
    precision = default_precision()
    limits = in_fresh_process(ceilings.measure, model, precision, scratch, seconds / 5)
    rows = [(limit.name, limit.detail, shown_rate(limit.rate)) for limit in limits.values()]
    print_table(["ceiling", "", "prompts/s"], rows)
    kinds = ["script", "diffusers", *["compiled"] * compile_too, "openvino"]
    names = ["ours", *(f"{kind}-{precision}" for kind in kinds)]
    with race(names, model, prompts, rounds=rounds, seconds=seconds) as results:
        print_results(results)
        ours, *peers = (result for result in results.values() if result.rates)
        alone = [result for result in (ours, *peers) if result.name.startswith(("ours", "diffusers"))]
        latencies = {result.name: 1e3 * result.worker.latency(seconds / 2) for result in alone}
        small = _small_gpu_bytes(model, prompts, ours.worker) if detect_hardware_profile().has_cuda else None
    print_table(["one prompt", "ms"], [(name, f"{value:,.1f}") for name, value in latencies.items()])
    leads, share = {peer.name: ours.lead(peer) for peer in peers}, ours.rate / limits["matmul"].rate
    print(f"Our encoder alone runs at {share:.0%} of the matmul ceiling.\n")
    if small is None:
        yield targets.cpu_float(leads)
    else:
        yield from targets.hopper_fp16(share, leads)
        yield targets.hopper_latency(latencies["ours"])
        yield targets.at_most("GPU, an actor set for a 4 GB card, GB", 4, small / 1e9)


def _small_gpu_bytes(model: str, prompts: list[str], observer: Worker) -> int:
    """The total GPU memory of one more process, including its CUDA context, at a 4 GB card's batch size."""
    free = observer.apply(_free_device_bytes)
    with closing(Worker(Ours, model, prompts)) as small:
        batch = recommend_batch_size(detect_hardware_profile().cpu_logical, has_cuda=True, vram_gb=4)
        small.configure({"batch": str(batch)})
        return free - observer.apply(_free_device_bytes)


def _free_device_bytes(_: Ours) -> int:
    return torch.cuda.mem_get_info()[0]


def quantized(model: str, prompts: list[str], rounds: int, seconds: float) -> Iterator[Target]:
    if detect_hardware_profile().has_cuda:
        with race(["ours-fp8", "ours"], model, prompts, rounds=rounds, seconds=seconds) as results:
            print_results(results)
        fp8 = results["ours-fp8"]  # a GPU without fp8 units falls back to another method
        yield targets.hopper_fp8(fp8.lead(results["ours"]) if fp8.setting["method"] == "fp8" else None)
        return
    backends, peers = ("ours-int8-torch", "ours-int8-ctranslate2"), ("openvino-w8", "openvino-w8a8")
    with race(["ours-int8", *backends, *peers], model, prompts, rounds=rounds, seconds=seconds) as results:
        print_results(results)
    ours, *others = (result for result in results.values() if result.rates)
    as_exact = [each for each in others if each.name in peers and each.errors[:1] <= ours.errors[:1]]
    other = [each for each in others if each.name in backends and each.setting["backend"] != ours.setting["backend"]]
    over_peers, over_backend = targets.cpu_int8(*({x.name: ours.lead(x) for x in some} for some in (as_exact, other)))
    if not as_exact and any(each.name in peers for each in others):
        over_peers = over_peers._replace(measured="every int8 peer has a larger error", holds=True)
    yield from (over_peers, over_backend)


def run(
    *,
    only: Sequence[str] = SECTIONS,
    model: str | None = None,
    size: str = "full",
    prompts: Path = CAPTIONS,
    rounds: int = 5,
    seconds: float = 3,
    scratch: Path,
) -> Iterator[Target]:
    texts, model = captions(prompts, PROMPTS), model_of(model, size)
    print_heading(model)
    if "encoders" in only or "compile" in only:
        yield from encoders(model, texts, rounds, seconds, scratch, compile_too="compile" in only)
    if "quantized" in only:
        yield from quantized(model, texts, rounds, seconds)
    if not detect_hardware_profile().has_cuda:
        print("Not measured: every GPU target.\n")
