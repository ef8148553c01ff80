"""`hachimi cache` for kohya's configs, against transformers."""

import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from hachimi_ray import Store
from hachimi_ray.checkpoint.generate import generate_checkpoint
from tests.cache.conftest import captioned, contents, toml
from tests.exports.expected import assert_close, long_caption, states
from tests.families.models import saved, tensors_of

CAPTIONS = {"train/10_fox/a.png": "a red fox", "train/10_fox/b.jpg": "a quiet lake"}


def training_config(model, name="config.toml", **settings):
    usual = {"train_data_dir": "train", "caption_extension": ".txt", "network_module": "networks.lora"}
    usual |= {"network_train_unet_only": True, "cache_text_encoder_outputs_to_disk": True}
    Path(name).write_text(toml(pretrained_model_name_or_path=model, **usual | settings))


def dataset_config(**settings):
    subset = toml(image_dir="train/10_fox", caption_extension=".txt", **settings)
    Path("dataset.toml").write_text(f"[[datasets]]\n[[datasets.subsets]]\n{subset}")


def assert_sdxl_cache(model, image, caption, windows=1):
    first, second, pooled = states(model, caption, windows)
    with np.load(Path(image).with_name(f"{Path(image).stem}_te_outputs.npz")) as cache:
        for name, each in (("hidden_state1", first), ("hidden_state2", second)):
            assert_close(cache[name], np.concatenate([each[0, :1], *each[:, 1:-1], each[-1, -1:]]))
        assert_close(cache["pool2"], pooled)


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return generate_checkpoint(tmp_path_factory.mktemp("other") / "model", seed=1)


@pytest.fixture
def loose(family_model):
    """Gives the settings for a family's model as kohya takes it: a transformer, and a file for each encoder."""

    def files(family, *keys):
        names = {"flux1": ["clip_l", "t5xxl"], "sd3": ["clip_l", "clip_g", "t5xxl"]}[family]
        folders, model = sorted(family_model(family).glob("text_encoder*")), Path("model.safetensors")
        settings = {
            name: saved(tensors_of(folder), Path(f"{name}.safetensors"))
            for name, folder in zip(names, folders, strict=True)
        }
        return settings | {"model": saved({key: torch.zeros(1) for key in keys}, model)}

    return files


def test_a_training_config_needs_no_option_and_a_second_run_is_the_update(cache, tiny_model):
    long = long_caption(tiny_model, 160)
    captioned(CAPTIONS | {"train/10_fox/long.png": long})
    Path("reg/1_person").mkdir(parents=True)
    Path("reg/1_person/c.png").touch()
    training_config(tiny_model, reg_data_dir="reg", max_token_length=225)
    first = cache("config.toml")
    assert (first.summary["out"], first.counts[1:]) == (str(Path("config.hachimi").absolute()), (4, 0))
    assert "Train with" not in first.messages
    for image, caption in (CAPTIONS | {"train/10_fox/long.png": long, "reg/1_person/c.png": "person"}).items():
        assert_sdxl_cache(tiny_model, image, caption, windows=3)

    assert cache("config.toml").counts == (0, 0, 0)
    captioned({"train/10_fox/a.png": "a blue fox"})
    Path("train/10_fox/b.jpg").unlink()
    assert cache("config.toml").counts == (1, 1, 1)
    assert_sdxl_cache(tiny_model, "train/10_fox/a.png", "a blue fox", windows=3)
    assert not Path("train/10_fox/b_te_outputs.npz").exists()


