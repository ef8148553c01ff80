"""`hachimi update`, run in this process with the encoder that spells its input."""

import dataclasses
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from hachimi_ray import Store
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions
from hachimi_ray.store.manifest import read_manifest
from hachimi_ray.store.record import ONE_OFF
from hachimi_ray.store.unfinished import read_unfinished
from tests.batch.fakes import (
    Spelling,
    assert_spells,
    captioned,
    flip,
    to_format_1,
    without_recipe,
    write_lines,
)
from tests.batch.shell import prompts
from tests.lifecycle import exported
from tests.stores import build_store


def write_lora(file):
    layer = "lora_te1_text_model_encoder_layers_0_mlp_fc1"
    save_file(
        {f"{layer}.lora_down.weight": torch.full((1, 64), 0.01), f"{layer}.lora_up.weight": torch.ones(256, 1)}, file
    )


def test_an_edit_reaches_the_store_and_every_export_from_another_folder(shell, tmp_path, tiny_model):
    images = captioned(tmp_path / "images", {"a": "a fox", "b": "a lake"})
    shell("extract images --prefix ohwx --max-windows 2")
    for export in ("kohya --max-tokens 150", "files --out files", "parquet"):
        shell(f"export store --format {export}")
    captioned(images, {"b": "old trees", "c": "a boat"})
    assert "Would refresh" in shell("update STORE --dry-run") and Store(tmp_path / "store").version == 1
    printed = shell("update STORE")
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
    assert "version 2, unchanged" in shell("update STORE")


def test_every_option_is_recorded_and_paths_are_absolute(shell, tmp_path):
    write_lines(tmp_path / "a.txt", ["a fox"])
    write_lora(tmp_path / "ink.safetensors")
    shell("extract a.txt --lora ink.safetensors:0.5 --layer -3 --storage int8 --verify")
    recipe = json.loads((tmp_path / "store/manifests/000001.json").read_text())["recipe"]
    recorded = {*recipe["model"], *recipe["run"], *recipe["groups"][0]["options"], *ONE_OFF}
    assert recorded == {f.name for kind in (ModelOptions, InputOptions, RunOptions) for f in dataclasses.fields(kind)}
    assert "unchanged" in shell("update STORE")


def test_a_pattern_is_matched_again_and_a_flag_replaces_its_recorded_value_for_good(shell, tmp_path):
    write_lines(tmp_path / "a.txt", ["a fox"])
    shell("extract *.txt --prefix ohwx --suffix art")
    write_lines(tmp_path / "b.txt", ["a lake"])
    shell("update STORE --suffix=")
    (tmp_path / "a.txt").unlink()
    shell("update STORE")
    assert prompts(tmp_path / "store") == ["ohwx a lake"]


@pytest.mark.parametrize(
    ("given", "flags", "error"),
    [
        ("dataset.toml", "--prefix ohwx", "Set caption_prefix in the config"),
        ("images", "--variants 8", "--variants needs --shuffle-tags"),
        ("images", "--column text", "--column doesn't apply"),
    ],
)
def test_a_flag_that_extract_refuses_for_these_inputs_is_refused_and_not_recorded(shell, tmp_path, given, flags, error):
    captioned(tmp_path / "images", {"a": "fox, red"})
    (tmp_path / "dataset.toml").write_text(
        '[[datasets]]\n[[datasets.subsets]]\nimage_dir = "images"\ncaption_extension = ".txt"'
    )
    shell(f"extract {given}")
    assert error in shell(f"update STORE {flags}", status=2)
    assert Store(tmp_path / "store").version == 1


def test_a_run_that_changes_no_row_is_still_the_last_run(shell, tmp_path):
    write_lines(tmp_path / "a.txt", ["a fox"])
    shell("extract a.txt")
    assert "unchanged" in shell("extract *.txt")
    shell("extract a.txt --prefix ohwx --dry-run")
    write_lines(tmp_path / "b.txt", ["a lake"])
    shell("update STORE")
    assert prompts(tmp_path / "store") == ["a fox", "a lake"]


