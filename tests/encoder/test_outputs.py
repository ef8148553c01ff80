"""The conversion for `--storage int8`, which runs on the encoder's device."""

import numpy as np
import pytest
import torch

from hachimi_ray.actor import EncoderActor
from hachimi_ray.encoder.backends.outputs import to_int8
from hachimi_ray.errors import HachimiError
from hachimi_ray.location import Location
from hachimi_ray.store.shard import list_shards, write_shard
from tests.encoder.test_engine import edited, spec_of
from tests.encoder.towers import some_ids


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_int8_values_follow_the_format_for_every_fp16_peak(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    peaks = np.arange(0x7C00, dtype=np.uint16).view(np.float16)  # from 0 to 65504
    rows = (np.random.default_rng(0).uniform(-1, 1, (2, 76, len(peaks))) * peaks).astype(np.float16)
    rows[0, 0], rows[1, 75] = peaks, -peaks
    scales = np.clip(peaks.astype(np.float32) / 127, 2.0**-24, 515.5).astype(np.float16)
    values = np.clip(np.rint(rows.astype(np.float32) / scales.astype(np.float32)), -127, 127)
    our_scales, our_values = (part.cpu().numpy() for part in to_int8(torch.from_numpy(rows).to(device)))
    assert (our_scales == scales).all()
    assert (our_values == values).all()


def test_a_shard_converted_by_the_encoder_is_the_one_converted_afterwards(tiny_model, tmp_path):
    actor, ids = EncoderActor(spec_of(tiny_model, batch_size=3)), some_ids(tiny_model).numpy()
    keys, identity = np.zeros((len(ids), 16), np.uint8), actor.spec.identity
    actor.write_shard(Location(tmp_path / "device"), "int8", keys, ids)
    write_shard(Location(tmp_path / "host"), identity, "fp32", "int8", keys, actor.encode(ids))
    device, host = (list_shards(Location(tmp_path / name), identity) for name in ("device", "host"))
    assert len(device) == 1
    assert device == host  # a shard is named by its checksum


def test_rounding_to_int8_does_not_hide_an_overflow(tiny_model, tmp_path):
    model = edited(tiny_model, tmp_path, "text_encoder", "text_model.encoder.layers.0.mlp.fc2.weight", 60000)
    with pytest.raises(HachimiError, match="NaN or infinity"):
        EncoderActor(spec_of(model)).engine.encode_int8(some_ids(tiny_model).numpy())
