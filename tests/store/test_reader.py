import itertools
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from hachimi_ray import Store, cli
from hachimi_ray.errors import DamageError, InputError, StoreError
from hachimi_ray.store import tables
from hachimi_ray.store.read import rows as row_reader
from hachimi_ray.store.read import streaming
from hachimi_ray.store.read import windows as window_reader
from tests.exports.expected import assert_encodes, long_caption
from tests.stores import build_store

TAGS = [f"subject {n}, red, fox, lake, trees, snow, night" for n in range(50)]


@pytest.fixture(scope="module")
def prompts(tiny_model):
    return ["a red fox", long_caption(tiny_model, 100), "", "café, 猫", "a red fox", long_caption(tiny_model, 160)]


@pytest.fixture(scope="module")
def mixed(prompts, tiny_model, tmp_path_factory):
    """Prompts of one to three windows, with ids, in shards so small that a prompt spans two."""
    folder = tmp_path_factory.mktemp("mixed")
    lines = (json.dumps({"name": id, "prompt": prompt}) for id, prompt in zip("abcdde", prompts, strict=True))
    (folder / "rows.jsonl").write_text("\n".join(lines))
    options = {"model": tiny_model, "precision": "fp32", "max_windows": 3, "id_column": "name", "shard_windows": 2}
    build_store(folder / "rows.jsonl", out=folder / "store", **options)
    return folder / "store"


@pytest.fixture(scope="module")
def tagged(tiny_model, tmp_path_factory):
    """50 rows of three variants, in two parts of the index with several row groups each."""
    folder = tmp_path_factory.mktemp("tagged")
    (folder / "a.txt").write_text("\n".join(TAGS[:31]))
    (folder / "b.txt").write_text("\n".join(TAGS[31:]))
    options = {"model": tiny_model, "precision": "fp32", "variants": 3, "shuffle_tags": True, "keep_tags": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "INDEX_ROW_GROUP", 7)
        build_store(folder / "a.txt", folder / "b.txt", out=folder / "store", shard_windows=8, **options)
    return folder / "store"


def captions(store):
    return [item["prompt"] for item in store]


def test_rows_come_in_input_order_and_equal_transformers(mixed, prompts, tiny_model):
    store = Store(mixed)
    assert isinstance(store, Dataset)
    assert [item["id"] for item in store] == list("abcdde")
    for item, prompt, windows in zip(store, prompts, (1, 2, 1, 1, 1, 3), strict=True):
        assert item.keys() == {"id", "prompt", "text_embeds", "pooled_text_embeds"}
        assert item["prompt"] == prompt
        assert_encodes(tiny_model, prompt, item["text_embeds"], item["pooled_text_embeds"], windows)


def test_rows_are_indexed_like_a_list(mixed):
    store = Store(mixed)
    assert (len(store), store[-1]["id"], store[torch.tensor(1)]["id"]) == (6, "e", "b")
    for row in (6, -7):
        with pytest.raises(IndexError):
            store[row]


def test_changing_an_item_changes_nothing_else(mixed):
    store = Store(mixed)
    store[0]["text_embeds"].zero_()
    store[0]["pooled_text_embeds"].zero_()
    assert store[0]["text_embeds"].any()
    assert store[0]["pooled_text_embeds"].any()


@pytest.mark.slow
def test_rows_are_found_by_id_and_by_prompt(mixed, tagged, prompts, tiny_model):
    store = Store(mixed)
    assert store.by_id("b")["prompt"] == prompts[1]
    assert [store.by_prompt(prompt)["id"] for prompt in ("a red fox", "café, 猫")] == ["a", "d"]
    with pytest.raises(InputError, match="Rows 3 and 4"):
        store.by_id("d")
    with pytest.raises(KeyError, match="no row"):
        store.by_id("z")
    with pytest.raises(KeyError, match="--append"):
        store.by_prompt("a red")
    store = Store(tagged)
    assert [store.by_id(str(row))["prompt"] for row in range(50)] == TAGS
    empty = store.by_prompt("")
    assert_encodes(tiny_model, "", empty["text_embeds"], empty["pooled_text_embeds"])


def test_a_prompt_that_is_missing_can_be_added_as_the_error_says(tiny_model, tmp_path):
    build_store(["a fox"], out=tmp_path / "store", model=tiny_model)
    (tmp_path / "more.txt").write_text("a hen")
    with pytest.raises(KeyError) as error:
        Store(tmp_path / "store").by_prompt("a hen")
    given = {"FILE": tmp_path / "more.txt", "MODEL": tiny_model, "STORE": tmp_path / "store"}
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main([str(given.get(word, word)) for word in re.search(r"`hachimi (.*?)`", str(error.value))[1].split()])
    assert Store(tmp_path / "store").by_prompt("a hen")["id"] == "1"


