"""Stores of trimmed windows (shard format 2) and their tiny random models. They are never written again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hachimi_ray import Encoder, Store
from hachimi_ray.batch.update import update_store
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import read_manifest
from hachimi_ray.store.verify import find_damage
from tests.stores import build_store, encode_here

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


# This store's tokenizer has <s> as id 2 and <unk> as 3, like umT5's. Its unknown characters were encoded as <s>.
UNKNOWN = Path(__file__).with_name("wan-unknown-v1")
UNKNOWN_PROMPTS = ["a red fox", "a 猞猁 in snow", "a kite 🥹"]
WAN = {"model": Path(__file__).with_name("families-v1") / "wan" / "model", "max_length": 32, "precision": "fp32"}


def rows_that_are_right(store, tokenizer):
    fresh = Encoder.load(**WAN, tokenizer=tokenizer).encode_each([item["prompt"] for item in store])
    pairs = zip(store, fresh, strict=True)
    return [torch.allclose(item["text_embeds"].float(), one.text_embeds[0], 2e-3, 1e-3) for item, one in pairs]


@pytest.mark.slow
@pytest.mark.parametrize(("prompts", "append", "new"), [(UNKNOWN_PROMPTS, False, 0), (["a boat"], True, 1)])
def test_only_captions_with_unknown_characters_are_encoded_again(tmp_path, prompts, append, new, caplog):
    out, tokenizer = shutil.copytree(UNKNOWN / "store", tmp_path / "store"), UNKNOWN / "tokenizer"
    assert rows_that_are_right(Store(out), tokenizer) == [True, False, False]
    assert build_store(prompts, out=out, append=append, tokenizer=tokenizer, **WAN).encoded == 2 + new
    assert rows_that_are_right(Store(out), tokenizer) == [True] * (3 + new) and "tokenizer" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("appended", [False, True])
def test_update_encodes_them_again_although_no_input_has_changed(tmp_path, appended, monkeypatch):
    # The fixture's inputs can't be read again. This tokenizer gives the same ids and fingerprint as it had.
    tokenizer, out = shutil.copytree(UNKNOWN / "tokenizer", tmp_path / "tokenizer"), tmp_path / "store"
    definition = json.loads((tokenizer / "tokenizer.json").read_bytes())
    (tokenizer / "tokenizer.json").write_text(json.dumps(definition | {"model": definition["model"] | {"unk_id": 2}}))
    (tmp_path / "prompts.txt").write_bytes("\n".join(UNKNOWN_PROMPTS).encode())
    build_store(tmp_path / "prompts.txt", out=out, tokenizer=tokenizer, **WAN)
    if appended:
        build_store(["a boat"], out=out, append=True, tokenizer=tokenizer, **WAN)
    assert read_manifest(Location(out)).tokenizers == read_manifest(Location(UNKNOWN / "store")).tokenizers
    shutil.copy(UNKNOWN / "tokenizer" / "tokenizer.json", tokenizer)
    monkeypatch.setattr("hachimi_ray.batch.steps.encode.encode_on_ray", encode_here())
    update_store(out, {})
    assert read_manifest(Location(out)).run["encoded"] == 2 and all(rows_that_are_right(Store(out), tokenizer))
