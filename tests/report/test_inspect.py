import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from hachimi_ray.cli import build_app
from tests.exports.expected import long_caption
from tests.stores import build_store, encode_here


def inspect(*arguments):
    return CliRunner().invoke(build_app(), ["inspect", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def original(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inspected")
    prompts = ["a fox", "a fox", "\x1b[2Ja [red]lake", long_caption(tiny_model, 100)]
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts) + "{oops\n")
    build_store(folder / "rows.jsonl", out=folder / "store", model=tiny_model, on_error="skip", shard_windows=2)
    return folder / "store"


@pytest.fixture
def store(original, tmp_path):
    return shutil.copytree(original, tmp_path / "store")


def test_the_summary_gives_counts_encoder_and_rows_as_plain_text(store):
    run = inspect(store)
    assert run.exit_code == 0
    for part in (
        "4, of which 1 truncated at 75",
        "random weights",
        "Family      sdxl",
        "[77, 192]",
        "rows.jsonl (jsonl, 4 rows)",
        "line 5",
    ):
        assert part in run.stdout
    assert r"\x1b[2Ja [red]lake" in run.stdout


def test_json_is_all_that_is_printed(store, tmp_path):
    summary = json.loads(inspect(store, "--json", "--verify", "--html", tmp_path / "report.html").stdout)
    shards = list(store.glob("shards/*/*"))
    assert (summary["rows"], summary["truncated"], summary["skipped"], summary["damage"]) == (4, 1, 1, [])
    assert (summary["shards"], summary["bytes"]) == (len(shards), sum(file.stat().st_size for file in shards))
    assert summary["encoder"]["identity"] == shards[0].parent.name


@pytest.mark.parametrize(
    ("pattern", "harm"),
    [("shards/*/*", Path.unlink), ("shards/*/*", lambda file: os.truncate(file, 999)), ("index/*", Path.unlink)],
)
def test_a_missing_or_short_file_is_noticed_without_verify(store, pattern, harm):
    file = min(store.glob(pattern))
    harm(file)
    run = inspect(store)
    assert run.exit_code == 1
    assert str(file) in run.stdout
    assert "--verify" in run.stderr


def test_missing_tables_of_keys_and_shards_are_noticed(store):
    shutil.rmtree(store / "keys")
    run = inspect(store, "--json")
    assert run.exit_code == 1
    assert {entry["problem"] for entry in json.loads(run.stdout)["damage"]} == {"is missing"}


def test_a_changed_byte_is_found_by_verify_and_shown_in_the_page(store, tmp_path):
    file = min(store.glob("shards/*/*"))
    data = bytearray(file.read_bytes())
    data[-9] ^= 1
    file.write_bytes(data)
    assert inspect(store).exit_code == 0
    run = inspect(store, "--verify", "--html", tmp_path / "report.html")
    assert run.exit_code == 1
    assert f"{file} does not match its checksum" in run.stdout
    assert file.name in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("lost", "options"),
    [("index/*", []), pytest.param("encoders/*.safetensors", ["--quantize=int8"], marks=pytest.mark.slow)],
)
def test_the_repair_that_it_prints_works(tiny_model, tmp_path, monkeypatch, lost, options):
    monkeypatch.setattr("hachimi_ray.batch.steps.encode.encode_on_ray", encode_here())
    (tmp_path / "prompts.txt").write_text("a fox\na hen")
    store, app = tmp_path / "my store", build_app()
    given = [str(tmp_path / "prompts.txt"), f"--out={store}", f"--model={tiny_model}", *options]
    assert CliRunner().invoke(app, ["extract", *given]).exit_code == 0
    min(store.glob(lost)).unlink()
    _, *command = shlex.split(re.search("`(.+?)`", " ".join(inspect(store, "--verify").stderr.split()))[1])
    repair = CliRunner().invoke(app, command + given * (command[0] == "extract"))
    assert repair.exit_code == 0, repair.output
    assert inspect(store, "--verify").exit_code == 0


def test_bad_arguments_give_status_2_and_harm_no_file(store, tmp_path):
    (tmp_path / "prompts.txt").write_text("mine")
    for arguments, message in [
        ([tmp_path / "absent"], "no store"),
        ([store, "--html", tmp_path / "prompts.txt"], ".html"),
        ([store, "--html", tmp_path / "prompts.txt" / "report.html"], "Can't write"),
    ]:
        run = inspect(*arguments)
        assert run.exit_code == 2
        assert message in run.stderr
    assert (tmp_path / "prompts.txt").read_text() == "mine"
