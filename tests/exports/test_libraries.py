"""The `webdataset` and `datasets` libraries read the exports."""

import io
import tarfile
from types import SimpleNamespace

import numpy as np
import pytest
import webdataset

from hachimi_ray.errors import InputError
from hachimi_ray.exports.export import export
from hachimi_ray.exports.formats import parquet
from hachimi_ray.exports.formats import webdataset as tars
from tests.conftest import ROOT
from tests.exports.expected import assert_encodes, long_caption
from tests.test_docs import blocks

pytestmark = pytest.mark.slow


def write_tar(file, captions):
    file.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w:gz" if file.suffix == ".gz" else "w") as tar:
        for key, caption in captions.items():
            for extension, data in (("jpg", b"pixels"), ("txt", caption.encode())):
                member = tarfile.TarInfo(f"{key}.{extension}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    return file


def samples(file):
    return list(webdataset.WebDataset(str(file), shardshuffle=False).decode())


def names(folder):
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())


def test_each_input_tar_gets_a_tar_with_its_keys(extracted, tiny_model, tmp_path):
    contents = {
        "00.tar": {"b": "a fox", "./v1.0/a": "café, 猫"},
        "01.tar.gz": {"b": long_caption(tiny_model, 100)},
    }
    inputs = [write_tar(tmp_path / "in" / name, captions) for name, captions in contents.items()]
    export(extracted(*inputs, max_windows=2), "webdataset", tmp_path / "out")
    assert names(tmp_path / "out") == ["00.tar", "01.tar"]
    for source, name, windows in zip(inputs, ("00.tar", "01.tar"), (1, 2), strict=True):
        for original, ours in zip(samples(source), samples(tmp_path / "out" / name), strict=True):
            assert (ours["__key__"], ours["prompt.txt"]) == (original["__key__"], original["txt"])
            assert_encodes(
                tiny_model, original["txt"], ours["text_embeds.npy"], ours["pooled_text_embeds.npy"], windows
            )


def test_tars_of_one_name_keep_their_folders_and_only_an_edited_one_is_rewritten(extracted, tmp_path):
    inputs = [write_tar(tmp_path / "in" / split / "0.tar", {"k": f"a {split} fox"}) for split in ("train", "test")]
    export(extracted(*inputs), "webdataset", tmp_path / "out")
    assert names(tmp_path / "out") == ["test/0.tar", "train/0.tar"]
    write_tar(inputs[1], {"k": "a lake"})
    outcome, _ = export(extracted(*inputs), "webdataset", tmp_path / "out")
    assert (outcome.written, outcome.unchanged) == (1, 1)
    assert samples(tmp_path / "out" / "test" / "0.tar")[0]["prompt.txt"] == "a lake"


def test_not_even_overwrite_replaces_an_input_tar(extracted, tmp_path):
    source = write_tar(tmp_path / "in" / "0.tar", {"k": "a fox"})
    (tmp_path / "alias").symlink_to(tmp_path / "in")
    with pytest.raises(InputError, match="replace its input"):
        export(extracted(source), "webdataset", tmp_path / "alias", overwrite=True)
    assert samples(source)[0]["jpg"] == b"pixels"


def test_a_key_that_would_unpack_elsewhere_is_refused(extracted, tmp_path):
    with pytest.raises(InputError, match="not a plain relative path"):
        export(extracted(write_tar(tmp_path / "0.tar", {"../k": "a fox"})), "webdataset")


def test_other_inputs_are_split_and_keyed_by_row_where_ids_have_dots(with_ids, tmp_path, monkeypatch):
    monkeypatch.setattr(tars, "TAR_ROWS", 2)
    export(with_ids([(f"{n}.jpg", f"fox {n}") for n in range(3)]), "webdataset", tmp_path / "out")
    assert names(tmp_path / "out") == ["rows-00000.tar", "rows-00001.tar"]
    (last,) = samples(tmp_path / "out" / "rows-00001.tar")
    assert (last["__key__"], last["id.txt"], last["prompt.txt"]) == ("000000002", "2.jpg", "fox 2")


@pytest.fixture
def load_parquet(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # or it reports the load to the hub
    return lambda out: datasets.load_dataset(
        "parquet", data_files=str(out / "part-*.parquet"), split="train", cache_dir=str(tmp_path / "datasets")
    )


@pytest.mark.parametrize(("max_tokens", "windows"), [(None, [1, 2, 1, 1, 1]), (150, [2] * 5), (75, [1] * 5)])
def test_datasets_loads_the_parquet_export(
    extracted, tiny_model, tmp_path, monkeypatch, load_parquet, max_tokens, windows
):
    monkeypatch.setattr(parquet, "FILE_ROWS", 3)
    monkeypatch.setattr(parquet, "GROUP_ROWS", 2)
    captions = ["a fox", long_caption(tiny_model, 100), "", "café, 猫", "a fox"]
    export(extracted(captions, max_windows=2), "parquet", tmp_path / "out", max_tokens=max_tokens)
    dataset = load_parquet(tmp_path / "out")
    assert list(dataset["prompt"]) == captions
    assert list(dataset["id"]) == ["0", "1", "2", "3", "4"]
    for row, count in zip(dataset, windows, strict=True):
        text, pooled = (np.array(row[name], np.float16) for name in ("prompt_embeds", "pooled_prompt_embeds"))
        assert_encodes(tiny_model, row["prompt"], text, pooled, count)


def test_the_documented_patch_gives_diffusers_trainer_each_captions_embedding(
    extracted, tiny_model, tmp_path, load_parquet
):
    import datasets

    export(extracted(["a fox", "a lake", "old trees"]), "parquet", tmp_path / "out", max_tokens=75)
    (patch,) = (code for _, code in blocks(ROOT / "docs" / "training.md") if "def compute_embeddings_fn" in code)
    loader = SimpleNamespace(load_dataset=lambda *_, **__: load_parquet(tmp_path / "out"))
    exec(patch, script := {"datasets": loader, "args": SimpleNamespace(caption_column="text")})
    captions = datasets.Dataset.from_dict({"text": ["old trees", "a fox", "a fox"]})
    for row in captions.map(script["compute_embeddings_fn"], batched=True, new_fingerprint="0"):
        text, pooled = (np.array(row[name], np.float16) for name in ("prompt_embeds", "pooled_prompt_embeds"))
        assert_encodes(tiny_model, row["text"], text, pooled)


def test_a_store_that_shrank_leaves_no_old_part_for_datasets_to_load(extracted, tmp_path, monkeypatch, load_parquet):
    monkeypatch.setattr(parquet, "FILE_ROWS", 2)
    export(extracted(["a", "b", "c"]), "parquet", tmp_path / "out")
    outcome, _ = export(extracted(["a", "b"]), "parquet", tmp_path / "out")
    assert (outcome.written, outcome.unchanged, outcome.removed) == (0, 1, 1)
    assert list(load_parquet(tmp_path / "out")["prompt"]) == ["a", "b"]
