"""A run refreshes the store's exports, and fails if one stays outdated."""

import json
import runpy
import shutil
import sys

import pytest

from hachimi_ray import HachimiError, Store, extract
from hachimi_ray.store import manifest
from tests.batch.fakes import captioned, write_lines
from tests.batch.shell import prompts
from tests.conftest import ROOT
from tests.lifecycle import exported


def is_current(found, store):
    return {id: text.tobytes() for id, text in found} == {
        item["id"]: item["text_embeds"].numpy().tobytes() for item in Store(store)
    }


@pytest.fixture
def edited(shell, tmp_path):
    """A folder of images whose caption was edited after its kohya export."""
    images = captioned(tmp_path / "images", {"a": "a fox", "b": "a lake"})
    shell("extract images")
    shell("export store --format kohya")
    return captioned(images, {"a": "a dog"})


@pytest.mark.parametrize("way", ["command", "python", "job"])
def test_extracting_again_refreshes_an_export_unless_told_not_to(shell, edited, out, monkeypatch, way):
    def run(no_exports):
        flags = ["--no-exports"] * no_exports
        if way == "python":
            extract("images", out="store", model="model", no_exports=no_exports)
        elif way == "command":
            shell(" ".join(["extract images", *flags]))
        else:
            monkeypatch.setattr(sys, "argv", ["extract.py", "images", "--out", "store", "--model", "model", *flags])
            monkeypatch.setattr(sys, "path", list(sys.path))
            monkeypatch.setenv("PYTHONPATH", "")
            with pytest.raises(SystemExit, match="0"):
                runpy.run_path(str(ROOT / "jobs/extract.py"), run_name="__main__")

    run(no_exports=True)
    assert prompts(out) == ["a dog", "a lake"] and not is_current(exported.kohya(edited), out)
    run(no_exports=False)
    assert is_current(exported.kohya(edited), out)


def test_an_export_that_stays_outdated_fails_each_run_until_the_printed_command_mends_it(shell, edited, out):
    shell("export store --format parquet --as-stored")
    shell("extract images --out other")
    shell("export other --format kohya --overwrite")
    captioned(edited, {"a": "a hen"})
    printed = shell("extract images", 1)
    assert "parquet: 1 written" in printed and "1 export(s) are not" in printed
    with pytest.raises(HachimiError, match="The kohya export"):
        extract("images", out="store", model="model")
    shell.follow(shell("update STORE", 1), -1)
    assert is_current(exported.kohya(edited), out)
    shell("update STORE")


def test_another_encoder_reaches_the_exports(shell, edited, out, other_model):
    shell(f"extract images --model {other_model} --overwrite")
    assert is_current(exported.kohya(edited), out)


def test_a_run_on_other_inputs_forgets_the_exports_and_leaves_their_files(shell, edited, out, tmp_path):
    shell("export store --format files --as-stored")
    files = {file: file.read_bytes() for file in (*edited.glob("*.npz"), *out.glob("exports/files/*"))}
    captioned(tmp_path / "others", {"c": "a boat"})
    assert "Would refresh" in shell("extract images --dry-run")
    shell("extract others --dry-run --json")
    assert [each["status"] for each in json.loads(shell.stdout)["exports"]] == ["forgotten"] * 2
    assert shell("extract others").count("is no longer refreshed") == 2
    assert "export" not in shell("update STORE").replace(str(tmp_path), "")
    assert len(files) == 4 and all(file.read_bytes() == content for file, content in files.items())
    assert not list(tmp_path.glob("others/*.npz"))


def test_an_export_whose_folder_is_gone_is_skipped_and_the_printed_command_restores_it(shell, out, tmp_path):
    write_lines(tmp_path / "a.txt", ["a fox"])
    shell("extract a.txt")
    shell("export store --format files --out 'my files'")
    shutil.rmtree(tmp_path / "my files")
    write_lines(tmp_path / "a.txt", ["a dog"])
    printed = shell("extract a.txt")
    assert "that folder is gone" in printed and not (tmp_path / "my files").exists()
    shell.follow(printed)
    assert is_current(exported.files(tmp_path / "my files"), out)


def test_a_copy_of_a_store_leaves_the_exports_of_the_original_alone(shell, edited, out, tmp_path):
    shutil.copytree(out, tmp_path / "copy")
    assert "is a copy" in shell("extract images --out copy")
    assert is_current(exported.kohya(edited), out)


@pytest.mark.parametrize("again", ["update STORE", "extract *.txt"])
def test_replacing_the_only_file_that_a_pattern_matches_rewrites_the_export(shell, out, tmp_path, again):
    write_lines(tmp_path / "monday.txt", ["a fox", "a hen"])
    shell("extract *.txt")
    shell("export store --format files --out files")
    (tmp_path / "monday.txt").unlink()
    write_lines(tmp_path / "tuesday.txt", ["a dog"])
    shell(again)
    assert prompts(out) == ["a dog"] and is_current(exported.files(tmp_path / "files"), out)


def test_a_run_that_is_stopped_just_after_its_commit_is_still_the_last_run(shell, out, tmp_path, monkeypatch):
    def commit_and_stop(*arguments):
        manifest.write_manifest(*arguments)
        raise KeyboardInterrupt

    write_lines(tmp_path / "a.txt", ["a fox"])
    shell("extract a.txt")
    shell("export store --format files --out files")
    with monkeypatch.context() as patch:
        patch.setattr("hachimi_ray.batch.steps.commit.write_manifest", commit_and_stop)
        shell("extract *.txt --prefix ohwx --precision fp32", 130)
    write_lines(tmp_path / "b.txt", ["a lake"])
    shell("update STORE")
    assert prompts(out) == ["ohwx a fox", "ohwx a lake"] and is_current(exported.files(tmp_path / "files"), out)
    assert json.loads(max(out.glob("manifests/*")).read_text())["recipe"]["model"]["precision"] == "fp32"


def test_a_damaged_record_of_an_export_fails_the_run_until_it_is_deleted(shell, edited, out):
    (file,) = out.glob("commands/export-*")
    file.write_text(file.read_text().replace("kohya", "files"))
    assert f"The kohya export: Its record is damaged. Delete {file}," in shell("update STORE", 1)
    file.unlink()
    shell("update STORE")


@pytest.mark.parametrize("command", ["extract images", "update STORE"])
def test_the_summary_names_the_model_and_can_be_one_json_object(shell, edited, out, tmp_path, monkeypatch, command):
    model = str(tmp_path / "model")
    assert f"  family      sdxl\n  model       {model}\n" in shell(f"{command} --dry-run")
    monkeypatch.setattr("hachimi_ray.batch.steps.commit.end_run", lambda root: print("a library's remark"))
    assert "a library's remark" in shell(f"{command} --json")
    summary = json.loads(shell.stdout)
    expected = {"family": "sdxl", "model": model, "version": 2, "changed": True, "rows": 2, "encoded": 1, "reused": 1}
    assert summary | expected == summary
    assert [(each["format"], each["status"], each["written"]) for each in summary["exports"]] == [
        ("kohya", "refreshed", 1)
    ]
    next(out.glob("commands/export-*")).write_text("")
    shell(f"{command} --json", 1)
    assert [each["status"] for each in json.loads(shell.stdout)["exports"]] == ["failed"]
