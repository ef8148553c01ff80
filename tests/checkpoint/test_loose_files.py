import shutil

import pytest
import torch
from safetensors.torch import load_file

from hachimi_ray.checkpoint.formats.folder_layout import files_to_fetch
from tests.checkpoint.checks import CLIP_G, default_tokenizers, identity, opened
from tests.checkpoint.test_refusals import refused


def loose_copy(model, folder):
    folder.mkdir()
    for part, name in (("text_encoder", "clip_l"), ("text_encoder_2", "clip_g")):
        shutil.copy(model / part / "model.safetensors", folder / f"{name}.safetensors")
    return folder


@pytest.fixture
def loose(tiny_model, tmp_path):
    return loose_copy(tiny_model, tmp_path / "loose")


def test_loose_files_are_the_same_encoder_as_the_folder(loose, tiny_model, tensors, save):
    assert identity(loose, tokenizer=tiny_model) == identity(tiny_model)
    unused = {"logit_scale": torch.ones(1), "text_projection.weight": torch.eye(64)}
    save(load_file(loose / "clip_l.safetensors") | unused, "loose/CLIP_L.safetensors")
    (loose / "clip_l.safetensors").unlink()
    open_clip = {key.removeprefix(CLIP_G): value for key, value in tensors.items() if key.startswith(CLIP_G)}
    save(open_clip, "loose/clip_g.safetensors")
    for name in ("tokenizer", "tokenizer_2"):
        shutil.copytree(tiny_model / name, loose / name)
    assert identity(loose) == identity(tiny_model)


def test_without_tokenizers_they_use_those_of_the_default_model(loose, tiny_model, monkeypatch):
    default_tokenizers(monkeypatch, tiny_model)
    assert opened(loose).tokenizers == opened(tiny_model).tokenizers


def test_only_the_two_encoders_are_fetched():
    loose = ["clip_l.safetensors", "clip_g.safetensors"]
    assert files_to_fetch([*loose, "t5xxl_fp16.safetensors"], tokenizers_only=False) == loose
    assert files_to_fetch([*loose, "text_encoder/config.json"], tokenizers_only=False) == ["text_encoder/config.json"]


def test_a_missing_or_misnamed_file_is_named(loose, tiny_model):
    refused(loose / "clip_g.safetensors", "as clip_l.safetensors and clip_g.safetensors")
    shutil.copy(loose / "clip_g.safetensors", loose / "clip_l.safetensors")
    refused(loose, "is not bigG", tokenizer=tiny_model)
    (loose / "clip_l.safetensors").unlink()
    refused(loose, "has no clip_l.safetensors")
