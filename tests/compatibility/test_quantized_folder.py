"""Folders that `hachimi quantize` wrote in format version 1, from very small random checkpoints.

Users keep such folders, and stores name their identities. So these files are never written again:
a later format gets folders of its own beside them.
"""

import tarfile
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from hachimi_ray import Encoder

FOLDERS = Path(__file__).parent / "quantized-v1"
PROMPTS = ["a red fox sitting in the snow", "two boats!"]
CASES = [("int8", "torch"), ("int8", "ctranslate2"), ("int4", "torch"), ("fp8", "torch")]


@pytest.mark.parametrize(("method", "backend"), CASES)
def test_a_version_1_folder_keeps_its_identity_and_output(method, backend, monkeypatch):
    monkeypatch.setenv("HACHIMIMT_SIMULATE_FP8", "1")
    out = Encoder.load(FOLDERS / method, backend=backend, precision="fp32").encode(PROMPTS)
    with safe_open(FOLDERS / "expected.safetensors", "pt") as expected:
        assert out.identity == expected.metadata()[f"{method}.{backend}"]
        for name, ours in (("text", out.text_embeds), ("pooled", out.pooled_text_embeds)):
            wanted = expected.get_tensor(f"{method}.{backend}.{name}").float()
            # Other hardware may round the odd activation the other way.
            assert torch.dist(ours.float(), wanted) < 0.005 * wanted.norm()


@pytest.mark.parametrize("family", ["flux1", "wan", "z-image"])
def test_a_folder_with_a_language_model_keeps_its_identity_and_output(family, tmp_path):
    with tarfile.open(FOLDERS.with_name("quantized-v1-families.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    out = Encoder.load(tmp_path / family, precision="fp32").encode(PROMPTS)
    with safe_open(tmp_path / "expected.safetensors", "pt") as expected:
        assert out.identity == expected.metadata()[family]
        for name, ours in (("text", out.text_embeds), ("pooled", out.pooled_text_embeds)):
            if ours is not None:
                wanted = expected.get_tensor(f"{family}.{name}")
                assert torch.dist(ours, wanted) < 0.005 * wanted.norm()
