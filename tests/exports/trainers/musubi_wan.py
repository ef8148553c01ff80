"""Runs in musubi-tuner's environment: its own umT5 at a tiny size. As a script, it saves one with random weights."""

import functools
import sys
from unittest import mock

import torch

with mock.patch("torch.cuda.current_device"):  # a default argument calls it
    from musubi_tuner import wan_cache_text_encoder_outputs as script  # noqa: F401
    from musubi_tuner.wan.modules import t5

t5.umt5_xxl = functools.partial(t5.umt5_xxl, dim=32, dim_attn=128, dim_ffn=48, num_heads=2, encoder_layers=2)

if __name__ == "__main__":
    torch.manual_seed(0)
    model = t5.umt5_xxl(encoder_only=True)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name or "pos_embedding" in name:  # they start too uniform to show a mix-up
                weight += 0.3 * torch.randn_like(weight)
    torch.save(model.to(torch.bfloat16).state_dict(), sys.argv[1])
