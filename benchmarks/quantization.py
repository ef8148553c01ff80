"""Speed, memory and error of every method and back end, beside diffusers at its best.

Sections:
  speed     on --model, or on generated weights, whose errors say little about trained ones
  stand-in  errors on GPT-2, a trained model of the same architecture (a download of 550 MB)
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from benchmarks.processes import in_fresh_process, peak_host_bytes
from benchmarks.setup import captions, make_parser, model_of, print_heading, print_table
from hachimi_ray.checkpoint.open import open_checkpoint
from hachimi_ray.cli.console import run_guarded
from hachimi_ray.encoder import ct2
from hachimi_ray.encoder.engine import DTYPES, Engine
from hachimi_ray.encoder.fidelity import Reference, measure
from hachimi_ray.encoder.lossy import build_tower
from hachimi_ray.encoder.samples import choose_sample
from hachimi_ray.encoder.spec import EncoderSpec, make_spec
from hachimi_ray.encoder.survey import run_survey
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.hardware.probe import native_bf16
from hachimi_ray.options import ModelOptions
from hachimi_ray.quantization.fp8 import has_fp8_units
from hachimi_ray.quantization.linear import QuantizedLinear
from hachimi_ray.text.windows import Windower

CPU = torch.device("cpu")
DEVICE = torch.device("cuda") if detect_hardware_profile().has_cuda else CPU
ON_GPU = DEVICE != CPU
QUANTIZED = ("int8, torch", "int8, ctranslate2", "int4, torch", "fp8, torch")
ROUNDS = 5
STANDIN_LIMITS = dict(zip(QUANTIZED, (0.055, 0.085, 0.28, 0.12), strict=True))
SIZE_LIMITS = dict(zip(QUANTIZED, (0.52, 0.52, 0.29, 0.52), strict=True))

_encode: Callable[[list[str]], object]  # what this worker process has loaded


def make_specs(model: str, prompts: list[str], held_out: int) -> tuple[dict[str, EncoderSpec], Reference]:
    """Every method and back end, from one calibration."""
    options = ModelOptions(model=model, batch_size=96 if ON_GPU else 8)
    checkpoint = open_checkpoint(options)
    sample = choose_sample(Windower(checkpoint.tokenizers), prompts, held_out)
    survey = run_survey(checkpoint, sample, DEVICE)
    specs = {
        f"unquantized, {name}": make_spec(replace(options, backend=name), checkpoint)
        for name in ("torch", "ctranslate2")
    }
    for name in QUANTIZED:
        method, backend = name.split(", ")
        parts = {"method": method, "backend": backend, "calibration": sample.digest}
        specs[name] = make_spec(options, checkpoint, parts, survey.calibration(method))
    return specs, survey.reference


def convert(spec: EncoderSpec) -> Path:
    checkpoint = open_checkpoint(spec.options)
    return ct2.converted(spec, (build_tower(spec, checkpoint, i, CPU) for i in range(len(checkpoint.towers))))


def linear_share(spec: EncoderSpec, engine: Engine) -> float:
    """The bytes of all linear layers, with their scales and biases, over those of their weights in fp16."""
    if spec.method is None:
        return 2.0 if spec.backend == "ctranslate2" else DTYPES[engine.precision].itemsize / 2
    checkpoint = open_checkpoint(spec.options)
    *others, last = checkpoint.towers
    layers = [(tower, checkpoint.depth(i)) for i, tower in enumerate(others)] + [(last, last.layers)]
    weights = sum(n * tower.width * (4 * tower.width + 2 * tower.mlp_width) for tower, n in layers)
    if spec.backend == "ctranslate2":
        files = [*convert(spec).glob("*/model.bin"), *convert(spec).glob("*/tail.safetensors")]
        tables = sum(4 * (tower.vocab + 77) * tower.width for tower in checkpoint.towers)
        size = sum(file.stat().st_size for file in files) - tables
    else:
        linears = [m for m in engine._runner.backend.modules() if isinstance(m, QuantizedLinear | torch.nn.Linear)]
        size = sum(t.numel() * t.element_size() for m in linears for t in (*m.buffers(), *m.parameters()))
    return size / (2 * (weights + last.width * last.projection))


def load_ours(spec: EncoderSpec, reference: Reference) -> tuple[dict, float]:
    global _encode
    engine = Engine(spec, detect_hardware_profile())
    _encode = lambda prompts: engine.encode_windows(engine.windower(prompts).ids)  # noqa: E731
    towers = open_checkpoint(spec.options).towers
    report = measure(lambda ids: engine.encode_windows(ids.numpy(), torch.float32), reference, towers, CPU)
    return report, linear_share(spec, engine)


def load_diffusers(model: str, precision: str) -> tuple[None, float]:
    global _encode
    from hachimi_ray.encoder import reference

    torch.set_num_threads(detect_hardware_profile().ct2_threads)
    _encode = reference.Reference(ModelOptions(model=model), DTYPES[precision], DEVICE).encode
    _encode(["a first call, which is slower"])
    return None, DTYPES[precision].itemsize / 2


def rate(prompts: list[str], seconds: float) -> tuple[float, int, int]:
    """Prompts a second, and the process's peak memory so far on the host and the GPU."""
    start, done = time.perf_counter(), 0
    while not done or time.perf_counter() - start < seconds:
        _encode(prompts)
        done += len(prompts)
    return done / (time.perf_counter() - start), peak_host_bytes(), torch.cuda.max_memory_reserved() if ON_GPU else 0


