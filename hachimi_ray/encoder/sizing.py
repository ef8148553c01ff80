"""Fitting an encoder to a device: its precision, its memory and its batches. Importing this does not load torch."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich.filesize import decimal

from hachimi_ray.encoder.identity import EncoderSpec
from hachimi_ray.errors import HachimiError
from hachimi_ray.families.family import NOMINAL_ROWS
from hachimi_ray.hardware import HardwareProfile
from hachimi_ray.hardware.probe import available_memory, native_bf16
from hachimi_ray.hardware.profile import WINDOW_ROWS, default_batch_size

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

CT2_PRECISIONS = ("auto", "fp32")
_PADDING_SHARE = 1 / 8  # of a full batch. A small batch costs more than this much padding does.
_MEMORY_SHARE = 0.5  # of what the weights leave free on a GPU


def precision_of(spec: EncoderSpec, device: torch.device) -> str:
    return resolve_precision(spec.options.precision, device, spec.backend, spec.method, bool(spec.size.token_bytes))


def resolve_precision(
    asked: str, device: torch.device, backend: str = "torch", method: str | None = None, language_model: bool = False
) -> str:
    """Resolve `auto` for this device. Any other choice is kept, with a warning if it is slow."""
    import torch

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


def has_ctranslate2() -> bool:
    return importlib.util.find_spec("ctranslate2") is not None


def model_bytes(spec: EncoderSpec, profile: HardwareProfile) -> int:
    """The size of the encoder's weights on this hardware, estimated from their number."""
    import torch

    if spec.method:
        return spec.size.quantized_bytes(spec.method)
    precision = spec.options.precision
    if precision == "auto":
        precision = precision_of(spec, torch.device("cuda" if profile.has_cuda else "cpu"))
    return spec.size.parameters * (4 if precision == "fp32" else 2)


def require_room(spec: EncoderSpec, profile: HardwareProfile, needed: int) -> None:
    """A CPU gives no error when a language model does not fit: after minutes of loading, the process is killed."""
    if profile.has_cuda or not spec.size.token_bytes:
        return
    if needed > (free := available_memory()):
        smaller = {None: "pass --quantize int8 or int4, ", "int8": "pass --quantize int4, "}.get(spec.method, "")
        raise HachimiError(
            f"The text encoders need {decimal(needed)} of memory, and {decimal(free)} is free. "
            f"Stop other programs, {smaller}or use a larger machine."
        )


@contextlib.contextmanager
def explaining_out_of_memory(explanation: HachimiError) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise explanation from None


def is_out_of_memory(error: RuntimeError) -> bool:
    import torch

    # cuBLAS, the CUDA runtime and CTranslate2 each use their own wording.
    words = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(word in str(error) for word in words)


def too_small(what: str) -> HachimiError:
    return HachimiError(
        f"The GPU has too little free memory for {what}. Stop other programs that use it, "
        "or pass --quantize int8 or int4."
    )


def batch_size_for(spec: EncoderSpec, profile: HardwareProfile, model_bytes: int) -> int:
    """Without --batch-size, a language model's batch has as many tokens as a CLIP model's, if they fit in memory."""
    if spec.options.batch_size or not spec.size.token_bytes:
        return spec.options.batch_size or default_batch_size(profile)
    tokens = float(default_batch_size(profile) * WINDOW_ROWS)
    if profile.vram_gb:
        tokens = min(tokens, _MEMORY_SHARE * (profile.vram_gb * 2**30 - model_bytes) / spec.size.token_bytes)
    return max(1, int(tokens // min(spec.layout.nominal_rows, spec.layout.max_length)))


def trimmed_batch(rows: Sequence[int], start: int, batch_size: int, streams: int) -> slice:
    """The batch that begins at `start`, of windows whose `rows` are sorted with the longest first."""
    tokens, longest, stop, padding = batch_size * NOMINAL_ROWS, rows[start], start + 1, 0
    while stop < len(rows) and (stop - start + 1) * longest <= tokens:
        if (padding := padding + longest - rows[stop]) > _PADDING_SHARE * tokens:
            break
        stop += 1
    # A remainder would take a pass over the weights of its own, so it is left for the next batch.
    is_divided = stop < len(rows) and stop - start > 2 * streams
    return slice(start, stop - (stop - start) % streams if is_divided else stop)
