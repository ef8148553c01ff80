"""Training loops that never call `set_epoch`, and streams that resume after the store has changed."""

import itertools
import re

import pytest
from torch.utils.data import DataLoader, Dataset, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

from hachimi_ray import Store
from hachimi_ray.errors import InputError
from hachimi_ray.store.read import streaming
from tests.batch.fakes import Spelling, flip, numbered, shard_files, write_lines
from tests.stores import build_store

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")

ROWS = 41
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


@pytest.fixture(scope="module")
def path(tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("passes") / "store"
    build_store(numbered(ROWS), out=out, model=tiny_model, encode=Spelling(16))
    return out


@pytest.fixture(autouse=True)
def _small_reads(monkeypatch):
    for name, rows in {"RANGE_ROWS": 2, "MIXED_ROWS": 8, "READ_ROWS": 5}.items():
        monkeypatch.setattr(streaming, name, rows)


def texts(items):
    return [(int(item["id"]), item["prompt"]) for item in items]


def loader(dataset, kind=DataLoader, **workers):
    return kind(dataset, batch_size=4, collate_fn=texts, **workers)


def flat(batches):
    return list(itertools.chain(*batches))


def dropped(batches):
    return {row for row, prompt in flat(batches) if not prompt}


def order(batches):
    return [row for row, _ in flat(batches)]


class Pairs(Dataset):
    """Looks at each row twice, as a dataset that takes one tensor at a time does."""

    def __init__(self, store, rows):
        self.store, self.rows = store, rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, position):
        first, second = (self.store[self.rows[position]] for _ in range(2))
        assert first["prompt"] == second["prompt"]
        return first


DATASETS = {"rows": lambda store: store, "wrapped": lambda store: Pairs(store, range(ROWS)), "stream": Store.stream}


@pytest.mark.parametrize("workers", WORKERS, ids=str)
@pytest.mark.parametrize("dataset", DATASETS)
def test_each_pass_drops_the_rows_of_the_next_epoch(path, dataset, workers):
    counted, expected = Store(path, dropout=0.3), []
    for epoch in range(3):
        counted.set_epoch(epoch)
        expected.append(dropped([texts(counted)]))
    batches = loader(DATASETS[dataset](Store(path, dropout=0.3)), **workers)
    assert [dropped(batches) for _ in range(3)] == expected
    assert expected[0] != expected[1] != expected[2]


@pytest.mark.slow
def test_spawned_workers_draw_anew_too(path):
    store = Store(path, dropout=0.3)
    batches = DataLoader(store, batch_size=ROWS, num_workers=1, multiprocessing_context="spawn")
    assert next(iter(batches))["prompt"] != [item["prompt"] for item in store]


@pytest.mark.parametrize("dataset", [Subset, Pairs])
def test_a_dataset_of_one_row_loses_its_caption_at_the_rate(path, dataset):
    batches = loader(dataset(Store(path, dropout=0.5), [7]))
    assert 90 < sum(bool(dropped(batches)) for _ in range(300)) < 210


def test_a_row_that_moves_to_another_rank_draws_anew(path, monkeypatch):
    draws = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        draws.append(dropped(loader(Store(path, dropout=0.3))))
    assert draws[0] != draws[1]


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_each_pass_of_a_shuffled_stream_has_its_own_order_and_every_row_once_over_all_ranks(path, workers):
    ranks = [loader(Store(path).stream(shuffle=True, rank=rank, world_size=2), **workers) for rank in (0, 1)]
    next(iter(ranks[0]))  # so that the ranks have begun different numbers of passes
    passes = [[order(rank) for rank in ranks] for _ in range(2)]
    assert [sorted(first + second) for first, second in passes] == [list(range(ROWS))] * 2
    assert all(earlier != later for earlier, later in zip(*passes, strict=True))


def test_a_stream_that_is_made_for_each_pass_has_a_new_order_which_the_seed_fixes(path):
    first, second = ([order(loader(store.stream(shuffle=True))) for _ in range(3)] for store in map(Store, [path] * 2))
    assert first == second and len(set(map(tuple, first))) == 3


