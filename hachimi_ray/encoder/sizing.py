"""Fitting an encoder to a device: its precision, its memory and its batches. Importing this does not load torch."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from rich.filesize import decimal

from hachimi_ray.encoder.identity import EncoderSpec
from hachimi_ray.errors import HachimiError
from hachimi_ray.families.family import NOMINAL_ROWS
from hachimi_ray.hardware import HardwareProfile
from hachimi_ray.hardware.probe import available_memory, native_bf16
from hachimi_ray.hardware.profile import WINDOW_ROWS, default_batch_size
from hachimi_ray.text.prefixes import common_lengths, sharing_order
from hachimi_ray.text.windows import ABSENT

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

CT2_PRECISIONS = ("auto", "fp32")
_PADDED_ROWS = 3  # the most that a batch's output has, with shared rows and padding, for each row of a full batch
_SHORT_ROWS = 32  # windows up to this length count as equally long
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
        # The output, which may be many layers wide, is in fp32: twice packed, and twice padded.
        token_bytes = spec.size.token_bytes + 8 * spec.layout.width * (1 + _PADDED_ROWS**spec.layout.trimmed)
        tokens = min(tokens, _MEMORY_SHARE * (profile.vram_gb * 2**30 - model_bytes) / token_bytes)
    return max(1, int(tokens // min(spec.layout.nominal_rows, spec.layout.max_length)))


class TrimmedBatches:
    """Divides the windows of a trimmed layout into batches that have about equally many rows to compute."""

    def __init__(self, ids: np.ndarray, rows: np.ndarray, causal: bool) -> None:
        """`ids` [N, length] are the language model's, and `rows` [N] are those of each window's output."""
        order = sharing_order(ids) if causal else np.argsort(-rows, kind="stable")
        order = np.arange(len(ids)) if order is None else order
        # A batch's output is padded to its longest window, so lengths that differ by more than half are kept apart.
        self._order = order[np.argsort(-np.ceil(np.log2(np.maximum(rows[order], _SHORT_ROWS))), kind="stable")]
        ids, self._rows = ids[self._order], np.maximum(rows[self._order], 1)
        own = (ids != ABSENT).sum(1) - common_lengths(ids) if causal else self._rows
        self._work = np.append(0, np.clip(own, 1, self._rows).cumsum())  # the rows to compute before each window

    def take(self, done: int, batch_size: int) -> np.ndarray:
        """The numbers of the windows in the next batch, after `done` windows."""
        tokens, work = batch_size * NOMINAL_ROWS, self._work[done:] - self._work[done]
        # A small last batch would be slow, so the work is divided evenly.
        count = int(np.searchsorted(work, work[-1] / -(-work[-1] // tokens)))
        count = min(count, max(1, int(np.searchsorted(work, tokens, "right")) - 1))
        padded = np.arange(1, count + 1) * np.maximum.accumulate(self._rows[done : done + count])
        count = max(1, int(np.searchsorted(padded, _PADDED_ROWS * tokens, "right")))
        return self._order[done : done + count]