def test_a_changed_checkpoint_or_setting_is_followed(cache, tiny_model, other_model):
    captioned(CAPTIONS)
    steps = [(tiny_model, 150, None), (other_model, 150, "ohwx"), (other_model, None, None), (tiny_model, None, None)]
    for model, tokens, prefix in steps:
        training_config(model, max_token_length=tokens, caption_prefix=prefix)
        outcome = cache("config.toml")
        caption = f"{prefix} a red fox" if prefix else "a red fox"
        assert_sdxl_cache(model, "train/10_fox/a.png", caption, (tokens or 75) // 75)
        assert ("caption_prefix" in outcome.messages) == bool(prefix)
    assert outcome.counts == (0, 2, 0)  # the first checkpoint's embeddings are still in the store


def test_the_caches_of_the_configs_images_are_replaced_and_no_other_file(cache, run, tiny_model, other_model):
    captioned(CAPTIONS | {"train/10_fox/unused/c.png": "old trees"})
    training_config(other_model, "other.toml")
    cache("other.toml")
    for stem in ("b_te_outputs", "deleted_te_outputs", "a_flux_te", "a_0512x0512_sdxl", "unused/c_te_outputs"):
        np.savez(f"train/10_fox/{stem}.npz", hidden_state1=np.ones((227, 64)))
    before = contents("train")
    training_config(tiny_model)
    cache("config.toml")
    after = contents("train")
    assert after.keys() == before.keys()
    assert {file.name for file in before if after[file] != before[file]} == {"a_te_outputs.npz", "b_te_outputs.npz"}
    for image, caption in CAPTIONS.items():
        assert_sdxl_cache(tiny_model, image, caption)


def test_a_dataset_config_takes_its_model_from_the_options_or_the_last_run(cache, refusal, tiny_model):
    captioned(CAPTIONS)
    dataset_config()
    assert "Pass --model" in refusal("dataset.toml")
    outcome = cache(f"dataset.toml --model {tiny_model} --max-windows 2")
    assert "--cache_text_encoder_outputs_to_disk --network_train_unet_only --max_token_length 150" in outcome.messages
    captioned({"train/10_fox/a.png": "a blue fox"})
    assert cache("dataset.toml").counts == (1, 1, 0)
    assert_sdxl_cache(tiny_model, "train/10_fox/a.png", "a blue fox", windows=2)

    keep, change = re.findall("`(.*?)`", refusal(f"dataset.toml --model {tiny_model}"))
    assert cache(f"dataset.toml --model {tiny_model} {keep}").counts == (0, 0, 0)
    cache(f"dataset.toml --model {tiny_model} {change}")
    assert_sdxl_cache(tiny_model, "train/10_fox/a.png", "a blue fox")


def test_a_project_that_was_moved_keeps_its_embeddings(cache, tiny_model, tmp_path, monkeypatch):
    Path("old").mkdir()
    monkeypatch.chdir("old")
    captioned(CAPTIONS)
    training_config(tiny_model)
    cache("config.toml")
    monkeypatch.chdir(shutil.copytree(".", tmp_path / "new"))
    before = contents(tmp_path / "old")
    captioned({"train/10_fox/a.png": "a blue fox"})
    assert cache("config.toml").counts == (1, 1, 0)
    assert_sdxl_cache(tiny_model, "train/10_fox/a.png", "a blue fox")
    assert contents(tmp_path / "old") == before


def test_a_store_that_extract_made_keeps_its_rows_and_its_encoder(cache, run, refusal, tiny_model, other_model):
    captioned(CAPTIONS)
    dataset_config()
    Path("prompts.txt").write_text("old trees")
    run(f"hachimi extract prompts.txt --model {tiny_model} --out prompts")
    assert "other inputs" in refusal(f"dataset.toml --model {tiny_model} --out prompts")
    run(f"hachimi extract dataset.toml --model {tiny_model} --out mine")
    assert cache("dataset.toml --out mine").counts == (0, 2, 0)
    assert "another encoder" in refusal(f"dataset.toml --model {other_model} --out mine")
    cache(f"dataset.toml --model {other_model} --out mine --overwrite")
    assert_sdxl_cache(other_model, "train/10_fox/a.png", "a red fox")


def test_the_stores_other_exports_are_refreshed_but_not_given_another_encoder(cache, run, tiny_model, other_model):
    captioned(CAPTIONS)
    training_config(tiny_model)
    cache("config.toml")
    run("hachimi export config.hachimi --format files --out files")
    captioned({"train/10_fox/a.png": "a blue fox"})
    exports = cache("config.toml").summary["exports"]
    assert [(each["format"], each["written"]) for each in exports] == [("kohya", 1), ("files", 1)]
    before = contents("files")
    training_config(other_model)
    message = run("hachimi cache config.toml", status=1).err
    assert contents("files") == before
    run(re.search("`(hachimi export .*?)`", message)[1])
    cache("config.toml")
    assert_sdxl_cache(other_model, "train/10_fox/a.png", "a blue fox")


def test_an_export_follows_the_configs_length_or_stops(cache, run, tiny_model):
    captioned(CAPTIONS)
    training_config(tiny_model, max_token_length=150)
    run(f"hachimi extract config.toml --model {tiny_model} --out store")
    run("hachimi export store --format kohya")
    assert_sdxl_cache(tiny_model, "train/10_fox/a.png", "a red fox", windows=2)
    cache("config.toml")
    training_config(tiny_model, max_token_length=225)
    run(re.search("`(hachimi cache .*?)`", run("hachimi update config.hachimi", status=1).err)[1])
    assert_sdxl_cache(tiny_model, "train/10_fox/a.png", "a red fox", windows=3)


def test_the_loras_that_kohya_merges_are_in_the_cache(cache, tiny_model):
    captioned(CAPTIONS)
    down, up = torch.randn(2, 64, generator=torch.Generator().manual_seed(0)) / 8, torch.ones(256, 2)
    for file, layer in (("text", "lora_te1_text_model_encoder_layers_0_mlp_fc1"), ("unet", "lora_unet_mid_block")):
        save_file({f"{layer}.lora_down.weight": down, f"{layer}.lora_up.weight": up}, f"{file}.safetensors")
    training_config(tiny_model, base_weights=["unet.safetensors", "text.safetensors"], base_weights_multiplier=[1, 0.5])
    assert "base_weights" in cache("config.toml").messages
    file = shutil.copytree(tiny_model, Path("merged").absolute()) / "text_encoder" / "model.safetensors"
    weights = load_file(file)
    (key,) = (key for key in weights if key.endswith("layers.0.mlp.fc1.weight"))
    save_file(weights | {key: weights[key].float() + 0.5 * up @ down}, file, {"format": "pt"})
    assert_sdxl_cache(file.parent.parent, "train/10_fox/a.png", "a red fox")


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"network_train_unet_only": None}, "", "Set network_train_unet_only = true"),
        ({"network_module": None, "train_text_encoder": True}, "", "Turn off train_text_encoder"),
        ({"network_args": ["train_t5xxl=True"]}, "", "Remove train_t5xxl"),
        ({"weighted_captions": True}, "", "weighted_captions"),
        ({"token_warmup_step": 100}, "", "token_warmup_step"),
        ({"base_weights": ["gone.safetensors"]}, "", "base_weights gone.safetensors, which does not exist"),
        ({"base_weights": 3}, "", "base_weights takes text"),
        ({"max_token_length": 225}, "--max-windows 1", "--max-windows would give other embeddings"),
        ({}, "--max-windows 4", "at most 225 tokens"),
        ({}, "--layer -3", "--layer would give other embeddings"),
        ({}, "--dialect a1111", "--dialect would give other embeddings"),
    ],
)
def test_what_a_cache_cannot_honour_stops_the_command(refusal, tiny_model, settings, options, message):
    captioned(CAPTIONS)
    training_config(tiny_model, **settings)
    assert message in refusal(f"config.toml {options}")


