"""Checkpoints as people have them: loose files, other key names, scaled fp8, and whole checkpoints."""

import json
import re
import shutil

import pytest
import torch

from hachimi_ray.checkpoint.matching import recognized_family
from hachimi_ray.checkpoint.scan import scan
from hachimi_ray.errors import HachimiError
from hachimi_ray.families.registry import FAMILIES as TABLE
from hachimi_ray.location import Location
from hachimi_ray.options import FAMILY_NAMES
from tests.families.models import FAMILIES, PROMPTS, assert_close, load, opened, real_rows, reference, saved, tensors_of

pytestmark = pytest.mark.slow

WAN_NAMES = {
    r"^shared": "token_embedding",
    r"^encoder\.final_layer_norm": "norm",
    r"^encoder\.block": "blocks",
    r"layer\.0\.layer_norm": "norm1",
    r"layer\.1\.layer_norm": "norm2",
    r"layer\.0\.SelfAttention\.relative_attention_bias": "pos_embedding.embedding",
    r"layer\.0\.SelfAttention": "attn",
    r"layer\.1\.DenseReluDense\.wi_0": "ffn.gate.0",
    r"layer\.1\.DenseReluDense\.wi_1": "ffn.fc1",
    r"layer\.1\.DenseReluDense\.wo": "ffn.fc2",
}


def assert_same_encoder(model, other, **options):
    assert opened(other, tokenizer=model, **options).identity_parts == opened(model).identity_parts
    got, wanted = load(other, tokenizer=model, **options).encode(PROMPTS[:3]), load(model).encode(PROMPTS[:3])
    assert all(map(torch.equal, real_rows(got), real_rows(wanted)))


@pytest.fixture
def loose(family_model, tmp_path):
    """A folder like ComfyUI's text_encoders/, which holds the files of several families."""
    for family, name, file in [
        ("flux1", "text_encoder", "clip_l"),
        ("flux1", "text_encoder_2", "t5xxl_fp16"),
        ("wan", "text_encoder", "umt5_xxl_fp16"),
    ]:
        saved(tensors_of(family_model(family) / name), tmp_path / "loose" / f"{file}.safetensors")
    return tmp_path / "loose"


def test_the_flag_offers_every_family():
    assert set(FAMILY_NAMES) == TABLE.keys() - {"sdxl-refiner"}


@pytest.mark.parametrize("family", FAMILIES[:6])  # those whose real configs the shared data has
def test_the_real_models_index_and_configs_are_understood(family_configs, family):
    from hachimi_ray.checkpoint.configs import LanguageConfig, read_language_config
    from hachimi_ray.checkpoint.fetch.locate import Fetched
    from testbed.random_models import LANGUAGE_SIZES

    folder = family_configs / family
    assert recognized_family(scan(Fetched(folder, family))).name == family
    if family != "sd15":
        values, kind = json.loads(max(folder.glob("text_encoder*/config.json")).read_text()), TABLE[family].encoders[-1]
        assert read_language_config(values, "") == LanguageConfig(kind, *LANGUAGE_SIZES["full"][kind])


@pytest.mark.parametrize("family", ["wan", "z-image", "qwen-image", "krea2", "anima"])
def test_one_loose_file_is_recognised_and_is_the_same_encoder(family_model, tmp_path, family):
    model = family_model(family)
    file = saved(tensors_of(model / "text_encoder"), tmp_path / "any name.safetensors")
    options = {} if TABLE[family].owns_encoder else {"family": family}
    assert_same_encoder(model, file, **options)
    theirs = reference(file, tokenizer=model, **options)
    assert_close(theirs.encode(PROMPTS[:3]), reference(model).encode(PROMPTS[:3]))


def test_comfyuis_qwen3_vl_is_told_from_qwen3_by_its_vision_model(family_model, tmp_path):
    model = family_model("krea2")
    tensors = {key.replace("language_model.", ""): each for key, each in tensors_of(model / "text_encoder").items()}
    file = saved(tensors | {"visual.merger.norm.weight": torch.ones(1)}, tmp_path / "qwen3vl_4b.safetensors")
    assert opened(file, family="krea2", tokenizer=model).identity == opened(model).identity
    with pytest.raises(HachimiError, match=r"encoder of Z-Image: Qwen3\. It holds Qwen3-VL"):
        opened(family_model("z-image"), encoder_file=[file])


def test_wans_own_file_is_the_same_encoder(family_model, tmp_path):
    model, tensors = family_model("wan"), {}
    for key, value in tensors_of(model / "text_encoder").items():
        for pattern, name in WAN_NAMES.items():
            key = re.sub(pattern, name, key)
        tensors[key] = value
    assert_same_encoder(model, saved(tensors, tmp_path / "original" / "models_t5_umt5-xxl-enc-bf16.pth"))
    shutil.copytree(model / "tokenizer", tmp_path / "original" / "google" / "umt5-xxl")
    assert opened(tmp_path / "original").tokenizer_fingerprint == opened(model).tokenizer_fingerprint


