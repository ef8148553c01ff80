"""The real sd-scripts trains tiny FLUX.1, Chroma and SD3 models through the launcher. See tests/tools.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from hachimi_ray.location import Location
from hachimi_ray.store.manifest import read_manifest
from hachimi_ray.store.read.rows import RowReader
from testbed.trainers import cases
from tests.conftest import ROOT
from tests.integrations.test_kohya_launcher import run_advice
from tests.stores import build_store
from tests.tools import tool

pytestmark = pytest.mark.slow

CAPTIONS = {"fox": "fox, {red|white}, snow, k-on!, “night”, trees", "ship": "ship, sea, storm, gulls, rocks, 雨"}
DATASET = """
[[datasets]]
resolution = 64
  [[datasets.subsets]]
  image_dir = "images"
  caption_extension = ".txt"
  shuffle_caption = true
  enable_wildcard = true
  caption_dropout_every_n_epochs = 3
"""
LORA = {"flux": "networks.lora_flux", "sd3": "networks.lora_sd3"}


@pytest.fixture(scope="module")
def models(tmp_path_factory, family_configs):
    tool("kohya")
    cases.link_tokenizers(folder := tmp_path_factory.mktemp("kohya"), family_configs)
    cases.run("kohya", folder, ["make", "models"])
    return folder


@pytest.fixture
def extract(models, tmp_path, monkeypatch):
    from PIL import Image

    monkeypatch.chdir(tmp_path)
    shutil.copytree(models / "models", "models")
    Path("tokenizers").symlink_to(models / "tokenizers")
    for folder in Path("tokenizers").iterdir():  # the scripts for fine-tuning ask for them only by their Hub names
        (name := Path(folder.name.replace("_", "/", 1))).parent.mkdir(exist_ok=True)
        name.symlink_to(folder.resolve())
    Path("images").mkdir()
    for name, caption in CAPTIONS.items():
        Image.new("RGB", (64, 64), "red").save(f"images/{name}.png")
        Path(f"images/{name}.txt").write_text(caption)
    Path("dataset.toml").write_text(DATASET)

    def run(case, **options):
        """Writes kohya's config and a store for it. Returns each image's variants."""
        settings = cases.CASES[case].settings | {"dataset_config": "dataset.toml", "t5xxl_max_token_length": 64}
        Path("config.toml").write_text(cases.as_toml(settings))
        files = [settings[name] for name in ("clip_l", "clip_g", "t5xxl") if name in settings]
        masks = {name: value for name, value in settings.items() if name.endswith("attn_mask")}
        given = {"model": settings["pretrained_model_name_or_path"], "encoder_file": files, "tokenizer": "tokenizers"}
        build_store("dataset.toml", out="store", **given | masks | {"max_length": 64, "precision": "fp32"} | options)
        variants = [row.prompts for row in RowReader(Location("store"), read_manifest(Location("store")))]
        Path("texts.json").write_text(json.dumps(["", *(text for own in variants for text in own)]))
        return variants

    return run


def train(script, *arguments, check=True):
    kohya = tool("kohya")
    entry = ["-m", "hachimi_ray.integrations.kohya", "store", Path(__file__).with_name("recorded_t5_training.py")]
    common = ["--config_file=config.toml", "--seed=1", "--output_dir=out", "--max_data_loader_n_workers=0"]
    if script.endswith("network.py"):
        common += [f"--network_module={LORA[script.split('_')[0]]}", "--network_dim=2"]
    return kohya.run(*entry, kohya.folder / script, *common, *arguments, path=[ROOT], check=check)


def error(given, own):
    if len(given) == 2 and given[1].shape == own[-1].shape == given[0].shape[:1]:  # Chroma, which has no pooled vector
        read = int(given[1].sum())  # its mask has the one row of padding that it reads
        assert read - own[-1].sum() in (0, 1) or not torch.allclose(given[0][:2], own[0][:2])
        given, own = [given[0][: read + 1]], [own[0][: read + 1]]
    pairs = zip(given, own, strict=True)
    return max(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max().item() for ours, theirs in pairs)


@pytest.mark.parametrize(
    ("case", "script"),
    [
        ("flux1", "flux_train_network.py"),
        ("flux1", "flux_train.py"),
        ("sd3", "sd3_train.py"),
        ("flux1-masked", "flux_train_network.py"),
        ("chroma", "flux_train_network.py"),
        ("sd3-masked", "sd3_train_network.py"),
    ],
)
def test_each_epoch_trains_on_other_variants_and_t5_is_not_loaded(extract, case, script):
    variants = extract(case)
    train(script, "--max_train_epochs=4", *["--guidance_scale=0"] * (case == "chroma"))
    record, seen = torch.load("record.pt"), []
    for given in record["steps"]:
        errors = {text: error(given, own) for text, own in record["kohya"].items()}
        seen.append(min(errors, key=errors.get))
        assert errors[seen[-1]] < 2e-3
    assert len(seen) == 8 and seen[4:6] == ["", ""] and "" not in seen[:4] + seen[6:]
    for own in variants:
        # kohya reshuffles after an epoch's first batch, so an epoch may have one image twice.
        by_epoch = {step // 2: text for step, text in enumerate(seen) if text in own}
        assert len(set(by_epoch.values())) == len(by_epoch)
    assert len(set(seen)) > 3
    assert (record["t5_loads"], record["all_t5_loads"]) == (0, 1) and list(Path("out").glob("*.safetensors"))


def test_a_store_that_does_not_fit_stops_the_launcher_until_it_does(extract):
    def refusal(*arguments):
        result = train("flux_train_network.py", "--max_train_steps=1", *arguments, check=False)
        assert result.returncode and not Path("out/last.safetensors").exists()
        return result.stderr.rpartition("hachimi: ")[2]

    extract("flux1", max_length=32, dialect="plain")
    assert "Extract another store with --apply-t5-attn-mask" in refusal("--apply_t5_attn_mask")
    run_advice(refusal())  # for the length
    run_advice(message := refusal())
    assert "other tokens" in message

    weights = load_file("models/t5xxl.safetensors")
    save_file(weights | {"encoder.final_layer_norm.weight": torch.ones(192)}, "other.safetensors")
    assert "its text encoders are not those in" in refusal("--t5xxl=other.safetensors")
    Path("images/fox.txt").write_text("a cub")
    run_advice(refusal())
    Path("texts.json").write_text("[]")
    train("flux_train_network.py", "--max_train_steps=1")
