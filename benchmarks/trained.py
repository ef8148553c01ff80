"""Measures half-precision error on trained weights, whose outliers reveal faults that random weights hide."""

import json
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file

from benchmarks.race import Result, race
from hachimi_ray.errors import HachimiError
from hachimi_ray.hardware import detect_hardware_profile

_COMPARED = 128  # fewer pooled vectors would make their error noisy


def half_precisions() -> tuple[str, ...]:
    return ("fp16", "bf16") if detect_hardware_profile().has_cuda else ("bf16",)


def half_precision_errors(precision: str, prompts: list[str]) -> tuple[Result, Result]:
    """Our errors and diffusers' on the GPT-2 stand-in. Both are marked as skipped if either can't run."""
    from testbed.gpt2 import GPT2, build_standin

    names = [f"ours-{precision}", f"diffusers-{precision}:batch=8"]
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = str(build_standin(Path(folder), pad="!"))
        except HachimiError:
            reason = f"{GPT2} is not in the Hugging Face cache, and can't be downloaded"
            return Result(names[0], skipped=reason), Result(names[1], skipped=reason)
        _make_like_sdxl(Path(model))
        with race(names, model, prompts, rounds=0, compared=_COMPARED) as results:
            ours, theirs = results.values()
    ours.skipped = theirs.skipped
    return ours, theirs


def _make_like_sdxl(model: Path) -> None:
    """Give it SDXL's activations, and weights in fp16.

    GPT-2's own GELU is the tanh form, which would hide a kernel that takes that in place of the exact one. Rounding
    fp32 weights would add the same error to both sides, and bring their ratio closer to 1.
    """
    for encoder, activation in (("text_encoder", "quick_gelu"), ("text_encoder_2", "gelu")):
        file = model / encoder / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"hidden_act": activation}))
        weights = model / encoder / "model.safetensors"
        save_file({name: tensor.half() for name, tensor in load_file(weights).items()}, weights)


def error_ratio(ours: Result, theirs: Result) -> float:
    """The ratio of our error to theirs, for the text or the pooled vector, whichever is larger."""
    return max(mine / other for mine, other in zip(ours.errors, theirs.errors, strict=True))