def test_a_wrong_config_or_model_is_named(refusal, family_model):
    captioned(CAPTIONS)
    training_config("gone.safetensors")
    assert "pretrained_model_name_or_path gone.safetensors, which does not exist" in refusal("config.toml")
    assert "is a sd15 model" in refusal(f"config.toml --model {family_model('sd15')}")
    assert "is a folder" in refusal("train")
    assert "does not exist" in refusal("gone.toml")


@pytest.mark.parametrize(
    ("setting", "value"),
    [("shuffle_caption", True), ("caption_dropout_rate", 0.1), ("enable_wildcard", True)],
)
def test_a_config_that_varies_its_captions_gets_the_launchers_commands(run, refusal, tiny_model, setting, value):
    long = long_caption(tiny_model, 100)
    captioned({"train/10_fox/a.png": "fox, {red|blue}, lake, old trees", "train/10_fox/b.png": long})
    training_config(tiny_model, "my config.toml", max_token_length=150, **{setting: value})
    problem, extract, launch, _ = refusal("'my config.toml'").splitlines()
    assert setting in problem
    run(extract)
    store = Store("my config-variants.hachimi")
    assert (len(store), len(store[1]["text_embeds"])) == (2, 2 * 77)
    assert launch.strip() == (
        "accelerate launch -m hachimi_ray.integrations.kohya 'my config-variants.hachimi' sdxl_train_network.py "
        f"--config_file '{Path('my config.toml').absolute()}'"
    )


