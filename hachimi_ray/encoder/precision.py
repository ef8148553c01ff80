"""Choosing the precision in which an encoder computes on a device."""

import logging

import torch

from hachimi_ray.encoder.spec import EncoderSpec
from hachimi_ray.hardware.probe import native_bf16

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def precision_of(spec: EncoderSpec, device: torch.device) -> str:
    return resolve_precision(spec.options.precision, device, spec.backend, spec.method, bool(spec.size.token_bytes))


def clip_dtype(spec: EncoderSpec, device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The dtype of the CLIP encoders in a model that computes in `dtype`.

    On a GPU, `auto` is bf16 only for a language model's sake. CLIP fits fp16's range, and errs far less in it.
    """
    return torch.float16 if device.type == "cuda" and spec.options.precision == "auto" else dtype


def resolve_precision(
    asked: str, device: torch.device, backend: str = "torch", method: str | None = None, language_model: bool = False
) -> str:
    """Resolve `auto` for this device. Any other choice is kept, with a warning if it is slow."""
    if device.type == "cuda":
        # T5 and Qwen were trained in bf16, and nothing keeps their activations within fp16's range.
        wants_bf16 = asked == "bf16" or language_model
        has_bf16 = wants_bf16 and torch.cuda.get_device_capability(device) >= (8, 0)
        fastest = "fp32" if backend != "torch" else "bf16" if language_model and has_bf16 else "fp16"
        emulated = asked == "bf16" and not has_bf16
    else:
        # An int8 matmul scales its input in fp32 and returns fp32, so bf16 in between would only add conversions.
        fastest = "bf16" if backend == "torch" and method != "int8" and native_bf16() else "fp32"
        emulated = asked not in ("auto", "fp32", fastest)
    if emulated:
        log.warning("%s is slow on this device. --precision auto would use %s.", asked, fastest)
    return fastest if asked == "auto" else asked
