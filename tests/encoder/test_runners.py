"""The GPU runner's bookkeeping, on a stand-in for CUDA that puts off all work for as long as CUDA may."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from hachimi_ray.encoder.runners import CudaRunner, Outputs, graph_sizes


class Graph:
    """Like CUDA's, it reads and overwrites the same tensors on every replay."""

    capturing = None

    def pool(self):
        return (0, 1)

    def replay(self):
        for target, value in zip(self.outputs, echo(self.ids), strict=True):
            target.copy_(value)


def echo(ids):
    outputs = ids.transpose(1, 2).half(), ids[:, 0, :4].half()
    if Graph.capturing:
        Graph.capturing.ids, Graph.capturing.outputs = ids, outputs
    return outputs


class Target:
    """Host memory that a copy reaches only when someone waits for it."""

    dtype = torch.float16

    def copy_(self, source, non_blocking):
        self.source = source


@pytest.fixture
def captures(monkeypatch):
    pools = []

    @contextlib.contextmanager
    def capture(graph, pool, stream, capture_error_mode):
        pools.append(pool)
        Graph.capturing = graph
        yield
        Graph.capturing = None

    def nothing(*arguments):
        pass

    for name, stand_in in {
        "CUDAGraph": Graph,
        "graph": capture,
        "Stream": lambda device: SimpleNamespace(wait_stream=nothing),
        "stream": contextlib.nullcontext,
        "Event": lambda blocking: SimpleNamespace(record=nothing, synchronize=nothing),
        "synchronize": nothing,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.Tensor, "record_stream", nothing)
    return pools


def assert_batches_come_back(runner, sizes):
    batches = [torch.randint(1000, (size, 2, 77), dtype=torch.int32) for size in sizes]
    targets = [Outputs(Target(), Target(), Target()) for _ in sizes]
    for wait in [runner.submit(ids, into) for ids, into in zip(batches, targets, strict=True)]:
        wait()
    for ids, into in zip(batches, targets, strict=True):
        assert all(map(torch.equal, (into.text.source, into.pooled.source), echo(ids)))
        assert into.sums.source.shape == (len(ids),)


def runner_of(backend):
    return CudaRunner(backend, torch.device("cpu"), torch.zeros(2, 77, dtype=torch.int32))


def test_a_later_replay_does_not_touch_a_batch_still_being_copied(captures):
    runner = runner_of(echo)
    runner.prepare(8)
    assert_batches_come_back(runner, [8, 8, 7, 5, 1, 1])
    assert captures == [None] + [(0, 1)] * 5, "each shape is captured once, into the first one's pool"


def test_shrinking_drops_every_graph_and_starts_a_new_pool(captures):
    runner = runner_of(echo)
    runner.prepare(8)
    captures.clear()
    runner.shrink(4)
    assert_batches_come_back(runner, [4, 4, 2])
    assert captures == [None, (0, 1)]


def test_a_back_end_that_cannot_be_captured_runs_directly(captures):
    def backend(ids):
        return echo(ids)

    backend.capturable = False
    runner = runner_of(backend)
    runner.prepare(8)
    assert_batches_come_back(runner, [8, 3])
    assert not captures


@pytest.mark.parametrize("batch_size", [1, 4, 44, 96, 128])
def test_padding_to_a_fixed_shape_wastes_a_third_at_most(batch_size):
    sizes = graph_sizes(batch_size)
    assert sizes[0] == max(sizes) == batch_size
    assert all(any(n <= size <= 1.5 * n for size in sizes) for n in range(1, batch_size + 1))
