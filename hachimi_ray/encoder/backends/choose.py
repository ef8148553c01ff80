"""Choosing between torch and CTranslate2. The choice goes into the spec, and `load.py` builds exactly that."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from hachimi_ray.errors import InputError

if TYPE_CHECKING:
    import torch

    from hachimi_ray.encoder.spec import EncoderSpec
    from hachimi_ray.options import ModelOptions

_CLEARLY_FASTER = 1.03
_CT2_PRECISIONS = ("auto", "fp32")


class Trial(NamedTuple):
    spec: EncoderSpec  # with its fidelity report
    seconds: float  # to encode the held-out windows


def has_ctranslate2() -> bool:
    return importlib.util.find_spec("ctranslate2") is not None


def check_backend(options: ModelOptions) -> None:
    """Refuse a `--backend` that can't run with the other options."""
    if options.backend != "ctranslate2":
        return
    if options.quantize not in (None, "int8"):
        raise InputError(f"CTranslate2 runs fp32 or int8, not {options.quantize}. Use --backend torch.")
    if options.precision not in _CT2_PRECISIONS:
        raise InputError(f"CTranslate2 runs fp32 or int8, not {options.precision}. Use --backend torch.")
    if not has_ctranslate2():
        raise InputError("CTranslate2 is not installed. Run `pip install ctranslate2`, or use --backend torch.")


def check_recorded_backend(spec: EncoderSpec) -> None:
    """Refuse a `--precision` that the back end taken over from a store can't run."""
    if spec.backend == "ctranslate2" and (precision := spec.options.precision) not in _CT2_PRECISIONS:
        raise InputError(f"This store's encoder runs on CTranslate2, in fp32. Leave --precision {precision} out.")


def exact_backend(options: ModelOptions) -> str:
    """The back end of an encoder that is not quantized."""
    return "torch" if options.backend == "auto" else options.backend


def candidate_backends(options: ModelOptions, method: str, device: torch.device) -> list[str]:
    """The back ends worth timing for a quantized encoder, the more accurate one first.

    On x86, torch's int8 is known to be faster (see docs/quantization.md), so CTranslate2 is not tried.
    """
    from hachimi_ray.quantization.int8 import has_onednn  # it imports torch

    if options.backend != "auto":
        return [options.backend]
    suits = device.type == "cpu" and not has_onednn() and method == "int8" and options.precision in _CT2_PRECISIONS
    return ["torch", "ctranslate2"] if suits and has_ctranslate2() else ["torch"]


def choose_backend(trials: Sequence[Trial], max_error: float | None) -> EncoderSpec:
    """The first trial's encoder, unless another is clearly faster and accurate enough."""
    first, *others = trials
    for other in others:
        accurate = max_error is None or (other.spec.fidelity or {})["error"] <= max_error
        if accurate and first.seconds > _CLEARLY_FASTER * other.seconds:
            return other.spec
    return first.spec
