"""Attention that never runs on cuDNN.

On Hopper and Blackwell torch prefers cuDNN, which builds a plan for each new shape in each thread. That can take longer
than the batch, and batches of prompts have hundreds of shapes. torch's switches for it, `sdpa_kernel` included, apply
to the whole process, and so to the caller's other models. The kernel is therefore chosen here, for each call.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_efficient_attention
from torch.nn.attention import SDPBackend

_ALIGNMENT = 8  # the memory-efficient kernel needs each row of a bias to start at a multiple of this many values


def attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, *, causal: bool = False, scale: float | None = None
) -> Tensor:
    """q, k and v are [B, heads, rows, head width]. `bias` has their dtype, and is added to the scores."""
    arguments = (q, k, v, bias, 0.0, causal)
    is_cudnns = q.is_cuda and torch._fused_sdp_choice(*arguments, scale=scale) == SDPBackend.CUDNN_ATTENTION.value
    if not (is_cudnns and can_use_efficient_attention(SDPAParams(*arguments, False))):
        return F.scaled_dot_product_attention(*arguments, scale=scale)
    if bias is not None:
        columns = bias.shape[-1]
        aligned = bias.new_zeros(*bias.shape[:-1], columns + -columns % _ALIGNMENT)[..., :columns]
        bias = aligned.copy_(bias).expand(*q.shape[:3], columns)
    return torch._scaled_dot_product_efficient_attention(q, k, v, bias, False, is_causal=causal, scale=scale)[0]
