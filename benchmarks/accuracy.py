"""Errors against diffusers in fp32. Trained weights have outliers, which reveal faults that random ones hide.

parity    our fp32, row by row, from a folder and from a single file, on 12 prompts; fails if a row is too far off
half      half precision on GPT-2, which has CLIP's architecture, beside diffusers' own error (a download of 550 MB)
families  each precision and quantization method on small trained language models, on 30 prompts (about 1.3 GB)

parity and families spread their prompts over --prompts and the other prompt files beside it.
"""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch

from benchmarks.cache import CAPTIONS, generated_model
from benchmarks.race import PROMPTS, Result, race, shown_errors
from benchmarks.report import print_hardware, print_table, weights_line
from benchmarks.targets import Target, half_precision_error
from hachimi_ray import Encoder
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder.backends.load import DTYPES
from hachimi_ray.encoder.check.comparison import (
    FP32_LIMIT,
    encoder_of,
    in_batches,
    relative_error,
    split_parts,
    worst_row_error,
)
from hachimi_ray.encoder.check.reference import Reference
from hachimi_ray.encoder.engine import Engine
from hachimi_ray.encoder.quantize.fidelity import START
from hachimi_ray.encoder.selection import resolve_spec
from hachimi_ray.errors import HachimiError
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.options import ModelOptions
from testbed.cublas import LikeCublas
from testbed.gpt2 import GPT2, build_standin, make_like_sdxl
from testbed.prompts import captions, read_prompts
from testbed.trained_models import LLAMA, T5_BASE, trained_flux, trained_qwen_image

SECTIONS = ("parity", "half", "families")
_COMPARED = 128  # in half precision. Fewer pooled vectors would make their error noisy.
_SETTINGS = {name: {"precision": name} for name in DTYPES} | {name: {"quantize": name} for name in ("int8", "int4")}


def prompt_sets(file: Path) -> list[list[str]]:
    beside = sorted(other for other in file.parent.glob("*") if other.suffix in (".tsv", ".jsonl") and other != file)
    return [read_prompts(each) for each in (file, *beside)]


def longest_and_first(sets: list[list[str]], count: int) -> list[str]:
    """From each set in turn: its longest prompt, then its first ones."""
    sets = [[max(prompts, key=len), *prompts[:count]] for prompts in sets]
    return [prompts[n] for n in range(count) for prompts in sets if n < len(prompts)][:count]


