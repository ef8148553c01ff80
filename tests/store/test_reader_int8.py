import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from hachimi_ray import Store
from hachimi_ray.exports.export import export
from hachimi_ray.location import Location
from hachimi_ray.store.shard import write_shard
from testbed.gpt2 import WIDTH
from tests.stores import build_store

PROMPTS = [
    "a red fox asleep under a birch tree",
    "1girl, solo, long hair, looking at viewer, night sky, lantern, masterpiece",
    "An oil painting of a harbour at dawn. Fishing boats lie on the mud, and a woman in a yellow coat mends a net.",
    "",
]


def both_storages(model, folder):
    for storage in ("fp16", "int8"):
        build_store(PROMPTS, out=folder / storage, model=model, precision="fp32", storage=storage)
    return Store(folder / "fp16"), Store(folder / "int8")


def shard_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("shards/*/*"))


@pytest.mark.download
def test_int8_errs_at_most_one_percent_on_trained_weights_and_takes_half_the_disk(tmp_path, gpt2_model):
    worst = 0.0
    for exact, small in zip(*both_storages(gpt2_model(), tmp_path), strict=True):
        assert small["text_embeds"].dtype == torch.float16
        assert torch.equal(small["text_embeds"][0], exact["text_embeds"][0])
        assert torch.equal(small["pooled_text_embeds"], exact["pooled_text_embeds"])
        towers = (item["text_embeds"][1:].float().split(WIDTH, -1) for item in (small, exact))
        worst = max(worst, *(float((got - wanted).norm() / wanted.norm()) for got, wanted in zip(*towers, strict=True)))
    size = shard_bytes(tmp_path / "int8") / shard_bytes(tmp_path / "fp16")
    print(f"worst relative L2 of an encoder's window: {worst:.4f}; size: {size:.3f}")
    assert 0 < worst <= 0.01
    assert size <= 0.53


def test_int8_takes_at_most_053_of_the_disk_at_sdxls_widths(tmp_path):
    outputs = {"text_embeds": np.ones((2, 77, 2048), np.float16), "pooled_text_embeds": np.ones((2, 1280), np.float16)}
    for storage in ("fp16", "int8"):
        write_shard(Location(tmp_path / storage), "0" * 32, "fp16", storage, np.zeros((2, 16), np.uint8), outputs)
    assert shard_bytes(tmp_path / "int8") / shard_bytes(tmp_path / "fp16") == pytest.approx(0.523, abs=0.002)


def test_exports_restore_fp16(tiny_model, tmp_path):
    exact, small = both_storages(tiny_model, tmp_path)
    export(small.path, "files", tmp_path / "out")
    (exported,) = load_file(tmp_path / "out" / "0.safetensors")["text_embeds"]
    assert torch.equal(exported, small[0]["text_embeds"])
    assert (exported - exact[0]["text_embeds"])[1:].float().norm() < 0.01 * exported[1:].float().norm()
