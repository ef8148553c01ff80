"""Stores of trimmed windows (shard format 2) and their tiny random models. They are never written again."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hachimi_ray import Encoder, Store
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import read_manifest
from hachimi_ray.store.verify import find_damage
from tests.stores import build_store

PROMPTS = ["a red fox", "", "a café &amp; a kite, " * 20]


@pytest.fixture(params=["wan", "z-image"])  # some of Z-Image's rows are beyond fp16, and have a scale
def folder(request):
    return Path(__file__).with_name("families-v1") / request.param


def test_a_store_of_trimmed_windows_opens_whole(folder):
    root, expected = Location(folder / "store"), load_file(folder / "expected.safetensors")
    assert find_damage(root, read_manifest(root), checksums=True) == []
    store = Store(folder / "store")
    assert [item["prompt"] for item in store] == PROMPTS
    assert all(torch.equal(item["text_embeds"], expected[item["id"]]) for item in store)


@pytest.mark.slow
def test_its_model_still_has_the_same_identity_keys_and_embeddings(folder, tmp_path):
    out = shutil.copytree(folder / "store", tmp_path / "store")
    options = {"model": folder / "model", "max_length": 32, "precision": "fp32"}
    assert not build_store(PROMPTS, out=out, encode=pytest.fail, **options).committed
    for item, fresh in zip(Store(out), Encoder.load(**options).encode_each(PROMPTS), strict=True):
        torch.testing.assert_close(item["text_embeds"].float(), fresh.text_embeds[0], rtol=2e-3, atol=1e-3)
