"""Tensors that a file holds as codes and scales, in the forms of GGUF, ComfyUI and bitsandbytes, and their decoding.

Identities hash the decoded values, so those must be the same on every machine and in every release.
"""

import functools
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from hachimi_ray.checkpoint.configs import Shape
from hachimi_ray.checkpoint.formats.files import TORCH_DTYPES, TensorFile
from hachimi_ray.errors import CheckpointError

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Files = Mapping[str, TensorFile]  # the file that holds each key. A layer's tensors can be in different shards.

ADVICE = "Use a bf16, fp16, fp8 or Q8_0 GGUF file of this encoder, which --encoder-file can name."

_STEP = 1 << 18  # the values that are decoded at a time; few enough to stay in the CPU's cache
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # NVFP4's magnitudes. The fourth bit is the sign.
_CONVROT_GROUP = 256
_DESCRIPTION = "_quantization_metadata"  # of ComfyUI's layers, in a file's metadata
_FP8_FORMATS = ("float8_e4m3fn", "float8_e5m2")
_BITSANDBYTES_STATES = ("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4")
_BITSANDBYTES_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map", *_BITSANDBYTES_STATES)
# Other formats, by how the key of one of a layer's tensors ends. The first that a file has names it.
_OTHER_FORMATS = {
    ".wscales": "Nunchaku's SVDQuant",
    ".qweight": "GPTQ or AWQ",
    ".weight_packed": "compressed-tensors",
    ".weight_scale_inv": "block-wise fp8",
    ".weight._data": "Quanto",
    ".W_q": "HQQ",
    "._weight_qdata": "torchao",
    ".scales": "MLX",
    ".zero_point": "SDNQ",
}
_ANY_PART = re.compile(r"scale|absmax|quant|zero_?point|SCB")


class CodedRows(NamedTuple):
    """A matrix whose rows can each be decoded alone."""

    codes: "Tensor"  # uint8 [rows, bytes]
    decode: Callable[["Tensor"], "Tensor"]  # from some of those rows on the CPU to their values in fp32


class Quantized(NamedTuple):
    format: str
    shape: Shape  # once it is decoded
    parts: tuple[str, ...]  # the keys of the tensors that it may have beside its codes
    pieces: Callable[[], Iterator["Tensor"]]  # its values in fp32, in order
    coded_rows: Callable[[], CodedRows] | None = None  # if the format allows that


def quantized_form(files: Files, key: str) -> Quantized | None:
    """How the tensor is quantized, or None if it is plain. This reads no weights, and needs no torch."""
    if files[key].dtype(key) not in (None, *TORCH_DTYPES) and files[key].is_gguf:
        return _gguf(files[key], key)
    if not key.endswith("weight"):
        return None
    layer = key.removesuffix("weight")
    if state := next((f"{key}.{each}" for each in _BITSANDBYTES_STATES if f"{key}.{each}" in files), None):
        return _bitsandbytes_4bit(files, key, state)
    if layer + "SCB" in files:
        return _bitsandbytes_int8(files, key, layer)
    return _comfyui(files, key, layer)


def checked_pieces(form: Quantized, what: str) -> Iterator["Tensor"]:
    """`what` names the tensor in messages."""
    left = math.prod(form.shape)
    try:
        for piece in form.pieces():
            if (left := left - piece.numel()) < 0:
                break
            yield piece
        if left:
            raise ValueError("its values don't fit its shape")
    except (RuntimeError, ValueError, LookupError, TypeError) as error:
        raise CheckpointError(f"{what} is not valid {form.format} ({error}). {ADVICE}") from error


def decode(form: Quantized, dtype: "torch.dtype", what: str) -> "Tensor":
    """The tensor in `dtype`, filled piece by piece."""
    import torch

    tensor, filled = torch.empty(form.shape, dtype=dtype), 0
    for piece in checked_pieces(form, what):
        tensor.view(-1)[filled : filled + piece.numel()] = piece.flatten()
        filled += piece.numel()
    return tensor


def unsupported(origin: str, title: str) -> CheckpointError:
    return CheckpointError(f"{origin} is quantized as {title}, which is not supported. {ADVICE}")


def refuse_other_formats(origin: str, keys: Collection[str]) -> None:
    """Raise if these keys show a format that is known by its name, but is not decoded here."""
    for ending, title in _OTHER_FORMATS.items():
        if any(key.endswith(ending) for key in keys):
            raise unsupported(origin, title)


def is_quantizers_part(key: str) -> bool:
    """Whether a layer's weight is likely to be wrong without the tensor of this name."""
    return bool(_ANY_PART.search(key))