def test_where_and_how_fast_a_run_works_is_recorded_only_with_another_change(shell, tmp_path):
    write_lines(tmp_path / "a.txt", ["a fox"])
    shell("extract a.txt --batch-size 4")
    for again in ("extract a.txt", "update STORE"):
        assert "version 1, unchanged" in shell(f"{again} --batch-size 8 --actors 2 --gpus-per-actor 0 --address local")
    write_lines(tmp_path / "a.txt", ["a dog"])
    shell("update STORE --batch-size 8")
    assert read_manifest(Location(tmp_path / "store")).recipe["model"]["batch_size"] == 8


def test_appended_inputs_are_read_again_with_their_own_options_and_kept_on_request_if_they_are_gone(shell, tmp_path):
    for name, options in (("b", "--prefix ohwx"), ("a", "--append")):
        write_lines(tmp_path / f"{name}.txt", [f"fox {name}"])
        shell(f"extract {name}*.txt {options}")
    for name in ("b", "b2"):
        write_lines(tmp_path / f"{name}.txt", [f"lake {name}"])
    shell("update STORE")
    assert prompts(tmp_path / "store") == (rows := ["ohwx lake b", "fox a", "ohwx lake b2"])
    (tmp_path / "a.txt").unlink()
    write_lines(tmp_path / "b3.txt", ["a boat"])
    assert "may be stale" in (printed := shell("update STORE", 2)) and "add --append" in printed
    assert prompts(tmp_path / "store") == rows
    assert "a.txt stay as they are" in shell("update STORE --append")
    assert prompts(tmp_path / "store") == [*rows, "ohwx a boat"]
    write_lines(tmp_path / "b.txt", ["a hen"])
    printed = shell("update STORE --append", 2)
    assert "b.txt has changed" in printed
    shell.follow(printed)
    assert prompts(tmp_path / "store") == ["ohwx a hen", "ohwx lake b2", "ohwx a boat"]


@pytest.mark.parametrize(("choice", "rows"), [(0, ["fox b"]), (1, ["an edit", "fox b"])], ids=["drop", "follow"])
def test_an_appended_input_that_was_moved_and_edited_is_dropped_or_followed(shell, tmp_path, choice, rows):
    for name in "ab":
        write_lines(tmp_path / f"{name}.txt", [f"fox {name}"])
        shell(f"extract {name}.txt --append")
    write_lines((tmp_path / "a.txt").rename(tmp_path / "moved.txt"), ["an edit"])
    shell.follow(shell("update STORE", 2), choice, replacing=("a.txt", "moved.txt"))
    assert "unchanged" in shell("update STORE") and prompts(tmp_path / "store") == rows


def test_overwrite_without_all_inputs_prints_the_commands_for_those_that_remain(shell, tmp_path, other_model):
    for name, options in (("a", "--prefix ohwx"), ("b", "--append --suffix art"), ("c", "--append")):
        write_lines(tmp_path / f"{name}.txt", [f"fox {name}"])
        shell(f"extract {name}.txt {options}")
    (tmp_path / "b.txt").unlink()
    shell.follow(shell(f"update STORE --model {other_model} --overwrite", 2))
    assert_spells(tmp_path / "store", ["ohwx fox a", "fox c"], other_model)
    assert read_manifest(Location(tmp_path / "store")).encoder.model == str(other_model)


def test_the_command_for_an_input_that_has_moved_keeps_its_options_and_exports(shell, tmp_path):
    images = captioned(tmp_path / "images", {"a": "a fox"})
    shell("extract images --prefix 'ohwx $man' --max-windows 2")
    shell("export store --format kohya")
    moved = captioned(images.rename(tmp_path / "moved"), {"b": "a dog"})
    shell.follow(shell("update STORE", 2), replacing=(str(images), str(moved)))
    assert prompts(tmp_path / "store") == ["ohwx $man a fox", "ohwx $man a dog"] and len(exported.kohya(moved)) == 2


