"""Measures half-precision error on trained weights, whose outliers reveal faults that random weights hide."""

import tempfile
from pathlib import Path

from benchmarks.race import Result, race
from hachimi_ray.errors import HachimiError
from hachimi_ray.hardware import detect_hardware_profile
from testbed.gpt2 import GPT2, build_standin, make_like_sdxl

_COMPARED = 128  # fewer pooled vectors would make their error noisy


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