def test_collate_pads_with_the_empty_prompts_window_and_keeps_other_keys(mixed, prompts, tiny_model):
    store = Store(mixed)
    batch = store.collate([store[row] | {"label": row} for row in (0, 1, 5)])
    assert (batch["id"], batch["windows"].tolist(), batch["label"].tolist()) == (["a", "b", "e"], [1, 2, 3], [0, 1, 5])
    for prompt, text, pooled in zip(batch["prompt"], batch["text_embeds"], batch["pooled_text_embeds"], strict=True):
        assert_encodes(tiny_model, prompt, text, pooled, 3)


def test_an_open_store_and_a_pinned_one_keep_their_version(tiny_model, tmp_path):
    build_store(["a fox"], out=tmp_path, model=tiny_model)
    opened = Store(tmp_path)
    build_store(["a lake", "a fox"], out=tmp_path, model=tiny_model)
    assert captions(opened) == captions(pickle.loads(pickle.dumps(opened))) == captions(Store(tmp_path, 1)) == ["a fox"]
    assert (Store(tmp_path).version, captions(Store(tmp_path))) == (2, ["a lake", "a fox"])
    with pytest.raises(StoreError, match="no version 3"):
        Store(tmp_path, version=3)


def test_each_row_goes_through_its_variants_an_epoch_at_a_time(tagged, tiny_model):
    store, epochs = Store(tagged), []
    assert captions(store) == TAGS
    for epoch in range(4):
        store.set_epoch(epoch)
        epochs.append(captions(store))
        item = store[40]
        assert_encodes(tiny_model, item["prompt"], item["text_embeds"], item["pooled_text_embeds"])
        assert torch.equal(store.by_prompt(item["prompt"])["text_embeds"], item["text_embeds"])
    assert epochs[3] == epochs[0]
    for row, seen in zip(store._rows, zip(*epochs[:3], strict=True), strict=True):
        assert sorted(seen) == sorted(row.prompts)
    assert 5 < len(set(epochs[0]) & set(TAGS)) < 35, "no epoch is all unchanged captions"


def test_dropout_gives_the_empty_prompt_for_a_seeded_share_of_each_epoch(tagged, tiny_model):
    def dropped(epoch, seed=0):
        store = Store(tagged, dropout=0.3, seed=seed)
        store.set_epoch(epoch)
        return [item["id"] for item in store if item["prompt"] == ""]

    assert dropped(0) == dropped(0) != dropped(1) != dropped(1, seed=1)
    assert 0.24 < sum(len(dropped(epoch)) for epoch in range(10)) / 500 < 0.36
    item = Store(tagged, dropout=1)[3]
    assert_encodes(tiny_model, "", item["text_embeds"], item["pooled_text_embeds"])


def test_dropout_to_zeros_stays_zero_when_padded(mixed):
    store = Store(mixed, dropout=1, dropout_to="zeros")
    batch = store.collate([store[0], Store(mixed)[1]])
    assert batch["text_embeds"].shape[1] == 154
    assert not batch["text_embeds"][0].any()
    assert not batch["pooled_text_embeds"][0].any()


@pytest.mark.parametrize("options", [{"dropout": 10}, {"dropout": float("nan")}, {"dropout_to": "zero"}])
def test_bad_dropout_settings_are_refused(mixed, options):
    with pytest.raises(InputError, match="dropout"):
        Store(mixed, **options)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_persistent_workers_read_what_the_parent_reads_in_each_epoch(tagged, start):
    store = Store(tagged, dropout=0.2)
    store[0]  # the workers inherit open shards
    options = {"multiprocessing_context": start, "persistent_workers": True, "collate_fn": store.collate}
    loader = DataLoader(store, batch_size=8, num_workers=2 if start == "fork" else 1, **options)
    for epoch in (0, 1):
        store.set_epoch(epoch)
        batches = list(loader)
        assert [prompt for batch in batches for prompt in batch["prompt"]] == captions(store)
        texts = torch.cat([batch["text_embeds"] for batch in batches])
        assert torch.equal(texts, torch.stack([item["text_embeds"] for item in store]))


@pytest.fixture
def short_ranges(monkeypatch):
    monkeypatch.setattr(streaming, "RANGE_ROWS", 4)
    monkeypatch.setattr(streaming, "MIXED_ROWS", 9)


def rows_of(stream):
    return [int(item["id"]) for item in stream]


@pytest.mark.parametrize(("shuffle", "world_size"), list(itertools.product([False, True], [1, 3, 64])))
def test_ranks_stream_each_row_once(tagged, short_ranges, shuffle, world_size):
    streams = [Store(tagged).stream(shuffle=shuffle, rank=rank, world_size=world_size) for rank in range(world_size)]
    shares = [rows_of(stream) for stream in streams]
    assert [len(share) for share in shares] == [len(stream) for stream in streams]
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    order = list(itertools.chain(*shares))
    assert sorted(order) == list(range(50))
    assert (order != sorted(order)) == shuffle


def test_ranks_and_workers_together_stream_each_row_once(tagged, short_ranges):
    streams = [Store(tagged).stream(shuffle=True, rank=rank, world_size=2) for rank in (0, 1)]
    loaders = [DataLoader(stream, batch_size=None, num_workers=2, multiprocessing_context="fork") for stream in streams]
    assert sorted(rows_of(itertools.chain(*loaders))) == list(range(50))


