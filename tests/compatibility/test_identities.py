"""Stores of every family that the release 66cad74 wrote, with their tiny random models. They are never written again.

In the archive, `cases.json` gives each store's options, and `links.json` builds the models from shared encoders.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hachimi_ray import Store
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import read_manifest
from hachimi_ray.store.verify import find_damage
from tests.stores import build_store

ARCHIVE = Path(__file__).with_name("families-v2.tar.xz")
with tarfile.open(ARCHIVE) as _archive:
    CASES = json.load(_archive.extractfile("cases.json"))
PROMPTS = ["a red fox, zorp!", "a kite over the sea, " * 20]


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    for name, source in json.loads((folder / "links.json").read_text()).items():
        shutil.copytree(folder / source, folder / name)
    return folder


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("released"))


@pytest.fixture(autouse=True)
def _beside_the_models(unpacked, monkeypatch):
    monkeypatch.chdir(unpacked)


@pytest.mark.parametrize("case", CASES)
def test_a_released_store_opens_whole_and_encodes_nothing_again(case, tmp_path):
    out = shutil.copytree(f"stores/{case}", tmp_path / "store")
    assert find_damage(Location(out), read_manifest(Location(out)), checksums=True) == []
    assert [item["prompt"] for item in Store(out)] == PROMPTS
    summary = build_store(PROMPTS, out=out, encode=pytest.fail, **CASES[case])
    assert summary.encoded == 0 < summary.reused


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_new_store_has_the_released_identity_tokenizers_calibration_and_embeddings(case, unpacked, tmp_path):
    build_store(PROMPTS, out=tmp_path, **CASES[case])
    roots = tmp_path, unpacked / "stores" / case
    new, old = (read_manifest(Location(root)) for root in roots)
    for field in ("identity", "parts", "family", "widths", "pooled_width"):
        assert getattr(new.encoder, field) == getattr(old.encoder, field)
    assert new.tokenizers == old.tokenizers
    if is_quantized := "quantize" in CASES[case]:
        calibrations = (
            load_file(root / each.encoder.calibration) for root, each in zip(roots, (new, old), strict=True)
        )
        torch.testing.assert_close(*calibrations, rtol=1e-2, atol=1e-4)
    for ours, theirs in zip(*map(Store, roots), strict=True):
        assert ours.keys() == theirs.keys()
        for name in ours.keys() & {"text_embeds", "pooled_text_embeds"}:
            # A quantized value that is near a rounding boundary can fall either way on another CPU.
            error = (ours[name].float() - theirs[name].float()).norm() / theirs[name].float().norm()
            assert error < (1e-2 if is_quantized else 1e-3)
