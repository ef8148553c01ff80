"""`hachimi cache` writes the files that the trainers' own scripts write. tests/tools.py says how to find those."""

import contextlib
import functools
import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

from hachimi_ray.cli import main
from testbed.trainers.cases import CASES, ROOT, as_toml, link_tokenizers, run
from tests.tools import tool

pytestmark = pytest.mark.slow

BOM = "\ufeff"
PIECES = [
    "a red fox",
    "k-on!",
    "(blue:1.2)",
    "星_(sky)",
    "café",
    "ｆｏｘ",
    "&amp;",
    "it's",
    "  snow ",
    "{a|b}",
    "3.5 m",
]
PIECES += ["🦊", "👩‍👩‍👧", "猞猁", "𠮷野家", "龘", "“a sign”", "she’s", "Old Lake", "\t", "…"]
KOHYA_DATASETS = """
[general]
caption_extension = ".txt"
[[datasets]]
resolution = 64
  [[datasets.subsets]]
  image_dir = "{side}/img/3_ohwx fox"
  class_tokens = "a “fox”"
[[datasets]]
resolution = 64
batch_size = 3
  [[datasets.subsets]]
  image_dir = "{side}/reg/1_dog"
  caption_extension = ".caption"
  [[datasets.subsets]]
  image_dir = "{side}/img/3_ohwx fox/deeper"
"""
MUSUBI_DATASETS = """
[general]
resolution = [64, 64]
caption_extension = ".txt"
[[datasets]]
image_directory = "{side}/img/3_ohwx fox"
cache_directory = "{side}/cache/fox"
[[datasets]]
image_directory = "{side}/reg/1_dog"
caption_extension = ".caption"
batch_size = 2
[[datasets]]
image_jsonl_file = "{side}/rows.jsonl"
cache_directory = "{side}/cache/rows"
"""
VIDEOS = '[[datasets]]\nvideo_directory = "{side}/reg/1_dog"\ncache_directory = "{side}/cache/v"\ntarget_frames = [1]'


