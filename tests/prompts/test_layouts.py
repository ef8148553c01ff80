"""The layouts that other tools save datasets in: kohya's metadata, COCO's annotations and Hugging Face's folders."""

import json

import pyarrow as pa
import pyarrow.feather
import pytest

from hachimi_ray.errors import InputError
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.read import read_source
from hachimi_ray.prompts.sources import find_sources
from tests.prompts.reading import pairs, prompts, rows, stored_pairs, tar_bytes, warnings
from tests.stores import build_store

ENTRIES = {
    "a.png": {"caption": "a fox asleep", "tags": "red, snow"},
    "/data/b.png": {"tags": "dog, wet", "train_resolution": [512, 512]},
    "c.v2.PNG": {"Caption": "a cat", "TAGS": ""},
}
JOINED = [("a.png", ["a fox asleep, red, snow"]), ("/data/b.png", ["dog, wet"]), ("c.v2.PNG", ["a cat"])]
COCO = {
    "info": {"year": 2017},
    "annotations": [
        {"image_id": 9, "id": 1, "caption": "A fox."},
        {"image_id": 4, "id": 2, "Caption": "A dog."},
        {"image_id": "9", "id": 3, "caption": "A red fox."},
    ],
    "licenses": [{"id": 1}],
    "Images": [{"id": 4, "file_name": "4.jpg"}, {"id": 7, "file_name": "7.jpg"}, {"ID": 9, "File_Name": "9.jpg"}],
}


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_kohyas_metadata_gives_caption_and_tags_with_the_image_as_the_id(file, saved):
    assert pairs(file("meta.JSON", saved(json.dumps(ENTRIES, indent=1)))) == JOINED
    lines = as_lines({"image_path": key, **entry} for key, entry in ENTRIES.items())
    assert stored_pairs(file("d/metadata.jsonl", saved(lines)).parent) == JOINED


def test_column_options_keep_kohyas_tags_apart(file):
    path = file("m.json", json.dumps({"a": ENTRIES["a.png"]}))
    assert pairs(path, column="caption") == [("a", ["a fox asleep"])]
    assert [(row["prompts"], row["prompts_2"]) for row in rows(path, column_2="tags")] == [
        (["a fox asleep"], ["red, snow"])
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.jsonl", '{"file_name": "a.png", "caption": "a fox", "tags": "red"}'),
        ("p.jsonl", '{"image_path": "a.png", "caption": "a fox", "tags": ["red"]}'),
        ("p.jsonl", '{"image_path": "a.png", "caption": "a fox", "tags": {"red": 0.9}}'),
        ("p.json", '[{"image_path": "a.png", "caption": "a fox", "tags": "red"}]'),
        ("p.csv", "image_path,caption,tags\na.png,a fox,red"),
    ],
)
def test_tags_are_not_joined_in_other_layouts(file, notices, name, content):
    assert stored_pairs(file(name, content)) == [("a.png", ["a fox"])]
    assert not warnings(notices)


def test_captions_may_be_keyed_by_image_directly(file):
    path = file("p.json", json.dumps({"a.png": "a fox", "b.png": ["one", "two"], "c.png": 3, "d.png": {}}))
    assert pairs(path, on_error="skip") == [
        ("a.png", ["a fox"]),
        ("b.png", ["one", "two"]),
        ("c.png", None),
        ("d.png", None),
    ]


def test_cocos_captions_of_an_image_are_its_variants_wherever_they_stand(file, saved, notices):
    path = file("captions.json", saved(json.dumps(COCO, indent=1)))
    assert pairs(path) == [("4.jpg", ["A dog."]), ("9.jpg", ["A fox.", "A red fox."])]
    assert "no annotation (7.jpg)" in warnings(notices)[0]
    assert [id for id, _ in pairs(path, id_column="id")] == ["4", "9"]


def test_coco_without_a_list_of_images_takes_the_image_ids(file):
    path = file("c.json", json.dumps({"annotations": COCO["annotations"]}))
    assert pairs(path) == [("9", ["A fox.", "A red fox."]), ("4", ["A dog."])]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Images": COCO["Images"][:1]}, "image_id 9, which is not in 'images'"),
        ({"Images": [*COCO["Images"], {"id": 9, "file_name": "other.jpg"}]}, "the id 9 to several images"),
        ({"annotations": [{"image_id": 4, "bbox": [1, 2]}]}, "no column named prompt.*'image_id', 'bbox'"),
        ({"annotations": [{"image_id": 4}, *COCO["annotations"]]}, "holds null"),
        ({"annotations": [*COCO["annotations"], {"caption": "lost"}]}, "has no 'image_id'.*lost"),
        ({"annotations": [{"image_id": 4, "caption": "half \ud83e"}]}, "lone surrogate"),
        ({"annotations": []}, "no annotations"),
    ],
)
def test_coco_that_would_lose_or_mismatch_a_caption_is_refused(file, changes, message):
    with pytest.raises(InputError, match=message):
        prompts(file("c.json", json.dumps(COCO | changes)))


