"""What earlier releases exported: export-v1 from store-v1, and commands-v1's Parquet file. Neither is written again."""

import shutil

import pytest

from hachimi_ray.errors import InputError
from hachimi_ray.exports.export import export
from tests.compatibility.test_store import HERE, STORE
from tests.exports.test_export import contents


def test_the_first_releases_files_are_replaced_once_with_overwrite(tmp_path):
    store, out = shutil.copytree(STORE, tmp_path / "store"), shutil.copytree(HERE / "export-v1", tmp_path / "out")
    with pytest.raises(InputError, match="--overwrite"):
        export(store, "files", out, as_stored=True)
    assert contents(out) == contents(HERE / "export-v1")
    assert export(store, "files", out, as_stored=True, overwrite=True)[0].written == 4
    assert export(store, "files", out, as_stored=True)[0].unchanged == 4


def test_a_later_releases_file_is_recognised_as_the_stores_own(tmp_path):
    store = shutil.copytree(HERE / "commands-v1/store", tmp_path / "store")
    out = shutil.move(store / "exports/parquet", tmp_path / "out")
    assert export(store, "parquet", out, max_tokens=150, as_stored=True)[0].unchanged == 1
    assert export(store, "parquet", out, max_tokens=225, as_stored=True)[0].written == 1
