"""Stores of release 0.2.0 with packed fp32 windows, token ids, kept padding or a mask. They are never written again.

The archive adds to that of test_identities.py. Beside each store are diffusers' own outputs for its prompts.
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
from tests.compatibility.test_identities import unpack
from tests.families.models import assert_close
from tests.stores import build_store

PROMPTS = ["a red fox, zorp!", "", "a kite over the sea, " * 20]
FEATURES = {
    "flux2-klein": {"packed", "masks"},
    "krea2": set(),
    "anima": {"token_ids"},
    "chroma": {"kept_padding", "masks"},
    "flux1-masked": {"masks"},
}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = unpack(tmp_path_factory.mktemp("released"))
    with tarfile.open(Path(__file__).with_name("families-v3.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("case", FEATURES)
def test_the_store_opens_whole_and_encodes_nothing_again(case, unpacked, tmp_path, monkeypatch):
    monkeypatch.chdir(unpacked)
    out = shutil.copytree(f"stores/{case}", tmp_path / "store")
    manifest, store = read_manifest(Location(out)), Store(out)
    assert {*manifest.reader_features, *manifest.writer_features} - {"family", "headers"} == FEATURES[case]
    assert find_damage(Location(out), manifest, checksums=True) == []
    got = [torch.cat([item[name].flatten() for item in store]) for name in manifest.encoder.layout.outputs]
    wanted = [output for _, output in sorted(load_file(f"stores/{case}.safetensors").items())]
    assert_close([ours.view_as(theirs) for ours, theirs in zip(got, wanted, strict=True)], wanted)
    options = json.loads(Path("later-cases.json").read_text())[case]
    summary = build_store(PROMPTS, out=out, encode=pytest.fail, **options)
    assert summary.encoded == 0 < summary.reused
