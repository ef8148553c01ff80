"""Building the back end that a spec names, with the fastest kernels that this device has for each encoder."""

import logging
import socket
from typing import Any

import torch
from torch import Tensor, nn

from hachimi_ray.checkpoint.checkpoint import Checkpoint
from hachimi_ray.checkpoint.stored import StoredEncoder
from hachimi_ray.encoder.backends import ct2, ct2_cuda
from hachimi_ray.encoder.backends.cpu import pack_int8, pack_language_model, tune_for_cpu
from hachimi_ray.encoder.backends.cpu_streams import cpu_runner
from hachimi_ray.encoder.backends.cuda import FusedTower
from hachimi_ray.encoder.backends.fp8 import fuse_fp8
from hachimi_ray.encoder.backends.runners import CpuRunner, CudaRunner
from hachimi_ray.encoder.identity import EncoderSpec
from hachimi_ray.encoder.quantize import folder
from hachimi_ray.encoder.quantize.calibration import quantizing
from hachimi_ray.encoder.sizing import has_ctranslate2
from hachimi_ray.errors import HachimiError
from hachimi_ray.families.family import Backend
from hachimi_ray.hardware import HardwareProfile
from hachimi_ray.models.clip import Tower
from hachimi_ray.models.clip_rows import KeptPrefixes
from hachimi_ray.models.encoders import Encoders
from hachimi_ray.models.loading import load_model
from hachimi_ray.quantization.fp8 import has_fp8_units
from hachimi_ray.quantization.int8 import has_onednn
from hachimi_ray.quantization.methods import obstacle

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def usable_profile(spec: EncoderSpec, profile: HardwareProfile) -> HardwareProfile:
    """The profile without its GPU, if the spec's back end can't use that."""
    return ct2_cuda.usable_profile(profile) if spec.backend == "ctranslate2" else profile


def clip_dtype(spec: EncoderSpec, device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The dtype of the CLIP encoders in a model that computes in `dtype`.

    On a GPU, `auto` is bf16 only for a language model's sake. CLIP fits fp16's range, and errs far less in it.
    """
    return torch.float16 if device.type == "cuda" and spec.options.precision == "auto" else dtype


def load_backend(
    spec: EncoderSpec,
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    threads: int,
    batch_size: int = 1,
) -> Encoders:
    """Load exactly the spec's method and back end. There is no fallback here, because a job's actors must agree."""
    _require_support(spec, device)
    if spec.method == "fp8" and device.type == "cuda" and not has_fp8_units(device):
        log.warning("A GPU on %s has no fp8 units, so there fp8 saves memory but no time.", socket.gethostname())
    language, language_ids = None, 0
    if stored := checkpoint.language:
        language = build_model(spec, checkpoint, stored, dtype, device)
        language_ids = stored.slot.template.dropped + checkpoint.max_length
        if device.type == "cpu":
            pack_language_model(language, batch_size * spec.layout.nominal_rows)
    towers: list[nn.Module]
    if spec.backend == "ctranslate2":
        cpu = torch.device("cpu")
        converted = ct2.converted(
            spec, (build_model(spec, checkpoint, each, torch.float32, cpu) for each in checkpoint.towers)
        )
        towers = [ct2.Ct2Tower(converted, each, spec.method, device, threads) for each in checkpoint.towers]
    else:
        own, towers = clip_dtype(spec, device, dtype), []
        for each in checkpoint.towers:
            tower = build_model(spec, checkpoint, each, own, device)
            towers.append(_tuned(tower, _method(spec, checkpoint, each), own, device, batch_size // threads))
    backend = Encoders(towers, language, spec.layout, language_ids)
    # A CUDA graph reserves memory. int4 is for GPUs that have none to spare, and a language model keeps a GPU busy.
    backend.capturable = spec.backend == "torch" and spec.method != "int4" and language is None
    return backend


def make_runner(
    spec: EncoderSpec, backend: Backend, device: torch.device, threads: int, filler: Tensor
) -> CpuRunner | CudaRunner:
    """`filler` is any valid window."""
    if device.type == "cuda":
        if spec.backend != "torch" or not any(slot.is_clip for slot in spec.family.slots):
            return CudaRunner(backend, device, filler)
        # Another shape may sum in another order. Coarse arithmetic amplifies that, but a wrong row differs by far more.
        is_coarse = spec.method or spec.options.precision == "bf16"
        return CudaRunner(backend, device, filler, tolerance=0.15 if is_coarse else 0.02)
    # CTranslate2 has its own threads, and in int4 each stream would unpack the weights again. A language model's
    # matmuls are large enough to share, whereas streams would wait for the one with the longest windows.
    has_streams = spec.backend == "torch" and spec.method != "int4" and not spec.size.token_bytes
    return cpu_runner(backend, threads) if has_streams else CpuRunner(backend)


def build_model(
    spec: EncoderSpec, checkpoint: Checkpoint, stored: StoredEncoder, dtype: torch.dtype, device: torch.device
) -> Any:
    """One of the spec's encoders as a plain `TextModel`, with everything that is not quantized in `dtype`."""
    if checkpoint.quantized:
        return folder.read_model(checkpoint, stored, dtype, device)
    method = _method(spec, checkpoint, stored)
    return load_model(stored, dtype, device, quantizing(stored, method, spec.calibration or b"") if method else None)


def _method(spec: EncoderSpec, checkpoint: Checkpoint, stored: StoredEncoder) -> str | None:
    return spec.method if any(stored is each for each in checkpoint.quantizable) else None


def _tuned(tower: Tower, method: str | None, dtype: torch.dtype, device: torch.device, stream_batch: int) -> nn.Module:
    is_cpu, is_half = device.type == "cpu", dtype != torch.float32
    if is_cpu:
        tower.kept = KeptPrefixes()
    if method == "fp8" and is_half and has_fp8_units(device):
        return fuse_fp8(tower)
    if method == "int8" and is_cpu and has_onednn():
        return pack_int8(tower)
    if method:
        return tower
    if is_cpu:
        return tune_for_cpu(tower, dtype, stream_batch)
    return FusedTower(tower, torch.cuda.get_device_capability(device)) if is_half else tower


def _require_support(spec: EncoderSpec, device: torch.device) -> None:
    reason = obstacle(spec.method, device) if spec.method else None
    if spec.backend == "ctranslate2" and not has_ctranslate2():
        reason = "CTranslate2 is not installed (`pip install ctranslate2`)"
    elif spec.backend == "ctranslate2" and any(slot.is_clip and slot.is_masked for slot in spec.family.slots):
        reason = "CTranslate2 can't mask CLIP's padding"
    if reason:
        raise HachimiError(
            f"The node {socket.gethostname()} can't run this job's encoder ({spec.method or 'fp32'} on "
            f"{spec.backend}): {reason}. Use nodes that can, or start afresh with an encoder that all of "
            "them run, such as --quantize int8 --backend torch."
        )
