"""Speed, memory and error of every method and back end, beside diffusers at its best.

speed     on --model, or on generated weights, whose errors say little about trained ones
stand-in  errors on GPT-2, a trained model of the same architecture (a download of 550 MB)
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks.cache import CAPTIONS, model_of
from benchmarks.contenders import Ours
from benchmarks.race import PROMPTS, default_precision, print_results, race
from benchmarks.report import print_heading, print_table
from benchmarks.targets import Target, at_most
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder.backends import ct2
from hachimi_ray.encoder.backends.load import DTYPES, build_model
from hachimi_ray.encoder.engine import Engine
from hachimi_ray.encoder.identity import EncoderSpec, make_spec
from hachimi_ray.encoder.quantize.calibration import run_calibration
from hachimi_ray.encoder.quantize.fidelity import HeldOutOutputs, measure
from hachimi_ray.encoder.quantize.samples import choose_sample
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.options import ModelOptions
from hachimi_ray.quantization.fp8 import has_fp8_units
from hachimi_ray.quantization.linear import QuantizedLinear
from hachimi_ray.text.clip_windows import ClipWindower
from testbed.gpt2 import build_standin
from testbed.prompts import captions

SECTIONS = ("speed", "stand-in")
CPU = torch.device("cpu")
DEVICE = torch.device("cuda") if detect_hardware_profile().has_cuda else CPU
ON_GPU = DEVICE != CPU
# Each contender's method and back end.
QUANTIZED = {
    "ours-int8-torch": ("int8", "torch"),
    "ours-int8-ctranslate2": ("int8", "ctranslate2"),
    "ours-int4": ("int4", "torch"),
    "ours-fp8": ("fp8", "torch"),
}
STANDIN_LIMITS = dict(zip(QUANTIZED, (0.055, 0.085, 0.28, 0.12), strict=True))
SIZE_LIMITS = dict(zip(QUANTIZED, (0.52, 0.52, 0.29, 0.52), strict=True))


def make_specs(model: str, prompts: list[str], held_out: int) -> tuple[dict[str, EncoderSpec], HeldOutOutputs]:
    """Build a spec for every method and back end from one calibration."""
    options = ModelOptions(model=model, batch_size=96 if ON_GPU else 8)
    checkpoint = open_checkpoint(options)
    sample = choose_sample(ClipWindower(checkpoint.tokenizers), prompts, held_out)
    observed = run_calibration(checkpoint, sample, DEVICE)
    specs = {}
    for name, (method, backend) in QUANTIZED.items():
        parts = {"method": method, "backend": backend, "calibration": sample.digest}
        specs[name] = make_spec(options, checkpoint, parts, observed.calibration(method))
    return specs, observed.reference


def convert(spec: EncoderSpec) -> Path:
    checkpoint = open_checkpoint(spec.options)
    return ct2.converted(spec, (build_model(spec, checkpoint, each, torch.float32, CPU) for each in checkpoint.towers))


def linear_share(contender: Ours) -> float:
    """The size of all linear layers, including scales and biases, as a fraction of their weights in fp16."""
    engine, spec = contender.engine, contender.engine.spec
    if spec.method is None:
        return 2.0 if spec.backend == "ctranslate2" else DTYPES[engine.precision].itemsize / 2
    checkpoint = open_checkpoint(spec.options)
    last = checkpoint.towers[-1].config
    weights = sum(tower.blocks * tower.config.block_parameters for tower in checkpoint.towers)
    if spec.backend == "ctranslate2":
        files = [*convert(spec).glob("*/model.bin"), *convert(spec).glob("*/tail.safetensors")]
        tables = sum(4 * (tower.config.vocab + 77) * tower.config.width for tower in checkpoint.towers)
        size = sum(file.stat().st_size for file in files) - tables
    else:
        towers = engine._runner.backend
        linears = [m for m in towers.modules() if isinstance(m, QuantizedLinear | torch.nn.Linear)]
        size = sum(t.numel() * t.element_size() for m in linears for t in (*m.buffers(), *m.parameters()))
    return size / (2 * (weights + last.width * last.projection))


def fidelity(spec: EncoderSpec, reference: HeldOutOutputs) -> dict:
    engine, checkpoint = Engine(spec, detect_hardware_profile()), open_checkpoint(spec.options)
    return measure(lambda ids: engine.encode_windows(ids.numpy(), torch.float32), reference, checkpoint, CPU)["outputs"]


def label(name: str) -> str:
    return name + " (simulated)" * (name.endswith("fp8") and not has_fp8_units(DEVICE))


def speed(model: str, prompts: list[str], rounds: int, seconds: float) -> Iterator[Target]:
    print_heading(model)
    shares, int8 = {}, ["ours-int8-torch", "ours-int8-ctranslate2", "openvino-w8", "openvino-w8a8"]
    # They do not all fit in memory at once, so they are timed in two groups.
    for group in (int8, ["ours", "ours-fp32-ctranslate2", "ours-int4", "ours-fp8"]):
        names = [*group, f"diffusers-{default_precision()}"]
        with race(names, model, prompts, rounds=rounds, seconds=seconds) as results:
            print_results(results)
            ours = [result for result in results.values() if result.rates and result.name.startswith("ours")]
            shares |= {result.name: result.worker.apply(linear_share) for result in ours}
    print_table(["", "linear weights against fp16"], [(label(name), f"{share:.3f}") for name, share in shares.items()])
    for name, limit in SIZE_LIMITS.items():
        yield at_most(f"Linear weights, {name}", limit, shares.get(name))


def stand_in(prompts: list[str]) -> Iterator[Target]:
    with tempfile.TemporaryDirectory() as folder:
        specs, reference = make_specs(str(build_standin(Path(folder), pad="!")), prompts[:512], 30)
        figures = {name: fidelity(specs[name], reference) for name in QUANTIZED}
    print(f"GPT-2's penultimate state without row 0, on {len(reference.ids)} captions that calibration did not see.\n")
    print_table(
        ["", "relative L2", "centred cosine"],
        [[label(name), *(f"{value:.4f}" for value in outputs["clip_g"].values())] for name, outputs in figures.items()],
    )
    for name, limit in STANDIN_LIMITS.items():
        yield at_most(f"Stand-in, {name}", limit, figures[name]["clip_g"]["relative_l2"])


def run(
    only: Sequence[str] = SECTIONS,
    model: str | None = None,
    size: str = "full",
    prompts: Path = CAPTIONS,
    rounds: int = 5,
    seconds: float = 2,
) -> Iterator[Target]:
    os.environ["HACHIMIMT_SIMULATE_FP8"] = "1"  # a GPU that has fp8 units still uses them
    texts = captions(prompts, PROMPTS)
    if "speed" in only:
        yield from speed(model_of(model, size), texts, rounds, seconds)
    if "stand-in" in only:
        yield from stand_in(texts)
