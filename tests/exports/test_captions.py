"""An export compares the store with its inputs as they are now."""

import json
import os

import pytest

from hachimi_ray.errors import InputError
from hachimi_ray.exports.export import FORMATS, export
from tests.exports.test_pairing import table
from tests.prompts.reading import save, tar_bytes


def write(file, captions):
    if file.suffix == ".txt":
        return save(file, "\n".join(captions))
    if file.suffix == ".tar":
        return save(file, tar_bytes({f"row{number}.txt": caption for number, caption in enumerate(captions)}))
    return table(file, [{"id": f"row{number}", "caption": caption} for number, caption in enumerate(captions)])


@pytest.mark.parametrize("format", FORMATS)
def test_swapped_caption_files_of_one_size_and_time_are_refused(images, extracted, format):
    folder = images({"a.png": "a fox", "b.png": "a cat"})
    for name in ("a.txt", "b.txt"):
        os.utime(folder / name, (1, 1))
    export(store := extracted(folder), format)
    for old, new in (("a.txt", "c"), ("b.txt", "a.txt"), ("c", "b.txt")):
        (folder / old).rename(folder / new)
    with pytest.raises(InputError, match=r"'a\.png' has changed.*hachimi extract"):
        export(store, format, overwrite=True)
    assert export(store, format, as_stored=True)[0].written == 0
    export(extracted(folder), format)


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.json", "a.parquet", "a.tar"])
def test_every_kind_of_file_is_compared(extracted, tmp_path, caplog, name):
    file = tmp_path / name
    store = extracted(["first"], write(file, ["a fox", "a cat"]))
    write(file, ["a fox", "a cat", "a lake"])
    assert export(store, "files")[0].written == 3
    assert "1 row(s) that are not in the store" in caplog.text
    for captions in (["a cat", "a fox"], ["a fox"]):
        write(file, captions)
        with pytest.raises(InputError, match="has changed or gone"):
            export(store, "files")
    file.unlink()
    assert export(store, "files")[0].unchanged == 3
    assert "were not checked" in caplog.text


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


def test_another_order_matters_only_where_rows_are_paired_by_position(with_ids, tmp_path):
    store, file = with_ids([("a", "a fox"), ("b", "a lake")]), tmp_path / "rows.jsonl"
    file.write_text("\n".join(reversed(file.read_text().splitlines())))
    assert export(store, "files")[0].written == 2
    with pytest.raises(InputError, match="another order"):
        export(store, "parquet")