@pytest.mark.parametrize("document", [COCO, ENTRIES], ids=["coco", "keyed"])
def test_an_object_is_read_across_chunks_and_refused_wherever_it_is_cut(file, document, monkeypatch):
    text = json.dumps(document)
    expected = pairs(file("p.json", text))
    monkeypatch.setattr("hachimi_ray.prompts.streams.CHUNK_BYTES", 7)
    assert pairs(file("p.json", text)) == expected
    for cut in range(1, len(text), 3):
        with pytest.raises(InputError, match="not valid JSON"):
            pairs(file("p.json", text[:cut]), on_error="skip")


@pytest.mark.slow
def test_a_long_object_yields_rows_before_its_end_is_read(file):
    entries = ",\n".join(f'"{number}": {{"caption": "{"a fox " * 10}"}}' for number in range(40_000))
    (source,) = find_sources([file("p.json", f"{{{entries}, broken")], InputOptions())
    batches = read_source(source, InputOptions())
    assert next(batches)["id"][-1].as_py() == "19999"
    with pytest.raises(InputError, match="line 40000: not valid JSON"):
        list(batches)


def test_records_that_resemble_a_layout_stay_records(file):
    record = {"meta": {"caption": "no"}, "images": [{"id": 1, "file_name": "a.png"}], "text": "a fox"}
    assert prompts(file("p.json", as_lines([record, record]))) == ["a fox", "a fox"]
    assert prompts(file("p.json", '{"text": "a fox", "a.png": 1}')) == ["a fox"]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([{"id": 1, "conversations": [{"from": "gpt", "value": "A fox."}]}], "first record is.*'A fox.'.*nested"),
        ({"train": {"caption": ["A fox.", "A dog."]}}, "keys 'train'.*'A fox.'"),
        ({"version": 2, "data": [{"sentence": "A fox."}]}, "keys 'version', 'data'.*'sentence': 'A fox.'"),
    ],
)
def test_unknown_json_is_refused_with_what_was_found(file, document, message):
    with pytest.raises(InputError, match=message):
        prompts(file("p.json", json.dumps(document)))


def arrow_bytes(*texts):
    table, sink = pa.table({"image": [{"bytes": b"pixels"}] * len(texts), "Text": texts}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=1)
    return sink.getvalue().to_pybytes()


def test_a_saved_dataset_is_the_rows_of_the_files_that_its_state_lists(folder, saved):
    def state(*names):
        return saved(json.dumps({"_data_files": [{"filename": name} for name in names]}, indent=1))

    files = {"dataset_dict.json": "{}", "train/state.json": state("data-0.arrow", "data-1.arrow")}
    files |= {"train/data-0.arrow": arrow_bytes("a", "b"), "train/data-1.arrow": arrow_bytes("c")}
    files |= {"train/cache-1f.arrow": arrow_bytes("mapped"), "train/data-old.arrow": arrow_bytes("stale")}
    path = folder(files | {"valid/state.json": state("d.ARROW"), "valid/d.ARROW": arrow_bytes("d")})
    assert [(row["source_row"], *row["prompts"]) for row in rows(path)] == [(1, "a"), (2, "b"), (1, "c"), (1, "d")]
    (path / "train/data-1.arrow").unlink()
    with pytest.raises(InputError, match=r"data-1\.arrow is listed in state\.json, but is missing"):
        prompts(path)


def test_what_the_datasets_library_saves_is_read(tmp_path):
    import datasets

    datasets.Dataset.from_dict({"text": ["a", "b", "c"]}).select([2, 0]).save_to_disk(tmp_path, num_shards=2)
    assert prompts(tmp_path) == ["c", "a"]


