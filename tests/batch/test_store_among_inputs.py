"""A store may lie among a run's inputs. Its own files are passed over, and no others."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hachimi_ray import Store
from hachimi_ray.exports.export import export
from tests.batch.fakes import captioned, write_lines


@pytest.mark.parametrize("store", ["data/cats", "data"])
def test_images_in_a_stores_folder_are_still_read(run, tmp_path, store):
    for folder in ("cats", "cats/exports", "cats/index", "dogs"):
        captioned(tmp_path / "data" / folder, {"a": f"one of the {folder}"})
    out = tmp_path / store
    assert run(tmp_path / "data", out=out).rows == 4
    assert not run(tmp_path / "data", out=out).committed
    assert run(tmp_path / "data").rows == 4


@pytest.mark.slow
@pytest.mark.parametrize("given", ["data", "data/**", "data/**/*.parquet"])
@pytest.mark.parametrize("store", ["data", "data/store"])
def test_no_stores_tables_or_exports_are_read_as_prompts(run, tmp_path, given, store):
    (tmp_path / "data").mkdir()
    pq.write_table(pa.table({"caption": ["a fox"]}), tmp_path / "data" / "p.parquet")
    run(["a hen"], out=tmp_path / store)
    for format in ("parquet", "webdataset"):
        export(tmp_path / store, format)
    for out in (tmp_path / "other", tmp_path / store):
        run(f"{tmp_path}/{given}", out=out)
        assert [row["prompt"] for row in Store(out)] == ["a fox"]


def test_a_pattern_passes_over_a_folder_that_holds_only_a_store(run, tmp_path):
    captioned(tmp_path / "data" / "cats", {"a": "a cat"})
    run(["a hen"], out=tmp_path / "data" / "store")
    assert run(f"{tmp_path}/data/*").rows == 1


def test_a_table_in_the_stores_own_folder_is_read_each_time(run, out):
    (out / "exports").mkdir(parents=True)
    write_lines(out / "p.jsonl", ['{"text": "a fox"}'])
    notes = write_lines(out / "exports" / "more.txt", ["a hen"])
    assert [run(out, notes).rows for _ in range(2)] == [2, 2]


def test_a_stores_index_can_be_named_as_the_input_of_another(run, out, tmp_path):
    run(["a fox", "a hen"])
    assert run(f"{out}/index/*.parquet", out=tmp_path / "other", column="prompts").rows == 2
