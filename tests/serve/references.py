"""Comparing a reply with what an encoder gives in this process."""

import torch

from hachimi_ray import Encoder

OUTPUTS = ("text_embeds", "pooled_text_embeds", "negative_text_embeds", "negative_pooled_text_embeds")


def assert_same(served, expected):
    """Equal but for the rounding to fp16."""
    assert (served.identity, served.windows.tolist()) == (expected.identity, expected.windows.tolist())
    assert served.truncated.tolist() == expected.truncated.tolist()
    for name in OUTPUTS:
        if (tensor := getattr(expected, name)) is None:
            assert getattr(served, name) is None
        else:
            torch.testing.assert_close(getattr(served, name).float(), tensor.float(), rtol=1e-3, atol=2e-3)


def reference(model, **options):
    """An encoder that is loaded with these options, and so has its LoRAs merged."""
    return Encoder.load(model, precision="fp32", **options)