def test_a_folder_of_loose_files_needs_a_family(family_model, loose):
    with pytest.raises(
        HachimiError, match=r"holds CLIP-L and T5 and umT5.*--family: sd15 or flux1 or wan or chroma\.$"
    ):
        opened(loose)
    for family in ("flux1", "wan"):
        assert_same_encoder(family_model(family), loose, family=family)
    theirs = reference(loose, family="flux1", tokenizer=family_model("flux1"))
    assert_close(theirs.encode(PROMPTS[:2]), reference(family_model("flux1")).encode(PROMPTS[:2]))
    with pytest.raises(HachimiError, match=r"has no bigG encoder.*--encoder-file"):
        opened(loose, family="sd3")


@pytest.mark.parametrize("scale_name", ["scale_weight", "weight_scale"])
def test_scaled_fp8_is_multiplied_out_and_one_of_two_candidates_must_be_named(family_model, loose, scale_name):
    model, scaled, exact = family_model("flux1"), {"scaled_fp8": torch.zeros(0)}, {}
    for key, value in tensors_of(model / "text_encoder_2").items():
        scaled[key] = exact[key] = value
        if "DenseRelu" in key:
            scale = value.float().abs().max() / 448
            scaled |= {key: (value / scale).to(torch.float8_e4m3fn), key.removesuffix("weight") + scale_name: scale}
            exact[key] = scaled[key].float() * scale
    files = [saved(scaled, loose / "t5_scaled.safetensors"), saved(exact, loose.parent / "exact.safetensors")]
    with pytest.raises(HachimiError, match=r"2 T5 encoders: .*t5_scaled.*t5xxl_fp16.*--encoder-file"):
        opened(loose, family="flux1")
    got = load(loose, family="flux1", tokenizer=model, encoder_file=files[:1])
    wanted = load(model, encoder_file=files[1:])
    assert got.identity == wanted.identity != load(model).identity
    assert torch.equal(got.encode("a fox").text_embeds, wanted.encode("a fox").text_embeds)


@pytest.mark.parametrize("family", ["sd15", "sd3", "flux1"])
def test_a_whole_checkpoint_is_recognised_and_is_the_same_encoder(family_model, tmp_path, family):
    blocks = {"sd15": "input_blocks", "sd3": "joint_blocks", "flux1": "double_blocks"}[family]
    model, tensors = family_model(family), {f"model.diffusion_model.{blocks}.0.x": torch.zeros(1)}
    tensors |= {"model.diffusion_model.guidance_in.x": torch.zeros(1)} if family == "flux1" else {}  # or it is schnell
    tensors |= {"cond_stage_model.model.logit_scale": torch.zeros(1)} if family == "sd15" else {}  # merged in from SD 2
    for kind, folder in zip(TABLE[family].encoders, sorted(model.glob("text_encoder*")), strict=True):
        name = "cond_stage_model" if family == "sd15" else f"text_encoders.{kind.replace('t5', 't5xxl')}"
        tensors |= tensors_of(folder, f"{name}.transformer.")
    assert_same_encoder(model, saved(tensors, tmp_path / "whole.safetensors"))


def test_a_shard_stands_for_the_whole_model_and_never_for_a_shorter_one(family_model, tmp_path):
    model = family_model("z-image")
    tensors = tensors_of(model / "text_encoder")
    late = {key: tensors.pop(key) for key in list(tensors) if key.startswith(("model.layers.2.", "model.norm"))}
    first = saved(tensors, tmp_path / "split" / "qwen-00001-of-00002.safetensors")
    with pytest.raises(HachimiError, match=r"qwen-00002-of-00002\.safetensors is not beside it"):
        opened(first, tokenizer=model, family="z-image")
    with pytest.raises(HachimiError, match=r"model\.norm\.weight"):
        opened(saved(tensors, tmp_path / "renamed.safetensors"), tokenizer=model, family="z-image")
    second = saved(late, first.with_name("qwen-00002-of-00002.safetensors"))
    for given in (first, second, first.parent):
        assert opened(given, tokenizer=model, family="z-image").identity_parts == opened(model).identity_parts


def test_an_encoders_own_folder_is_read_with_its_config(family_model, tmp_path):
    model = shutil.copytree(family_model("z-image"), tmp_path / "model")
    config = model / "text_encoder" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": 5e6}))
    assert opened(model).identity_parts != opened(family_model("z-image")).identity_parts
    assert_same_encoder(model, config.parent, family="z-image")
    assert_same_encoder(model, min(config.parent.glob("*.safetensors")), family="z-image")


