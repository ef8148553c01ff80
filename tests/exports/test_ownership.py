"""Which files an export may replace and remove."""

import shutil

import pytest

from hachimi_ray.checkpoint.generate import generate_checkpoint
from hachimi_ray.errors import InputError
from hachimi_ray.exports.export import export
from hachimi_ray.exports.formats import parquet
from tests.batch.fakes import other_tokenizer
from tests.exports.test_export import contents
from tests.exports.test_pairing import table
from tests.exports.test_simpletuner import assert_cached, cache_file
from tests.stores import build_store

OWNED = ("files", "kohya", "webdataset", "parquet")


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return str(generate_checkpoint(tmp_path_factory.mktemp("other") / "model", seed=7))


@pytest.fixture
def make(tiny_model, tmp_path):
    """Extracts into the named store, with a source for each row."""

    def make(name, captions, **options):
        (tmp_path / "in").mkdir(exist_ok=True)
        files = [table(tmp_path / "in" / f"{id}.jsonl", [{"id": id, "text": text}]) for id, text in captions.items()]
        defaults = {"model": tiny_model, "precision": "fp32", "no_exports": True}
        build_store(*files, out=tmp_path / name, **defaults | options)
        return tmp_path / name

    return make


@pytest.fixture(autouse=True)
def a_parquet_file_per_row(monkeypatch):
    monkeypatch.setattr(parquet, "FILE_ROWS", 1)


@pytest.mark.slow
@pytest.mark.parametrize("format", OWNED)
def test_a_second_store_replaces_files_only_with_overwrite(make, tmp_path, format):
    export(make("first", {"a": "a fox"}), format, out := tmp_path / "out")
    before, second = contents(out), make("second", {"a": "a lake"})
    with pytest.raises(InputError, match=r"another store.*--overwrite"):
        export(second, format, out)
    assert contents(out) == before
    export(second, format, out, overwrite=True)
    export(second, format, tmp_path / "fresh")
    assert contents(out) == contents(tmp_path / "fresh")


def test_no_parquet_file_of_the_replaced_store_stays_in_the_dataset(make, tmp_path):
    export(make("first", {"a": "a fox", "b": "a cat"}), "parquet", tmp_path / "out")
    export(make("second", {"c": "a lake"}), "parquet", tmp_path / "out", overwrite=True)
    assert list(contents(tmp_path / "out")) == ["part-00000.parquet"]


def test_a_parquet_file_that_would_be_loaded_with_the_export_is_refused_and_kept(make, tmp_path):
    export(make("store", {"a": "a fox", "b": "a cat"}), "parquet", out := tmp_path / "out")
    for name in ("part-00001.parquet", "mine.parquet"):
        table(out / name, [{"id": "b", "prompt": "a cat"}])
    before, store = contents(out), make("store", {"a": "a fox"})
    with pytest.raises(InputError, match=r"^1 file.*would be loaded.*part-00001"):
        export(store, "parquet", out, overwrite=True)
    assert contents(out) == before


@pytest.mark.slow
def test_two_checkpoints_never_mix_in_a_simpletuner_cache(make, other_model, tmp_path):
    export(make("first", {"a": "a fox"}), "simpletuner", out := tmp_path / "out")
    before, second = contents(out), make("second", {"b": "a lake"}, model=other_model)
    with pytest.raises(InputError, match=r"another encoder.*--overwrite"):
        export(second, "simpletuner", out)
    assert contents(out) == before
    export(second, "simpletuner", out, overwrite=True)
    assert set(out.iterdir()) == {cache_file(out, ""), cache_file(out, "a lake")}
    assert_cached(out, other_model, "", "")


def test_a_store_rebuilt_with_another_checkpoint_leaves_no_old_caption_in_the_cache(make, other_model, tmp_path):
    export(make("store", {"a": "a fox"}), "simpletuner", out := tmp_path / "out")
    cache_file(out, "").write_bytes(b"SimpleTuner's own")
    store = make("store", {"a": "a lake"}, model=other_model, overwrite=True)
    with pytest.raises(InputError, match="another encoder"):
        export(store, "simpletuner", out)
    assert export(store, "simpletuner", out, overwrite=True)[0].removed == 1


@pytest.mark.slow
def test_stores_of_one_encoder_share_a_simpletuner_cache(make, tiny_model, tmp_path):
    export(make("first", {"a": "a fox", "b": "a cat"}, storage="int8"), "simpletuner", out := tmp_path / "out")
    second = make("second", {"b": "a cat", "c": "a lake"})
    for overwrite in (False, True):
        export(second, "simpletuner", out, overwrite=overwrite)
        assert set(out.iterdir()) == {cache_file(out, caption) for caption in ("", "a fox", "a cat", "a lake")}
    assert_cached(out, tiny_model, "a cat", "a cat")