def write_dataset(side, case, name):
    """Returns the config. Only our side has a BOM, since the trainers take one for text and we don't."""
    draw = random.Random(name)

    def text(count):
        return "".join(piece + draw.choice([", ", " ", ",", ". "]) for piece in draw.choices(PIECES, k=count))

    fox, dog = side / "img/3_ohwx fox", side / "reg/1_dog"
    captions = {
        fox / "all.v1.2.png": ", ".join(draw.sample(PIECES, len(PIECES))),
        fox / "猫 [1].JPG": f" {text(4)}\r\n\r\n{text(5)}\r\n",
        fox / "empty.png": "\n" if case.trainer == "kohya" else "",  # kohya refuses a file without any bytes
        fox / "bom.webp": BOM * (side.name == "ours") + text(3),
        fox / "two windows.png": text(25),
        fox / "uncaptioned.png": None,
        fox / "deeper/empty.png": text(2),
        dog / "long.png": text(400),  # over 1,024 tokens
        dog / "empty.jpeg": text(6),
        dog / "clip.mp4": f"{text(3)}\n{text(3)}",
    }
    for file, caption in captions.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (64, 64)).save(file, "png")  # nothing opens a video to cache its caption
        if caption is not None:
            file.with_suffix(".txt").write_bytes(caption.encode())
            file.with_suffix(".caption").write_bytes(f"{text(2)} {caption.removeprefix(BOM)}".encode())
    rows = [{"image_path": str(fox / "uncaptioned.png"), "caption": f"\n {text(3)}\n"}]
    (side / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    datasets = KOHYA_DATASETS if case.trainer == "kohya" else MUSUBI_DATASETS + VIDEOS * (name == "wan")
    (side / "datasets.toml").write_text(datasets.format(side=side))
    if case.trainer == "musubi":
        return side / "datasets.toml"
    folders = {"train_data_dir": f"{side}/img", "reg_data_dir": f"{side}/reg", "caption_extension": ".txt"}
    data = folders | {"resolution": "64"} if "-" in name else {"dataset_config": f"{side}/datasets.toml"}
    (side / "train.toml").write_text(as_toml(case.settings | data))
    return side / "train.toml"


@pytest.fixture(scope="module")
def cached_by(tmp_path_factory, family_configs):
    """Gives the folder in which a trainer has cached its side of each of its cases."""

    @functools.cache
    def folder_of(trainer):
        folder, commands = tmp_path_factory.mktemp(trainer), [["make", "models"]]
        link_tokenizers(folder, family_configs)
        with contextlib.chdir(folder):
            for name in names_of(trainer):
                commands += [["mend-gelu"]] * (name == "flux1-schnell")
                commands.append(CASES[name].own_command(write_dataset(Path("cases", name, "own"), CASES[name], name)))
        run(trainer, folder, *commands)
        return folder

    return folder_of


def caches(side):
    """Each file's arrays and metadata. musubi-tuner's keys end in their dtype, which its training ignores."""
    found = {}
    for path in side.rglob("*.npz"):
        with np.load(path) as file:
            found[str(path.relative_to(side))] = dict(file), {}
    for path in side.rglob("*_te.safetensors"):
        with safe_open(path, "np") as file:
            arrays = {re.sub(r"_float\d+$", "", key): file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            found[str(path.relative_to(side))] = arrays, file.metadata()
    return found


def error(got, wanted):
    """The largest relative error of a row. A row of zeros must be exact."""
    difference = np.linalg.norm(np.atleast_1d(got.astype(np.float32) - wanted), axis=-1)
    return (difference / np.maximum(np.linalg.norm(np.atleast_1d(wanted), axis=-1), 1e-30)).max(initial=0)


def cache_our_side(name):
    config = write_dataset(Path("cases", name, "ours"), CASES[name], name)
    with pytest.raises(SystemExit) as end:
        main(CASES[name].our_command(config))
    assert not end.value.code
    return config


def names_of(trainer):
    """The cases that this copy of the trainer has a script for."""
    folder = tool(trainer).folder
    return [name for name, case in CASES.items() if case.trainer == trainer and (folder / case.script).exists()]


@pytest.mark.parametrize("name", CASES)
def test_the_caches_are_those_of_the_trainers_own_script(cached_by, monkeypatch, name):
    if name not in names_of(trainer := CASES[name].trainer):
        pytest.skip(f"this copy of {trainer} has no {CASES[name].script}")
    monkeypatch.chdir(cached_by(trainer))
    cache_our_side(name)
    own, ours = (caches(Path("cases", name, side)) for side in ("own", "ours"))
    assert len(own) >= 8 and own.keys() == ours.keys()
    for file, (arrays, metadata) in own.items():
        got = ours[file][0]
        assert metadata.items() <= ours[file][1].items()
        assert {key: each.shape for key, each in got.items()} == {key: each.shape for key, each in arrays.items()}
        for key, wanted in arrays.items():
            rows = slice(None)
            if key == "pool2":  # kohya leaves the projection of a single file untransposed; this one is orthogonal
                with safe_open("models/clip_g.safetensors", "np") as weights:
                    projection = weights.get_tensor("text_projection.weight").astype(np.float32)
                wanted = wanted @ projection @ projection
            if (name, key) == ("chroma", "t5_out"):  # the model reads one row of padding
                rows = slice(arrays["t5_attn_mask"].sum() + 1)
            if wanted.dtype.kind != "f":
                assert got[key].dtype == wanted.dtype and np.array_equal(got[key], wanted), (file, key)
            elif key == "l_pooled" and name in ("flux1", "flux1-masked"):  # kohya's CLIP-L has gelu for quick_gelu
                assert 2e-3 < error(got[key], wanted) < 0.1, file
            else:
                assert error(np.atleast_1d(got[key])[rows], np.atleast_1d(wanted)[rows]) < 2e-3, (file, key)


def test_kohya_finds_nothing_left_to_cache(cached_by, monkeypatch):
    monkeypatch.chdir(cached_by("kohya"))
    commands = [CASES[name].own_command(cache_our_side(name)) for name in names_of("kohya")]

    def written():
        return {path: path.stat().st_mtime_ns for path in Path().glob("cases/*/ours/**/*.npz")}

    before = written()
    run("kohya", Path(), *commands)
    assert before and written() == before


def test_musubi_tuner_trains_from_our_caches_on_the_text_that_its_own_hold(cached_by, monkeypatch):
    musubi = tool("musubi")
    monkeypatch.chdir(cached_by("musubi"))
    own = [arrays["varlen_llm_embed"] for arrays, _ in caches(Path("cases/z-image/own")).values()]
    script, steps = Path(__file__).with_name("trainers") / "musubi_trains.py", len(own) - 1  # one batch has two images
    arguments = musubi.folder / "zimage_train_network.py", cache_our_side("z-image"), steps, "given.pt"
    musubi.run(script, *arguments, path=[musubi.folder / "src", ROOT])
    given = [text[text.any(-1)].numpy() for text in torch.load("given.pt")]  # a batch is padded with zeros
    assert len(given) == len(own)
    for wanted in own:
        assert any(text.shape == wanted.shape and error(text, wanted) < 2e-3 for text in given)
    assert any(weight.any() for key, weight in load_file("out/tiny.safetensors").items() if "lora_up" in key)
