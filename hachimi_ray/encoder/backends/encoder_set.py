"""The back end of every family but SDXL: its encoders, with the linear layers that are fastest on this device."""

import torch
from torch import nn

from hachimi_ray.checkpoint.encoders.encoder_set import EncoderSet
from hachimi_ray.encoder.backends.cpu import PackedLinear, can_pack, tune_for_cpu
from hachimi_ray.encoder.precision import clip_dtype
from hachimi_ray.encoder.quantize.language import quantizing
from hachimi_ray.encoder.spec import EncoderSpec
from hachimi_ray.models.encoders import Encoders
from hachimi_ray.models.loading import in_precision

_PACKED_ROWS = 512  # oneDNN chooses a layout for a number of rows, and then takes any number


def load_encoder_set(
    spec: EncoderSpec, checkpoint: EncoderSet, device: torch.device, dtype: torch.dtype, stream_batch: int
) -> Encoders:
    clip = clip_dtype(spec, device, dtype)
    if spec.method and spec.calibration:
        model = Encoders(checkpoint, dtype, clip, device, quantizing(spec.method, spec.calibration), torch.bfloat16)
    else:
        model = Encoders(checkpoint, dtype, clip, device, _packed if device.type == "cpu" else in_precision)
    for tower in model.towers if device.type == "cpu" else ():
        tune_for_cpu(tower, dtype, stream_batch)
    return model


def _packed(name: str, linear: nn.Linear, dtype: torch.dtype) -> nn.Module:
    linear = linear.to(dtype)
    return PackedLinear(linear, _PACKED_ROWS) if can_pack(dtype) else linear
