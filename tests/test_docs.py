"""Runs the commands and programs that the manual shows, on the tiny model.

Encoding happens in this process and `serve` stops short of starting: other tests cover Ray, and those
under tests/serve and tests/store run the examples that need a server or a pipeline.
"""

import re
import shlex
import shutil
import subprocess
import tarfile
import textwrap
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import save_file

from hachimi_ray.checkpoint.generate import generate_checkpoint
from hachimi_ray.cli import main
from hachimi_ray.options import DEFAULT_MODEL
from testbed.gguf_files import write_gguf
from tests.conftest import ROOT
from tests.families.models import tensors_of
from tests.stores import encode_here

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_MORE = re.compile(r"\b(pipe|unet|Client|openai|datasets|encode_dataset|read_store|loader)\b")


def blocks(page):
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [(language, textwrap.dedent(code)) for language, code in found]


@pytest.fixture(scope="module")
def files(tmp_path_factory, tiny_model, family_model):
    """Everything that the pages name. A folder of a model's name stands in for the hub."""
    folder = tmp_path_factory.mktemp("files")
    shutil.copytree(tiny_model, folder / DEFAULT_MODEL)
    shutil.copytree(family_model("wan"), folder / "Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
    shutil.copytree(family_model("qwen-image"), folder / "Qwen/Qwen-Image")
    flux = shutil.copytree(family_model("flux1"), folder / "black-forest-labs/FLUX.1-dev")
    (folder / "text_encoders").mkdir()
    for source, name in (("text_encoder", "clip_l"), ("text_encoder_2", "t5xxl_fp16")):
        save_file(tensors_of(flux / source), folder / "text_encoders" / f"{name}.safetensors")
        shutil.copy(folder / "text_encoders" / f"{name}.safetensors", folder)
    shutil.copytree(flux / "tokenizer_2", folder / "google-t5/t5-small")
    write_gguf(flux / "text_encoder_2", folder / "t5xxl-Q8_0.gguf", "Q8_0", flux / "tokenizer_2")
    transformer = ("double_blocks.0.img_attn.qkv.weight", "guidance_in.in_layer.weight")
    save_file({key: torch.zeros(1) for key in transformer}, folder / "flux1-dev.safetensors")
    torch.save(tensors_of(family_model("wan") / "text_encoder"), folder / "models_t5_umt5-xxl-enc-bf16.pth")
    shutil.copytree(ROOT / "examples", folder / "examples")
    shutil.copy(ROOT / "examples" / "prompts.txt", folder)
    single = generate_checkpoint(tmp_path_factory.mktemp("single") / "model", layout="single")
    shutil.copy(single, folder / "sd_xl_base_1.0.safetensors")
    for name in ("bucket/laion", "shards", "loras", "ComfyUI/models/checkpoints", "ComfyUI/models/loras"):
        (folder / name).mkdir(parents=True)
    shutil.copy(single, folder / "ComfyUI/models/checkpoints/sd_xl_base_1.0.safetensors")
    for name, file in {"train": "fox.png", "images": "fox.png", "captions": "fox.png", "videos": "fox.mp4"}.items():
        (folder / name).mkdir()
        (folder / name / file).write_bytes(b"never opened")
        (folder / name / "fox.txt").write_text("fox, red, snow")
    (folder / "scored.csv").write_text("caption,url,score\na fox,https://example.com/fox.png,6.5\n")
    (folder / "cc3m.tsv").write_text("a fox\thttps://example.com/fox.png\n")
    (folder / "dataset.toml").write_text(dict(blocks(ROOT / "docs" / "kohya.md"))["toml"])
    (folder / "musubi.toml").write_text(dict(blocks(ROOT / "docs" / "musubi-tuner.md"))["toml"])
    settings = 'pretrained_model_name_or_path = "sd_xl_base_1.0.safetensors"\ndataset_config = "dataset.toml"'
    (folder / "config.toml").write_text(settings)
    pq.write_table(pa.table({"TEXT": ["a fox"]}), folder / "bucket" / "laion" / "0.parquet")
    for number in range(100):
        with tarfile.open(folder / "shards" / f"{number:05}.tar", "w") as tar:
            for name in ("fox.png", "fox.txt"):
                tar.add(folder / "train" / name, name)
    layer = "lora_te1_text_model_encoder_layers_0_mlp_fc1"
    lora = {f"{layer}.lora_down.weight": torch.full((1, 64), 0.01), f"{layer}.lora_up.weight": torch.ones(256, 1)}
    for name in ("ink.safetensors", "loras/ink.safetensors"):
        save_file(lora, folder / name)
    vectors = {"clip_l": torch.ones(2, 64), "clip_g": torch.ones(2, 128)}
    for name in ("zorp.safetensors", "dog_emb.safetensors"):
        save_file(vectors, folder / name)
    save_file(lora | {f"bundle_emb.oilpaint.{key}": each for key, each in vectors.items()}, folder / "oil.safetensors")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_and_programs_of_a_page_run(page, files, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "here"))
    monkeypatch.setattr("hachimi_ray.batch.steps.encode.encode_on_ray", encode_here())
    monkeypatch.setattr("hachimi_ray.serve.local.serve_until_stopped", lambda *arguments: None)
    if page.name == "store-format.md":
        run("hachimi extract prompts.txt --out store", capsys)
    for language, code in blocks(page):
        if language == "python" and not NEEDS_MORE.search(re.sub(r"#.*", "", code)):
            exec(code.replace('size="full"', 'size="tiny"'), {})
        elif language == "sh":
            for line in code.replace("\\\n", "").splitlines():
                if line.startswith("hachimi "):
                    run(line.replace("s3://", ""), capsys)
        elif language == "console":
            replay(code, capsys)


def replay(session, capsys):
    """Runs the commands of a terminal session, which must print the lines that it shows."""
    for command, *shown in map(str.splitlines, session.split("$ ")[1:]):
        if command.startswith("hachimi "):
            assert set(shown) - {"  ..."} <= set(run(command, capsys).splitlines())
        else:
            subprocess.run(shlex.split(command), check=True)


def run(line, capsys):
    with pytest.raises(SystemExit) as stop:
        main(shlex.split(line, comments=True)[1:])
    printed = capsys.readouterr()
    assert stop.value.code == 0, f"{line}\n{printed.err}"
    return printed.out


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert Path(target).exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
