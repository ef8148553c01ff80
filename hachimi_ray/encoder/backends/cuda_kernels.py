"""Triton kernels for the half-precision block: layer norm, attention, and a matmul with exact GELU.

Triton compiles each kernel once per model width, and caches the result on disk.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from hachimi_ray.models.clip_rows import EVERY_ROW, Rows, SharedRows

HEAD_WIDTH = 64


@triton.jit
def norm_kernel(source, shift, weight, bias, target, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr):  # type: ignore[no-untyped-def]
    channel = tl.arange(0, PADDED)
    real = channel < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + channel
    x = tl.load(source + at, real, 0.0).to(tl.float32) + tl.load(shift + channel, real, 0.0)
    centred = tl.where(real, x - tl.sum(x) / WIDTH, 0.0)
    unit = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    gain = tl.load(weight + channel, real, 0.0).to(tl.float32)
    tl.store(target + at, unit * gain + tl.load(bias + channel, real, 0.0).to(tl.float32), real)


def shifted_norm(x: Tensor, shift: Tensor, norm: nn.LayerNorm) -> Tensor:
    """`norm(x + shift)` in one pass, for contiguous x [rows, width] and fp32 shift [width]."""
    rows, width = x.shape
    result = torch.empty_like(x)
    padded = triton.next_power_of_2(width)
    norm_kernel[(rows,)](x, shift, norm.weight, norm.bias, result, norm.eps, width, padded, num_warps=2)
    return result


@triton.jit
def attention_kernel(  # type: ignore[no-untyped-def]
    qkv, start_qkv, target, index, first, visible, WIDTH: tl.constexpr, LENGTH: tl.constexpr
):
    # Each program computes one head of one window. Tile sizes are powers of two, so the 77 positions are split into
    # an early tile of 64 and a late tile of 16. Position 0 is in start_qkv. Position p is in the window's row p - 1,
    # or with shared rows wherever `index` says. Of the windows that share a row, only the first writes it.
    channel = tl.program_id(0) * 64 + tl.arange(0, 64)[None, :]
    window = tl.program_id(1).to(tl.int64)
    early, late = tl.arange(0, 64), 64 + tl.arange(0, 16)
    has_early, has_late = (early[:, None] > 0) & (early[:, None] <= LENGTH), late[:, None] <= LENGTH
    if index is None:
        qkv += window * (LENGTH * 3 * WIDTH)
        target += window * (LENGTH * WIDTH)
        row_early, row_late, own_early, own_late = early[:, None] - 1, late[:, None] - 1, has_early, has_late
    else:
        index += window * LENGTH - 1
        row_early, row_late = tl.load(index + early[:, None], has_early, 0), tl.load(index + late[:, None], has_late, 0)
        shared = tl.load(first + window)
        own_early, own_late = has_early & (early[:, None] > shared), has_late & (late[:, None] > shared)
    at_early = qkv + (row_early * (3 * WIDTH) + channel)
    at_late = qkv + (row_late * (3 * WIDTH) + channel)
    scale = 0.125 * 1.4426950408889634  # 1 / sqrt(64), in base 2

    q_early = tl.load(at_early, own_early, 0.0)
    k_early = tl.where(has_early, tl.load(at_early + WIDTH, has_early, 0.0), tl.load(start_qkv + WIDTH + channel))
    v_early = tl.load(at_early + 2 * WIDTH, has_early, 0.0)
    v_early = tl.where(has_early, v_early, tl.load(start_qkv + 2 * WIDTH + channel))
    q_late = tl.load(at_late, own_late, 0.0)
    k_late = tl.load(at_late + WIDTH, has_late, 0.0)
    v_late = tl.load(at_late + 2 * WIDTH, has_late, 0.0)

    sees_early, sees_late = early[:, None] >= early[None, :], late[:, None] >= late[None, :]
    if visible is not None:
        keys = tl.load(visible + window)
        sees_early, sees_late = sees_early & (early[None, :] < keys), sees_late & (late[None, :] < keys)

    score = tl.where(sees_early, tl.dot(q_early, tl.trans(k_early)) * scale, -1e30)
    share = tl.exp2(score - tl.max(score, 1)[:, None])
    mixed = tl.dot(share.to(v_early.dtype), v_early) / tl.sum(share, 1)[:, None]
    tl.store(target + (row_early * WIDTH + channel), mixed, own_early)

    far = tl.dot(q_late, tl.trans(k_early)) * scale
    if visible is not None:
        far = tl.where(early[None, :] < keys, far, -1e30)
    near = tl.where(sees_late, tl.dot(q_late, tl.trans(k_late)) * scale, -1e30)
    top = tl.maximum(tl.max(far, 1), tl.max(near, 1))[:, None]
    far_share, near_share = tl.exp2(far - top), tl.exp2(near - top)
    total = tl.sum(far_share, 1) + tl.sum(near_share, 1)
    weighted = tl.dot(far_share.to(v_early.dtype), v_early) + tl.dot(near_share.to(v_late.dtype), v_late)
    tl.store(target + (row_late * WIDTH + channel), weighted / total[:, None], own_late)


def attend(qkv: Tensor, start_qkv: Tensor, heads: int, rows: Rows = EVERY_ROW) -> Tensor:
    """`clip.attend` for heads of width 64. It reads shared rows where they are, and leaves spare rows unwritten."""
    index, first = (rows.index.contiguous(), rows.first) if isinstance(rows, SharedRows) else (None, None)
    width, (windows, length) = heads * HEAD_WIDTH, (qkv if index is None else index).shape[:2]
    result = qkv.new_empty(*qkv.shape[:-1], width)
    tensors = qkv.contiguous(), start_qkv, result, index, first, rows.visible
    attention_kernel[(heads, windows)](*tensors, width, length, num_warps=4)
    return result


class Tile(NamedTuple):
    """The part of a matmul's result that one program computes, `depth` input channels at a time."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


