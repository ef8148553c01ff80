import json
import os
import re
import shutil
from dataclasses import asdict

import pytest
import torch

from hachimi_ray.checkpoint.formats.files import TensorFile
from hachimi_ray.errors import CheckpointError
from tests.checkpoint.checks import CLIP_G, CLIP_L, default_tokenizers, opened, save_tokenizers

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 6938078334\n"


def refused(model, message, **options):
    with pytest.raises(CheckpointError, match=re.escape(message)):
        opened(model, **options)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("cond_stage_model.transformer.text_model.final_layer_norm.bias", "Stable Diffusion 1.5"),
        ("cond_stage_model.model.ln_final.bias", "Stable Diffusion 2"),
        ("model.diffusion_model.double_blocks.0.img_attn.qkv.bias", "FLUX.1"),
        ("model.diffusion_model.joint_blocks.0.x_block.attn.qkv.bias", "Stable Diffusion 3"),
        ("model.diffusion_model.input_blocks.0.0.bias", "a UNet without"),
        ("lora_unet_mid_block.lora_up.weight", "Pass it as --lora"),
        ("clip_g", "Pass it as --embedding"),
        ("text_model.encoder.layers.0.mlp.fc1.bias", "one text encoder alone"),
        ("decoder.conv_in.bias", "a VAE"),
        ("wte.weight", "not an SDXL checkpoint"),
    ],
)
def test_another_kind_of_file_is_named(save, key, message):
    refused(save({key: torch.zeros(2)}), message)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (POINTER, "Git LFS pointer"),
        (b"<!DOCTYPE html><html>Sign in", "a web page"),
        (b"a red fox\na blue boat\n", "holds no model weights"),
        (b"\x04" + bytes(7) + b"{no}", "damaged header"),
    ],
)
def test_what_stands_in_a_files_place_is_named(tmp_path, content, message):
    (tmp_path / "model.safetensors").write_bytes(content)
    refused(tmp_path / "model.safetensors", message)


@pytest.mark.parametrize("kept", [100, 100_000, -30])
def test_a_cut_off_download_is_named(tensors, save, tmp_path, kept):
    torch.save(tensors, tmp_path / "model.ckpt")
    for path in (save(tensors), tmp_path / "model.ckpt"):
        path.write_bytes(path.read_bytes()[:kept])
        refused(path, "is cut off")


def test_a_pickle_that_calls_the_system_is_refused_unrun(tensors, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": tensors, "hook": MakesFolder()}, tmp_path / "model.ckpt")
    refused(tmp_path / "model.ckpt", "never run")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "key",
    [
        CLIP_L + "encoder.layers.1.self_attn.k_proj.bias",
        CLIP_L + "embeddings.position_embedding.weight",
        CLIP_G + "transformer.resblocks.3.attn.in_proj_weight",
        CLIP_G + "token_embedding.weight",
        CLIP_G + "text_projection",
    ],
)
def test_a_missing_misshapen_or_nan_tensor_is_named_by_the_files_own_key(tensors, save, tiny_model, key):
    tensors[key].view(-1)[5] = torch.nan
    with pytest.raises(CheckpointError, match=re.escape(key) + ".* NaN"):
        opened(save(tensors), tokenizer=tiny_model)
    refused(save({**tensors, key: torch.zeros(3)}), f"{key} has shape [3]")
    del tensors[key]
    refused(save(tensors), f"lacks the tensor {key},")


def test_weights_with_unknown_scales_are_refused_and_not_misread(tensors, save):
    refused(save({**tensors, CLIP_L + "encoder.layers.0.mlp.fc1.scale": torch.ones(1)}), "form that is not supported")


@pytest.mark.parametrize(
    ("path", "content", "message"),
    [
        ("model_index.json", b'{"_class_name": "Flux2Pipeline"}', "FLUX.2"),
        ("model_index.json", b'{"_class_name": "StableDiffusionPipeline"}', "Stable Diffusion 1.5"),
        ("text_encoder/model.safetensors", POINTER, "text_encoder/model.safetensors is a Git LFS pointer"),
        ("text_encoder/model.safetensors", None, "text_encoder holds no weights"),
        ("text_encoder", None, "text_encoder/config.json is missing"),
        ("text_encoder_2/config.json", b'{"model_type": "t5"}', "is a t5 model"),
        ("text_encoder_2/config.json", b'{"hidden_size": "wide"}', "hidden_size cannot be 'wide'"),
        ("text_encoder_2/config.json", b'{"hidden_', "not valid JSON"),
        ("tokenizer_2", None, "--tokenizer"),
        ("tokenizer/merges.txt", POINTER, "Git LFS pointer"),
        ("tokenizer/merges.txt", b"#version: 0.2\nnever seen\n", "merges do not fit"),
    ],
)
def test_a_folders_fault_is_named(folder, path, content, message, monkeypatch):
    default_tokenizers(monkeypatch, folder / "absent")
    if content is not None:
        (folder / path).write_bytes(content)
    elif (folder / path).is_dir():
        shutil.rmtree(folder / path)
    else:
        (folder / path).unlink()
    refused(folder, message)


