import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from hachimi_ray import Store
from hachimi_ray.errors import InputError
from hachimi_ray.exports.export import export
from hachimi_ray.exports.formats.files import write_numbered
from tests.exports.expected import assert_encodes, long_caption
from tests.exports.test_pairing import table


def assert_file(file, model, caption, windows=1):
    tensors = load_file(file)
    assert tensors.keys() == {"text_embeds", "pooled_text_embeds"}
    (text,), (pooled,) = tensors["text_embeds"], tensors["pooled_text_embeds"]
    assert_encodes(model, caption, text, pooled, windows)


def test_each_row_gets_a_file_that_equals_transformers(with_ids, tiny_model, tmp_path):
    long = long_caption(tiny_model, 100)
    export(with_ids([("a", "a fox"), ("x/b.png", long), ("白\u3000猫", "")], max_windows=2), "files", tmp_path / "out")
    assert_file(tmp_path / "out" / "a.safetensors", tiny_model, "a fox")
    assert_file(tmp_path / "out" / "x" / "b.png.safetensors", tiny_model, long, 2)
    assert_file(tmp_path / "out" / "白\u3000猫.safetensors", tiny_model, "")


def test_ids_that_are_no_plain_paths_become_one_name_in_the_folder(with_ids, tmp_path):
    ids = ["../up", f"{tmp_path}/absolute", "x/../../up", "..", "https://example.com/a.jpg", "C:\\a", "a\nb"]
    export(with_ids([(id, "a fox") for id in ids]), "files", tmp_path / "out")
    written = [file for file in tmp_path.rglob("*.safetensors") if "shards" not in file.parts]
    assert [file.parent for file in written] == [tmp_path / "out"] * len(ids)
    assert (tmp_path / "out" / "..%2Fup.safetensors").exists()


def test_an_id_does_not_follow_a_link_out_of_the_folder(with_ids, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "link").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="lead out of"):
        export(with_ids([("link/a", "a fox")]), "files", tmp_path / "out")
    assert not os.listdir(tmp_path / "elsewhere")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ids", "message"), [(["a", "b", "a"], "Rows 0 and 2"), (["a" * 250], "too long"), (["/a", "%2Fa"], "both")]
)
def test_ids_that_cannot_name_files_are_refused(with_ids, tmp_path, ids, message):
    with pytest.raises(InputError, match=message):
        export(with_ids([(id, f"fox {n}") for n, id in enumerate(ids)]), "files", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_numbered_files_replace_and_remove_only_embeddings(extracted, tiny_model, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    embedding = {"text_embeds": torch.ones(1, 77, 4), "pooled_text_embeds": torch.ones(1, 4)}
    for name in ("001", "002", "1000", "0005", "mine"):
        save_file(embedding, out / f"{name}.safetensors")
    save_file({"weight": torch.ones(2)}, out / "003.safetensors")
    for name in ("000", "004"):
        (out / f"{name}.safetensors").write_bytes(b"something else")
    store = Store(extracted(["a fox", ""]))
    with pytest.raises(InputError, match=r"000\.safetensors is not a file of embeddings"):
        write_numbered(store, out, 3)
    assert (out / "000.safetensors").read_bytes() == b"something else"
    (out / "000.safetensors").unlink()
    assert write_numbered(store, out, 3) == 2
    assert sorted(os.listdir(out)) == [f"{name}.safetensors" for name in ("000", "0005", "001", "003", "004", "mine")]
    assert_file(out / "000.safetensors", tiny_model, "a fox")
    assert_file(out / "001.safetensors", tiny_model, "")


@pytest.mark.parametrize(
    "images", [["0.jpg", "0.jpg", "1.jpg"], ["/猫" * 30 + ".jpg", "1.jpg"]], ids=["repeat", "long"]
)
def test_images_that_cannot_name_files_leave_the_rows_their_numbers(extracted, tiny_model, tmp_path, caplog, images):
    rows = [{"image": image, "caption": f"fox {number}"} for number, image in enumerate(images)]
    export(extracted(table(tmp_path / "a.jsonl", rows)), "files", out := tmp_path / "out")
    assert sorted(os.listdir(out)) == [f"{number}.safetensors" for number in range(len(rows))]
    for number, row in enumerate(rows):
        assert_file(out / f"{number}.safetensors", tiny_model, row["caption"])
    assert "row number" in caplog.text


def test_a_table_may_name_the_images_of_a_folder_in_the_same_store(images, extracted, tmp_path):
    file = table(tmp_path / "a.jsonl", [{"image": "a.png", "caption": "a wolf"}])
    export(extracted(images({"a.png": "a fox"}), file), "files", tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == ["1.safetensors", "a.png.safetensors"]