def test_even_ranks_do_not_leave_out_the_same_rows_for_ever(path):
    ranks = [Store(path).stream(shuffle=True, rank=rank, world_size=3, even=True) for rank in range(3)]
    passes = [[order(loader(rank)) for rank in ranks] for _ in range(4)]
    assert all([*map(len, shares)] == [13] * 3 and len(set(flat(shares))) == 39 for shares in passes)
    assert set(flat(flat(passes))) == set(range(ROWS))


@pytest.mark.parametrize("workers", WORKERS[:2], ids=str)
def test_a_later_pass_resumes_where_it_stopped_and_is_followed_by_the_next(path, workers):
    first, second = (loader(Store(path, dropout=0.3).stream(shuffle=True), StatefulDataLoader, **workers) for _ in "12")
    opening = list(first)
    whole, states = zip(*((batch, first.state_dict()) for batch in first), strict=True)
    second.load_state_dict(states[2])
    assert list(whole) != opening and list(second) == list(whole[3:])
    assert list(second) == list(first)


def test_accelerate_may_divide_a_stream_only_if_it_is_not_divided_already(path):
    prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader

    def prepared(process, **share):
        batches = DataLoader(Store(path).stream(**share), collate_fn=texts)
        return order(prepare(batches, num_processes=2, process_index=process, dispatch_batches=False))

    with pytest.raises(InputError, match=r"already divided.*rank=0, world_size=1"):
        prepared(0, rank=0, world_size=2)
    assert {row for rank in (0, 1) for row in prepared(rank, rank=0, world_size=1)} == set(range(ROWS))


@pytest.fixture
def interrupted(tiny_model, tmp_path):
    """Extracts these prompts into one store, and gives a stream's state after that many rows."""

    def extract(prompts, rows, **options):
        file = write_lines(tmp_path / "prompts.txt", prompts)
        build_store(file, out=tmp_path / "store", model=tiny_model, encode=Spelling(), **options)
        stream = Store(tmp_path / "store").stream()
        list(itertools.islice(stream, rows))
        return stream.state_dict()

    return extract


def resumed(store, state):
    stream = store.stream()
    stream.load_state_dict(state)
    return [item["prompt"] for item in stream]


def test_a_state_is_refused_after_the_rows_were_reordered_and_resumes_on_the_version_that_is_named(
    interrupted, tmp_path
):
    state = interrupted(numbered(8), 4)
    interrupted(numbered(8)[::-1], 0)
    with pytest.raises(InputError, match="reordered") as refusal:
        resumed(Store(tmp_path / "store"), state)
    version = int(re.search(r"Store\(path, version=(\d+)\)", str(refusal.value))[1])
    assert resumed(Store(tmp_path / "store", version=version), state) == numbered(8)[4:]


def test_a_state_still_resumes_after_a_repair(interrupted, tmp_path):
    state = interrupted(numbered(8), 4)
    flip(shard_files(tmp_path / "store")[0])
    interrupted(numbered(8), 0, verify=True, precision="fp32")
    store = Store(tmp_path / "store")
    assert store.version == 2 and resumed(store, state) == numbered(8)[4:]


def test_the_state_of_a_finished_epoch_is_accepted_after_the_rows_were_reordered(interrupted, tmp_path):
    state = interrupted(numbered(8), 8)
    interrupted(numbered(8)[::-1], 0)
    store = Store(tmp_path / "store")
    store.set_epoch(1)
    assert resumed(store, state) == numbered(8)[::-1]


def test_a_state_that_the_last_release_saved_resumes(path):
    state = {"rows": ROWS, "shuffle": False, "seed": None, "world_size": 1, "rank": 0, "even": False}
    state |= {"num_workers": 0, "worker": None, "epoch": None, "yielded": 30}
    assert resumed(Store(path), state) == numbered(ROWS)[30:]
