"""Loading a CLIP tower from a checkpoint one block at a time, so that it is never in memory twice."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import nn

from hachimi_ray.models.clip import Block, Tower
from hachimi_ray.quantization.linear import QuantizedLinear

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.clip import ClipCheckpoint


def empty_tower(checkpoint: ClipCheckpoint, i: int) -> Tower:
    """Tower `i` on the meta device, for `load_state_dict(..., assign=True)`."""
    config, end_id = checkpoint.towers[i], checkpoint.tokenizers[i].end.ids[0]
    with torch.device("meta"):
        tower = Tower(config, checkpoint.depth(i), end_id, pools=config.projection is not None)
    return tower.requires_grad_(False).eval()


def load_blocks(tower: Tower, checkpoint: ClipCheckpoint, i: int, device: torch.device) -> Iterator[tuple[int, Block]]:
    """Fill an empty tower in fp32. Each block is yielded, with its start row computed, before the next is read."""
    weights = checkpoint.weights(i)

    def fill(module: nn.Module, prefix: str, widen: bool = True) -> None:
        state = {name: weights[f"{prefix}.{name}"].to(device).contiguous() for name, _ in module.named_parameters()}
        module.load_state_dict(state, strict=False, assign=True)
        if widen:
            module.float()

    fill(tower.token_embedding, "token_embedding", widen=False)  # only looked up, so widening adds no precision
    for name in ("position_embedding", "final_norm", "projection") if tower.pools else ("position_embedding",):
        fill(getattr(tower, name), name)
    start_id = checkpoint.tokenizers[i].start.ids[0]
    tower.start_hidden = start = tower.token_embedding.weight[start_id].float() + tower.position_embedding.weight[0]
    for n, block in enumerate(tower.layers()):
        fill(block, f"blocks.{n}")
        start = block.take_start(start)
        if n < tower.depth:
            tower.start_hidden = start
        yield n, block


@torch.no_grad()
def load_tower(checkpoint: ClipCheckpoint, i: int, dtype: torch.dtype, device: torch.device) -> Tower:
    tower = empty_tower(checkpoint, i)
    for _, block in load_blocks(tower, checkpoint, i, device):
        _narrow(block, dtype, _residual(dtype, device))
    return set_precision(tower, dtype)


def set_precision(tower: Tower, dtype: torch.dtype) -> Tower:
    """Convert everything that is not quantized to `dtype`."""
    residual = _residual(dtype, tower.start_hidden.device)
    tower.start_hidden = tower.start_hidden.to(residual)
    if dtype.itemsize < tower.token_embedding.weight.dtype.itemsize:
        tower.token_embedding.to(dtype)
    _narrow(tower, dtype, residual)
    return tower


def _residual(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    # An fp32 residual stream is free on a CPU, but on a GPU it would be limited by memory bandwidth.
    return torch.float32 if device.type == "cpu" else dtype


def _narrow(whole: nn.Module, dtype: torch.dtype, residual: torch.dtype) -> None:
    for module in whole.modules():
        if isinstance(module, Block):
            module.start_qkv = module.start_qkv.to(dtype)
        elif isinstance(module, nn.LayerNorm):
            module.to(residual)
        elif isinstance(module, nn.Linear | QuantizedLinear):
            module.to(dtype)
