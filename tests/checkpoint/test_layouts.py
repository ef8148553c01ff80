import argparse
import collections
import json
import os
import pickle
import shutil
import sys
import types

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from hachimi_ray.checkpoint.formats.folder_layout import variant_of
from hachimi_ray.checkpoint.generate import generate_checkpoint
from hachimi_ray.errors import CheckpointError
from hachimi_ray.text.clip_windows import ClipWindower
from tests.checkpoint.checks import CLIP_G, CLIP_L, PROMPTS, errors_against, identity, opened
from tests.reference import reference_pipeline

ENCODERS = ("text_encoder", "text_encoder_2")


@pytest.mark.slow
@pytest.mark.parametrize("layer", [-2, -3])
def test_a_folder_equals_diffusers(tiny_model, layer):
    assert max(errors_against(reference_pipeline(tiny_model), tiny_model, layer=layer)) < 2e-3


@pytest.mark.slow
def test_a_single_file_equals_diffusers_and_is_the_same_model_as_the_folder(single, tiny_model):
    assert max(errors_against(reference_pipeline(single, config=tiny_model), single, tokenizer=tiny_model)) < 2e-3
    assert identity(single, tokenizer=tiny_model) == identity(tiny_model)
    assert opened(single, tokenizer=tiny_model).random_weights and opened(tiny_model).random_weights


def test_a_generated_single_file_has_the_keys_of_a_real_one(tensors, shared_data):
    real = json.loads((shared_data / "single_file_keys.json").read_bytes())
    assert tensors.keys() <= real.keys()


@pytest.mark.slow
def test_the_refiner_equals_diffusers_as_a_folder_and_as_a_file(tmp_path):
    folder = generate_checkpoint(tmp_path / "folder", refiner=True)
    single = generate_checkpoint(tmp_path / "single", refiner=True, layout="single")
    pipeline = reference_pipeline(folder)
    assert max(errors_against(pipeline, folder, prompts_2=["a dog"] * len(PROMPTS))) < 2e-3
    assert max(errors_against(pipeline, single, tokenizer=folder)) < 2e-3
    expected = identity(folder)
    (folder / "text_encoder_2").rename(folder / "text_encoder")
    (folder / "tokenizer_2").rename(folder / "tokenizer")
    (folder / "model_index.json").write_text('{"requires_aesthetics_score": true}')
    assert identity(folder) == expected


@pytest.mark.slow
@pytest.mark.parametrize("saving", [{}, {"variant": "fp16"}, {"variant": "fp16", "max_shard_size": "300KB"}])
def test_a_folder_that_diffusers_saved_in_fp32_is_the_same_model(tiny_model, tmp_path, saving):
    reference_pipeline(tiny_model).save_pretrained(tmp_path, **saving)
    saved, original = opened(tmp_path), opened(tiny_model)
    assert saved.identity_parts == original.identity_parts
    assert {variant_of(file.path.name) for file in saved.towers[1].table.files.values()} == {saving.get("variant")}
    assert np.array_equal(ClipWindower(saved.tokenizers)(PROMPTS).ids, ClipWindower(original.tokenizers)(PROMPTS).ids)
    if "max_shard_size" in saving:
        sorted((tmp_path / "text_encoder_2").glob("*.safetensors"))[1].unlink()
        with pytest.raises(CheckpointError, match=r"text_encoder_2 has only \d+ of its \d+ weight files"):
            opened(tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
def test_bin_files_without_the_text_model_prefix_are_the_same_model(folder, tiny_model, zipped):
    for name in ENCODERS:
        weights = {k.removeprefix("text_model."): v for k, v in load_file(folder / name / "model.safetensors").items()}
        torch.save(weights, folder / name / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
        (folder / name / "model.safetensors").unlink()
    assert identity(folder) == identity(tiny_model)


def test_a_variant_that_git_lfs_left_as_a_pointer_is_passed_over(folder, tiny_model):
    (folder / "text_encoder" / "model.fp16.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert identity(folder) == identity(tiny_model)


def test_a_lightning_ckpt_loads_and_none_of_its_code_runs(tensors, tiny_model, tmp_path, monkeypatch):
    lightning = types.ModuleType("pytorch_lightning")
    for name, base in (("ModelCheckpoint", object), ("AttributeDict", dict)):
        setattr(lightning, name, type(name, (base,), {"__module__": lightning.__name__}))

    class Copies:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "ran"))

    junk = {
        "callbacks": {lightning.ModelCheckpoint: {"best": np.float64(0.1)}, "saver": lightning.ModelCheckpoint()},
        "hyper_parameters": lightning.AttributeDict(rate=1e-4, arguments=argparse.Namespace(steps=3)),
        "optimizer_states": [collections.defaultdict(dict, step=np.arange(3))],
        "hook": Copies(),
    }
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, lightning.__name__, lightning)
        torch.save({"state_dict": tensors, **junk}, tmp_path / "model.ckpt")
    checkpoint = opened(tmp_path / "model.ckpt", tokenizer=tiny_model)
    assert checkpoint.identity_parts == identity(tiny_model)
    assert pickle.loads(pickle.dumps(checkpoint)).towers[1].read("projection.weight").shape == (128, 128)
    assert not (tmp_path / "ran").exists()


