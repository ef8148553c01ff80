"""kohya and musubi-tuner load our files for the newer families, which hold what they compute. See tests/tools.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from hachimi_ray import Encoder
from hachimi_ray.exports.export import export
from tests.tools import tool

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).with_name("trainers")
CAPTIONS = {
    "fox": "a red fox!",
    "v1.2_a": "Fox,red,  snow (blue:1.2)\r\n",
    "猫": " café, 猫, 🦊 \n",
    "long": "an old lake with quiet trees, " * 90,  # over 512 tokens
    "longer": "a boat in deep fog at dawn, " * 140,  # over 1,024
}
REPAIRED = {"repaired": "“k-on!” &amp; ｆｏｘ"}
LINES = {"lines": " a red fox\r\n\r\n in snow\n"}
KOHYA_TOKENIZERS = {
    "flux1": {"openai_clip-vit-large-patch14": "tokenizer", "google_t5-v1_1-xxl": "tokenizer_2"},
    "sd3": {
        "openai_clip-vit-large-patch14": "tokenizer",
        # kohya sets this one's pad id to 0 itself, so it does not pad with "!" and split it off as SD3's second does.
        "laion_CLIP-ViT-bigG-14-laion2B-39B-b160k": "tokenizer",
        "google_t5-v1_1-xxl": "tokenizer_3",
    },
}


def assert_close(got, wanted):
    assert got.shape == wanted.shape
    assert ((got.float() - wanted).norm(dim=-1) <= 2e-3 * wanted.norm(dim=-1)).all()


@pytest.fixture
def pictures(images):
    def add(captions):
        folder = images({f"{stem}.png": caption for stem, caption in captions.items()})
        for image in folder.glob("*.png"):
            Image.new("RGB", (64, 64)).save(image)
        return folder

    return add


@pytest.fixture
def compare_with_musubi(tmp_path):
    """Exports a store, and returns the embeddings that musubi-tuner computes once they have matched the exported."""
    musubi = tool("musubi")

    def compare(store, family, model, tokenizer, **dataset):
        export(store, "musubi", tmp_path / "cache")
        settings = json.dumps({**dataset, "cache_directory": tmp_path / "cache"}, default=str)
        arguments = (SCRIPTS / "musubi_reads.py", family, model, tokenizer, settings, "read.pt")
        musubi.run(*arguments, path=[musubi.folder / "src"], cwd=tmp_path)
        exported, own = torch.load(tmp_path / "read.pt").values()
        assert exported.keys() == own.keys()
        for stem, (metadata, embedding) in own.items():
            assert metadata.items() <= exported[stem][0].items()
            assert_close(exported[stem][1], embedding)
        return {stem: embedding for stem, (_, embedding) in own.items()}

    return compare


@pytest.fixture(scope="module")
def wan_file(tmp_path_factory):
    musubi, file = tool("musubi"), tmp_path_factory.mktemp("wan") / "models_t5_umt5-xxl-enc-bf16.pth"
    musubi.run(SCRIPTS / "musubi_wan.py", file, path=[musubi.folder / "src"])
    return file


@pytest.mark.parametrize(
    ("family", "max_length", "length"), [("flux1", None, 512), ("flux1", 256, 256), ("sd3", None, 256)]
)
def test_kohya_loads_what_it_would_have_cached(pictures, extracted, family_model, tmp_path, family, max_length, length):
    kohya, model, folder = tool("kohya"), family_model(family, real_tokenizers=True), pictures(CAPTIONS | REPAIRED)
    for theirs, ours in KOHYA_TOKENIZERS[family].items():
        shutil.copytree(model / ours, tmp_path / "tokenizers" / theirs)
    export(extracted(folder, model=model, max_length=max_length, dialect="kohya"), "kohya")
    kohya.run(SCRIPTS / "kohya_reads.py", family, model, "tokenizers", length, folder, "read.pt", cwd=tmp_path)
    exported, own = torch.load(tmp_path / "read.pt").values()
    assert exported.keys() == own.keys() == {f"{stem}.png" for stem in CAPTIONS | REPAIRED}
    for image, (shapes, tensors) in own.items():
        assert exported[image][0] == shapes
        got = exported[image][1]
        assert torch.equal(got[-1], tensors[-1])  # T5's mask. CLIP's, which SD3 has before it, are never used.
        for number in range(3):
            assert_close(got[number], tensors[number])


@pytest.mark.parametrize(("family", "max_length"), [("z-image", None), ("qwen-image", 1024)])
def test_musubi_loads_what_it_would_have_cached_for_a_folder_of_images(
    pictures, extracted, family_model, compare_with_musubi, family, max_length
):
    model, folder = family_model(family, real_tokenizers=True), pictures(CAPTIONS | REPAIRED | LINES)
    store = extracted(folder, model=model, max_length=max_length, caption_lines="whole")
    own = compare_with_musubi(store, family, model, model / "tokenizer", image_directory=folder)
    assert own.keys() == {*CAPTIONS, *REPAIRED, *LINES}


def test_musubi_loads_what_it_would_have_cached_for_a_jsonl_file(
    pictures, extracted, family_model, compare_with_musubi, tmp_path
):
    captions = {"fox": " a red fox\nin snow\n", "lake": "\nan old lake"}
    model, folder, table = family_model("qwen-image", real_tokenizers=True), pictures(captions), tmp_path / "rows.jsonl"
    rows = ({"image_path": f"{folder}/{stem}.png", "caption": caption} for stem, caption in captions.items())
    table.write_text("\n".join(map(json.dumps, rows)))
    store = extracted(table, model=model)
    own = compare_with_musubi(store, "qwen-image", model, model / "tokenizer", image_jsonl_file=table)
    assert own.keys() == captions.keys()


def test_musubi_and_the_encoder_agree_on_videos_and_a_file_of_wans_own_t5(
    wan_file, extracted, family_model, compare_with_musubi, tmp_path
):
    tokenizer, folder = family_model("wan", real_tokenizers=True) / "tokenizer", tmp_path / "videos"
    captions = {stem: caption.strip() for stem, caption in (CAPTIONS | REPAIRED).items()}
    folder.mkdir()
    for stem, caption in captions.items():
        (folder / f"{stem}.mp4").touch()
        (folder / f"{stem}.txt").write_text(caption + "\n")
    store = extracted(folder / "*.txt", model=wan_file, tokenizer=tokenizer)
    frames = {"target_frames": [5], "frame_extraction": "chunk"}
    own = compare_with_musubi(store, "wan", wan_file, tokenizer, video_directory=folder, **frames)
    assert own.keys() == captions.keys()
    encoder = Encoder.load(wan_file, tokenizer=tokenizer, precision="fp32")
    for stem, caption in captions.items():
        assert_close(encoder.encode([caption]).text_embeds[0], own[stem])