@pytest.mark.slow
@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
@pytest.mark.parametrize("format", OWNED)
def test_a_renamed_or_copied_store_recognises_its_exports(make, tmp_path, format, move):
    export(make("old", {"a": "a fox", "b": "a cat"}), format, out := tmp_path / "out")
    move(tmp_path / "old", tmp_path / "new")
    store = make("new", {"a": "a lake"})
    assert export(store, format, out)[0].removed == 1
    export(store, format, tmp_path / "fresh")
    assert contents(out) == contents(tmp_path / "fresh")


def test_a_new_store_at_the_old_path_is_another_store(make, tmp_path):
    export(make("store", {"a": "a fox"}), "files", tmp_path / "out")
    shutil.move(tmp_path / "store", tmp_path / "kept")
    with pytest.raises(InputError, match="another store"):
        export(make("store", {"a": "a lake"}), "files", tmp_path / "out")


@pytest.mark.parametrize("format", ["files", "kohya"])
def test_the_last_row_of_a_subfolder_is_removed_but_an_export_made_into_one_stays(with_ids, tmp_path, format):
    store, out = with_ids([("a", "a fox"), ("x/y/b", "a lake")]), tmp_path / "out"
    export(store, format, out)
    export(store, format, out / "long", max_tokens=150)
    assert export(with_ids([("a", "a fox")]), format, out)[0].removed == 1
    assert not contents(out / "x" / "y")
    assert len([file for file in (out / "long").rglob("*") if file.is_file()]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("change", ["tokenizer", "column_2"])
def test_another_stores_embedding_of_a_caption_is_replaced_only_with_overwrite(make, tiny_model, tmp_path, change):
    caption = "a lake " * 35 + "fox"  # another tokenizer changes only the last few positions
    export(make("first", {"a": caption, "b": "a cat"}), "simpletuner", out := tmp_path / "out")
    options = {change: other_tokenizer(tiny_model, tmp_path / "tokenizer") if change == "tokenizer" else "style"}
    file = table(tmp_path / "second.jsonl", [{"text": caption, "style": "ink"}])
    build_store(file, out=(second := tmp_path / "second"), model=tiny_model, precision="fp32", **options)
    before, name = contents(out), cache_file(out, caption).name
    with pytest.raises(InputError, match=rf"^1 file.*another store.*{name}.*--overwrite"):
        export(second, "simpletuner", out)
    assert contents(out) == before
    export(second, "simpletuner", out, overwrite=True)
    assert contents(out).keys() == before.keys() and contents(out)[name] != before[name]


@pytest.mark.slow
@pytest.mark.parametrize("format", OWNED)
def test_a_file_of_another_encoder_is_replaced_only_with_overwrite(make, other_model, tmp_path, format):
    export(make("first", {"a": "a fox", "b": "a cat"}), format, out := tmp_path / "out")
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    before, copy = contents(out), make("copy", {"a": "a fox"}, model=other_model, overwrite=True)
    with pytest.raises(InputError, match=r"^2 file.*another encoder.*--overwrite"):
        export(copy, format, out)
    assert contents(out) == before
    export(copy, format, out, overwrite=True)
    export(copy, format, tmp_path / "fresh")
    assert contents(out) == contents(tmp_path / "fresh")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["first", "copy"])
def test_a_store_that_is_filled_with_other_data_becomes_another_store(make, tiny_model, tmp_path, name):
    export(first := make("first", {"a": "a fox", "b": "a cat"}), "files", out := tmp_path / "out")
    export(first, "files")
    shutil.copytree(first, tmp_path / "copy")
    before, file = contents(out), table(tmp_path / "other.jsonl", [{"id": "a", "text": "a lake"}])
    build_store(file, out=(store := tmp_path / name), model=tiny_model, precision="fp32", no_exports=True)
    with pytest.raises(InputError, match=r"another store.*--overwrite"):
        export(store, "files", out)
    assert contents(out) == before
    assert export(store, "files", out, overwrite=True)[0].removed == 0
    assert export(store, "files")[0].removed == 1  # the exports inside a store are its own


@pytest.mark.slow
@pytest.mark.parametrize("given", ["renamed/train", "renamed"])
def test_a_store_whose_dataset_was_renamed_and_edited_recognises_its_exports(images, extracted, tmp_path, given):
    folder = images({"train/a.png": "a fox", "train/b.png": "a lake"})
    export(extracted(folder / "train"), "kohya")
    images({"train/b.png": "old trees"}).rename(tmp_path / "renamed")
    result, _ = export(extracted(tmp_path / given), "kohya")
    assert (result.written, result.unchanged) == (1, 1)