def test_the_launchers_commands_work_once_a_named_store_has_been_cached(cache, run, refusal, tiny_model):
    captioned({"train/10_fox/a.png": "fox, red, lake, old trees"})
    training_config(tiny_model)
    cache("config.toml --out store/")
    training_config(tiny_model, shuffle_caption=True)
    run(refusal("config.toml --out store/").splitlines()[1])
    store = Store("store-variants.hachimi")
    assert len({store.set_epoch(epoch) or store[0]["prompt"] for epoch in range(8)}) > 1


def test_advice_names_only_what_the_command_takes(cache, run, tiny_model):
    captioned({"train/10_fox/a.png": long_caption(tiny_model, 240)})
    dataset_config()
    assert cache(f"dataset.toml --model {tiny_model}").summary["length_flag"] == "--max-windows"
    for tokens, setting in ((150, "max_token_length"), (225, "")):
        training_config(tiny_model, max_token_length=tokens)
        assert cache("config.toml").summary.items() >= {"truncated": 1, "length_flag": setting}.items()
    Path("train/10_fox/a_te_outputs.npz").unlink()
    with mock.patch("hachimi_ray.exports.sync.shutil") as disk:
        disk.disk_usage.return_value.free = 0
        assert "GB free. Make room." in run("hachimi cache config.toml", status=2).err


def test_wildcards_that_no_caption_uses_are_no_obstacle(cache, tiny_model):
    captioned(CAPTIONS)
    training_config(tiny_model, enable_wildcard=True)
    assert cache("config.toml").summary["duplicate"] == 0
    assert_sdxl_cache(tiny_model, "train/10_fox/a.png", "a red fox")


@torch.no_grad()
def t5_arrays(folder, number, caption, length, is_masked):
    from transformers import AutoTokenizer, T5EncoderModel

    tokenizer = AutoTokenizer.from_pretrained(folder / f"tokenizer{number}")
    ids = tokenizer(caption, max_length=length, padding="max_length", truncation=True, return_tensors="pt")
    encoder = T5EncoderModel.from_pretrained(folder / f"text_encoder{number}", dtype=torch.float32)
    text = encoder(ids.input_ids, ids.attention_mask if is_masked else None)[0][0]
    return text.numpy(), ids.attention_mask[0].numpy()


@pytest.mark.slow
def test_flux_follows_the_checkpoints_length_and_the_configs_mask(cache, family_model, loose):
    captioned(CAPTIONS)
    model, dev = family_model("flux1"), ["double_blocks.0.img_attn.qkv.weight", "guidance_in.in_layer.weight"]
    steps = [(dev[:1], {}, 256), (dev, {}, 512), (dev, {"t5xxl_max_token_length": 40, "apply_t5_attn_mask": True}, 40)]
    for keys, settings, length in [*steps, (dev, {"t5xxl_max_token_length": 40}, 40)]:
        # A LoRA may train CLIP beside the cache. A GUI also writes the settings of other families.
        others = {"network_train_unet_only": None, "max_token_length": 225, "apply_lg_attn_mask": True}
        training_config(**loose("flux1", *keys), **settings, **others)
        cache(f"config.toml --tokenizer {model}")
        is_masked = "apply_t5_attn_mask" in settings
        text, mask = t5_arrays(model, "_2", "a red fox", length, is_masked)
        with np.load("train/10_fox/a_flux_te.npz") as arrays:
            assert_close(arrays["t5_out"], text)
            np.testing.assert_array_equal(arrays["t5_attn_mask"], mask, strict=True)
            assert arrays["apply_t5_attn_mask"] == is_masked