@pytest.mark.parametrize("damaged", ["index/*", "keys/*", "shards/*/*"])
def test_the_command_for_a_damaged_file_repairs_it_with_the_recorded_options(shell, tmp_path, tiny_model, damaged):
    write_lines(tmp_path / "a.txt", ["a fox"])
    shell("extract a.txt --prefix ohwx")
    for file in (tmp_path / "store").glob(damaged):
        flip(file, 0.9)
    shell.follow(shell("export store --format files", 1))
    assert_spells(tmp_path / "store", ["ohwx a fox"], tiny_model)


def test_the_command_for_a_damaged_earlier_version_removes_it(shell, tmp_path):
    for prompt in ("a fox", "a dog"):
        write_lines(tmp_path / "a.txt", [prompt])
        shell("extract a.txt")
    (first := tmp_path / "store/manifests/000001.json").write_text("{")
    shell.follow(shell("gc store --yes", 1))
    assert not first.exists() and prompts(tmp_path / "store") == ["a dog"]


def test_the_command_that_resumes_a_run_still_drops_what_that_run_dropped(shell, tmp_path, monkeypatch):
    write_lines(tmp_path / "a.txt", ["a fox"])
    shell("extract a.txt --prefix ohwx --max-windows 2")
    with monkeypatch.context() as patch:
        patch.setattr("hachimi_ray.batch.steps.encode.encode_anywhere", Spelling(stop_at=1))
        shell("extract a.txt --prefix= --without max-windows", 130)
    root = Location(tmp_path / "store")
    shell.follow(f"`{read_unfinished(root, 1).command(root)}`")
    assert prompts(tmp_path / "store") == ["a fox"] and read_manifest(root).max_windows == 1


def test_what_cannot_be_repeated_is_named(shell, tmp_path, tiny_model):
    assert "There is no store" in shell("update STORE", 2)
    build_store(["a fox"], out=tmp_path / "store", model=tiny_model, encode=Spelling())
    assert "Python list" in shell("update STORE", 2)
    write_lines(tmp_path / "a.txt", ["a fox"])
    shell("extract a.txt")
    (tmp_path / "a.txt").unlink()
    assert "a.txt is gone" in shell("update STORE", 2)


def test_exports_move_with_a_store_but_a_copy_leaves_the_originals_alone(shell, tmp_path):
    write_lines(tmp_path / "a.txt", ["a fox"])
    shell("extract a.txt")
    for out in ("store/mine", "outside", "deleted"):
        shell(f"export store --format files --out {out}")
    shutil.rmtree(tmp_path / "deleted")
    before = (tmp_path / "outside/0.safetensors").read_bytes()
    copy = shutil.copytree(tmp_path / "store", tmp_path / "copy")
    assert "is a copy" in shell(f"update {copy} --prefix ohwx")
    assert (tmp_path / "outside/0.safetensors").read_bytes() == (tmp_path / "store/mine/0.safetensors").read_bytes()
    assert (copy / "mine/0.safetensors").read_bytes() != before
    shutil.rmtree(tmp_path / "store")
    assert "that folder is gone" in shell(f"update {copy}")
    assert (tmp_path / "outside/0.safetensors").read_bytes() == (copy / "mine/0.safetensors").read_bytes()
    assert not (tmp_path / "deleted").exists() and not (tmp_path / "store").exists()


@pytest.mark.parametrize("given", ["images", "*.txt"])
def test_a_store_that_was_copied_with_its_input_does_not_silently_follow_the_original(shell, tmp_path, given):
    for project, caption in (("one", "a fox"), ("two", "a lake")):
        (tmp_path / project).mkdir()
        captioned(tmp_path / project / "images", {"a": caption})
        write_lines(tmp_path / project / "a.txt", [caption])
    shell(f"extract one/{given} --out one/store --prefix ohwx")
    copy = shutil.copytree(tmp_path / "one/store", tmp_path / "two/store")
    problem = f"Its input is still {tmp_path}/one/{given}, and not {tmp_path}/two/{given}."
    printed = shell(f"update {copy}", 2)
    assert problem in printed
    (tmp_path / "link").symlink_to("one")
    assert "unchanged" in shell(f"update {tmp_path}/link/store")
    for choice, caption in ((1, "ohwx a fox"), (0, "ohwx a lake")):
        shell.follow(printed, choice)
        assert "Its input" not in shell(f"update {copy}") and prompts(copy) == [caption]


