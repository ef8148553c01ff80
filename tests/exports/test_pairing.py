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


@pytest.mark.slow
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


@pytest.mark.slow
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
    with pytest.raises(InputError, match="can't be reached"):
        export(store, "kohya", img)
    assert export(store, "kohya", img, as_stored=True)[0].written == 12
    assert "row N is written" in caplog.text


@pytest.mark.slow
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
    with pytest.raises(InputError, match="hachimi update"):
        export(extracted(table(img.parent / "a.jsonl", rows)), "kohya", img)
    assert not caches(img)


def test_an_id_that_agrees_with_its_image_or_was_chosen_is_accepted(img, extracted, tiny_model):
    rows = [row | {"id": row["image_path"][:-4]} for row in ROWS]
    export(extracted(table(img.parent / "a.jsonl", rows)), "kohya", img)
    rows = [row | {"image_path": "original.jpg"} for row in rows]
    export(extracted(table(img.parent / "a.jsonl", rows), id_column="id"), "kohya", img)
    assert_paired(img, tiny_model)


def test_a_table_that_names_no_image_must_have_a_row_for_each(img, extracted):
    with pytest.raises(InputError, match="not named exactly 0 to 0"):
        export(extracted(table(img.parent / "a.csv", [{"caption": "a fox"}])), "kohya", img)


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


def dataset(top, table_path, spelling):
    """A folder with two images in img/, and a table of their captions."""
    for folder in (top / "img", (top / table_path).parent):
        folder.mkdir(parents=True, exist_ok=True)
    for name in ("a.png", "b.png"):
        (top / "img" / name).write_bytes(b"pixels")
    rows = [{"image_path": spelling + name, "caption": f"a fox in {name}"} for name in ("a.png", "b.png")]
    return table(top / table_path, rows)


@pytest.mark.slow
@pytest.mark.parametrize("relocate", [shutil.copytree, shutil.move])
@pytest.mark.parametrize(
    ("table_path", "spelling", "out"),
    [("c.jsonl", "", "img"), ("c.jsonl", "img/", "img"), ("meta/c.jsonl", "", "img"), ("meta/c.jsonl", "img/", "")],
)
def test_the_table_in_a_copy_of_the_dataset_is_the_one_that_is_checked(
    extracted, tmp_path, caplog, table_path, spelling, out, relocate
):
    store = extracted(dataset(tmp_path / "ds", table_path, spelling))
    relocate(tmp_path / "ds", copy := tmp_path / "ds2")
    export(store, "kohya", copy / out)
    assert set(caches(copy)) == {"img/a_te_outputs.npz", "img/b_te_outputs.npz"}
    assert "checked" not in caplog.text
    (copy / table_path).write_text((copy / table_path).read_text().replace("fox in a", "wolf in a"))
    with pytest.raises(InputError, match=f"has changed.*ds2/{table_path}"):
        export(store, "kohya", copy / out)


def test_an_unrelated_table_of_the_same_name_is_not_taken_for_a_copy(extracted, tmp_path, caplog):
    store = extracted(file := dataset(tmp_path / "ds", "c.jsonl", ""))
    table(tmp_path / "c.jsonl", [{"caption": "something else"}])
    assert export(store, "kohya", shutil.copytree(tmp_path / "ds" / "img", tmp_path / "pictures"))[0].written == 2
    assert f"checked against {file} instead" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv", "sub/metadata.parquet"])
def test_a_copy_whose_captions_moved_into_a_metadata_file_is_checked_by_it(images, extracted, tmp_path, caplog, name):
    store = extracted(folder := images({"sub/a.png": "a fox"}), prefix="ohwx")
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("*.txt"))
    image = "a.png" if "/" in name else "sub/a.png"
    table(copy / name, [{"file_name": image, "text": "a wolf"}])
    with pytest.raises(InputError, match=rf"'sub/a\.png' has changed.*copy/{name}"):
        export(store, "kohya", copy)
    table(copy / name, [{"file_name": image, "text": "a fox"}])
    images({"sub/a.png": "the original no longer counts"})
    assert export(store, "kohya", copy)[0].written == 1
    assert "instead" not in caplog.text


def test_a_metadata_file_that_differs_from_the_table_is_a_warning(img, extracted, caplog):
    table(img / "metadata.jsonl", [{"file_name": "0.png", "text": "a wolf"}])
    export(extracted(table(img.parent / "a.jsonl", ROWS)), "kohya", img)
    assert "1 image(s)" in caplog.text and "differs" in caplog.text


@pytest.mark.parametrize("metadata", [None, [{"file_name": "a.png", "label": 3}]])
def test_a_folder_without_captions_is_told_which_input_was_checked(images, extracted, tmp_path, caplog, metadata):
    store = extracted(folder := images({"a.png": "a fox"}))
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("*.txt"))
    if metadata:
        table(copy / "metadata.jsonl", metadata)
    export(store, "kohya", copy)
    assert f"checked against {folder} instead" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("as_stored", [False, True])
@pytest.mark.parametrize(("given", "out"), [("train", ""), ("", "train"), ("", "val")])
def test_a_folder_at_the_wrong_level_is_refused_and_the_right_one_named(images, extracted, given, out, as_stored):
    top = images({"train/a.png": "a fox", "train/b.png": "a lake", "val/a.png": "a hen"})
    export(store := extracted(top / given), "kohya")
    before = caches(top)
    with pytest.raises(InputError, match=f"match none of.*--out {top / given}$"):
        export(store, "kohya", top / out, overwrite=True, as_stored=as_stored)
    assert export(store, "kohya", top / given)[0].written == 0
    assert caches(top) == before


def test_a_folder_of_other_images_is_refused(img, with_ids):
    with pytest.raises(InputError, match=r"match none of.*--id-column"):
        export(with_ids([("fox.png", "a fox")]), "kohya", img)
    assert not caches(img)


def test_several_captions_per_image_are_refused_with_advice_that_works(img, extracted, tiny_model):
    file = table(img.parent / "a.jsonl", [{"image": "0.png", "caption": caption} for caption in ("a fox", "a wolf")])
    with pytest.raises(InputError, match=r"Rows 0 and 1.*one row per image"):
        export(extracted(file), "kohya", img)
    export(extracted(table(file, [{"image": "0.png", "caption": "a wolf"}])), "kohya", img)
    assert_cache(img / "0_te_outputs.npz", tiny_model, "a wolf")
