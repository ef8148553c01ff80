"""Triton kernels for the two steps of a block that are not matrix products.

Triton compiles each once for a width and keeps the result in its cache on disk.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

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
def attention_kernel(qkv, start_qkv, target, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    # One head of one window. Tiles are powers of two, so the 77 positions are cut into an early
    # tile of 64 and a late one of 16. Position p is stored as row p - 1; position 0 is start_qkv.
    channel = tl.program_id(0) * 64 + tl.arange(0, 64)[None, :]
    window = tl.program_id(1).to(tl.int64) * 76
    qkv += window * (3 * WIDTH)
    target += window * WIDTH
    early, late = tl.arange(0, 64), 64 + tl.arange(0, 16)
    has_early, has_late = early[:, None] > 0, late[:, None] < 77
    at_early = qkv + ((early[:, None] - 1) * (3 * WIDTH) + channel)
    at_late = qkv + ((late[:, None] - 1) * (3 * WIDTH) + channel)
    scale = 0.125 * 1.4426950408889634  # 1 / sqrt(64), in base 2

    q_early = tl.load(at_early, has_early, 0.0)
    k_early = tl.where(has_early, tl.load(at_early + WIDTH, has_early, 0.0), tl.load(start_qkv + WIDTH + channel))
    v_early = tl.load(at_early + 2 * WIDTH, has_early, 0.0)
    v_early = tl.where(has_early, v_early, tl.load(start_qkv + 2 * WIDTH + channel))
    q_late = tl.load(at_late, has_late, 0.0)
    k_late = tl.load(at_late + WIDTH, has_late, 0.0)
    v_late = tl.load(at_late + 2 * WIDTH, has_late, 0.0)

    score = tl.where(early[:, None] >= early[None, :], tl.dot(q_early, tl.trans(k_early)) * scale, -1e30)
    share = tl.exp2(score - tl.max(score, 1)[:, None])
    mixed = tl.dot(share.to(v_early.dtype), v_early) / tl.sum(share, 1)[:, None]
    tl.store(target + ((early[:, None] - 1) * WIDTH + channel), mixed, has_early)

    far = tl.dot(q_late, tl.trans(k_early)) * scale
    near = tl.where(late[:, None] >= late[None, :], tl.dot(q_late, tl.trans(k_late)) * scale, -1e30)
    top = tl.maximum(tl.max(far, 1), tl.max(near, 1))[:, None]
    far_share, near_share = tl.exp2(far - top), tl.exp2(near - top)
    total = tl.sum(far_share, 1) + tl.sum(near_share, 1)
    weighted = tl.dot(far_share.to(v_early.dtype), v_early) + tl.dot(near_share.to(v_late.dtype), v_late)
    tl.store(target + ((late[:, None] - 1) * WIDTH + channel), weighted / total[:, None], has_late)


def attend(qkv: Tensor, start_qkv: Tensor, heads: int) -> Tensor:
    """`tower.attend` for heads 64 wide: qkv [B, 76, 3 * width] to [B, 76, width]."""
    width = heads * HEAD_WIDTH
    result = qkv.new_empty(len(qkv), qkv.shape[1], width)
    attention_kernel[(heads, len(qkv))](qkv.contiguous(), start_qkv, result, width, num_warps=4)
    return result
