"""The error of each precision and quantization method on trained language models, against diffusers in fp32."""

import argparse
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch

from benchmarks.report import print_table
from hachimi_ray.cli.console import run_guarded
from hachimi_ray.encoder.check.comparison import encoder_of, in_batches, relative_error, split_parts, worst_row_error
from hachimi_ray.encoder.check.family_reference import FamilyReference
from hachimi_ray.encoder.engine import Engine
from hachimi_ray.encoder.parts import START
from hachimi_ray.encoder.precision import DTYPES
from hachimi_ray.encoder.selection import resolve_spec
from hachimi_ray.families.registry import open_checkpoint
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.options import ModelOptions
from testbed.cublas import LikeCublas
from testbed.prompts import DATA, read_prompts
from testbed.trained_models import LLAMA, T5_BASE, trained_flux, trained_qwen_image

_SETTINGS = {name: {"precision": name} for name in DTYPES} | {name: {"quantize": name} for name in ("int8", "int4")}


def print_errors(model: Path, prompts: list[str]) -> None:
    checkpoint, profile, rows = open_checkpoint(ModelOptions(model=model)), detect_hardware_profile(), []
    exact = in_batches(FamilyReference(checkpoint, torch.float32, "cpu").encode, prompts, 1)
    for name, setting in _SETTINGS.items():
        engine = Engine(resolve_spec(ModelOptions(model=model, **setting), checkpoint), profile)
        results = {name: in_batches(encoder_of(engine), prompts, 1)} if name != "fp16" or profile.has_cuda else {}
        if name in ("fp16", "bf16"):
            reference = FamilyReference(checkpoint, DTYPES[name], engine.device)
            with LikeCublas() if not results else nullcontext():  # a CPU's own fp16 would take hours
                results = results or {name: in_batches(encoder_of(engine), prompts, 1)}
                results[f"{name}, diffusers"] = in_batches(reference.encode, prompts, 1)
        layout, ids = engine.spec.layout, engine.windower(prompts).ids
        wanted = split_parts(exact, checkpoint, layout, ids)
        parts = [part for part in wanted if part not in (START, "pooled")]
        for label, result in results.items():
            got = split_parts(result, checkpoint, layout, ids)
            errors = [relative_error(got[part], wanted[part]) for part in parts]
            rows.append([label, *(f"{error:.2g}" for error in (*errors, worst_row_error(result[0], exact[0])))])
    print_table(["", *parts, "worst row"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, nargs="+", default=sorted(DATA.glob("prompts/*")), metavar="FILE")
    parser.add_argument("--count", type=int, default=6, help="The prompts to take from each file, evenly spaced.")
    arguments = parser.parse_args()
    if not arguments.prompts:
        parser.error("name files of captions with --prompts")
    files, count = map(read_prompts, arguments.prompts), arguments.count
    prompts = [prompt for each in files for prompt in each[:: max(1, len(each) // count)][:count]]
    for title, build in ((f"FLUX.1 with {T5_BASE}", trained_flux), (f"Qwen-Image with {LLAMA}", trained_qwen_image)):
        with tempfile.TemporaryDirectory() as folder:
            print(f"{title}, relative L2 error on {len(prompts)} prompts:\n", flush=True)
            print_errors(build(Path(folder)), prompts)


if __name__ == "__main__":
    run_guarded(main)
