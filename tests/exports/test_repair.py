"""Damage in a store never reaches an export, and a repair does."""

import pytest

from hachimi_ray.errors import DamageError
from hachimi_ray.exports.export import export
from hachimi_ray.store import verify
from tests.batch.fakes import shard_files
from tests.exports.conftest import SDXL_FORMATS
from tests.exports.test_export import ROWS, contents


def damage(file):
    data = bytearray(file.read_bytes())
    middle = len(data) // 2
    data[middle : middle + 64] = bytes(byte ^ 1 for byte in data[middle : middle + 64])
    file.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize("format", SDXL_FORMATS)
def test_a_changed_shard_is_refused_and_the_advice_repairs_it(extracted, tmp_path, format):
    store = extracted(ROWS, id_column="name")
    export(store, format, tmp_path / "sound")
    damage(max(shard_files(store), key=lambda file: file.stat().st_size))
    with pytest.raises(DamageError, match=r"does not match its checksum.*--verify"):
        export(store, format, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    export(extracted(ROWS, id_column="name", verify=True), format, tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "sound")


@pytest.mark.slow
@pytest.mark.parametrize("format", SDXL_FORMATS)
def test_overwrite_rewrites_a_file_whose_label_is_current(extracted, tmp_path, format):
    store, out = extracted(ROWS, id_column="name"), tmp_path / "out"
    export(store, format, out)
    sound = contents(out)
    damage(max(out.rglob("*")))
    assert export(store, format, out, overwrite=True)[0].unchanged == 0
    assert contents(out) == sound


def test_a_changed_index_footer_is_refused(extracted):
    store = extracted(ROWS, id_column="name")
    (index,) = store.glob("index/*")
    index.write_bytes(index.read_bytes().replace(b"parquet-cpp", b"parquet-cpq"))
    with pytest.raises(DamageError, match=r"index.*checksum"):
        export(store, "files")


def test_only_the_shards_of_files_that_are_written_are_read(extracted, tmp_path, monkeypatch):
    store, read, checksum = extracted(ROWS, id_column="name", shard_windows=2), [], verify.file_checksum
    export(store, "files", tmp_path / "out")
    monkeypatch.setattr(verify, "file_checksum", lambda file: read.append(file.name) or checksum(file))
    export(store, "files", tmp_path / "out")
    assert not [name for name in read if name.endswith(".safetensors")]
    (tmp_path / "out" / "3.safetensors").unlink()
    export(store, "files", tmp_path / "out")
    assert len([name for name in read if name.endswith(".safetensors")]) == 1
