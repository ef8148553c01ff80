"""Triton kernels with a fused cast to fp8, so that the cast needs no separate pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_ROWS, _TILE_COLUMNS = 16, 256
# Each activation is written as x * sigmoid(a * x + b * x^3). For GELU that is the tanh approximation, whose error is
# far below fp8's precision.
_GELU = (1.5957691216, 0.0713548163)
_SIGMOID_FORMS = {"quick_gelu": (1.702, 0.0), "gelu": _GELU, "gelu_new": _GELU}


@triton.jit
def add_norm_kernel(  # type: ignore[no-untyped-def]
    residual, update, weight, bias, target, eps, ADD: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr
):
    channel = tl.arange(0, PADDED)
    real = channel < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + channel
    x = tl.load(residual + at, real, 0.0).to(tl.float32)
    if ADD:
        x += tl.load(update + at, real, 0.0).to(tl.float32)
        tl.store(residual + at, x, real)
    centred = tl.where(real, x - tl.sum(x) / WIDTH, 0.0)
    unit = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    y = unit * tl.load(weight + channel, real, 0.0) + tl.load(bias + channel, real, 0.0)
    tl.store(target + at, tl.clamp(y, -448.0, 448.0).to(target.dtype.element_ty), real)


def add_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor, eps: float, dtype: torch.dtype = torch.float8_e4m3fn
) -> Tensor:
    """Add `update` to x [rows, width] in place, and return the sum's layer norm in fp8."""
    rows, width = x.shape
    result = torch.empty_like(x, dtype=dtype)
    adds, padded = update is not None, triton.next_power_of_2(width)
    add_norm_kernel[(rows,)](x, update if adds else x, weight, bias, result, eps, adds, width, padded, num_warps=4)
    return result


@triton.jit
def cast_kernel(  # type: ignore[no-untyped-def]
    source,
    gain,
    offset,
    target,
    rows,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    channel = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    at, real = row * WIDTH + channel, (row < rows) & (channel < WIDTH)
    x = tl.load(source + at, real, 0.0).to(tl.float32)
    if LINEAR != 0.0:
        x = x * tl.sigmoid(x * (LINEAR + CUBIC * x * x))
    y = x * tl.load(gain + channel, channel < WIDTH, 0.0) + tl.load(offset + channel, channel < WIDTH, 0.0)
    tl.store(target + at, tl.clamp(y, -448.0, 448.0).to(target.dtype.element_ty), real)


def cast(
    x: Tensor, gain: Tensor, offset: Tensor, activation: str | None = None, dtype: torch.dtype = torch.float8_e4m3fn
) -> Tensor:
    """`activation(x) * gain + offset` in fp8, for contiguous x [rows, width]."""
    rows, width = x.shape
    result = torch.empty_like(x, dtype=dtype)
    linear, cubic = _SIGMOID_FORMS[activation] if activation else (0.0, 0.0)
    grid = (triton.cdiv(rows, _TILE_ROWS), triton.cdiv(width, _TILE_COLUMNS))
    cast_kernel[grid](x, gain, offset, result, rows, linear, cubic, width, _TILE_ROWS, _TILE_COLUMNS, num_warps=8)
    return result