@dataclass
class Result:
    report: dict | None
    share: float
    batch: int = 0
    lead: float = 0.0  # over diffusers' best in the same race
    rates: list[float] = field(default_factory=list)
    memory: tuple[int, ...] = ()

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


def race(loaders: dict[str, tuple], prompts: list[str], seconds: float) -> dict[str, Result]:
    """Each in a process of its own, at its best batch, taking turns so that drift in the machine hits all alike."""
    results, workers = {}, {}
    with ExitStack() as stack:
        for name, loader in loaders.items():
            worker = workers[name] = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            results[name] = Result(*worker.submit(*loader).result())
            # On a GPU, ours cuts a call into batches itself, and overlaps them with the copying.
            on_gpu = (96, 256, 512) if name.startswith("diffusers") else (960,)
            batches = on_gpu if ON_GPU else (4, 8, 16)
            found = {n: worker.submit(rate, prompts[:n], seconds).result()[0] for n in batches if len(batches) > 1}
            results[name].batch = max(found, key=found.get) if found else batches[0]
        for _ in range(ROUNDS):
            for name, result in results.items():
                speed, *result.memory = workers[name].submit(rate, prompts[: result.batch], seconds).result()
                result.rates.append(speed)
    for result in results.values():
        result.lead = result.rate / max(results[name].rate for name in results if name.startswith("diffusers"))
    return results


def label(name: str) -> str:
    return name + " (simulated)" * (name.startswith("fp8") and not has_fp8_units(DEVICE))


def speed(model: str, prompts: list[str], seconds: float) -> Iterator[tuple]:
    print_heading(model)
    specs, reference = in_fresh_process(make_specs, model, prompts[:512], 32 if ON_GPU else 4)
    for spec in specs.values():
        if spec.backend == "ctranslate2":  # once a machine, so it is not part of an actor's peak
            in_fresh_process(convert, spec)
    precisions = ["fp16"] if ON_GPU else ["fp32", "bf16"] if native_bf16() else ["fp32"]
    theirs = {f"diffusers, {precision}": (load_diffusers, model, precision) for precision in precisions}
    ours = {name: (load_ours, spec, reference) for name, spec in specs.items()}
    judged = ("unquantized, torch", "fp8, torch") if ON_GPU else QUANTIZED[:2]
    results: dict[str, Result] = {}
    for group in ([name for name in ours if name not in judged], judged):  # all at once would not fit in memory
        results |= race(theirs | {name: ours[name] for name in group}, prompts, seconds)

    header = ["", "prompts/s", "against diffusers", "peak host GB", "peak GPU GB", "linears against fp16", "error"]
    rows = []
    for name in (*theirs, *ours):
        result = results[name]
        host, device = (f"{size / 1e9:.1f}" if size else "" for size in result.memory)
        error = f"{result.report['error']:.4f}" if result.report else ""
        ratio = f"{result.lead:.2f}"
        rows.append([label(name), f"{result.rate:,.2f}", ratio, host, device, f"{result.share:.3f}", error])
    print_table(header, rows)

    for name, limit in SIZE_LIMITS.items():
        yield f"Linear weights, {name}", f"at most {limit}", f"{results[name].share:.3f}", results[name].share <= limit
    if not ON_GPU:
        lead = max(results[name].lead for name in judged)
        yield "The fastest int8 against diffusers' best", "at least 1.7", f"{lead:.2f}", lead >= 1.7
    elif has_fp8_units(DEVICE):
        lead = results["fp8, torch"].rate / results["unquantized, torch"].rate
        yield "fp8 against our fp16", "at least 1.3 on Hopper", f"{lead:.2f}", lead >= 1.3


def stand_in(prompts: list[str]) -> Iterator[tuple]:
    from tests.standin import build_standin

    with tempfile.TemporaryDirectory() as folder:
        specs, reference = make_specs(str(build_standin(Path(folder), pad="!")), prompts[:512], 30)
        figures = {name: load_ours(specs[name], reference)[0]["outputs"] for name in QUANTIZED}
    print(f"GPT-2's penultimate state without row 0, on {len(reference.ids)} captions that calibration did not see.\n")
    print_table(
        ["", "relative L2", "centred cosine"],
        [[label(name), *(f"{value:.4f}" for value in outputs["clip_g"].values())] for name, outputs in figures.items()],
    )
    for name, limit in STANDIN_LIMITS.items():
        error = figures[name]["clip_g"]["relative_l2"]
        yield f"Stand-in, {name}", f"at most {limit}", f"{error:.4f}", error <= limit


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", choices=("speed", "stand-in"), default="speed", help="The section to run.")
    parser.add_argument("--seconds", type=float, default=2, help="The least length of one timing.")
    arguments = parser.parse_args()
    os.environ["HACHIMIMT_SIMULATE_FP8"] = "1"  # a GPU that has fp8 units still uses them
    began, prompts = time.perf_counter(), captions(arguments.prompts, 960)
    targets = speed(model_of(arguments), prompts, arguments.seconds) if arguments.only == "speed" else stand_in(prompts)
    print_table(["", "target", "measured", "holds"], [(*row, "yes" if holds else "NO") for *row, holds in targets])
    print(f"This took {time.perf_counter() - began:.0f} s.")


if __name__ == "__main__":
    run_guarded(main)
