import functools
import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from hachimi_ray import Store
from hachimi_ray.errors import InputError
from hachimi_ray.store.read import streaming
from tests.exports.expected import long_caption
from tests.stores import build_store

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")


@pytest.fixture(scope="module")
def path(tiny_model, tmp_path_factory):
    out, tags = tmp_path_factory.mktemp("resuming") / "store", [f"fox {n}, red, snow, night, moon" for n in range(23)]
    build_store(tags, out=out, model=tiny_model, precision="fp32", variants=3, shuffle_tags=True)
    return out


@pytest.fixture(autouse=True)
def _small_reads(monkeypatch):
    for name, rows in {"RANGE_ROWS": 2, "MIXED_ROWS": 8, "READ_ROWS": 5}.items():
        monkeypatch.setattr(streaming, name, rows)


def loader(path, epoch, **settings):
    store = Store(path, dropout=0.2)
    store.set_epoch(epoch)
    return store, StatefulDataLoader(store.stream(shuffle=True), batch_size=3, collate_fn=store.collate, **settings)


def drawn(batches):
    return [(batch["id"], batch["prompt"]) for batch in batches]


WORKERS = [
    {},
    pytest.param({"num_workers": 2}, marks=pytest.mark.slow),
    pytest.param({"num_workers": 2, "persistent_workers": True}, marks=pytest.mark.slow),
]


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_torchdata_resumes_an_epoch_where_it_stopped_and_then_starts_the_next(path, workers):
    store, first = loader(path, 4, **workers)
    whole, states = zip(*((batch, first.state_dict()) for batch in first), strict=True)
    finished = first.state_dict()
    store.set_epoch(5)
    following = drawn(first)
    assert following != drawn(whole)

    for taken in (3, len(whole)):
        store, second = loader(path, 4, **workers)
        second.load_state_dict(states[taken - 1])
        assert drawn(second) == drawn(whole[taken:])
        store.set_epoch(5)
        assert drawn(second) == following

    _, third = loader(path, 5, **workers)
    third.load_state_dict(finished)
    assert drawn(third) == following


def test_resuming_does_not_read_the_rows_that_it_skips(path, monkeypatch):
    stream = Store(path).stream()
    list(itertools.islice(stream, 17))
    read, original = [], Store._row
    monkeypatch.setattr(Store, "_row", lambda self, row: read.append(row) or original(self, row))
    resumed = Store(path).stream()
    resumed.load_state_dict(stream.state_dict())
    assert resumed.state_dict() == stream.state_dict()
    assert [int(item["id"]) for item in resumed] == read == list(range(17, 23))


def test_a_state_is_refused_by_a_stream_with_another_order(path):
    store = Store(path)
    store.set_epoch(2)
    stream = store.stream(shuffle=True)
    next(iter(stream))
    state = stream.state_dict()
    for name, other in {
        "seed": Store(path, seed=1).stream(shuffle=True),
        "shuffle": store.stream(),
        "world_size": store.stream(shuffle=True, rank=0, world_size=2),
    }.items():
        with pytest.raises(InputError, match=f"saved from a stream with {name}="):
            other.load_state_dict(state)
    forgetful = Store(path).stream(shuffle=True)
    forgetful.load_state_dict(state)
    with pytest.raises(InputError, match=r"set_epoch\(2\)"):
        iter(forgetful)


def test_a_state_that_was_loaded_before_the_workers_started_is_refused_by_them(path, monkeypatch):
    stream = Store(path).stream()
    next(iter(stream))
    stream.load_state_dict(stream.state_dict())
    monkeypatch.setattr(streaming, "get_worker_info", lambda: SimpleNamespace(id=1, num_workers=2))
    with pytest.raises(InputError, match="num_workers=0, not 2"):
        iter(stream)


def test_an_epoch_that_was_never_set_can_be_restored(path):
    store, fresh = Store(path), Store(path)
    store.set_epoch(1)
    store.set_epoch(fresh.epoch)
    assert store.epoch is None
    assert [item["prompt"] for item in store] == [item["prompt"] for item in fresh]


def test_each_repeat_of_a_row_gets_its_next_variant(path):
    store = Store(path)
    cycle = []
    for epoch in range(3):
        store.set_epoch(epoch)
        cycle.append(store[5]["prompt"])
    store.set_epoch(0)
    assert [store[5, repeat]["prompt"] for repeat in range(4)] == [*cycle, cycle[0]] and len(set(cycle)) == 3
    sampler = SubsetRandomSampler([(5, repeat) for repeat in range(3)])
    [batch] = DataLoader(store, batch_size=3, sampler=sampler, collate_fn=store.collate)
    assert set(batch["prompt"]) == set(cycle)
    for prompt, text in zip(batch["prompt"], batch["text_embeds"], strict=True):
        assert torch.equal(text, store.by_prompt(prompt)["text_embeds"])
    with pytest.raises(InputError, match="Repeats count from 0"):
        store[5, -1]


def test_the_repeats_of_a_row_are_dropped_independently(path):
    store = Store(path, dropout=0.5)
    store.set_epoch(0)
    assert 70 < sum(not store[5, repeat]["prompt"] for repeat in range(200)) < 130
    assert [store[row, 0]["prompt"] for row in range(23)] == [item["prompt"] for item in store]


def test_batches_are_padded_or_cut_to_a_fixed_number_of_windows(tiny_model, tmp_path):
    build_store(["a fox", long_caption(tiny_model, 160)], out=tmp_path / "store", model=tiny_model, max_windows=3)
    store = Store(tmp_path / "store")
    short, long = DataLoader(store, collate_fn=functools.partial(store.collate, windows=2))
    assert torch.equal(
        short["text_embeds"][0], torch.cat([store[0]["text_embeds"], store.by_prompt("")["text_embeds"]])
    )
    assert torch.equal(long["text_embeds"][0], store[1]["text_embeds"][:154])
    assert (short["windows"].tolist(), long["windows"].tolist()) == ([1], [2])
    with pytest.raises(InputError, match="at least 1"):
        store.collate([store[0]], windows=0)


def test_a_row_gives_its_images_path_even_if_another_folder_has_the_same_name(tiny_model, tmp_path):
    images = [tmp_path / folder / "sub" / "0.png" for folder in "ab"]
    for image in images:
        image.parent.mkdir(parents=True)
        image.write_bytes(b"image")
        image.with_suffix(".txt").write_text("a fox")
    (tmp_path / "c.txt").write_text("a boat")
    build_store(tmp_path / "a", tmp_path / "b", tmp_path / "c.txt", out=tmp_path / "store", model=tiny_model)
    plain, store = Store(tmp_path / "store"), Store(tmp_path / "store", image_paths=True)
    expected = [*map(str, images), None]
    assert [plain.image_path(row) for row in range(3)] == expected and "image_path" not in plain[0]
    assert store.collate([*store.stream(), store.by_prompt("")])["image_path"] == [*expected, None]