def test_an_arrow_file_is_read_in_either_format_and_refused_wherever_it_is_cut(file, tmp_path):
    pyarrow.feather.write_feather(pa.table({"caption": ["a", "b"]}), tmp_path / "p.feather")
    assert prompts(tmp_path / "p.feather") == ["a", "b"]
    whole = arrow_bytes("a", "b")
    assert prompts(file("p.arrow", whole)) == ["a", "b"]
    for damaged in (whole + whole, *(whole[:cut] for cut in range(4, len(whole), 4))):
        with pytest.raises(InputError, match="whole Arrow file"):
            prompts(file("p.arrow", damaged), on_error="skip")


def test_splits_that_repeat_an_id_are_stored_with_a_warning(folder, tiny_model, tmp_path, notices):
    splits = {"train": "a fox", "test": "a dog"}
    files = {f"{split}/metadata.jsonl": as_lines([{"file_name": "1.png", "text": splits[split]}]) for split in splits}
    path = folder(files | {f"{split}/1.png": "" for split in splits})
    assert build_store(path, out=tmp_path / "store", model=tiny_model, dry_run=True).rows == 2
    (warning,) = [text for text in warnings(notices) if "'1.png'" in text]
    assert "test/metadata.jsonl and" in warning and "export" in warning


def test_a_split_that_has_lost_its_only_file_is_refused(folder):
    files = {f"{split}/state.json": '{"_data_files": [{"filename": "d.arrow"}]}' for split in ("train", "test")}
    with pytest.raises(InputError, match=r"train/d\.arrow is listed in state\.json, but is missing"):
        prompts(folder(files | {"dataset_dict.json": "{}", "test/d.arrow": arrow_bytes("t")}))


@pytest.mark.parametrize(
    ("files", "left_out"),
    [
        ({"train/a.csv": "text\nb\n", "test/a.jsonl": '"a"'}, "train/a.csv"),
        ({"train/1.png": "", "train/1.txt": "a", "validation/b.jsonl": '"b"'}, "validation/b.jsonl"),
        ({"train/1.png": "", "train/1.txt": "a", "test/b.tar": tar_bytes({"b.txt": "b"})}, "test/b.tar"),
        ({"sample.csv": "text\na\n", "state.json": "{}", "d.arrow": arrow_bytes("b")}, "d.arrow"),
    ],
)
def test_a_split_or_dataset_in_another_layout_than_the_rest_stops_the_run(folder, files, left_out):
    path = folder(files)
    with pytest.raises(InputError, match=f"two layouts.*{left_out}"):
        prompts(path)
    assert prompts(path / left_out) == ["b"]


@pytest.mark.parametrize(
    "files",
    [
        {"train/metadata.csv": "file_name,text\n1.png,a\n", "train/1.png": "", "test/2.png": ""},
        {"train/1.png": "", "train/1.txt": "a", "logs/b.jsonl": '"b"', "eval/loss.csv": "step,loss\n1,2"},
        {"train/1.png": "", "train/1.txt": "a", "test/README.txt": "hello", "training_logs/b.jsonl": '"b"'},
        {"metadata.csv": "file_name,text\ntrain/1.png,a\n", "train/1.png": ""},
    ],
)
def test_other_files_beside_a_dataset_are_passed_over(folder, files):
    assert prompts(folder(files)) == ["a"]


@pytest.mark.parametrize(("name", "other"), [("m.jsonl", {"tags": []}), ("m.json", {}), ("m.jsonl", {"score": 5})])
def test_a_file_that_is_almost_kohyas_needs_to_be_told_what_to_do_with_its_tags(file, name, other):
    entry = {"image_path": "a.png", "caption": "c", "tags": "t"}
    path = file(name, as_lines([entry, entry | other]))
    with pytest.raises(InputError, match=r"--column caption.*metadata_file"):
        prompts(path)
    assert prompts(path, column="caption") == ["c", "c"]


def test_captions_keyed_by_names_without_an_extension_are_refused_with_both_fixes(file):
    with pytest.raises(InputError, match=r"add their extensions.*--column"):
        prompts(file("m.json", '{"0001": "a fox", "0002": "a dog"}'))


def test_later_variants_that_are_blank_or_hold_markup_are_noticed_once_per_row(file, notices):
    prompts(file("m.json", '[["a"], ["a", "", " "], ["a", "{b|c}"]]'))
    assert "empty prompt (record 2)." in notices.text
    assert "enable_wildcard (record 3)." in str(warnings(notices))


def test_captions_may_be_keyed_by_video(file):
    captions = {"a.mp4": ["an egret lands", "a bird"], "b.mp4": ["rushes"]}
    assert pairs(file("captions.json", json.dumps(captions))) == list(captions.items())
