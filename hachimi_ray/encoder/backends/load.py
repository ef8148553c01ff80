"""Building the back end that a spec names, with the fastest kernels that this device has for its model."""

import logging
import socket
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from hachimi_ray.checkpoint.checkpoint import Checkpoint
from hachimi_ray.checkpoint.clip import ClipCheckpoint
from hachimi_ray.checkpoint.encoders.encoder_set import EncoderSet
from hachimi_ray.encoder.backends import ct2, ct2_cuda
from hachimi_ray.encoder.backends.choose import has_ctranslate2
from hachimi_ray.encoder.backends.cpu import pack_int8, tune_for_cpu
from hachimi_ray.encoder.backends.cpu_streams import cpu_runner
from hachimi_ray.encoder.backends.cuda import FusedTowers
from hachimi_ray.encoder.backends.encoder_set import load_encoder_set
from hachimi_ray.encoder.backends.fp8 import fuse_fp8
from hachimi_ray.encoder.backends.runners import CpuRunner, CudaRunner
from hachimi_ray.encoder.quantize import folder
from hachimi_ray.encoder.quantize.towers import quantize_tower
from hachimi_ray.encoder.spec import EncoderSpec
from hachimi_ray.errors import HachimiError
from hachimi_ray.families.family import Backend
from hachimi_ray.hardware import HardwareProfile
from hachimi_ray.models.clip import Tower, Towers
from hachimi_ray.models.clip_loading import load_tower, set_precision
from hachimi_ray.quantization.fp8 import has_fp8_units
from hachimi_ray.quantization.int8 import has_onednn
from hachimi_ray.quantization.methods import obstacle

log = logging.getLogger(__name__)


class BackendTowers(Towers):
    def __init__(self, towers: Sequence[torch.nn.Module], capturable: bool) -> None:
        super().__init__(towers)
        self.capturable = capturable

    @torch.no_grad()
    def forward(self, ids: Tensor) -> tuple[Tensor, ...]:
        return super().forward(ids)


def usable_profile(spec: EncoderSpec, profile: HardwareProfile) -> HardwareProfile:
    """The profile without its GPU, if the spec's back end can't use that."""
    return ct2_cuda.usable_profile(profile) if spec.backend == "ctranslate2" else profile


def load_backend(
    spec: EncoderSpec,
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    threads: int,
    batch_size: int = 1,
) -> Backend:
    """Load exactly the spec's method and back end. There is no fallback here, because a job's actors must agree."""
    _require_support(spec, device)
    if spec.method == "fp8" and device.type == "cuda" and not has_fp8_units(device):
        log.warning("A GPU on %s has no fp8 units, so there fp8 saves memory but no time.", socket.gethostname())
    if isinstance(checkpoint, EncoderSet):
        return load_encoder_set(spec, checkpoint, device, dtype, batch_size // threads)
    if spec.method or spec.backend == "ctranslate2":
        assert isinstance(checkpoint, ClipCheckpoint), "only families of CLIP encoders take these options"
        return _converted_clip(spec, checkpoint, device, dtype, threads)
    assert spec.family.load is not None
    model = spec.family.load(checkpoint, dtype, device)
    return _tuned_clip(model, device, dtype, batch_size // threads) if isinstance(model, Towers) else model


def make_runner(
    spec: EncoderSpec, backend: Backend, device: torch.device, threads: int, filler: Tensor
) -> CpuRunner | CudaRunner:
    """`filler` is any valid window."""
    if device.type == "cuda":
        return CudaRunner(backend, device, filler)
    # CTranslate2 has its own threads, and in int4 each stream would unpack the weights again.
    return cpu_runner(backend, threads) if spec.backend == "torch" and spec.method != "int4" else CpuRunner(backend)


def _tuned_clip(model: Towers, device: torch.device, dtype: torch.dtype, stream_batch: int) -> Backend:
    towers = cast(list[Tower], list(model.towers))
    if device.type == "cpu":
        return Towers([tune_for_cpu(tower, dtype, stream_batch) for tower in towers])
    return model if dtype == torch.float32 else FusedTowers(towers, torch.cuda.get_device_capability(device))


def _converted_clip(
    spec: EncoderSpec, checkpoint: ClipCheckpoint, device: torch.device, dtype: torch.dtype, threads: int
) -> Backend:
    indices = range(len(checkpoint.towers))
    if spec.backend == "ctranslate2":
        cpu = torch.device("cpu")
        converted = ct2.converted(spec, (build_tower(spec, checkpoint, i, cpu) for i in indices))
        towers = [ct2.Ct2Tower(converted, checkpoint, i, spec.method, device, threads) for i in indices]
        return BackendTowers(towers, capturable=False)
    plain = [set_precision(build_tower(spec, checkpoint, i, device), dtype) for i in indices]
    if spec.method == "fp8" and has_fp8_units(device) and dtype != torch.float32:
        return BackendTowers([fuse_fp8(tower) for tower in plain], capturable=True)
    if spec.method == "int8" and device.type == "cpu" and has_onednn():
        plain = [pack_int8(tower) for tower in plain]
    # A CUDA graph reserves memory, and int4 is meant for GPUs that have none to spare.
    return BackendTowers(plain, capturable=spec.method != "int4")


def build_tower(spec: EncoderSpec, checkpoint: ClipCheckpoint, i: int, device: torch.device) -> Tower:
    """The spec's tower `i`, with everything that is not quantized in fp32."""
    if spec.method is None:
        return load_tower(checkpoint, i, torch.float32, device)
    if checkpoint.quantized:
        return folder.read_tower(checkpoint, i, device)
    assert spec.calibration is not None
    return quantize_tower(checkpoint, i, spec.method, spec.calibration, device)


def _require_support(spec: EncoderSpec, device: torch.device) -> None:
    reason = obstacle(spec.method, device) if spec.method else None
    if spec.backend == "ctranslate2" and not has_ctranslate2():
        reason = "CTranslate2 is not installed (`pip install ctranslate2`)"
    if reason:
        raise HachimiError(
            f"The node {socket.gethostname()} can't run this job's encoder ({spec.method or 'fp32'} on "
            f"{spec.backend}): {reason}. Use nodes that can, or start afresh with an encoder that all of "
            "them run, such as --quantize int8 --backend torch."
        )
