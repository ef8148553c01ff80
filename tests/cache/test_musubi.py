"""`hachimi cache` for musubi-tuner's config, against diffusers."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from hachimi_ray.actor import EncoderActor
from hachimi_ray.exports.formats import musubi
from tests.cache.conftest import captioned, contents, toml
from tests.families.models import assert_close, reference, saved, tensors_of

pytestmark = pytest.mark.slow


def configure(*datasets):
    general = "[general]\n" + toml(caption_extension=".txt", resolution=[64, 64])
    Path("dataset.toml").write_text("[[datasets]]\n".join([general, *(toml(**each) for each in datasets)]))


def captions_in(pattern="*_te.safetensors"):
    found = {}
    for file in Path().rglob(pattern):
        with safe_open(file, "pt") as opened:
            found[str(file)] = opened.metadata()["caption1"]
    return found


def test_each_dataset_gets_its_own_caches_from_one_load_of_the_model(cache, family_model):
    captioned({"images/a.png": "a fox\n\nin snow\n", "images/b.png": "", "images/more/c.png": "unused"})
    captioned({"videos/a.mp4": "a lake"})
    Path("rows.jsonl").write_text(json.dumps({"image_path": "images/a.png", "caption": "a cub"}))
    datasets = [
        {"image_directory": "images", "cache_directory": "cache/small"},
        {"image_directory": "images", "cache_directory": "cache/large"},
        {"video_directory": "videos"},
        {"image_jsonl_file": "rows.jsonl", "cache_directory": "cache/rows"},
    ]
    configure(*datasets)
    with mock.patch.object(EncoderActor, "__init__", autospec=True, side_effect=EncoderActor.__init__) as load:
        assert "wan_cache_latents.py" in cache(f"dataset.toml --model {family_model('wan')}").messages
    assert load.call_count == 1
    wanted = {"videos/a_wan_te.safetensors": "a lake", "cache/rows/a_wan_te.safetensors": "a cub"}
    for folder in ("cache/small", "cache/large"):
        wanted |= {f"{folder}/a_wan_te.safetensors": "a fox\n\nin snow", f"{folder}/b_wan_te.safetensors": ""}
    assert captions_in() == wanted
    theirs = reference(family_model("wan"))
    for file, caption in wanted.items():
        assert_close(load_file(file).values(), theirs.encode([caption]))

    captioned({"videos/a.mp4": "an old lake"})
    Path("images/b.png").unlink()
    assert cache("dataset.toml").counts == (1, 1, 2)
    configure(datasets[0] | {"cache_directory": "moved"}, *datasets[1:])
    assert cache("dataset.toml").counts == (0, 1, 0)
    assert captions_in()["moved/a_wan_te.safetensors"] == "a fox\n\nin snow"


def test_an_export_stops_if_the_config_has_another_cache_folder(run, family_model):
    captioned({"images/a.png": "a fox"})
    configure({"image_directory": "images", "cache_directory": "old"})
    run(f"hachimi extract dataset.toml --model {family_model('wan')} --out store")
    configure({"image_directory": "images", "cache_directory": "new"})
    run(run("hachimi export store --format musubi", status=2).err.split("`")[1])
    run("hachimi export store --format musubi")
    assert captions_in() == {"new/a_wan_te.safetensors": "a fox"}


def test_musubis_own_caches_are_replaced_but_never_deleted(cache, run, family_model):
    captioned({"images/a.png": "a fox"})
    configure({"image_directory": "images", "cache_directory": "cache"})
    Path("cache").mkdir()
    for name in ("a_wan_te", "a_0064x0064_wan", "a_zi_te", "gone_wan_te", "gone_0064x0064_wan"):
        save_file({"varlen_t5_bfloat16": torch.ones(1)}, f"cache/{name}.safetensors", {"caption1": "old"})
    before = contents("cache")
    # musubi-tuner would go on training on the image that is gone, for as long as it has both of its files.
    message = run(f"hachimi cache dataset.toml --model {family_model('wan')}", status=2).err
    assert "gone_wan_te" in message and "wan_cache_latents.py" in message
    assert contents("cache") == before
    (latents := Path("cache/gone_0064x0064_wan.safetensors")).unlink()
    cache("dataset.toml")
    assert {file.name for file, data in contents("cache").items() if data != before[file]} == {"a_wan_te.safetensors"}
    assert contents("cache").keys() == before.keys() - {latents}
    assert captions_in("a_wan_te*") == {"cache/a_wan_te.safetensors": "a fox"}


@pytest.mark.parametrize(
    ("family", "name", "architecture", "key", "rows"),
    [
        ("qwen-image", "a_qi_te", "qwen_image", "varlen_vl_embed_float16", 1024),
        ("flux2-klein", "a_f2k4b_te", "flux_2_klein_4b", "ctx_vec_float32", 512),
        ("krea2", "a_kr2_te", "krea2", "varlen_krea2_vl_embed_float32", 512),
    ],
)
def test_a_family_has_musubis_length_name_and_shape(cache, family_model, family, name, architecture, key, rows):
    captions = {name: "a fox", name.replace("a", "b", 1): "a kite, " * 400}
    captioned({f"images/{stem[0]}.png": caption for stem, caption in captions.items()})
    configure({"image_directory": "images"})
    cache(f"dataset.toml --model {family_model(family)}")
    theirs = reference(family_model(family), max_length=rows)
    for stem, caption in captions.items():
        with safe_open(f"images/{stem}.safetensors", "pt") as file:
            assert (file.metadata()["architecture"], file.keys()) == (architecture, [key])
            text = file.get_tensor(key)
        assert text.shape[1:-1] == ((12,) if family == "krea2" else ())
        assert_close([text.flatten(1)], [theirs.encode([caption.strip()])[0].reshape(len(text), -1)])
    assert len(text) == rows


@pytest.mark.parametrize(("width", "code"), [(2560, "f2k4b"), (4096, "f2k9b")])
def test_kleins_two_sizes_have_their_own_names(width, code):
    stored = mock.Mock(family="flux2-klein", layout=mock.Mock(widths=(width,)))
    assert musubi._architecture(stored).suffix == f"_{code}_te.safetensors"


@pytest.mark.parametrize(("family", "network", "code"), [("z-image", "zimage", "zi"), ("krea2", "krea2", "kr2")])
def test_a_training_config_names_the_encoder_and_tells_which_family_it_is_for(
    cache, family_model, family, network, code
):
    captioned({"images/a.png": "a fox"})
    configure({"image_directory": "images"})
    model = family_model(family)
    file = saved(tensors_of(model / "text_encoder"), Path("qwen_3_4b.safetensors"))
    settings = toml(dataset_config="dataset.toml", text_encoder=file, network_module=f"networks.lora_{network}")
    Path("train.toml").write_text(settings)
    cache(f"train.toml --tokenizer {model}")
    (text,) = load_file(f"images/a_{code}_te.safetensors").values()
    assert_close([text.flatten(1)], [reference(model).encode(["a fox"])[0].reshape(len(text), -1)])


@pytest.mark.parametrize(
    ("dataset", "family", "options", "message"),
    [
        ({"image_directory": "images"}, None, "", "--t5 or --text_encoder"),
        ({"image_directory": "images"}, "flux1", "", "is a flux1 model"),
        ({"image_directory": "images"}, "wan", "--max-length 226", "--max-length would give other embeddings"),
        ({"image_directory": "images", "control_directory": "images"}, "qwen-image", "", "Edit or Layered"),
        ({"image_jsonl_file": "rows.jsonl"}, "wan", "", "needs a cache_directory"),
    ],
)
def test_what_musubi_would_not_read_stops_the_command(refusal, family_model, dataset, family, options, message):
    captioned({"images/a.png": "a fox"})
    configure(dataset)
    assert message in refusal(f"dataset.toml {options}" + (f" --model {family_model(family)}" if family else ""))