TILES = (
    Tile(128, 128, 64, 8, 3),  # two fit on a Hopper SM, so one's GELU overlaps the other's matmul
    Tile(128, 256, 64, 8, 3),  # the fewest loads per multiplication
    Tile(64, 128, 64, 4, 3),  # for small batches, and for GPUs with little shared memory
)


@triton.jit(do_not_specialize=["rows"])  # one compilation serves every batch size
def linear_gelu_kernel(  # type: ignore[no-untyped-def]
    source,
    weight,
    bias,
    target,
    rows,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
):
    # Consecutive programs go along a row of tiles. They share their input rows, and the weight stays in L2.
    first_row = (tl.program_id(0) // (OUT // TILE_COLUMNS)).to(tl.int64) * TILE_ROWS
    row = tl.arange(0, TILE_ROWS)[:, None]
    column = tl.program_id(0) % (OUT // TILE_COLUMNS) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    depth = tl.arange(0, TILE_DEPTH)
    last_row = (rows - 1 - first_row).to(tl.int32)
    # Rows past the end repeat the last one, so the loop needs no mask.
    at_source = tl.minimum(row, last_row) * IN + depth[None, :]
    at_weight = column * IN + depth[:, None]
    source += first_row * IN
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for _ in range(IN // TILE_DEPTH):
        total = tl.dot(tl.load(source + at_source), tl.load(weight + at_weight), total)
        source += TILE_DEPTH
        weight += TILE_DEPTH
    x = total + tl.load(bias + column).to(tl.float32)
    y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    tl.store(target + first_row * OUT + (row * OUT + column), y.to(target.dtype.element_ty), row <= last_row)


def linear_gelu(x: Tensor, linear: nn.Linear, tile: Tile) -> Tensor:
    """`gelu(linear(x))` for x [rows, in], rounded once."""
    outputs, inputs = linear.weight.shape
    if outputs % tile.columns or inputs % tile.depth:
        raise ValueError(f"{tile} does not divide a weight of {outputs} x {inputs}")
    result = x.new_empty(len(x), outputs)
    tensors = x.contiguous(), linear.weight.contiguous(), linear.bias, result
    linear_gelu_kernel[(triton.cdiv(len(x), tile.rows) * (outputs // tile.columns),)](
        *tensors, len(x), inputs, outputs, *tile[:3], num_warps=tile.warps, num_stages=tile.stages
    )
    return result