def test_loose_files_give_sd3_zeros_for_t5_only_if_the_user_chose_that(family_model, s3, tmp_path):
    model, files = family_model("sd3"), []
    for name, folder in zip(("clip_l", "clip_g", "t5xxl"), sorted(model.glob("text_encoder*")), strict=True):
        files.append(saved(tensors_of(folder), tmp_path / "loose" / f"{name}.safetensors"))
        (Location(s3) / "loose" / files[-1].name).write(files[-1].read_bytes())
    remote, options = str(Location(s3) / "loose"), {"family": "sd3", "tokenizer": model}
    with pytest.raises(HachimiError, match=r"has no T5 encoder.*--encoder-file\. Of a remote folder"):
        opened(remote, **options)
    whole = opened(remote, encoder_file=(f"{remote}/t5xxl.safetensors",), **options)
    assert whole.identity_parts == opened(model).identity_parts
    assert opened(remote, encoder_file=tuple(map(str, files[:2])), **options).language is None


def test_only_the_layers_in_use_are_part_of_the_identity(family_model, tmp_path):
    model, identities = family_model("z-image"), []
    for layer in (2, 1):
        tensors = tensors_of(model / "text_encoder")
        tensors[f"model.layers.{layer}.mlp.up_proj.weight"][0, 0] += 1
        file = saved(tensors, tmp_path / f"{layer}.safetensors")
        identities.append(opened(file, tokenizer=model, family="z-image").identity_parts)
    assert identities[0] == opened(model).identity_parts != identities[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"encoder.block.1.layer.1.DenseReluDense.wo.weight": None}, r"wo\.weight"),
        (
            {"encoder.block.1.layer.1.DenseReluDense.wo.scale": torch.ones(32)},
            "quantized in a form that is not supported",
        ),
        ({"encoder.block.1.layer.1.DenseReluDense.wo.weight": torch.ones(32, 96, dtype=torch.int8)}, "int8 values"),
        ({"encoder.block.1.layer.1.DenseReluDense.wo.weight_scale": torch.ones(32)}, "not one scale"),
        ({"encoder.final_layer_norm.weight": torch.full([32], torch.nan)}, "NaN"),
        ({"encoder.final_layer_norm.weight": torch.full([32], 1e5)}, "too large for fp16"),
    ],
)
def test_a_file_that_would_give_wrong_embeddings_is_refused(family_model, tmp_path, change, message):
    tensors = {
        key: value
        for key, value in (tensors_of(family_model("wan") / "text_encoder") | change).items()
        if value is not None
    }
    with pytest.raises(HachimiError, match=message):
        load(saved(tensors, tmp_path / "umt5.safetensors"), tokenizer=family_model("wan"), precision="bf16").encode("a")


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("z-image", {"embedding": ["ink.pt"]}, "--embedding does not apply"),
        ("sd15", {"max_length": 77}, "--max-length does not apply"),
        ("flux1", {"layer": -1}, "--layer does not apply"),
        ("wan", {"max_windows": 2}, "--max-windows does not apply"),
        ("wan", {"backend": "ctranslate2"}, "--backend does not apply"),
        ("wan", {"dialect": "comfyui"}, "comfyui dialect does not apply"),
        ("wan", {"family": "flux1"}, "is a wan model, not flux1"),
        ("qwen-image", {"max_length": 1025}, "at most 1024"),
        ("sdxl", {"max_length": 77}, "--max-length does not apply"),
        ("sdxl", {"family": "sd15"}, "is a sdxl model, not sd15"),
    ],
)
def test_an_option_that_does_not_apply_is_refused_by_name(family_model, tiny_model, family, options, message):
    with pytest.raises(HachimiError, match=message):
        load(tiny_model if family == "sdxl" else family_model(family), **options)


def test_the_tokenizer_of_another_model_is_refused(family_model):
    with pytest.raises(HachimiError, match=r"not the tokenizer of umT5|belongs to this model"):
        opened(family_model("wan"), tokenizer=family_model("z-image"))


def test_a_model_that_does_not_fit_in_memory_is_refused_before_it_loads(family_model, monkeypatch):
    monkeypatch.setattr("hachimi_ray.encoder.sizing.available_memory", lambda: 1000)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(HachimiError, match=r"need .* of memory.*--quantize int8"):
        load(family_model("wan"))


@pytest.mark.download
def test_the_default_t5_tokenizer_gives_the_ids_of_fluxs_own(family_model, loose):
    from hachimi_ray.checkpoint.fetch.locate import Fetched
    from hachimi_ray.checkpoint.tokenizers import read_language_tokenizer, tokenizer_folders

    flux = opened(family_model("flux1", real_tokenizers=True))
    try:
        (folder,) = tokenizer_folders(flux.family, [flux.language], Fetched(loose, "loose"), None, ())
    except HachimiError as error:
        pytest.skip(str(error))
    assert read_language_tokenizer(folder, flux.language.config).fingerprint == flux.language.tokenizer.fingerprint


def test_a_bigg_tokenizer_that_pads_like_clip_ls_is_refused_in_sd3_too(family_model, tmp_path):
    for name, source in (("tokenizer", "tokenizer"), ("tokenizer_2", "tokenizer"), ("tokenizer_3", "tokenizer_3")):
        shutil.copytree(family_model("sd3") / source, tmp_path / name)
    with pytest.raises(HachimiError, match=r"pads with '<\|endoftext"):
        opened(family_model("sd3"), tokenizer=tmp_path)
