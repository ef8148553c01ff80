"""Loads the back end of a spec that is quantized, runs on CTranslate2, or both."""

from __future__ import annotations

import importlib.util
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hachimi_ray.encoder.backends import ct2
from hachimi_ray.encoder.backends.cpu import pack_int8
from hachimi_ray.encoder.backends.fp8 import fuse_fp8
from hachimi_ray.encoder.loading import load_tower, set_precision
from hachimi_ray.encoder.quantize import folder
from hachimi_ray.encoder.quantize.towers import quantize_tower
from hachimi_ray.errors import HachimiError
from hachimi_ray.models.clip import Backend, Tower, Towers
from hachimi_ray.quantization.fp8 import has_fp8_units
from hachimi_ray.quantization.int8 import has_onednn
from hachimi_ray.quantization.methods import obstacle

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.open import Checkpoint
    from hachimi_ray.encoder.spec import EncoderSpec


class BackendTowers(Towers):
    def __init__(self, towers: Sequence[torch.nn.Module], capturable: bool) -> None:
        super().__init__(towers)
        self.capturable = capturable

    @torch.no_grad()
    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        return super().forward(ids)


def load_backend(
    spec: EncoderSpec, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, threads: int
) -> Backend:
    """Exactly the spec's method and back end. There is no fallback here: a job's actors must agree."""
    _require_support(spec, device)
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
    # A CUDA graph would keep memory to itself, and int4 is for GPUs that have none to spare.
    return BackendTowers(plain, capturable=spec.method != "int4")


def build_tower(spec: EncoderSpec, checkpoint: Checkpoint, i: int, device: torch.device) -> Tower:
    """The spec's tower `i`, with all that is not quantized in fp32."""
    if spec.method is None:
        return load_tower(checkpoint, i, torch.float32, device)
    if checkpoint.quantized:
        return folder.read_tower(checkpoint, i, spec.parts, device)
    assert spec.calibration is not None
    return quantize_tower(checkpoint, i, spec.method, spec.calibration, device)


def _require_support(spec: EncoderSpec, device: torch.device) -> None:
    reason = obstacle(spec.method, device) if spec.method else None
    if spec.backend == "ctranslate2" and importlib.util.find_spec("ctranslate2") is None:
        reason = "CTranslate2 is not installed (`pip install ctranslate2`)"
    if reason:
        raise HachimiError(
            f"The node {socket.gethostname()} can't run this job's encoder ({spec.method or 'fp32'} on "
            f"{spec.backend}): {reason}. Use nodes that can, or start afresh with an encoder that all of "
            "them run, such as --quantize int8 --backend torch."
        )