def _gguf(file: TensorFile, key: str) -> Quantized:
    import gguf

    name = str(file.dtype(key))
    if not hasattr(gguf.quants, name):  # it has a class for each type that it decodes
        raise unsupported(file.name, f"GGUF's {name}")
    kind, shape = gguf.GGMLQuantizationType[name], file.shapes[key]
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]

    def codes(start: int = 0, length: int | None = None) -> "Tensor":
        import torch

        return torch.frombuffer(file.content(key, start, length), dtype=torch.uint8)

    def values(blocks: "Tensor") -> "Tensor":
        import torch

        return torch.from_numpy(gguf.dequantize(blocks.numpy(), kind))

    step, size = _STEP // block * block_bytes, math.prod(shape) // block * block_bytes
    return Quantized(
        name,
        shape,
        (),
        lambda: (values(codes(start, step)) for start in range(0, size, step)),
        None if shape[-1] % block else lambda: CodedRows(codes().view(shape[0], -1), values),
    )


def _bitsandbytes() -> Any:
    from hachimi_ray.quantization.int4 import import_bitsandbytes

    return import_bitsandbytes().functional


def _bitsandbytes_4bit(files: Files, key: str, state_key: str) -> Quantized:
    parts = tuple(f"{key}.{part}" for part in _BITSANDBYTES_PARTS)
    shape = _json(files[state_key].content(state_key), files[state_key], state_key).get("shape")
    if not isinstance(shape, list):
        raise _damaged(files[state_key], state_key)

    def pieces() -> Iterator["Tensor"]:
        import torch

        codes, library = files[key].read(key), _bitsandbytes()
        state = library.QuantState.from_dict({part: files[part].read(part) for part in parts if part in files}, "cpu")
        # Its kernels trust these sizes.
        count, blocks = math.prod(shape), state.absmax.numel()
        groups = [(2, count, codes.nbytes), (state.blocksize, count, blocks)]
        groups += [(state.state2.blocksize, blocks, state.state2.absmax.numel())] if state.nested else []
        if any(math.ceil(values / size) != found for size, values, found in groups):
            raise ValueError("its codes and scales don't fit its shape")
        if state.nested != (state.absmax.dtype == torch.uint8):
            raise ValueError("the scales of its scales are missing")
        state.dtype = torch.float32  # in place of the model's, which would round the values
        yield library.dequantize_4bit(codes, state)

    return Quantized(f"bitsandbytes {state_key[-3:].upper()}", tuple(shape), parts, pieces)


def _bitsandbytes_int8(files: Files, key: str, layer: str) -> Quantized:
    scales, order, shape = layer + "SCB", layer + "weight_format", files[key].shapes[key]
    if order in files and any(files[order].content(order)):  # releases before 0.45 could keep a GPU's tile order
        raise unsupported(files[key].name, "bitsandbytes' tiled int8")

    def pieces() -> Iterator["Tensor"]:
        import torch

        codes, maxima = _typed(files, key, torch.int8), files[scales].read(scales).float().view(shape[0])
        for rows in _row_ranges(shape):
            yield _bitsandbytes().int8_vectorwise_dequant(codes[rows], maxima[rows])

    return Quantized("bitsandbytes int8", shape, (scales, order), pieces)


def _comfyui(files: Files, key: str, layer: str) -> Quantized | None:
    """comfy-kitchen has these formats, but it is mostly 250 MB of GPU kernels, so only the tests use it."""
    file, shape, settings = files[key], files[key].shapes[key], _comfyui_settings(files, key, layer)
    scales = next((layer + name for name in ("scale_weight", "weight_scale") if layer + name in files), None)
    overall, inputs = layer + "weight_scale_2", layer + "pre_quant_scale"
    if settings is None and scales is None:
        return None
    if settings is None:  # as ComfyUI's first scaled fp8 files have it. Other tools order their codes differently.
        if overall in files or file.dtype(key) in ("I8", "U8"):
            title = "NVFP4" if overall in files else "int8"
            raise unsupported(file.name, f"{title} without ComfyUI's description of its layout")
        settings = {"format": _FP8_FORMATS[0]}
    name = settings.get("format")
    if name not in (*_FP8_FORMATS, "int8_tensorwise", "nvfp4", "mxfp8"):
        raise unsupported(file.name, f"ComfyUI's {name}" if name else json.dumps(settings))
    if settings.get("convrot") and name != "int8_tensorwise":
        raise unsupported(file.name, f"{name} with convrot")
    if scales is None or len(shape) != 2:
        raise _damaged(file, layer + "weight_scale" if scales is None else key)
    shape = (shape[0], shape[1] * (2 if name == "nvfp4" else 1))

    def pieces() -> Iterator["Tensor"]:
        import torch

        values: Callable[[Tensor], Tensor]
        if name == "nvfp4":
            scale = (
                _untiled(_typed(files, scales, torch.float8_e4m3fn), shape, 16) * files[overall].read(overall).item()
            )
            codes, values = _typed(files, key, torch.uint8), _e2m1_values
        elif name == "mxfp8":
            scale = _untiled(_typed(files, scales, torch.float8_e8m0fnu), shape, 32)
            codes, values = _typed(files, key, torch.float8_e4m3fn), torch.Tensor.float
        elif name == "int8_tensorwise":
            scale, group = _row_scales(files, scales, shape), settings.get("convrot_groupsize", _CONVROT_GROUP)
            codes, values = _typed(files, key, torch.int8), _rotation(group if settings.get("convrot") else 1)
        else:
            scale, values = _row_scales(files, scales, shape), torch.Tensor.float
            codes = _typed(files, key, getattr(torch, str(name))) if file.dtype(key) == "U8" else file.read(key)
            if not codes.is_floating_point():
                raise ValueError(f"it holds {codes.dtype} values")
        # ComfyUI multiplies the layer's input by these, which is the same as multiplying its columns.
        columns = files[inputs].read(inputs).float().view(shape[1]) if inputs in files else None
        for rows in _row_ranges(shape):
            piece = (values(codes[rows]).unflatten(1, (scale.shape[1], -1)) * scale[rows, :, None]).flatten(1)
            yield piece if columns is None else piece * columns

    parts = (scales, inputs, layer + "comfy_quant", *[overall] * (name == "nvfp4"))
    return Quantized("scaled fp8" if name in _FP8_FORMATS else str(name), shape, parts, pieces)