def test_a_wrong_path_is_named_without_asking_the_hub(single):
    refused("models/absent.safetensors", "--model models/absent.safetensors does not exist")
    refused("./absent", "does not exist")
    refused("https://127.0.0.1/model.safetensors", "does not accept a web address")
    refused(single.parent, f"name the file, such as {single}")


def test_a_layer_out_of_range_names_the_lowest(tiny_model):
    refused(tiny_model, "the lowest is -3", layer=-4)


def test_a_tokenizer_with_more_tokens_than_the_model_is_refused(tiny_model, shared_data):
    refused(tiny_model, "has 49,408 tokens", tokenizer=shared_data / "sdxl-config")


def test_a_quantized_folder_refuses_options_that_it_has_fixed_and_later_formats(tiny_model, tmp_path):
    original = opened(tiny_model, layer=-3)
    save_tokenizers(original, tmp_path)
    index = {
        "towers": [asdict(tower.config) for tower in original.towers],
        "layer": -3,
        "identity_parts": original.identity_parts,
        "random_weights": True,
    }
    (tmp_path / "hachimi.json").write_text(json.dumps({**index, "format_version": 1}))
    quantized = opened(tmp_path)
    assert (quantized.quantized, quantized.towers[0].depth, quantized.tokenizers) == (tmp_path, 1, original.tokenizers)
    refused(tmp_path, "--lora can no longer", lora="style.safetensors")
    refused(tmp_path, "--layer can no longer", layer=-4)
    refused(tmp_path, "--layer can no longer", layer=-2)
    (tmp_path / "hachimi.json").write_text(json.dumps({**index, "format_version": 99}))
    refused(tmp_path, "Upgrade hachimi-ray")


def test_a_second_tokenizer_that_pads_like_the_first_is_refused(single, folder, caplog):
    opened(single, tokenizer=folder)
    assert not caplog.text
    shutil.rmtree(folder / "tokenizer_2")
    shutil.copytree(folder / "tokenizer", folder / "tokenizer_2")
    refused(single, "pads with '<|endoftext|>'", tokenizer=folder)
    opened(folder)  # a model's own tokenizer is what diffusers would use


def test_extra_token_rows_need_a_tokenizer_that_the_user_chose(tensors, save, tiny_model, caplog, monkeypatch):
    default_tokenizers(monkeypatch, tiny_model)
    key = CLIP_G + "token_embedding.weight"
    file = save({**tensors, key: torch.cat([tensors[key], tensors[key][:2]])})
    with pytest.raises(CheckpointError, match="no prompt can use the last 2") as refusal:
        opened(file)
    checkpoint = opened(file, tokenizer=str(refusal.value).rpartition("--tokenizer ")[2])
    assert checkpoint.towers[1].extended_config.vocab == checkpoint.tokenizers[1].size + 2
    (message,) = caplog.messages
    assert "The bigG encoder" in message and "no prompt can use the last 2." in message


def test_long_clip_is_named(tensors, save):
    long = torch.zeros(248, 64)
    refused(save({**tensors, CLIP_L + "embeddings.position_embedding.weight": long}), "Long-CLIP encoder in the place")
    refused(save({"positional_embedding_res": long, "transformer.resblocks.0.ln_1.bias": long[0].clone()}), "Long-CLIP")


def test_bytes_after_the_last_tensor_are_ignored_only_if_they_are_as_few_as_a_signature(
    single, tiny_model, tmp_path, caplog
):
    path, content = tmp_path / "model.safetensors", single.read_bytes()
    path.write_bytes(content + b"a signature")
    assert opened(path, tokenizer=tiny_model).identity_parts == opened(tiny_model).identity_parts
    assert "has 11 bytes after its last tensor" in caplog.text
    most = len(content) * 3 // 10 * 2
    for pieces in ([100_000, None], [most, most, None], [most, most], [None, None]):
        path.write_bytes(b"".join(content[:length] for length in pieces))
        refused(path, "as if a download had restarted")


@pytest.mark.parametrize("change", [{"data_offsets": [0, 4]}, {"shape": [3]}, {"shape": [-1]}, {"dtype": "F4"}])
def test_a_header_that_misdescribes_a_tensor_is_refused(tmp_path, change):
    table = {name: {"dtype": "F32", "shape": [1], "data_offsets": [n, n + 4]} for name, n in (("a", 0), ("b", 4))}
    text = json.dumps(table | {"b": table["b"] | change}).encode()
    (tmp_path / "file").write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))
    with pytest.raises(CheckpointError, match=r"damaged|holds F4"):
        TensorFile(tmp_path / "file").read("b")
