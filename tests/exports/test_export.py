"""What holds for every format."""

import os
import shutil
import threading
import tracemalloc
from types import SimpleNamespace

import pytest

from hachimi_ray.errors import DamageError, HachimiError, InputError
from hachimi_ray.exports.export import export
from hachimi_ray.exports.formats import files
from hachimi_ray.location import Location
from tests.batch.fakes import Spelling
from tests.exports.conftest import SDXL_FORMATS
from tests.stores import build_store

ROWS = [{"name": str(n), "prompt": f"fox number {n}"} for n in range(6)]


@pytest.fixture(scope="module")
def store(tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported") / "store"
    build_store(ROWS, out=out, model=tiny_model, id_column="name")
    return out


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("format", SDXL_FORMATS)
def test_a_second_export_writes_only_what_is_missing(store, tmp_path, format):
    first, _ = export(store, format, tmp_path)
    assert first.bytes == sum(map(len, contents(tmp_path).values()))
    second, _ = export(store, format, tmp_path)
    assert (second.written, second.unchanged) == (0, first.written)
    (tmp_path / min(contents(tmp_path))).unlink()
    assert export(store, format, tmp_path)[0].written == 1


@pytest.mark.slow
@pytest.mark.parametrize("format", SDXL_FORMATS)
@pytest.mark.parametrize("content", [b"", b"mine", b"\0" * 3000, bytes(range(256)) * 40], ids=len)
def test_a_file_that_we_did_not_write_is_replaced_only_with_overwrite(store, tmp_path, format, content):
    _, plan = export(store, format, tmp_path / "first")
    name = os.path.relpath(list(plan.outputs.values())[-1].file.path, tmp_path / "first")
    (tmp_path / "out" / name).parent.mkdir(parents=True)
    (tmp_path / "out" / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*--overwrite"):
        export(store, format, tmp_path / "out")
    assert contents(tmp_path / "out") == {name: content}
    export(store, format, tmp_path / "out", overwrite=True)
    assert contents(tmp_path / "out") == contents(tmp_path / "first")


@pytest.mark.parametrize("format", SDXL_FORMATS)
def test_a_file_cut_short_is_not_taken_for_current(store, tmp_path, format):
    _, plan = export(store, format, tmp_path)
    file = list(plan.outputs.values())[-1].file.path
    os.truncate(file, os.path.getsize(file) // 2)
    if format in ("kohya", "ai-toolkit", "simpletuner"):  # a trainer that was killed leaves such a cache
        assert export(store, format, tmp_path)[0].written == 1
    else:
        with pytest.raises(InputError, match="--overwrite"):
            export(store, format, tmp_path)


def test_a_failed_export_leaves_only_whole_files_and_the_next_goes_on(store, tmp_path, monkeypatch):
    export(store, "files", tmp_path / "whole")
    write, turns = files._write, threading.Semaphore(2)

    def fill_the_disk(stored, places, stream, label):
        if turns.acquire(blocking=False):
            return write(stored, places, stream, label)
        stream.write(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(HachimiError, match="No space left"):
        patch.setattr(files, "_write", fill_the_disk)
        export(store, "files", tmp_path / "out")
    done = contents(tmp_path / "out")
    assert len(done) == 2
    assert done.items() < contents(tmp_path / "whole").items()
    (tmp_path / "out" / f".hachimi-{'0' * 32}.tmp").write_bytes(b"left by a killed export")
    assert export(store, "files", tmp_path / "out")[0].written == 4
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_only_this_stores_old_files_are_removed(store, with_ids, tmp_path, caplog):
    out = tmp_path / "out"
    export(store, "files", out)
    (out / "model.safetensors").write_bytes(b"mine")
    export(with_ids([("a", "a fox"), ("b", "a lake")]), "files", out)
    assert export(with_ids([("a", "a fox")]), "files", out)[0].removed == 1
    assert {file.stem for file in out.iterdir()} == {*"012345a", "model"}
    assert "another store" in caplog.text


def test_an_export_that_cannot_fit_is_refused(store, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    with pytest.raises(InputError, match="free"):
        export(store, "files", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_plan_is_not_held_in_memory(extracted, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(files, "_write", lambda stored, places, stream, label: None)
    monkeypatch.setattr("hachimi_ray.workers.THREADS", 1)
    monkeypatch.setattr("hachimi_ray.store.verify.file_checksum", lambda file: file.name)  # it has a large buffer
    store = extracted(["a fox"] * 3000, encode=Spelling())
    tracemalloc.start()
    try:
        assert export(store, "files", tmp_path / "out")[0].written == 3000
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 200 * 3000


def test_a_store_that_cannot_be_written_to_is_still_exported(extracted, tmp_path, caplog):
    store = extracted(["a fox"], encode=Spelling())
    (store / "commands").touch()  # permissions would not stop root
    assert export(store, "files", tmp_path / "out")[0].written == 1
    assert "will not refresh it" in caplog.text


def test_bad_arguments_are_refused_by_name(store, tmp_path):
    (tmp_path / "file").touch()
    for arguments, keywords, message in [
        (["npz"], {}, "--format takes"),
        (["files"], {"max_tokens": 77}, "--max-tokens takes"),
        (["files", ""], {}, "--out is empty"),
        (["files", tmp_path / "file"], {}, "is a file"),
        (["files", tmp_path / "file" / "below"], {}, "not a folder"),
        (["parquet", store / "index"], {}, "store's own files"),
    ]:
        with pytest.raises(InputError, match=message):
            export(store, *arguments, **keywords)


def test_a_damaged_store_is_refused_before_anything_is_written(extracted, tmp_path):
    store = extracted(ROWS, shard_windows=2)
    max(store.glob("shards/*/*")).unlink()
    with pytest.raises(DamageError, match="is missing"):
        export(store, "files", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_every_format_exports_to_object_storage(store, s3, tmp_path):
    for format in SDXL_FORMATS:
        export(store, format, tmp_path / format)
        export(store, format, f"{s3}/{format}")
        out = Location(f"{s3}/{format}")
        names = [info.path.removeprefix(f"{out.path}/") for info in out.list(recursive=True)]
        assert {name: (out / name).read() for name in names} == contents(tmp_path / format)
        assert export(store, format, f"{s3}/{format}")[0].written == 0


@pytest.mark.slow
def test_the_command_prints_the_settings_and_imports_neither_ray_nor_torch(hachimi, store, tmp_path):
    arguments = ("export", store, "--format", "kohya", "--out", tmp_path, "--max-tokens", 150)
    run = hachimi(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith("6 written")
    assert "--max_token_length 150" in run.stdout
    assert "random weights" in run.stderr
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "pyarrow" in imported
    assert not imported & {"ray", "torch"}


@pytest.mark.slow
def test_the_command_reports_a_refusal_in_one_line(hachimi, store):
    run = hachimi("export", store, "--format", "kohya")
    assert (run.returncode, run.stdout, len(run.stderr.splitlines())) == (2, "", 1)