def _comfyui_settings(files: Files, key: str, layer: str) -> dict[str, Any] | None:
    """A layer is described by a tensor of JSON beside it, or in the file's metadata."""
    settings: Any
    if (own := layer + "comfy_quant") in files:
        settings = _json(files[own].content(own), files[own], own)
    elif _DESCRIPTION in files[key].metadata:
        settings = _described_layers(files[key]).get(layer.removesuffix("."))
    else:
        return None
    if not isinstance(settings, dict):
        return None if settings is None else {"format": settings}
    return {**settings["params"], **settings} if isinstance(settings.get("params"), dict) else settings


@functools.lru_cache(maxsize=8)
def _described_layers(file: TensorFile) -> dict[str, Any]:
    layers = _json(file.metadata[_DESCRIPTION], file, _DESCRIPTION).get("layers")
    return layers if isinstance(layers, dict) else {}


def _json(text: str | bytearray, file: TensorFile, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise _damaged(file, name) from error


def _damaged(file: TensorFile, name: str) -> CheckpointError:
    return CheckpointError(f"{file.name} is quantized, but its {name} is missing or damaged. Download it again.")


def _typed(files: Files, key: str, dtype: "torch.dtype") -> "Tensor":
    """A tensor of this 8-bit type. Some writers save one of 8-bit floats as bytes."""
    import torch

    tensor = files[key].read(key)
    if tensor.dtype != dtype and not (dtype.is_floating_point and tensor.dtype == torch.uint8):
        raise ValueError(f"{key} holds {tensor.dtype} values")
    return tensor.view(dtype)


def _row_ranges(shape: Shape) -> Iterator[slice]:
    step = max(1, _STEP // shape[1])
    return (slice(start, start + step) for start in range(0, shape[0], step))


def _row_scales(files: Files, key: str, shape: Shape) -> "Tensor":
    scale = files[key].read(key)
    if not scale.is_floating_point() or (scale.numel() != 1 and scale.shape != (shape[0], 1)):
        raise ValueError(f"{key} is not one scale for the whole tensor, nor a column with one for each row")
    return scale.float().reshape(-1, 1).expand(shape[0], 1)  # [rows, 1]


def _untiled(scales: "Tensor", shape: Shape, block: int) -> "Tensor":
    """One scale for each `block` inputs, from cuBLAS's tiles of 128 rows by 4, whose rows 32 apart are adjacent."""
    rows, columns = shape[0], shape[1] // block
    tiles = scales.float().view(math.ceil(rows / 128), math.ceil(columns / 4), 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(128 * len(tiles), -1)[:rows, :columns]


def _e2m1_values(codes: "Tensor") -> "Tensor":
    import torch

    values = torch.tensor([*_E2M1, *(-each for each in _E2M1)])
    pairs = torch.cartesian_prod(values, values)  # [256, 2], with the high nibble's first
    return torch.nn.functional.embedding(codes.int(), pairs).flatten(1)


def _rotation(group: int) -> Callable[["Tensor"], "Tensor"]:
    """Undoes ConvRot, whose matrix is its own inverse. On integer codes the sums are exact, in whatever order."""
    import torch

    matrix = torch.ones(1, 1)
    while len(matrix) < group:
        matrix = torch.kron(matrix, 0.5 - torch.eye(4).flip(0))
    if len(matrix) != group:
        raise ValueError(f"its convrot_groupsize, {group}, is no power of 4")
    return (
        torch.Tensor.float
        if group == 1
        else lambda codes: (codes.float().unflatten(1, (-1, group)) @ matrix).flatten(1)
    )