@pytest.mark.parametrize("older", [to_format_1, without_recipe], ids=["format 1", "format 2"])
def test_an_older_store_is_updated_once_an_extract_has_recorded_its_run(shell, out, tmp_path, older):
    write_lines(tmp_path / "a.txt", ["a fox"])
    shell("extract a.txt --prefix ohwx")
    older(out)
    assert "Run `hachimi extract` once" in shell("update STORE", 2)
    assert "hachimi update" not in shell("extract a.txt", 2)
    next(out.glob("shards/*/*")).unlink()
    assert "hachimi update" not in shell("inspect store", 1)
    shell("extract a.txt --prefix ohwx")
    write_lines(tmp_path / "a.txt", ["a fox", "a lake"])
    assert "encoded     1" in shell("update STORE") and prompts(out) == ["ohwx a fox", "ohwx a lake"]


@pytest.mark.parametrize("again", ["extract a.txt", "extract b.txt --append"])
def test_the_run_that_gives_an_older_store_its_record_keeps_its_encoder_and_rows(shell, out, tmp_path, again):
    for name in "ab":
        write_lines(tmp_path / f"{name}.txt", ["a fox"] * (1 + (name == "b")))
    shell("extract a.txt --quantize int8")
    identity = Store(out).identity
    to_format_1(out)
    assert "encoded     0" in shell(f"{again} --quantize int8")
    write_lines(tmp_path / "a.txt", ["a lake"])
    shell("update STORE")
    assert (Store(out).identity, prompts(out)) == (identity, ["a lake", *["a fox"] * 2 * ("append" in again)])


def test_a_dataset_config_with_relative_paths_is_updated_from_another_folder(shell, tmp_path):
    images = captioned(tmp_path / "images", {"a": "fox, red, snow"})
    (tmp_path / "configs").mkdir()
    config = '[[datasets]]\n[[datasets.subsets]]\nimage_dir = "images"\ncaption_extension = ".txt"\n'
    (tmp_path / "configs/dataset.toml").write_text(config)
    shell("extract configs/dataset.toml")
    shell("export store --format kohya")
    captioned(images, {"a": "fox, blue, snow"})
    (tmp_path / "configs/dataset.toml").write_text(config + "shuffle_caption = true\n")
    assert "kohya: 1 written" in shell("update STORE")
    store = Store(tmp_path / "store")
    assert (exported.kohya(images)[0][1] == store.by_prompt("fox, blue, snow")["text_embeds"].numpy()).all()
    assert len({store.set_epoch(epoch) or store[0]["prompt"] for epoch in range(8)}) > 1


def test_settings_in_a_uri_are_not_recorded_but_those_of_the_store_reach_its_bucket(
    shell, s3, s3_server, flaky_s3, tmp_path
):
    settings = f"?endpoint_override=127.0.0.1:{s3_server.port}&scheme=http&region=us-east-1"
    bucket = Location(s3 + settings)
    (bucket / "a.txt").write(b"a fox")
    shell(f"extract {s3}/a.txt{settings} --out {s3}/store{settings}")
    shell(f"export {s3}/store{settings} --format files --out {s3}/files{settings}")
    (bucket / "a.txt").write(b"a lake")
    assert "files: 1 written" in shell(f"update {s3}/store{settings}")
    for folder in (bucket / "store/commands", bucket / "store/manifests"):
        assert {b"endpoint" in (folder / info.base_name).read() for info in folder.list()} == {False}
    shell(f"extract {s3}/a.txt{settings}")
    printed = shell("update STORE", 2)
    assert "credentials or settings" in printed
    shell.follow(printed, replacing=("a.txt", f"a.txt{settings}"))
    shell(f"export store --format files --out {s3}/more{settings}")
    assert "credentials or settings" in shell(f"extract {s3}/a.txt{settings} --append", 1)
    assert "credentials or settings" in shell("update STORE --no-exports", 2)
    assert not flaky_s3.requests
