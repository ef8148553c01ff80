"""The CPU back end: the plain models, with their weights repacked once for the fastest kernels."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn

from hachimi_ray.hardware.probe import return_freed_memory
from hachimi_ray.models.clip import LAYERS, Tower
from hachimi_ray.quantization.int8 import has_onednn
from hachimi_ray.quantization.rotation import RotatedInt8Linear
from hachimi_ray.text.clip_tokenizer import ROWS

_LANGUAGE_ROWS = 512  # oneDNN chooses a layout for a number of rows, and then takes any number
_MANY_ROWS = 256
_CACHE_LINE = 64  # bytes
_STRIP = 32  # rows that are transposed together, which then stay in the cache
_GELU_FORMS = {"gelu": "none", "gelu_new": "tanh"}


def can_pack(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def pack_weight(weight: Tensor, rows: int) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows)


def product(x: Tensor, weight: Tensor, bias: Tensor | None, plus: Tensor | None) -> Tensor:
    """`F.linear` on rows, for a weight that may be prepacked. `plus` is added before rounding, and may be reused."""
    if not weight.is_mkldnn:
        if plus is None:
            return nn.functional.linear(x, weight, bias)
        return (plus if bias is None else plus.add_(bias)).addmm_(x, weight.T)
    if plus is None:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return torch.ops.mkldnn._linear_pointwise.binary(x, plus, weight, bias, "add")


class PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear, rows: int, gelu: str | None = None) -> None:
        super().__init__()
        self.weight = pack_weight(linear.weight, rows)
        self.bias = linear.bias
        self.gelu = gelu

    def forward(self, x: Tensor) -> Tensor:
        then = "none" if self.gelu is None else "gelu"
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, then, [], self.gelu or "")


def pack_language_model(model: nn.Module, rows: int) -> None:
    """Give its linear layers, quantized or not, their fastest layout, one at a time to limit peak memory.

    Layers that share an input stay apart: at these widths, joining them saves under 1% of a block's time.
    """
    for name in [name for name, each in model.named_modules() if isinstance(each, nn.Linear | RotatedInt8Linear)]:
        layer = model.get_submodule(name)
        if isinstance(layer, RotatedInt8Linear) and has_onednn():
            layer.int8.pack()
        elif isinstance(layer, nn.Linear) and can_pack(layer.weight.dtype):
            if _prefers_torch(layer.weight.dtype, rows):
                layer.weight.data = transposed(layer.weight)
            else:
                model.set_submodule(name, PackedLinear(layer, _LANGUAGE_ROWS))


def _prefers_torch(dtype: torch.dtype, rows: int) -> bool:
    """With only AVX2, torch's matmul is faster than oneDNN's on many rows."""
    return dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() != "AVX512" and rows >= _MANY_ROWS


def transposed(weight: Tensor) -> Tensor:
    """The same weight [out, in], but stored as [in, out], which torch's matmul reads faster.

    The stored rows are a cache line longer. At a width such as 4096 they would all compete for the same cache sets.
    """
    outputs, inputs = weight.shape
    result = weight.new_empty(inputs, outputs + _CACHE_LINE // weight.itemsize)[:, :outputs].T
    for target, source in zip(result.split(_STRIP), weight.detach().split(_STRIP), strict=True):
        target.copy_(source)
    return result


def tune_for_cpu(tower: Tower, dtype: torch.dtype, windows_per_thread: int) -> Tower:
    """Give an unquantized tower the weight layout that is fastest on this CPU, in place."""
    if not can_pack(dtype):
        return tower
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    if _prefers_torch(dtype, windows_per_thread * ROWS):
        return transpose(tower)
    # With only AVX2, torch's GELU is faster than oneDNN's.
    return pack(tower, max(1, windows_per_thread), fuse_gelu=wide or dtype == torch.bfloat16)


def pack(tower: Tower, batch_size: int, *, fuse_gelu: bool) -> Tower:
    """Replace the linear layers with oneDNN's prepacked ones, one at a time to limit peak memory."""
    rows = batch_size * (ROWS - 1)
    for block in tower.layers():
        gelu = _GELU_FORMS.get(block.activation) if fuse_gelu else None
        for name in LAYERS:
            setattr(block, name, PackedLinear(getattr(block, name), rows, gelu if name == "fc1" else None))
        if gelu is not None:
            block.activate = nn.Identity()
    return tower


def pack_int8(tower: Tower) -> Tower:
    """Prepack an int8 tower's weights, and run the elementwise steps between its matmuls in place.

    The MLP's fp32 activations take megabytes, and allocating them for each step costs as much as GELU does.
    """
    for block in tower.layers():
        for name in LAYERS:
            linear = getattr(block, name)
            linear.pack()
            linear.overwrites_input = True
        return_freed_memory()
        if form := _GELU_FORMS.get(block.activation):
            block.activate = partial(torch.ops.aten.gelu_, approximate=form)
    return tower


def transpose(tower: Tower) -> Tower:
    for block in tower.layers():
        for name in LAYERS:
            weight = getattr(block, name).weight
            weight.data = transposed(weight)
    return tower
