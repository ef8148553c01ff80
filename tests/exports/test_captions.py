"""An export compares the store with its inputs as they are now."""

import contextlib
import json
import os
import tracemalloc

import numpy as np
import pyarrow.parquet as pq
import pytest

from hachimi_ray.errors import InputError
from hachimi_ray.exports.caption_check import check_captions
from hachimi_ray.exports.export import BESIDE_IMAGES, export
from hachimi_ray.exports.view import StoreView
from hachimi_ray.location import Location
from tests.batch.fakes import Spelling
from tests.exports.conftest import SDXL_FORMATS
from tests.exports.expected import assert_encodes
from tests.exports.test_pairing import table
from tests.prompts.reading import save, tar_bytes
from tests.stores import build_store


def write(file, captions):
    if file.suffix == ".txt":
        return save(file, "\n".join(captions))
    if file.suffix == ".tar":
        return save(file, tar_bytes({f"row{number}.txt": caption for number, caption in enumerate(captions)}))
    return table(file, [{"id": f"row{number}", "caption": caption} for number, caption in enumerate(captions)])


@pytest.mark.slow
@pytest.mark.parametrize("format", SDXL_FORMATS)
def test_swapped_caption_files_of_one_size_and_time_are_refused(images, extracted, format):
    folder = images({"a.png": "a fox", "b.png": "a cat"})
    for name in ("a.txt", "b.txt"):
        os.utime(folder / name, (1, 1))
    export(store := extracted(folder), format)
    for old, new in (("a.txt", "c"), ("b.txt", "a.txt"), ("c", "b.txt")):
        (folder / old).rename(folder / new)
    with pytest.raises(InputError, match=r"'a\.png' has changed.*hachimi update"):
        export(store, format, overwrite=True)
    assert export(store, format, as_stored=True)[0].written == 0
    export(extracted(folder), format)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.json", "a.parquet", "a.tar"])
def test_every_kind_of_file_is_compared(extracted, tmp_path, name):
    file = tmp_path / name
    store = extracted(["first"], write(file, ["a fox", "a cat"]))
    write(file, ["a fox", "a cat", "a lake"])
    with pytest.raises(InputError, match=r"1 row\(s\) that are not in the store"):
        export(store, "files")
    assert export(store, "files", as_stored=True)[0].written == 3
    for captions in (["a cat", "a fox"], ["a fox"]):
        write(file, captions)
        with pytest.raises(InputError, match=r"has changed.*or was removed"):
            export(store, "files")
    file.unlink()
    with pytest.raises(InputError, match=r"can't be reached.*--as-stored"):
        export(store, "files")
    assert export(store, "files", as_stored=True)[0].unchanged == 3


def test_an_input_that_had_no_rows_is_compared_too(extracted, tmp_path):
    store = extracted(["a fox"], file := write(tmp_path / "a.jsonl", [None]), on_error="skip")
    assert export(store, "files")[0].written == 1
    write(file, ["a lake"])
    with pytest.raises(InputError, match=r"1 row\(s\) that are not in the store"):
        export(store, "files")
    file.unlink()
    assert export(store, "files")[0].unchanged == 1


def test_an_input_is_compared_under_the_options_that_it_was_read_with(extracted, tmp_path):
    rows = [{"text": ["a, b, c", "d, e"], "style": "ink"}, {"text": None}, {"text": "f, g"}]
    file = table(tmp_path / "a.jsonl", rows)
    store = extracted(file, column_2="style", prefix="ohwx", variants=3, shuffle_tags=True, on_error="skip")
    assert export(store, "files")[0].written == 2
    file.write_text(file.read_text().replace("ink", "oil"))
    with pytest.raises(InputError, match="'0' has changed"):
        export(store, "files")
    file.write_text(json.dumps({"words": "a fox"}))
    with pytest.raises(InputError, match=r"has changed.*no column"):
        export(store, "files")


def test_a_table_whose_kept_column_shows_its_separator_is_read_in_the_same_way(extracted, tiny_model, tmp_path):
    file = save(tmp_path / "a.txt", "a red fox, 0.9\na lake, 0.4\n")
    store = extracted(file, no_header=True, column="1", keep_column="2")
    assert export(store, "parquet")[0].written == 1
    rows = pq.read_table(store / "exports/parquet").to_pylist()
    assert [row["prompt"] for row in rows] == ["a red fox", "a lake"]
    assert_encodes(tiny_model, "a red fox", *(np.float16(rows[0][f"{each}prompt_embeds"]) for each in ("", "pooled_")))
    save(file, "a red cub, 0.9\na lake, 0.4\n")
    with pytest.raises(InputError, match="'0' has changed"):
        export(store, "parquet")


