"""Stores in format versions 1 and 2, written by the encoder in quantized-v1/int8. They are never written again."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hachimi_ray import Encoder, Store
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import read_manifest
from hachimi_ray.store.verify import find_damage
from hachimi_ray.store.write.gc import collect
from tests.batch.fakes import Spelling
from tests.stores import build_store

HERE = Path(__file__).parent
STORE, MODEL = HERE / "store-v1", HERE / "quantized-v1" / "int8"
STORE_2 = HERE / "store-v2"
OPTIONS = {"model": MODEL, "backend": "torch", "max_windows": 2}
# Version 1 holds FIRST in fp16. Version 2 appends SECOND in int8.
FIRST = ["a red fox", "a red fox", "a " * 80]
SECOND = [{"id": "boats.png", "caption": ["two boats!", "boats, two"]}]


def test_a_version_1_store_opens_whole():
    store, expected = Store(STORE), load_file(HERE / "store-v1.safetensors")
    assert find_damage(Location(STORE), read_manifest(Location(STORE)), checksums=True) == []
    assert [(row["id"], row["prompt"]) for row in store] == [
        *zip("012", FIRST, strict=True),
        ("boats.png", "two boats!"),
    ]
    assert len(Store(STORE, version=1)) == len(FIRST)
    for prompt in ("", "a red fox", "a " * 80, "two boats!", "boats, two"):
        for name in ("text_embeds", "pooled_text_embeds"):
            assert torch.equal(store.by_prompt(prompt)[name], expected[f"{prompt}/{name}"])


def test_a_version_1_store_is_continued_without_encoding_anything_again(tmp_path):
    out = shutil.copytree(STORE, tmp_path / "store")
    assert not build_store(SECOND, out=out, append=True, encode=pytest.fail, **OPTIONS).encoded
    assert build_store(["a hen"], out=out, append=True, **OPTIONS).encoded == 1
    fresh = Encoder.load(**OPTIONS).encode(["a red fox", "a hen"]).text_embeds.float()
    stored = torch.stack([Store(out)[row]["text_embeds"] for row in (0, -1)]).float()
    assert torch.dist(stored, fresh) < 0.02 * fresh.norm()


def test_a_version_1_store_keeps_its_id_when_it_is_moved_collected_and_continued(tmp_path):
    out = shutil.copytree(STORE, tmp_path / "store")
    collect(Location(out), keep=1, delete=True)
    assert read_manifest(Location(out)).store_id == read_manifest(Location(STORE)).store_id
    assert build_store([*FIRST, "a hen"], out=out, encode=Spelling(), **OPTIONS).committed
    assert read_manifest(Location(out)).store_id == read_manifest(Location(STORE)).store_id


def test_a_version_2_store_opens_whole():
    store, expected = Store(STORE_2), load_file(HERE / "store-v2.safetensors")
    manifest = read_manifest(Location(STORE_2))
    assert (manifest.format_version, manifest.store_id) == (2, "a7cc074b52db4ba5b608fc3c4e12531f")
    assert find_damage(Location(STORE_2), manifest, checksums=True) == []
    assert [(row["id"], row["prompt"]) for row in store] == [("fox.png", "a red fox"), ("1", "café boats!")]
    for prompt in ("", "a red fox", "café boats!"):
        for name in ("text_embeds", "pooled_text_embeds"):
            assert torch.equal(store.by_prompt(prompt)[name], expected[f"{prompt}/{name}"])


def test_a_version_2_store_knows_its_tokenizer_and_is_continued_without_encoding_anything_again(tmp_path):
    out = shutil.copytree(STORE_2, tmp_path / "store")
    rows = [{"image": "fox.png", "caption": "a red fox"}, {"image": None, "caption": "café boats!"}]
    assert not build_store(rows, out=out, encode=pytest.fail, **OPTIONS).committed
    assert build_store(["a hen"], out=out, append=True, encode=Spelling(), **OPTIONS).encoded == 1
