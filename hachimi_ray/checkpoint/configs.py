"""The sizes of a CLIP text encoder, and the names and shapes of its tensors."""

from dataclasses import dataclass
from typing import Literal

from hachimi_ray.text.clip import ROWS

HEAD_WIDTH = 64
RANDOM_MARK = "hachimi_random_weights"

TowerName = Literal["clip_l", "clip_g"]
Activation = Literal["quick_gelu", "gelu", "gelu_new"]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class TowerConfig:
    """One CLIP text encoder. It outputs a pooled vector if it has a projection, which in SDXL only bigG does."""

    name: TowerName
    width: int
    heads: int
    mlp_width: int
    layers: int
    activation: Activation
    eps: float
    vocab: int
    projection: int | None


def tensor_shapes(config: TowerConfig, depth: int) -> dict[str, Shape]:
    """The tensors needed for the hidden state after `depth` blocks and for any pooled vector."""
    width = config.width
    block = {
        "norm1": (width,),
        "qkv": (3 * width, width),
        "out": (width, width),
        "norm2": (width,),
        "fc1": (config.mlp_width, width),
        "fc2": (width, config.mlp_width),
    }
    shapes: dict[str, Shape] = {
        "token_embedding.weight": (config.vocab, width),
        "position_embedding.weight": (ROWS, width),
    }
    for index in range(depth if config.projection is None else config.layers):
        for module, shape in block.items():
            shapes[f"blocks.{index}.{module}.weight"] = shape
            shapes[f"blocks.{index}.{module}.bias"] = shape[:1]
    if config.projection is not None:
        shapes["final_norm.weight"] = shapes["final_norm.bias"] = (width,)
        shapes["projection.weight"] = (config.projection, width)
    return shapes