def test_a_merges_oddities_change_nothing(tensors, save, tiny_model):
    tensors[CLIP_L + "embeddings.position_ids"] = torch.arange(77.0)[None] * 0.9999
    tensors[CLIP_L + "encoder.layers.2.mlp.fc1.weight"].fill_(torch.nan)
    del tensors[CLIP_L + "final_layer_norm.bias"]
    tensors[CLIP_G + "logit_scale"] = torch.tensor(4.6)
    tensors[CLIP_G + "text_projection.weight"] = tensors.pop(CLIP_G + "text_projection").T.contiguous()
    tensors["model.diffusion_model.out.0.bias"] = torch.zeros(4)
    assert identity(save(tensors), tokenizer=tiny_model) == identity(tiny_model)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_bf16_and_fp8_tensors_equal_diffusers_on_the_same_values(tensors, save, tiny_model, dtype):
    pipeline = reference_pipeline(tiny_model)
    for name in ENCODERS:
        getattr(pipeline, name).to(dtype).float()
    path = save({key: tensor.to(dtype) for key, tensor in tensors.items()})
    assert max(errors_against(pipeline, path, tokenizer=tiny_model)) < 2e-3


def test_a_pruned_clip_l_still_counts_its_last_layer(tensors, save, tiny_model, monkeypatch):
    monkeypatch.setattr("hachimi_ray.checkpoint.scan._CLIP_LAYERS", {64: 3})
    pruned = {key: tensor for key, tensor in tensors.items() if not key.startswith(CLIP_L + "encoder.layers.2.")}
    assert identity(save(pruned), tokenizer=tiny_model) == identity(tiny_model)


def test_the_fingerprint_of_given_weights_never_changes(tensors, save, tiny_model):
    counted = {key: ((torch.arange(t.numel()) + len(key)) % 251 / 256).view(t.shape) for key, t in tensors.items()}
    assert identity(save(counted), tokenizer=tiny_model)["weights"] == "de55a93fe3578b6c65a8b6e79fa07a95"


def test_the_fingerprint_is_cached_until_a_weight_changes_even_with_the_old_mtime(folder, monkeypatch):
    before = identity(folder)
    with monkeypatch.context() as patch:
        patch.setattr("hachimi_ray.checkpoint.fingerprints.tensor_digest", None)
        assert identity(folder) == before
    checkpoint = opened(folder)
    path = folder / "text_encoder_2" / "model.safetensors"
    status, content = path.stat(), bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert identity(folder) != before
    with pytest.raises(CheckpointError, match="changed after it was opened"):
        checkpoint.towers[1].read("projection.weight")


def test_the_identity_follows_the_seed_the_layer_and_the_activation(folder, tmp_path):
    found = [identity(folder), identity(folder, layer=-3), identity(generate_checkpoint(tmp_path / "other", seed=1))]
    config = folder / "text_encoder" / "config.json"
    config.write_text(config.read_text().replace("quick_gelu", "gelu"))
    assert len({parts["weights"] for parts in [*found, identity(folder)]}) == 4


def test_a_cache_that_cannot_be_written_costs_only_time(folder, tiny_model, monkeypatch):
    expected = identity(tiny_model)
    monkeypatch.setenv("HACHIMIMT_CACHE", str(folder / "model_index.json" / "cache"))
    assert identity(folder) == expected


def test_weights_without_the_mark_are_not_called_random(folder):
    for name in ENCODERS:
        path = folder / name / "model.safetensors"
        save_file({key: tensor.clone() for key, tensor in load_file(path).items()}, path)
    assert not opened(folder).random_weights
