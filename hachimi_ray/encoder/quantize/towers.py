"""Builds quantized towers one block at a time, so the whole unquantized encoder is never in memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import safetensors.torch
import torch
from torch import Tensor

from hachimi_ray.models.clip import LAYERS, Tower
from hachimi_ray.models.clip_loading import empty_tower, load_blocks
from hachimi_ray.quantization.linear import Smoothing
from hachimi_ray.quantization.methods import LINEARS

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.clip import ClipCheckpoint


@torch.no_grad()
def quantize_tower(checkpoint: ClipCheckpoint, i: int, method: str, calibration: bytes, device: torch.device) -> Tower:
    """Load tower `i` with quantized linear layers and the rest in fp32. `calibration` is from `run_calibration`."""
    figures, tower = safetensors.torch.load(calibration), empty_tower(checkpoint, i)
    for n, block in load_blocks(tower, checkpoint, i, device):
        for name in LAYERS:
            layer, key = getattr(block, name), f"{tower.config.name}.{n}.{name}"
            smoothing = Smoothing(figures[f"{key}.shift"], figures[f"{key}.scale"])
            # fp8 gains nothing from per-channel scales, and cuBLAS applies a per-tensor scale at no cost.
            quantized = LINEARS[method].from_float(layer.weight, layer.bias, smoothing, per_channel=method != "fp8")
            setattr(block, name, quantized)
    return tower


def restore_tower(checkpoint: ClipCheckpoint, i: int, method: str | None, state: Mapping[str, Tensor]) -> Tower:
    """Rebuild a tower from its `state_dict()`. Tensors that the state lacks stay on the meta device."""
    tower = empty_tower(checkpoint, i)
    for n, block in enumerate(tower.layers()):
        for name in LAYERS:
            prefix = f"blocks.{n}.{name}."
            own = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
            if method and own:
                setattr(block, name, LINEARS[method](getattr(block, name).in_features, own))
    tower.load_state_dict(state, strict=False, assign=True)
    return tower
