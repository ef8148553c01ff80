"""The real sd-scripts trains a tiny SDXL, from the export and through the launcher. See tests/tools.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from hachimi_ray.cli import main
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import read_manifest
from hachimi_ray.store.read.rows import RowReader
from tests.conftest import ROOT
from tests.exports.expected import long_caption
from tests.kohya import kohya_model
from tests.stores import build_store
from tests.tools import tool

pytestmark = pytest.mark.slow

CONFIG = """
[general]
caption_extension = ".txt"
{varying}

[[datasets]]
resolution = 64
enable_bucket = true
min_bucket_reso = 64
batch_size = 2

  [[datasets.subsets]]
  image_dir = "foxes"
  caption_prefix = "zorp,"
  keep_tokens = 1

  [[datasets.subsets]]
  image_dir = "boats"
  class_tokens = "a boat"
  {dropping}
"""
VARYING = {
    "varying": "shuffle_caption = true\nenable_wildcard = true",
    "dropping": "caption_dropout_every_n_epochs = 3",
}
FIXED = {"varying": "", "dropping": ""}
# Each image has its own size, which is how the UNet's input shows which image a caption was paired with.
IMAGES = {64: "foxes/0.png", 72: "foxes/1.png", 80: "boats/0.png", 88: "boats/1.png"}
LORA = ["--network_module=networks.lora", "--network_dim=2", "--network_train_unet_only"]


@pytest.fixture(scope="module")
def kohya():
    return tool("kohya")


@pytest.fixture(scope="module")
def model(kohya, tmp_path_factory):
    return kohya_model(tmp_path_factory.mktemp("kohya") / "model")


@pytest.fixture
def dataset(model, tmp_path, monkeypatch):
    """Writes two subsets and their config, extracts them, and returns each image's stored captions by its size."""
    from PIL import Image

    def make(settings, **options):
        monkeypatch.chdir(tmp_path)
        for size, name in IMAGES.items():
            Path(name).parent.mkdir(exist_ok=True)
            Image.new("RGB", (size, size), (size, 0, 0)).save(name)
        Path("foxes/0.txt").write_text("fox, {red|white}, snow, k-on!, night, trees, moon")
        Path("foxes/1.txt").write_text(f"cub, “den”, grass, dawn, mist, {long_caption(model, 90)}")
        Path("boats/0.txt").write_text("ship, sea, storm, gulls, rocks, fog")
        Path("dataset.toml").write_text(CONFIG.format(**settings))
        build_store("dataset.toml", out="store", model=model, precision="fp32", max_windows=2, **options)
        rows = {row.id: row.prompts for row in RowReader(Location("store"), read_manifest(Location("store")))}
        Path("texts.json").write_text(json.dumps(["", *{text for texts in rows.values() for text in texts}]))
        return {size: rows[name] for size, name in IMAGES.items()}

    return make


@pytest.fixture
def train(kohya, model):
    def run(*arguments, script="sdxl_train_network.py", launcher=True, start="fork", check=True):
        entry = ["-m", "hachimi_ray.integrations.kohya", "store"] if launcher else []
        entry += [Path(__file__).with_name("tiny_sdxl.py"), kohya.folder / script]
        common = [f"--pretrained_model_name_or_path={model}", f"--tokenizer_cache_dir={model}", "--seed=1", "--sdpa"]
        common += ["--dataset_config=dataset.toml", "--max_token_length=150", "--output_dir=out", "--output_name=tiny"]
        starter = ["accelerate.commands.launch", "--cpu", "--num_processes=1", "--num_cpu_threads_per_process=1"]
        env = {"START_METHOD": start}
        return kohya.run("-m", *starter, *entry, *common, *arguments, path=[ROOT], env=env, check=check)

    return run