@pytest.mark.slow
def test_a_model_of_encoders_alone_gets_the_length_of_the_configs_checkpoint(cache, family_model, loose):
    captioned(CAPTIONS)
    training_config(loose("flux1", "double_blocks.0.img_attn.qkv.weight")["model"], t5xxl="elsewhere.safetensors")
    cache(f"config.toml --model {family_model('flux1')}")
    assert len(np.load("train/10_fox/a_flux_te.npz")["t5_out"]) == 256


@pytest.mark.slow
@pytest.mark.parametrize("setting", [{"apply_t5_attn_mask": True}, {"t5xxl_max_token_length": 40}])
def test_an_export_that_would_not_fit_the_config_prints_a_command_that_does(run, family_model, setting):
    captioned(CAPTIONS)
    training_config(family_model("flux1"), **(settings := {"t5xxl_max_token_length": 32} | setting))
    run(f"hachimi extract config.toml --model {family_model('flux1')} --max-length 32 --out store")
    run(run("hachimi export store --format kohya", status=2).err.split("`")[1])
    with np.load("train/10_fox/a_flux_te.npz") as arrays:
        assert len(arrays["t5_out"]) == settings["t5xxl_max_token_length"]
        assert arrays["apply_t5_attn_mask"] == ("apply_t5_attn_mask" in setting)


@pytest.mark.slow
def test_a_dataset_config_is_told_which_mask_its_caches_have(cache, family_model):
    captioned(CAPTIONS)
    dataset_config()
    unmasked = cache(f"dataset.toml --model {family_model('flux1')} --max-length 32").messages
    masked = cache("dataset.toml --apply-t5-attn-mask").messages
    assert "pass --apply-t5-attn-mask" in unmasked and "pass --apply-t5-attn-mask" not in masked
    assert "--apply_t5_attn_mask --t5xxl_max_token_length 32" in masked


@pytest.mark.slow
def test_sd3_has_kohyas_masks_and_takes_an_encoder_from_the_options(cache, refusal, family_model, loose):
    from transformers import AutoTokenizer, CLIPTextModelWithProjection

    captioned(CAPTIONS)
    model, files = family_model("sd3"), loose("sd3", "model.diffusion_model.joint_blocks.0.x_block.attn.qkv.weight")
    settings = {"t5xxl": "elsewhere.safetensors", "t5xxl_max_token_length": 40, "apply_lg_attn_mask": True}
    training_config(**files | settings | {"t5xxl": None})
    assert "give kohya as --t5xxl" in refusal(f"config.toml --tokenizer {model}")
    training_config(**files | settings)
    cache(f"config.toml --tokenizer {model} --encoder-file {files['t5xxl']}")
    with np.load("train/10_fox/a_sd3_te.npz") as arrays, torch.no_grad():
        assert_close(arrays["t5_out"], t5_arrays(model, "_3", "a red fox", 40, is_masked=False)[0])
        assert (arrays["apply_lg_attn_mask"], arrays["apply_t5_attn_mask"]) == (True, False)
        hidden = []
        for number, name in (("", "clip_l_attn_mask"), ("_2", "clip_g_attn_mask")):
            tokenizer = AutoTokenizer.from_pretrained(model / f"tokenizer{number}")
            ids = tokenizer("a red fox", max_length=77, padding="max_length", return_tensors="pt")
            np.testing.assert_array_equal(arrays[name], ids.attention_mask[0].numpy(), strict=True)
            encoder = CLIPTextModelWithProjection.from_pretrained(model / f"text_encoder{number}", dtype=torch.float32)
            hidden.append(encoder(**ids, output_hidden_states=True).hidden_states[-2][0])
        assert_close(arrays["lg_out"], torch.cat(hidden, -1).numpy())


@pytest.mark.slow
@pytest.mark.parametrize(("network_module", "scale"), [("networks.lora_sd3", 2), (None, 1)])
def test_sd3s_t5_is_the_one_that_kohyas_script_loads(cache, family_model, loose, network_module, scale):
    captioned(CAPTIONS)
    model, files = family_model("sd3"), loose("sd3", "model.diffusion_model.joint_blocks.0.x_block.attn.qkv.weight")
    t5 = load_file(files["t5xxl"])
    t5["encoder.final_layer_norm.weight"] = 2 * t5["encoder.final_layer_norm.weight"]
    inside = {f"text_encoders.t5xxl.transformer.{key}": value for key, value in t5.items()}
    files["model"] = saved(load_file(files["model"]) | inside, Path("with_t5.safetensors"))
    training_config(**files, t5xxl_max_token_length=40, network_module=network_module)
    cache(f"config.toml --tokenizer {model}")
    with np.load("train/10_fox/a_sd3_te.npz") as arrays:
        assert_close(arrays["t5_out"], scale * t5_arrays(model, "_3", "a red fox", 40, is_masked=False)[0])


