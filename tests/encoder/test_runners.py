"""The GPU runner's graphs and streams, on a stand-in for CUDA."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
import torch.nn.functional as F

from hachimi_ray.encoder.backends.outputs import Int8Outputs, Outputs
from hachimi_ray.encoder.backends.runners import CudaRunner, graph_sizes
from tests.encoder.fake_cuda import FakeCuda

TABLE = torch.randn(1000, 4, generator=torch.Generator().manual_seed(0)).half()


def look_up(ids):
    """Like the real back end, it fails on an id that is junk."""
    return F.embedding(ids[:, 0], TABLE), F.embedding(ids[:, 1, 0], TABLE)


def floats(count):
    return Outputs(torch.zeros(count, 77, 4).half(), torch.zeros(count, 4).half(), torch.zeros(count))


def int8(count):
    row0, scales, pooled = torch.zeros(3, count, 4).half()
    return Int8Outputs(row0, scales, torch.zeros(count, 76, 4, dtype=torch.int8), pooled, torch.zeros(count))


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda(monkeypatch)


def runner_of(cuda, backend=look_up):
    with cuda:  # the filler is uploaded on the default stream, as the weights are
        return CudaRunner(backend, torch.device("cpu"), torch.zeros(2, 77, dtype=torch.int32))


def prepare(cuda, runner, batch_size):
    with cuda:
        runner.prepare(batch_size)


def assert_batches_come_back(cuda, runner, sizes, form=floats):
    batches = [torch.randint(1000, (size, 2, 77), dtype=torch.int32) for size in sizes]
    targets = [form(size) for size in sizes]
    with cuda:
        waits = [runner.submit(ids, into) for ids, into in zip(batches, targets, strict=True)]
    for ids, into, finish in zip(batches, targets, waits, strict=True):
        finish()
        expected = form(len(ids))
        expected.fill(*look_up(ids))
        assert all(map(torch.equal, into, expected))


@pytest.mark.parametrize("form", [floats, int8])
def test_a_later_replay_does_not_touch_a_batch_still_being_copied(cuda, form):
    runner = runner_of(cuda)
    prepare(cuda, runner, 8)
    assert_batches_come_back(cuda, runner, [8, 8, 7, 5, 1, 1], form)
    assert cuda.pools == [None] + [(0, 1)] * 5, "each shape is captured once, into the first one's pool"


@pytest.mark.parametrize("missing", ["copy waits", "capture waits", "loading is waited for", "record_stream"])
def test_the_stand_in_notices_what_is_left_out(cuda, monkeypatch, missing):
    runner = runner_of(cuda)
    owner, name = {
        "copy waits": (runner._copy, "wait_stream"),
        "capture waits": (runner._capture, "wait_stream"),
        "loading is waited for": (torch.cuda, "synchronize"),
        "record_stream": (torch.Tensor, "record_stream"),
    }[missing]
    monkeypatch.setattr(owner, name, lambda *arguments: None)
    with pytest.raises((AssertionError, IndexError)):
        prepare(cuda, runner, 8)
        assert_batches_come_back(cuda, runner, [8, 8])


def test_shrinking_drops_every_graph_and_starts_a_new_pool(cuda):
    runner = runner_of(cuda)
    prepare(cuda, runner, 8)
    cuda.pools.clear()
    runner.shrink(4)
    assert_batches_come_back(cuda, runner, [4, 4, 2])
    assert cuda.pools == [None, (0, 1)]


def test_another_back_end_runs_between_replays_and_may_be_dropped_while_its_batch_is_queued(cuda):
    runner, ids = runner_of(cuda), torch.randint(1000, (8, 2, 77), dtype=torch.int32)
    prepare(cuda, runner, 8)
    captured, targets = len(cuda.pools), [floats(8) for _ in range(3)]

    def negated():
        table = -TABLE
        return lambda ids: (F.embedding(ids[:, 0], table), F.embedding(ids[:, 1, 0], table))

    with cuda:
        waits = [runner.submit(ids, into, runner.build(negated) if n == 1 else None) for n, into in enumerate(targets)]
    for finish, into, sign in zip(waits, targets, (1, -1, 1), strict=True):
        finish()
        assert torch.equal(into[0], sign * look_up(ids)[0])
    assert len(cuda.pools) == captured


def test_a_back_end_that_cannot_be_captured_runs_directly(cuda):
    def backend(ids):
        return look_up(ids)

    backend.capturable = False
    runner = runner_of(cuda, backend)
    prepare(cuda, runner, 8)
    assert_batches_come_back(cuda, runner, [8, 3])
    assert not cuda.pools


def test_dropping_a_runner_leaves_the_graphs_of_one_that_was_made_long_before(cuda):
    kept = runner_of(cuda)
    prepare(cuda, kept, 1)
    for _ in range(40):
        captured = len(cuda.pools)
        prepare(cuda, runner_of(cuda), 1)
        assert len(cuda.pools) == captured + 1, "a dropped runner's stream is free again"
    assert_batches_come_back(cuda, kept, [1])


def test_no_other_work_reaches_a_capture_stream_and_runners_beyond_torchs_pool_go_without_graphs(cuda):
    runners = [runner_of(cuda) for _ in range(34)]
    captures = {runner._capture for runner in runners[:32]}
    others = {torch.cuda.Stream(None) for _ in range(32)}  # all that the runners or their caller compute on
    assert len(captures - others) == 32
    prepare(cuda, runners[-1], 2)
    assert_batches_come_back(cuda, runners[-1], [2, 1])
    assert not cuda.pools


def test_an_interrupted_capture_does_not_leave_graphs_without_their_workspace(cuda):
    interruptions = []

    def backend(ids):
        if interruptions and cuda._capturing is not None:
            raise interruptions.pop()
        return look_up(ids)

    runner = runner_of(cuda, backend)
    runner.shrink(4)
    assert_batches_come_back(cuda, runner, [4])
    interruptions.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt) as raised:
        assert_batches_come_back(cuda, runner, [2])
    assert_batches_come_back(cuda, runner, [4])
    del raised  # its traceback held the unfinished graph
    assert_batches_come_back(cuda, runner, [4, 2])


def test_a_runner_waits_for_another_threads_capture_before_it_waits_for_the_device(cuda):
    other, begun, shrinking = runner_of(cuda), threading.Event(), []

    def backend(ids):
        if cuda._capturing is not None:
            shrinking.append(pool.submit(lambda: (begun.set(), other.shrink(1))))
            begun.wait()
            wait(shrinking, timeout=0.1)
        return look_up(ids)

    with ThreadPoolExecutor(1) as pool:
        prepare(cuda, runner_of(cuda, backend), 1)
    assert shrinking[0].exception() is None


@pytest.mark.parametrize("batch_size", [1, 4, 44, 96, 128])
def test_padding_to_a_fixed_shape_wastes_a_third_at_most(batch_size):
    sizes = graph_sizes(batch_size)
    assert sizes[0] == max(sizes) == batch_size
    assert all(any(n <= size <= 1.5 * n for size in sizes) for n in range(1, batch_size + 1))
