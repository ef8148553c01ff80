"""Converts a tower to a CTranslate2 model.

CTranslate2 has no CLIP model. However, a decoder that has no final norm and an identity output projection returns
the hidden state as its logits.
"""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from hachimi_ray.models.clip import LAYERS, Block, Tower
from hachimi_ray.quantization.int8 import Int8Linear
from hachimi_ray.quantization.linear import TINY, Smoothing, balance, column_sizes

_ACTIVATIONS = {"quick_gelu": "GELUSigmoid", "gelu": "GELU", "gelu_new": "GELUTanh"}


@torch.no_grad()
def convert(tower: Tower, calibration: bytes | None, out: Path) -> None:
    """Write the first `tower.depth` blocks to model.bin, and the rest, which torch runs, to tail.safetensors."""
    from ctranslate2 import specs

    config = tower.config
    spec = specs.TransformerDecoderModelSpec.from_config(
        tower.depth,
        config.heads,
        pre_norm=True,
        activation=specs.Activation[_ACTIVATIONS[config.activation]],
        no_final_norm=True,
    )
    decoder = spec.decoder
    decoder.scale_embeddings = False
    decoder.embeddings.weight = _array(tower.token_embedding.weight)
    decoder.position_encodings.encodings = _array(tower.position_embedding.weight)
    decoder.projection.weight = np.eye(config.width, dtype=np.float32)
    figures = safetensors.torch.load(calibration) if calibration else {}
    for n, (layer, block) in enumerate(zip(decoder.layer, tower.layers()[: tower.depth], strict=True)):
        if figures:
            linears = [_requantize(getattr(block, name), figures, f"{config.name}.{n}.{name}") for name in LAYERS]
            _set_int8_block(layer, block, *linears)
        else:
            _set_float_block(layer, block)
    spec.config.layer_norm_epsilon = config.eps
    spec.register_vocabulary([str(n) for n in range(config.vocab)])
    spec.validate()
    _keep_in_float(decoder, "embeddings")
    _keep_in_float(decoder, "projection")
    out.mkdir()
    spec.save(str(out))

    converted = ("token_embedding.", "position_embedding.", *(f"blocks.{n}." for n in range(tower.depth)))
    tail = {name: value for name, value in tower.state_dict().items() if not name.startswith(converted)}
    (out / "tail.safetensors").write_bytes(safetensors.torch.save(tail))


def _keep_in_float(decoder: Any, name: str) -> None:
    # CTranslate2 quantizes every variable whose name ends in "weight" on loading, before it resolves aliases.
    layer = getattr(decoder, name)
    vars(decoder)[f"exact_{name}"] = layer.weight
    layer.weight = f"decoder/exact_{name}"


def _set_float_block(layer: Any, block: Block) -> None:
    attention, mlp = layer.self_attention, layer.ffn
    for target, norm in ((attention.layer_norm, block.norm1), (mlp.layer_norm, block.norm2)):
        target.gamma, target.beta = _array(norm.weight), _array(norm.bias)
    targets = (*attention.linear, mlp.linear_0, mlp.linear_1)
    for target, linear in zip(targets, (block.qkv, block.out, block.fc1, block.fc2), strict=True):
        target.weight, target.bias = _array(linear.weight), _array(linear.bias)


def _requantize(linear: Any, figures: dict[str, Tensor], name: str) -> Int8Linear:
    """Quantize an int8 layer again, for CTranslate2.

    Starting from the int8 layer means that a quantized folder gives the same result as its original checkpoint.
    Unlike our torch back end, CTranslate2 computes row 0 with the other rows. That row lies far outside their
    range, and all of them attend to it, so it gets as much weight here as all of them together.
    """
    mean, peak, start, start_output = (figures[f"{name}.{part}"] for part in ("shift", "peak", "start_in", "start_out"))
    weight, away = linear.weight, start - mean
    # The first quantization ignored row 0. This is the smallest change to the weights that makes it exact again.
    direction = away * linear.gain.square()
    miss = start_output - linear.constant - weight @ away
    weight.addr_(miss / (direction @ away + (peak * linear.gain).square().mean() + TINY), direction)
    bias = linear.constant - weight @ mean
    # A scale can't be folded through GELU, so for this layer only the mean error is corrected, in the bias.
    if name.endswith("fc2"):
        return Int8Linear.from_float(weight, bias, Smoothing(mean, torch.ones_like(mean)))
    scale = balance(peak + away.abs(), column_sizes(weight))
    return Int8Linear.from_float(weight, bias, Smoothing(mean + away / 2, scale))


def _set_int8_block(layer: Any, block: Block, qkv: Any, out: Any, fc1: Any, fc2: Any) -> None:
    """CTranslate2 has no smoothing step, so each layer's smoothing is folded into the step before it."""
    attention, mlp = layer.self_attention, layer.ffn
    _set_norm(attention.layer_norm, block.norm1, qkv)
    _set_norm(mlp.layer_norm, block.norm2, fc1)
    # Attention averages the values, so scaling and shifting them does the same to its result.
    qkv.scale.chunk(3)[2].mul_(out.gain)
    qkv.constant.chunk(3)[2].mul_(out.gain).add_(out.offset)
    _set_int8(attention.linear[0], qkv, qkv.constant)
    _set_int8(attention.linear[1], out, out.constant)
    _set_int8(mlp.linear_0, fc1, fc1.constant)
    _set_int8(mlp.linear_1, fc2, fc2.bias)


def _set_norm(target: Any, norm: nn.LayerNorm, following: Any) -> None:
    target.gamma = _array(norm.weight * following.gain)
    target.beta = _array(norm.bias * following.gain + following.offset)


def _set_int8(target: Any, linear: Int8Linear, bias: Tensor) -> None:
    target.weight, target.weight_scale, target.bias = (
        linear.plain_codes().numpy(),
        _array(1 / linear.scale),
        _array(bias),
    )


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().numpy()