@pytest.mark.slow
def test_chroma_gets_fluxs_file_with_the_rows_that_it_reads(cache, family_model):
    captioned(CAPTIONS)
    model = family_model("chroma")
    training_config(model, model_type="chroma", t5xxl_max_token_length=40, clip_l="unused.safetensors")
    assert "Train with --apply_t5_attn_mask" in cache("config.toml").messages
    text, mask = t5_arrays(model, "", "a red fox", 40, is_masked=True)
    with np.load("train/10_fox/a_flux_te.npz") as arrays:
        shapes = {"l_pooled": (77, 1), "t5_out": text.shape, "txt_ids": (40, 3), "t5_attn_mask": (40,)}
        assert {name: array.shape for name, array in arrays.items()} == shapes | {"apply_t5_attn_mask": ()}
        assert_close(arrays["t5_out"][: mask.sum() + 1], text[: mask.sum() + 1])
        np.testing.assert_array_equal(arrays["t5_attn_mask"], mask, strict=True)
        assert arrays["apply_t5_attn_mask"]


@pytest.mark.slow
def test_animas_file_has_t5s_ids_and_its_subsets_dropout_rate(cache, refusal, family_model):
    from transformers import AutoModel, AutoTokenizer

    model, captions = family_model("anima"), {"x/a.png": "a red fox", "y/b.png": "\n"}
    captioned(captions)
    encoder = AutoModel.from_pretrained(model / "text_encoder", dtype=torch.float32)
    qwen, t5 = (AutoTokenizer.from_pretrained(model / name) for name in ("tokenizer", "t5_tokenizer"))

    def configure(rates, **settings):
        subsets = (toml(image_dir=name, caption_dropout_rate=rate) for name, rate in zip("xy", rates, strict=True))
        Path("dataset.toml").write_text("[[datasets.subsets]]\n".join(["[[datasets]]\n", *subsets]))
        lengths = {"qwen3_max_token_length": 32, "t5_max_token_length": 32}
        training_config(model, dataset_config="dataset.toml", **lengths | settings)

    for rates, written in (((0.1, 0), 2), ((0.1, 0.25), 1)):
        configure(rates)
        assert cache("config.toml").counts[1] == written
        for (image, caption), rate in zip(captions.items(), rates, strict=True):
            ids = qwen(caption.strip()).input_ids
            wanted = t5(caption.strip(), max_length=32, padding="max_length")
            with np.load(image.replace(".png", "_anima_te.npz")) as arrays, torch.no_grad():
                text = arrays["prompt_embeds"]
                assert arrays["attn_mask"].tolist() == [1] * len(ids) + [0] * (32 - len(ids))
                assert len(text) == 32 and not text[len(ids) :].any()
                if ids:
                    assert_close(text[: len(ids)].astype(np.float16), encoder(torch.tensor([ids]))[0][0].numpy())
                assert arrays["t5_input_ids"].tolist() == wanted.input_ids
                assert arrays["t5_attn_mask"].tolist() == wanted.attention_mask
                assert arrays["caption_dropout_rate"] == np.float32(rate)
    folder = shutil.copytree(model / "tokenizer", shutil.copytree(model / "text_encoder", "qwen"), dirs_exist_ok=True)
    configure(rates, qwen3=folder, t5_tokenizer_path=model / "t5_tokenizer")
    assert cache("config.toml").counts == (0, 0, 0)
    configure(rates, t5_tokenizer_path=folder)
    assert "t5_tokenizer_path" in refusal("config.toml")
    configure(rates, t5_max_token_length=64)
    assert "Make them equal" in refusal("config.toml")
    configure(rates, shuffle_caption=True)
    assert "launcher" not in refusal("config.toml")
