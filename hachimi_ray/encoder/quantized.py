"""Builds quantized towers a block at a time, so that memory never holds the unquantized encoder."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import safetensors.torch
import torch
from torch import Tensor, nn

from hachimi_ray.encoder.tower import Block, Tower, empty_tower
from hachimi_ray.quantization.linear import QuantizedLinear, Smoothing
from hachimi_ray.quantization.methods import LINEARS
from hachimi_ray.text.windows import Windower

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.open import Checkpoint

LAYERS = ("qkv", "out", "fc1", "fc2")


def load_blocks(tower: Tower, checkpoint: Checkpoint, i: int, device: torch.device) -> Iterator[tuple[int, Block]]:
    """Fill an empty tower in fp32, handing over each block, row 0 computed, before reading the next."""
    weights = checkpoint.weights(i)

    def fill(module: nn.Module, prefix: str, dtype: torch.dtype | None = torch.float32) -> None:
        # Always a copy: a tensor mapped from the file would change with the file.
        state = {
            name: weights[f"{prefix}.{name}"].to(device, dtype, copy=True).contiguous()
            for name, _ in module.named_parameters()
        }
        module.load_state_dict(state, strict=False, assign=True)

    fill(tower.token_embedding, "token_embedding", dtype=None)  # only looked up, so as narrow as the file has it
    for name in ("position_embedding", "final_norm", "projection") if tower.pools else ("position_embedding",):
        fill(getattr(tower, name), name)
    start_id = int(Windower(checkpoint.tokenizers).empty[i, 0])
    tower.start_hidden = start = tower.token_embedding.weight[start_id].float() + tower.position_embedding.weight[0]
    for n, block in enumerate(tower.layers()):
        fill(block, f"blocks.{n}")
        start = block.take_start(start)
        if n < tower.depth:
            tower.start_hidden = start
        yield n, block


@torch.no_grad()
def quantize_tower(checkpoint: Checkpoint, i: int, method: str, calibration: bytes, device: torch.device) -> Tower:
    """Tower `i` with quantized blocks, and fp32 around them. `calibration` is a `Survey`'s."""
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


def set_precision(tower: Tower, dtype: torch.dtype) -> Tower:
    """Run what is not quantized in `dtype`, but for a CPU's residual, which costs nothing in fp32."""
    residual = torch.float32 if tower.start_hidden.device.type == "cpu" else dtype
    tower.start_hidden = tower.start_hidden.to(residual)
    if dtype.itemsize < tower.token_embedding.weight.dtype.itemsize:
        tower.token_embedding.to(dtype)
    for module in tower.modules():
        if isinstance(module, Block):
            module.start_qkv = module.start_qkv.to(dtype)
        elif isinstance(module, nn.LayerNorm):
            module.to(residual)
        elif isinstance(module, nn.Linear | QuantizedLinear):
            module.to(dtype)
    return tower
