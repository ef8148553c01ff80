"""Builds quantized towers a block at a time, so that memory never holds the unquantized encoder."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import safetensors.torch
import torch
from torch import Tensor

from hachimi_ray.encoder.loading import empty_tower, load_blocks
from hachimi_ray.models.clip import LAYERS, Tower
from hachimi_ray.quantization.linear import Smoothing
from hachimi_ray.quantization.methods import LINEARS

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.open import Checkpoint


@torch.no_grad()
def quantize_tower(checkpoint: Checkpoint, i: int, method: str, calibration: bytes, device: torch.device) -> Tower:
    """Tower `i` with quantized blocks, and fp32 around them. `calibration` is a `CalibrationResult`'s."""
    figures, tower = safetensors.torch.load(calibration), empty_tower(checkpoint, i)
    for n, block in load_blocks(tower, checkpoint, i, device):
        for name in LAYERS:
            layer, key = getattr(block, name), f"{tower.config.name}.{n}.{name}"
            smoothing = Smoothing(figures[f"{key}.shift"], figures[f"{key}.scale"])
            # A floating format gains nothing from a scale a channel, and cuBLAS applies a single one for free.
            quantized = LINEARS[method].from_float(layer.weight, layer.bias, smoothing, per_channel=method != "fp8")
            setattr(block, name, quantized)
    return tower


def restore_tower(checkpoint: Checkpoint, i: int, method: str | None, state: Mapping[str, Tensor]) -> Tower:
    """The tower whose `state_dict()` this is. What the state lacks stays on the meta device."""
    tower = empty_tower(checkpoint, i)
    for n, block in enumerate(tower.layers()):
        for name in LAYERS:
            prefix = f"blocks.{n}.{name}."
            own = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
            if method and own:
                setattr(block, name, LINEARS[method](getattr(block, name).in_features, own))
    tower.load_state_dict(state, strict=False, assign=True)
    return tower