def trained_on():
    """The epoch, image size and text of each sample. Every tensor must equal kohya's own encoding of some text.

    kohya reshuffles after an epoch's first batch, so an epoch may have one image twice and miss another.
    """
    seen, record = [], torch.load("record.pt")
    for size, *given in zip(record["sizes"], record["text"], record["pooled"], strict=True):
        errors = {
            text: max(
                ((ours - own).norm(dim=-1) / own.norm(dim=-1)).max() for ours, own in zip(given, pair, strict=True)
            )
            for text, pair in record["kohya"].items()
        }
        nearest = min(errors, key=errors.get)
        assert errors[nearest] < 2e-3
        seen.append((len(seen) // len(IMAGES) + 1, size, nearest))
    return seen


def test_kohya_trains_a_lora_from_the_export(dataset, train):
    captions = dataset(FIXED)
    with pytest.raises(SystemExit, match="0"):
        main(["export", "store", "--format", "kohya", "--max-tokens", "150"])
    caches = {cache: cache.read_bytes() for cache in Path().glob("*/*_te_outputs.npz")}
    flags = ["--cache_text_encoder_outputs", "--cache_text_encoder_outputs_to_disk", "--max_data_loader_n_workers=0"]
    train(*LORA, *flags, "--max_train_epochs=4", launcher=False)
    assert {(size, text) for _, size, text in trained_on()} == {(size, text) for size, [text] in captions.items()}
    assert len(caches) == 4 and caches == {cache: cache.read_bytes() for cache in Path().glob("*/*_te_outputs.npz")}
    assert Path("out/tiny.safetensors").exists()


@pytest.mark.parametrize(
    ("script", "start", "flags"),
    [
        ("sdxl_train_network.py", "fork", [*LORA, "--max_data_loader_n_workers=2"]),
        (
            "sdxl_train_network.py",
            "spawn",
            [*LORA, "--max_data_loader_n_workers=1", "--persistent_data_loader_workers"],
        ),
        ("sdxl_train.py", "fork", ["--max_data_loader_n_workers=0", "--cache_latents"]),
    ],
    ids=["lora", "lora with spawned workers", "fine-tune"],
)
def test_the_launcher_gives_each_image_other_variants_in_each_epoch(dataset, train, script, start, flags):
    captions = dataset(VARYING)
    Path("foxes/0_te_outputs.npz").write_bytes(b"an old cache, which must not be read")
    train(*flags, "--max_train_epochs=4", script=script, start=start)
    seen = trained_on()
    assert {size for _, size, _ in seen} == set(IMAGES)
    for epoch, size, text in seen:
        assert text in ([""] if epoch == 3 and "boats" in IMAGES[size] else captions[size])
    for size in (64, 72, 80):  # the fourth image has only its class tokens
        by_epoch = {epoch: text for epoch, other, text in seen if other == size}
        assert len(set(by_epoch.values())) == len(by_epoch) >= 2
    assert [cache.name for cache in Path().glob("*/*.npz")] == ["0_te_outputs.npz"]
    assert list(Path("out").glob("tiny.*"))


def test_the_launcher_stops_at_an_edited_caption(dataset, train):
    dataset(VARYING)
    Path("foxes/0.txt").write_text("fox, {red|white|grey}, snow, k-on!, night, trees, moon")
    result = train(*LORA, check=False)
    assert result.returncode and "hachimi: The caption of 'foxes/0.png'" in result.stderr
    assert not Path("out/tiny.safetensors").exists()


def test_the_launcher_takes_a_plain_store_only_if_kohya_makes_the_same_tokens(dataset, train, model):
    dataset(FIXED, dialect="plain")
    result = train(*LORA, check=False)
    assert result.returncode and "--dialect kohya`" in result.stderr
    Path("foxes/0.txt").write_text("fox, snow")
    Path("foxes/1.txt").write_text(long_caption(model, 90))
    build_store("dataset.toml", out="store", model=model, precision="fp32", max_windows=2, dialect="plain")
    assert "4 images draw from 4 captions" in train(*LORA, "--max_train_steps=1").stdout


def test_the_launcher_stops_at_a_store_of_another_checkpoint(dataset, train, tmp_path):
    dataset(VARYING)
    shutil.rmtree("store")
    build_store("dataset.toml", out="store", model=kohya_model(tmp_path / "other", seed=1), max_windows=2)
    result = train(*LORA, check=False)
    assert result.returncode and "from the one that kohya computes" in result.stderr