def evenly_spaced(sets: list[list[str]], count: int) -> list[str]:
    each = math.ceil(count / len(sets))
    return [prompt for prompts in sets for prompt in prompts[:: max(1, len(prompts) // each)][:each]][:count]


def worst_errors(model: str, tokenizer: str | None, prompts: list[str]) -> list[float]:
    ours = Encoder.load(model, tokenizer=tokenizer, precision="fp32").encode(prompts)
    theirs = Reference(open_checkpoint(ModelOptions(model=model, tokenizer=tokenizer)), torch.float32, "cpu").encode(
        prompts
    )
    return list(map(worst_row_error, (ours.text_embeds, ours.pooled_text_embeds), theirs))


def parity(model: str | None, tokenizer: str | None, size: str, prompts: list[str]) -> None:
    models = {model: (model, tokenizer)}
    if not model:
        folder, single = generated_model(size), generated_model(size, "single")
        models = {"diffusers folder": (str(folder), None), "single file": (str(single), str(single.parent))}
    print(f"Model: {weights_line(*next(iter(models.values())))}.\n", flush=True)
    errors = {name: worst_errors(*each, prompts) for name, each in models.items()}
    print_table(
        [f"Relative L2 of the worst row, {len(prompts)} prompts", "text_embeds", "pooled_text_embeds"],
        [(name, *(f"{error:.1e}" for error in pair)) for name, pair in errors.items()],
    )
    if max(map(max, errors.values())) > FP32_LIMIT:
        raise HachimiError(f"A row differs by more than {FP32_LIMIT:g}.")


def half_precisions() -> tuple[str, ...]:
    return ("fp16", "bf16") if detect_hardware_profile().has_cuda else ("bf16",)


def half_precision_errors(precision: str, prompts: list[str]) -> tuple[Result, Result]:
    """Our errors and diffusers' on the GPT-2 stand-in. Both are marked as skipped if either can't run."""
    names = [f"ours-{precision}", f"diffusers-{precision}:batch=8"]
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = str(build_standin(Path(folder), pad="!"))
        except HachimiError:
            reason = f"{GPT2} is not in the Hugging Face cache, and can't be downloaded"
            return Result(names[0], skipped=reason), Result(names[1], skipped=reason)
        make_like_sdxl(Path(model))
        with race(names, model, prompts, rounds=0, compared=_COMPARED) as results:
            ours, theirs = results.values()
    ours.skipped = theirs.skipped
    return ours, theirs


def error_ratio(ours: Result, theirs: Result) -> float:
    """The ratio of our error to theirs, for the text or the pooled vector, whichever is larger."""
    return max(mine / other for mine, other in zip(ours.errors, theirs.errors, strict=True))


def half(prompts: list[str]) -> Iterator[Target]:
    for precision in half_precisions():
        ours, theirs = pair = half_precision_errors(precision, prompts)
        rows = [(each.name, f"skipped: {each.skipped}" if each.skipped else shown_errors(each.errors)) for each in pair]
        print_table(["GPT-2's trained weights", "error: text, pooled"], rows)
        yield half_precision_error(precision, None if ours.skipped else error_ratio(ours, theirs))


def print_errors(model: Path, prompts: list[str]) -> None:
    checkpoint, profile, rows = open_checkpoint(ModelOptions(model=model)), detect_hardware_profile(), []
    exact = in_batches(Reference(checkpoint, torch.float32, "cpu").encode, prompts, 1)
    for name, setting in _SETTINGS.items():
        engine = Engine(resolve_spec(ModelOptions(model=model, **setting), checkpoint), profile)
        results = {name: in_batches(encoder_of(engine), prompts, 1)} if name != "fp16" or profile.has_cuda else {}
        if name in ("fp16", "bf16"):
            reference = Reference(checkpoint, DTYPES[name], engine.device)
            with LikeCublas() if not results else nullcontext():  # a CPU's own fp16 would take hours
                results = results or {name: in_batches(encoder_of(engine), prompts, 1)}
                results[f"{name}, diffusers"] = in_batches(reference.encode, prompts, 1)
        ids = engine.windower(prompts).ids
        wanted = split_parts(exact, checkpoint, ids)
        parts = [part for part in wanted if part not in (START, "pooled")]
        for label, result in results.items():
            got = split_parts(result, checkpoint, ids)
            errors = [relative_error(got[part], wanted[part]) for part in parts]
            rows.append([label, *(f"{error:.2g}" for error in (*errors, worst_row_error(result[0], exact[0])))])
    print_table(["", *parts, "worst row"], rows)


def families(prompts: list[str]) -> None:
    for title, build in ((f"FLUX.1 with {T5_BASE}", trained_flux), (f"Qwen-Image with {LLAMA}", trained_qwen_image)):
        with tempfile.TemporaryDirectory() as folder:
            print(f"{title}, relative L2 error on {len(prompts)} prompts:\n", flush=True)
            print_errors(build(Path(folder)), prompts)


def run(
    only: Sequence[str] = SECTIONS,
    model: str | None = None,
    tokenizer: str | None = None,
    size: str = "full",
    prompts: Path = CAPTIONS,
    count: int | None = None,
) -> Iterator[Target]:
    print_hardware("Errors are relative to diffusers in fp32")
    if "parity" in only:
        parity(model, tokenizer, size, longest_and_first(prompt_sets(prompts), count or 12))
    if "half" in only:
        yield from half(captions(prompts, PROMPTS))
    if "families" in only:
        families(evenly_spaced(prompt_sets(prompts), count or 30))