def test_another_order_matters_only_where_rows_are_paired_by_position(with_ids, tmp_path):
    store, file = with_ids([("a", "a fox"), ("b", "a lake")]), tmp_path / "rows.jsonl"
    file.write_text("\n".join(reversed(file.read_text().splitlines())))
    assert export(store, "files")[0].written == 2
    with pytest.raises(InputError, match="another order"):
        export(store, "parquet")


@pytest.mark.slow
@pytest.mark.parametrize("edit", ["none", "first caption", "added row"])
def test_the_comparison_does_not_hold_all_rows_in_memory(extracted, tmp_path, monkeypatch, edit):
    monkeypatch.setattr("hachimi_ray.prompts.rows.BATCH_ROWS", 500)
    monkeypatch.setattr("hachimi_ray.prompts.streams.CHUNK_BYTES", 1 << 14)
    captions = ["a fox"] * 20_000
    stored = StoreView(Location(extracted(file := write(tmp_path / "a.txt", captions), encode=Spelling())))
    write(file, {"first caption": ["a cat", *captions[1:]], "added row": [*captions, "a cat"]}.get(edit, captions))
    tracemalloc.start()
    try:
        with pytest.raises(InputError) if edit != "none" else contextlib.nullcontext():
            check_captions(stored, {0: Location(file)})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 200 * len(captions)


@pytest.fixture
def spelled_uri(s3, s3_server, flaky_s3):
    """Makes URIs that carry the server's endpoint. The environment names the proxy, which must not be asked."""
    return lambda path: f"{s3}/{path}?endpoint_override=127.0.0.1:{s3_server.port}&scheme=http&region=us-east-1"


@pytest.mark.parametrize("format", SDXL_FORMATS)
def test_an_input_is_reached_with_the_settings_of_the_store(spelled_uri, flaky_s3, tiny_model, format):
    bucket, store = Location(spelled_uri("")), spelled_uri("store")
    tar = tar_bytes({"a.txt": "a hen"})
    for name, content in {"set/a.png": b"pixels", "set/a.txt": b"a fox", "b.tar": tar}.items():
        (bucket / name).write(content)
    inputs = [spelled_uri("set")] + [spelled_uri("b.tar")] * (format not in BESIDE_IMAGES)
    build_store(*inputs, out=store, model=tiny_model, encode=Spelling())
    assert export(store, format)[0].written
    (bucket / "set/a.txt").write(b"a dog")
    with pytest.raises(InputError, match=r"'a\.png' has changed"):
        export(store, format)
    assert not flaky_s3.requests


def test_an_input_whose_settings_are_unknown_is_not_asked_for_elsewhere(spelled_uri, flaky_s3, extracted):
    folder = Location(spelled_uri("set"))
    (folder / "a.png").write(b"pixels")
    (folder / "a.txt").write(b"a fox")
    store = extracted(spelled_uri("set"))
    with pytest.raises(InputError, match="can't be reached"):
        export(store, "simpletuner")
    with pytest.raises(InputError, match="Pass --out"):
        export(store, "kohya")
    assert export(store, "kohya", spelled_uri("set"))[0].written == 1
    (folder / "a.txt").write(b"a dog")
    with pytest.raises(InputError, match="has changed"):
        export(store, "files", spelled_uri("files"))
    assert not flaky_s3.requests


def test_a_run_refreshes_an_export_of_an_input_that_only_the_run_can_reach(spelled_uri, extracted):
    (file := Location(spelled_uri("a.txt"))).write(b"a fox")
    export(store := extracted(spelled_uri("a.txt")), "parquet", as_stored=True)
    file.write(b"a dog")
    extracted(spelled_uri("a.txt"), no_exports=False)
    assert pq.read_table(store / "exports/parquet")["prompt"].to_pylist() == ["a dog"]


def test_an_input_that_the_environment_reaches_is_checked_from_a_local_store(s3, extracted):
    (Location(s3) / "a.txt").write(b"a fox")
    store = extracted(f"{s3}/a.txt")
    (Location(s3) / "a.txt").write(b"a dog")
    with pytest.raises(InputError, match="has changed"):
        export(store, "files")
