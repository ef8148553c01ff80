import json
import shlex

import pytest
from typer.testing import CliRunner

from hachimi_ray import Store
from hachimi_ray.cli import build_app
from hachimi_ray.errors import StoreError
from hachimi_ray.location import Location
from tests.batch.fakes import Spelling, assert_spells, numbered, write_lines
from tests.report.test_inspect import inspect
from tests.stores import build_store


@pytest.fixture
def interrupt(tiny_model, tmp_path):
    def interrupt(*inputs, **options):
        with pytest.raises(KeyboardInterrupt):
            build_store(*inputs, out=tmp_path / "store", model=tiny_model, encode=Spelling(stop_at=4), **options)
        return tmp_path / "store"

    return interrupt


def test_an_unfinished_first_run_is_measured_and_its_command_resumes_it(interrupt, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "it's $(mine).txt", numbered(11))
    for done in (4, 8):
        result = inspect(interrupt("it's $(mine).txt", prefix="--ohwx; ", max_windows=2))
        assert result.exit_code == 2 and "no store" not in result.stderr
        assert f"{done} of 12 windows" in result.stderr
    moved = (tmp_path / "store").rename(tmp_path / "moved")
    with pytest.raises(StoreError, match="8 of 12 windows"):
        Store(moved)

    monkeypatch.chdir("/")
    monkeypatch.setattr("hachimi_ray.batch.steps.encode.encode_anywhere", encode := Spelling())
    command = shlex.split(inspect(moved).stderr.partition(": hachimi ")[2])
    assert CliRunner().invoke(build_app(), command, catch_exceptions=False).exit_code == 0
    assert encode.windows == 4
    assert_spells(moved, [f"--ohwx; {prompt}" for prompt in numbered(11)], tiny_model, max_windows=2)
    assert "Unfinished" not in inspect(moved).stdout


def test_an_unfinished_later_run_is_shown_beside_the_current_version(interrupt, tiny_model, tmp_path):
    build_store(["a hen"], out=tmp_path / "store", model=tiny_model, encode=Spelling())
    store = interrupt(numbered(10))
    result = inspect(store)
    assert result.exit_code == 0 and "4 of 10 windows" in result.stdout
    assert json.loads(inspect(store, "--json").stdout)["unfinished"] == {"encoded": 4, "windows": 10, "command": None}


def test_shards_without_a_record_of_their_run_are_counted(interrupt):
    store = interrupt(numbered(10))
    (store / "shards" / "unfinished.json").unlink(missing_ok=True)
    message = inspect(store).stderr
    assert "1 shard(s)" in message and "same command again" in message and "no store" not in message


def test_credentials_in_an_input_are_not_recorded(interrupt, s3, s3_server):
    environment = s3_server.environment
    secret = environment["AWS_SECRET_ACCESS_KEY"]
    (Location(s3) / "p.txt").write("\n".join(numbered(9)).encode())
    uri = s3.replace("//", f"//{environment['AWS_ACCESS_KEY_ID']}:{secret}@")
    store = interrupt(f"{uri}/p.txt")
    assert "4 of 10 windows" in inspect(store).stderr
    assert f"{secret}@" not in (store / "shards" / "unfinished.json").read_text()