def test_a_shuffled_stream_follows_the_epoch(tagged, short_ranges):
    store = Store(tagged)
    stream = store.stream(shuffle=True, rank=0, world_size=2)
    store.set_epoch(0)
    first = rows_of(stream)
    assert rows_of(stream) == first
    store.set_epoch(1)
    assert set(rows_of(stream)) != set(first)


def test_a_stream_takes_its_rank_from_torchrun_and_can_be_even(tagged, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        assert rows_of(Store(tagged).stream(even=True)) == list(range(16 * rank, 16 * rank + 16))
    for options in ({"rank": 1}, {"rank": 2, "world_size": 2}):
        with pytest.raises(InputError, match="world_size"):
            Store(tagged).stream(**options)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_open_files_and_cached_rows_are_bounded(tagged, tmp_path, monkeypatch):
    monkeypatch.setattr(window_reader, "MAX_OPEN_SHARDS", 3)
    monkeypatch.setattr(row_reader, "CACHE_BYTES", 1)
    store = Store(shutil.copytree(tagged, tmp_path / "store"))
    assert captions(store) == TAGS
    assert len(list(tmp_path.glob("store/shards/*/*"))) > 10
    assert sum(os.path.realpath(link).startswith(store.path) for link in Path("/proc/self/fd").iterdir()) == 3
    assert len(store._rows._groups) == 1


def test_windows_which_has_no_preadv_reads_the_same_items_and_may_change_them(tagged, monkeypatch):
    store = Store(tagged)
    here = store.collate(list(store))
    monkeypatch.setattr(window_reader, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.delattr(os, "preadv")
    store = Store(tagged)
    there = store.collate(list(store))
    assert all(torch.equal(there[name], here[name]) for name in ("text_embeds", "pooled_text_embeds"))
    assert all(output.flags.writeable for output in store._windows.read([store._windows.empty]).values())


def test_opening_reads_none_of_the_index(tagged, tmp_path):
    shutil.copytree(tagged, tmp_path / "store", ignore=shutil.ignore_patterns("index"))
    store = Store(tmp_path / "store")
    assert len(store) == 50
    with pytest.raises(DamageError, match=r"index/.* is missing"):
        store[0]


def overwrite_start(file):
    with file.open("r+b") as stream:
        stream.write(b"\xff" * 64)


@pytest.mark.parametrize(
    ("folder", "harm", "message", "seen_at_opening"),
    [
        ("shards/*", Path.unlink, "is missing", True),
        ("shards/*", lambda file: os.truncate(file, 5000), "has 5,000 bytes", True),
        ("shards/*", lambda file: os.truncate(file, 0), "has 0 bytes", True),
        ("shards/*", overwrite_start, "damaged header", False),
        ("index", overwrite_start, "does not match its checksum", False),
        ("index", lambda file: os.truncate(file, 100), "does not match its checksum", False),
    ],
)
@pytest.mark.parametrize("max_open", [1, 128])
def test_damage_is_named_with_its_cure(
    mixed, tmp_path, caplog, monkeypatch, max_open, folder, harm, message, seen_at_opening
):
    monkeypatch.setattr(window_reader, "MAX_OPEN_SHARDS", max_open)
    copy = shutil.copytree(mixed, tmp_path / "store")
    file = max(copy.glob(f"{folder}/*"))
    harm(file)
    store = Store(copy)
    assert (message in caplog.text) == seen_at_opening
    with pytest.raises(DamageError, match=f"(?s){file.name}.*{message}.*--verify"):
        list(store)


def test_object_storage_is_read_by_range_through_faults_and_in_workers(tiny_model, s3, flaky_s3):
    build_store(TAGS[:12], out=f"{s3}/store", model=tiny_model, precision="fp32")
    flaky_s3.requests.clear()
    store = Store(f"{s3}/store")
    flaky_s3.fail_next(2, status=503, path="safetensors")
    item = store[7]
    assert_encodes(tiny_model, TAGS[7], item["text_embeds"], item["pooled_text_embeds"])
    assert flaky_s3.failures == 2
    ranges = [r.range for r in flaky_s3.requests if r.method == "GET" and "safetensors" in r.path and not r.failed]
    bounds = [span.removeprefix("bytes=").split("-") for span in ranges]
    assert item["text_embeds"].nbytes < sum(int(b) - int(a) for a, b in bounds) < 1.1 * item["text_embeds"].nbytes
    loader = DataLoader(store, batch_size=6, num_workers=2, multiprocessing_context="fork", timeout=60)
    assert torch.equal(torch.cat([batch["text_embeds"] for batch in loader]), store.collate(list(store))["text_embeds"])


@pytest.mark.slow
def test_reading_imports_no_ray(mixed):
    script = "import sys, hachimi_ray; s = hachimi_ray.Store(sys.argv[1]); list(s.stream()); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script, mixed], capture_output=True, text=True, check=True).stdout
    assert "torch" in modules.split()
    assert not {"ray", "pandas", "transformers"} & set(modules.split())
