"""Each image gets the cache of its own caption, or the export says why it can't."""

import json
import shutil

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from hachimi_ray import Store
from hachimi_ray.errors import InputError
from hachimi_ray.exports.export import export
from tests.exports.first_release import extract_as_then
from tests.exports.test_kohya import assert_cache, caches

NAMES = sorted(f"{number}.png" for number in range(12))  # 0, 1, 10, 11, 2, ...
ROWS = [{"image_path": name, "caption": f"a fox in {name}"} for name in NAMES]


@pytest.fixture
def img(tmp_path):
    (tmp_path / "img").mkdir()
    for name in NAMES:
        (tmp_path / "img" / name).write_bytes(b"pixels")
    return tmp_path / "img"


def table(file, rows):
    if file.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), file)
    elif file.suffix == ".csv":
        pyarrow.csv.write_csv(pa.Table.from_pylist(rows), file)
    else:
        file.write_text(json.dumps(rows) if file.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return file


def ids(store):
    return [row["id"] for row in Store(store)]


def assert_paired(folder, model):
    assert len(caches(folder)) == 12
    for row in ROWS:
        assert_cache(folder / row["image_path"].replace(".png", "_te_outputs.npz"), model, row["caption"])


@pytest.mark.parametrize(
    ("file", "column", "spelling"),
    [
        ("a.jsonl", "image_path", "{name}"),
        ("a.csv", "Image Path", "./{name}"),
        ("a.parquet", "image", "img/{name}"),
        ("a.json", "file_path", "{img}/{name}"),
    ],
)
def test_a_column_of_images_pairs_each_with_its_caption(img, extracted, tiny_model, file, column, spelling):
    rows = [{column: spelling.format(img=img, name=row["image_path"]), "caption": row["caption"]} for row in ROWS]
    store = extracted(table(img.parent / file, rows))
    assert ids(store) == [row[column] for row in rows]
    export(store, "kohya", img)
    assert_paired(img, tiny_model)


@pytest.mark.parametrize("cell", [{"image": "https://example.com/a.png"}, {"path": "a.wav"}, {"image_id": 7}])
def test_what_is_no_image_file_is_no_id(extracted, cell):
    assert ids(extracted([cell | {"caption": "a fox"}])) == ["0"]


def test_an_earlier_store_keeps_its_row_numbers_and_is_refused_until_it_has_ids(img, extracted, tiny_model):
    file = table(img.parent / "a.jsonl", ROWS[:-1])
    store = extract_as_then(extracted, file)
    with pytest.raises(InputError, match=r"'10\.png'.*row number, 2.*--id-column"):
        export(store, "kohya", img)
    extracted(file, table(img.parent / "b.jsonl", ROWS[-1:]), append=True)
    assert ids(store) == [str(number) for number in range(12)]
    extracted(table(file, ROWS))
    assert ids(store) == [str(number) for number in range(12)]
    with pytest.raises(InputError, match="--id-column"):
        export(store, "kohya", img, overwrite=True)
    assert not caches(img)
    export(extracted(file, id_column="image_path"), "kohya", img)
    assert_paired(img, tiny_model)


def test_row_numbers_are_refused_when_their_table_has_gone(img, extracted, caplog):
    store = extract_as_then(extracted, table(img.parent / "a.jsonl", ROWS))
    (img.parent / "a.jsonl").unlink()
    with pytest.raises(InputError, match="may be row numbers"):
        export(store, "kohya", img)
    assert export(store, "kohya", img, as_stored=True)[0].written == 12
    assert "row number" in caplog.text


@pytest.mark.parametrize(
    "rows",
    [
        [{"id": n, "file_name": name, "caption": name} for n, name in enumerate(NAMES)],
        [{"image_id": int(name[:-4]), "caption": name} for name in NAMES],
        [{"file_name": name if n != 2 else None, "caption": name} for n, name in enumerate(NAMES) if name != "2.png"],
    ],
    ids=["a serial id", "an image id", "a missing name"],
)
def test_an_id_that_would_match_another_image_is_refused(img, extracted, rows):
    with pytest.raises(InputError, match="hachimi extract"):
        export(extracted(table(img.parent / "a.jsonl", rows)), "kohya", img)
    assert not caches(img)


def test_an_id_that_agrees_with_its_image_or_was_chosen_is_accepted(img, extracted, tiny_model):
    rows = [row | {"id": row["image_path"][:-4]} for row in ROWS]
    export(extracted(table(img.parent / "a.jsonl", rows)), "kohya", img)
    rows = [row | {"image_path": "original.jpg"} for row in rows]
    export(extracted(table(img.parent / "a.jsonl", rows), id_column="id"), "kohya", img)
    assert_paired(img, tiny_model)


def test_row_numbers_of_an_input_that_names_no_image_are_a_warning(img, extracted, caplog):
    export(extracted(table(img.parent / "a.csv", [{"caption": "a fox"}])), "kohya", img)
    assert "row number" in caplog.text


@pytest.mark.parametrize("harm", [lambda file: file.write_text("a wolf"), lambda file: file.unlink()])
def test_a_caption_changed_in_the_copy_that_is_written_to_is_refused(images, extracted, tmp_path, harm):
    store = extracted(folder := images({"a.png": "a fox", "b.png": "a lake"}))
    copy = shutil.copytree(folder, tmp_path / "copy")
    harm(copy / "a.txt")
    with pytest.raises(InputError, match=r"'a\.png' has changed.*copy"):
        export(store, "kohya", copy)
    assert not caches(copy)


def test_a_copy_that_matches_the_store_outranks_its_edited_original(images, extracted, tiny_model, tmp_path):
    store = extracted(folder := images({"a.png": "a fox"}))
    copy = shutil.copytree(folder, tmp_path / "copy")
    images({"a.png": "a wolf"})
    export(store, "kohya", copy)
    assert_cache(copy / "a_te_outputs.npz", tiny_model, "a fox")


def test_a_copy_of_the_images_alone_is_checked_by_the_original(images, extracted, tmp_path):
    store = extracted(folder := images({"a.png": "a fox"}))
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("*.txt"))
    assert export(store, "kohya", copy)[0].written == 1
    images({"a.png": "a wolf"})
    with pytest.raises(InputError, match="has changed"):
        export(store, "kohya", copy)


def test_a_table_edited_in_the_copy_is_refused(img, extracted):
    store = extracted(table(img / "metadata.jsonl", [{"file_name": "0.png", "text": "a fox"}]))
    copy = shutil.copytree(img, img.parent / "copy")
    table(copy / "metadata.jsonl", [{"file_name": "0.png", "text": "a wolf"}])
    with pytest.raises(InputError, match=r"has changed.*copy/metadata"):
        export(store, "kohya", copy)


def test_a_caption_file_that_differs_from_the_table_is_a_warning(images, with_ids, caplog):
    folder = images({"a.png": "a fox", "b.png": "a lake"})
    export(with_ids([("a.png", "a fox"), ("b.png", "old trees")]), "kohya", folder)
    assert "1 image(s)" in caplog.text and "differs" in caplog.text
