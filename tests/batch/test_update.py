"""`hachimi update`, run in this process with the encoder that spells its input."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from hachimi_ray import Store
from hachimi_ray.batch.recipe import ONE_OFF
from hachimi_ray.cli import main
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions
from tests.batch.fakes import Spelling, assert_spells, captioned, other_tokenizer, to_format_1, write_lines
from tests.lifecycle import exported
from tests.stores import build_store


@pytest.fixture
def hachimi(tmp_path, tiny_model, monkeypatch, capsys):
    """Runs a command and returns what it printed. All but `update` run in tmp_path, where `model` is the model."""
    monkeypatch.setattr("hachimi_ray.batch.steps.encode.encode_on_ray", Spelling())
    monkeypatch.setattr("hachimi_ray.batch.steps.encode.FEW_WINDOWS", 0)
    (tmp_path / "model").symlink_to(tiny_model)
    (tmp_path / "elsewhere").mkdir()

    def run(line, status=0):
        command, *arguments = line.replace("STORE", str(tmp_path / "store")).split()
        monkeypatch.chdir(tmp_path / "elsewhere" if command == "update" else tmp_path)
        if command == "extract":
            arguments = ["--out", "store", "--model", "model", *arguments]
        with pytest.raises(SystemExit) as exit:
            main([command, *arguments])
        printed = "".join(capsys.readouterr())
        assert exit.value.code == status, printed
        return printed

    return run


def prompts(store):
    return [item["prompt"] for item in Store(store)]


def write_lora(file):
    layer = "lora_te1_text_model_encoder_layers_0_mlp_fc1"
    save_file(
        {f"{layer}.lora_down.weight": torch.full((1, 64), 0.01), f"{layer}.lora_up.weight": torch.ones(256, 1)}, file
    )


def test_an_edit_reaches_the_store_and_every_export_from_another_folder(hachimi, tmp_path, tiny_model):
    images = captioned(tmp_path / "images", {"a": "a fox", "b": "a lake"})
    hachimi("extract images --prefix ohwx --max-windows 2")
    for export in ("kohya --max-tokens 150", "files --out files", "parquet"):
        hachimi(f"export store --format {export}")
    captioned(images, {"b": "old trees", "c": "a boat"})
    assert "Would refresh" in hachimi("update STORE --dry-run") and Store(tmp_path / "store").version == 1
    printed = hachimi("update STORE")
    assert "kohya: 2 written" in printed and "Warning" not in printed.replace("Warning: This store was made with r", "")
    assert_spells(tmp_path / "store", ["ohwx a fox", "ohwx old trees", "ohwx a boat"], tiny_model, max_windows=2)
    expected = {item["id"]: item["text_embeds"].numpy() for item in Store(tmp_path / "store")}
    assert {len(text) for _, text in exported.kohya(images)} == {152}
    for found in (
        exported.kohya(images),
        exported.files(tmp_path / "files"),
        exported.parquet(tmp_path / "store/exports/parquet"),
    ):
        assert {id: text[:76].tobytes() for id, text in found} == {
            id: text[:76].tobytes() for id, text in expected.items()
        }
    assert "version 2, unchanged" in hachimi("update STORE")


def test_every_option_is_recorded_and_paths_are_absolute(hachimi, tmp_path):
    write_lines(tmp_path / "a.txt", ["a fox"])
    write_lora(tmp_path / "ink.safetensors")
    hachimi("extract a.txt --lora ink.safetensors:0.5 --layer -3 --storage int8 --verify")
    recipe = json.loads((tmp_path / "store/commands/extract.json").read_text())
    recorded = {*recipe["model"], *recipe["run"], *recipe["groups"][0]["options"], *ONE_OFF}
    assert recorded == {f.name for kind in (ModelOptions, InputOptions, RunOptions) for f in dataclasses.fields(kind)}
    assert "unchanged" in hachimi("update STORE")


def test_a_pattern_is_matched_again_and_a_flag_replaces_its_recorded_value_for_good(hachimi, tmp_path):
    write_lines(tmp_path / "a.txt", ["a fox"])
    hachimi("extract *.txt --prefix ohwx --suffix art")
    write_lines(tmp_path / "b.txt", ["a lake"])
    hachimi("update STORE --suffix=")
    (tmp_path / "a.txt").unlink()
    hachimi("update STORE")
    assert prompts(tmp_path / "store") == ["ohwx a lake"]


@pytest.mark.parametrize(
    ("given", "flags", "error"),
    [
        ("dataset.toml", "--prefix ohwx", "Set caption_prefix in the config"),
        ("images", "--variants 8", "--variants needs --shuffle-tags"),
        ("images", "--column text", "--column doesn't apply"),
    ],
)
def test_a_flag_that_extract_refuses_for_these_inputs_is_refused_and_not_recorded(
    hachimi, tmp_path, given, flags, error
):
    captioned(tmp_path / "images", {"a": "fox, red"})
    (tmp_path / "dataset.toml").write_text(
        '[[datasets]]\n[[datasets.subsets]]\nimage_dir = "images"\nclass_tokens = "a"'
    )
    hachimi(f"extract {given}")
    recorded = (tmp_path / "store/commands/extract.json").read_text()
    assert error in hachimi(f"update STORE {flags}", status=2)
    assert (tmp_path / "store/commands/extract.json").read_text() == recorded


def test_a_run_that_changes_no_row_is_still_the_last_run(hachimi, tmp_path):
    write_lines(tmp_path / "a.txt", ["a fox"])
    hachimi("extract a.txt")
    assert "unchanged" in hachimi("extract *.txt")
    hachimi("extract a.txt --prefix ohwx --dry-run")
    write_lines(tmp_path / "b.txt", ["a lake"])
    hachimi("update STORE")
    assert prompts(tmp_path / "store") == ["a fox", "a lake"]


def test_appended_inputs_are_read_again_with_their_own_options_and_kept_if_they_are_gone(hachimi, tmp_path):
    for name, options in (("b", "--prefix ohwx"), ("a", "--append")):
        write_lines(tmp_path / f"{name}.txt", [f"fox {name}"])
        hachimi(f"extract {name}*.txt {options}")
    for name in ("b", "b2"):
        write_lines(tmp_path / f"{name}.txt", [f"lake {name}"])
    hachimi("update STORE")
    assert prompts(tmp_path / "store") == (rows := ["ohwx lake b", "fox a", "ohwx lake b2"])
    (tmp_path / "a.txt").unlink()
    write_lines(tmp_path / "b3.txt", ["a boat"])
    assert "their rows stay as they are" in hachimi("update STORE")
    assert prompts(tmp_path / "store") == [*rows, "ohwx a boat"]
    write_lines(tmp_path / "b.txt", ["a hen"])
    assert "b.txt has changed" in hachimi("update STORE", 2)


def test_what_cannot_be_repeated_is_named(hachimi, tmp_path, tiny_model):
    assert "There is no store" in hachimi("update STORE", 2)
    build_store(["a fox"], out=tmp_path / "store", model=tiny_model, encode=Spelling())
    assert "Python list" in hachimi("update STORE", 2)
    write_lines(tmp_path / "a.txt", ["a fox"])
    hachimi("extract a.txt")
    (tmp_path / "a.txt").unlink()
    assert "a.txt is gone" in hachimi("update STORE", 2)


def test_a_failed_export_is_named_and_does_not_stop_the_others(hachimi, tmp_path):
    images = captioned(tmp_path / "images", {"a": "a fox"})
    hachimi("extract images")
    for format in ("kohya", "parquet"):
        hachimi(f"export store --format {format}")
    (images / "a_te_outputs.npz").write_bytes(b"kohya's own")
    captioned(images, {"a": "a lake"})
    assert "written (" not in hachimi("update STORE --no-exports")
    printed = hachimi("update STORE", 1)
    assert "parquet: 1 written" in printed and "1 export(s) are not" in printed and "--overwrite" in printed
    assert "kohya: 1 written" in hachimi("update STORE --overwrite")


def test_exports_move_with_a_store_but_a_copy_leaves_the_originals_alone(hachimi, tmp_path):
    write_lines(tmp_path / "a.txt", ["a fox"])
    hachimi("extract a.txt")
    for out in ("store/mine", "outside", "deleted"):
        hachimi(f"export store --format files --out {out}")
    shutil.rmtree(tmp_path / "deleted")
    before = (tmp_path / "outside/0.safetensors").read_bytes()
    copy = shutil.copytree(tmp_path / "store", tmp_path / "copy")
    assert "is a copy" in hachimi(f"update {copy} --prefix ohwx")
    assert (tmp_path / "outside/0.safetensors").read_bytes() == (tmp_path / "store/mine/0.safetensors").read_bytes()
    assert (copy / "mine/0.safetensors").read_bytes() != before
    shutil.rmtree(tmp_path / "store")
    assert "that folder is gone" in hachimi(f"update {copy}")
    assert (tmp_path / "outside/0.safetensors").read_bytes() == (copy / "mine/0.safetensors").read_bytes()
    assert not (tmp_path / "deleted").exists() and not (tmp_path / "store").exists()


@pytest.mark.parametrize("given", ["images", "*.txt"])
def test_a_store_that_was_copied_with_its_input_does_not_silently_follow_the_original(hachimi, tmp_path, given):
    for project, caption in (("one", "a fox"), ("two", "a lake")):
        (tmp_path / project).mkdir()
        captioned(tmp_path / project / "images", {"a": caption})
        write_lines(tmp_path / project / "a.txt", [caption])
    hachimi(f"extract one/{given} --out one/store")
    copy = shutil.copytree(tmp_path / "one/store", tmp_path / "two/store")
    problem = f"Its input is still {tmp_path}/one/{given}, and not {tmp_path}/two/{given}."
    assert problem in hachimi(f"update {copy}", 2) and problem in hachimi(f"export {copy} --format files")
    (tmp_path / "link").symlink_to("one")
    assert "unchanged" in hachimi(f"update {tmp_path}/link/store")
    hachimi(f"extract two/{given} --out {copy}")
    assert "Its input" not in hachimi(f"update {copy}") and prompts(copy) == ["a lake"]


@pytest.mark.parametrize("older", [to_format_1, lambda store: None], ids=["format 1", "format 2"])
def test_an_older_store_says_what_it_did_not_record_and_asks_for_what_matters(hachimi, tmp_path, tiny_model, older):
    write_lines(tmp_path / "a.txt", ["a fox"])
    write_lora(lora := tmp_path / "ink.safetensors")
    tokenizer = other_tokenizer(tiny_model, tmp_path / "tokenizer")
    hachimi(f"extract a.txt --prefix ohwx --layer -3 --lora {lora} --tokenizer {tokenizer}")
    shutil.rmtree(tmp_path / "store/commands")
    older(tmp_path / "store")
    write_lines(tmp_path / "a.txt", ["a fox", "a lake"])
    assert "made with --lora" in hachimi("update STORE", 2)
    assert "Pass the same --tokenizer" in hachimi(f"update STORE --lora {lora}", 2)
    printed = hachimi(f"update STORE --lora {lora} --tokenizer {tokenizer}")
    assert "These are not: any pattern" in printed and "encoded     1" in printed and "No export is recorded" in printed
    assert prompts(tmp_path / "store") == ["ohwx a fox", "ohwx a lake"]
    assert "no record" not in hachimi("update STORE")


def test_the_first_releases_quantized_store_is_updated_with_its_own_encoder(hachimi, tmp_path):
    write_lines(tmp_path / "a.txt", ["a fox"])
    hachimi("extract a.txt --quantize int8")
    identity = Store(tmp_path / "store").identity
    to_format_1(tmp_path / "store")
    write_lines(tmp_path / "a.txt", ["a lake"])
    assert "no record" in hachimi("update STORE")
    assert (Store(tmp_path / "store").identity, prompts(tmp_path / "store")) == (identity, ["a lake"])


def test_a_damaged_record_is_never_followed(hachimi, tmp_path):
    write_lines(tmp_path / "a.txt", ["a fox"])
    hachimi("extract a.txt --prefix ohwx")
    hachimi("export store --format files")
    for file in Path(tmp_path / "store/commands").iterdir():
        file.write_text(file.read_text().replace("ohwx", "ohwy").replace("files", "filet"))
    printed = hachimi("update STORE")
    assert "no record" in printed and "is damaged" in printed
    assert prompts(tmp_path / "store") == ["ohwx a fox"]


def test_a_dataset_config_with_relative_paths_is_updated_from_another_folder(hachimi, tmp_path):
    images = captioned(tmp_path / "images", {"a": "fox, red, snow"})
    (tmp_path / "configs").mkdir()
    config = '[[datasets]]\n[[datasets.subsets]]\nimage_dir = "images"\ncaption_extension = ".txt"\n'
    (tmp_path / "configs/dataset.toml").write_text(config)
    hachimi("extract configs/dataset.toml")
    hachimi("export store --format kohya")
    captioned(images, {"a": "fox, blue, snow"})
    (tmp_path / "configs/dataset.toml").write_text(config + "shuffle_caption = true\n")
    assert "kohya: 1 written" in hachimi("update STORE")
    store = Store(tmp_path / "store")
    assert (exported.kohya(images)[0][1] == store.by_prompt("fox, blue, snow")["text_embeds"].numpy()).all()
    assert len({store.set_epoch(epoch) or store[0]["prompt"] for epoch in range(8)}) > 1


def test_settings_in_a_uri_are_not_recorded_but_those_of_the_store_reach_its_bucket(
    hachimi, s3, s3_server, flaky_s3, tmp_path
):
    settings = f"?endpoint_override=127.0.0.1:{s3_server.port}&scheme=http&region=us-east-1"
    bucket = Location(s3 + settings)
    (bucket / "a.txt").write(b"a fox")
    hachimi(f"extract {s3}/a.txt{settings} --out {s3}/store{settings}")
    hachimi(f"export {s3}/store{settings} --format files --out {s3}/files{settings}")
    (bucket / "a.txt").write(b"a lake")
    assert "files: 1 written" in hachimi(f"update {s3}/store{settings}")
    commands = bucket / "store/commands"
    assert not [info for info in commands.list() if b"endpoint" in (commands / info.base_name).read()]
    hachimi(f"extract {s3}/a.txt{settings}")
    assert "credentials or settings" in hachimi("update STORE", 2)
    assert not flaky_s3.requests
