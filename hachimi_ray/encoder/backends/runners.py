"""Running one batch through a back end into host memory: synchronously on a CPU, and queued on a GPU."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from hachimi_ray.encoder.backends.outputs import Outputs
from hachimi_ray.families.family import Backend

Wait = Callable[[], None]  # returns once the batch's outputs are filled
Built = TypeVar("Built")


class CpuRunner:
    batches_in_flight = 0  # how many may be unfinished when the next is submitted

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def prepare(self, batch_size: int) -> None:
        """A CPU has no graphs to capture."""

    def shrink(self, batch_size: int) -> None:
        """A CPU holds no memory between batches."""

    @torch.no_grad()
    def build(self, make: Callable[[], Built]) -> Built:
        """Make another back end for `submit`."""
        torch.get_num_threads()
        return make()

    @torch.no_grad()
    def submit(self, ids: Tensor, into: Outputs, other: Backend | None = None) -> Wait:
        """Run a batch on the runner's own back end, or on the `other` one."""
        torch.get_num_threads()  # makes OpenMP in a new thread use the process's thread count
        into.fill(*(other or self.backend)(ids))
        return lambda: None


def graph_sizes(batch_size: int) -> list[int]:
    """The captured batch sizes, largest first: ..., 12, 8, 6, 4, 3, 2, 1. At most a third of a batch is padding."""
    steps = {base << shift for base in (1, 3) for shift in range(batch_size.bit_length())}
    return [batch_size, *sorted((size for size in steps if size < batch_size), reverse=True)]


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    ids: Tensor
    outputs: tuple[Tensor, ...]


# torch allows one capture at a time in a process, and a thread that waits for the device would ruin it.
_capturing = threading.Lock()
_leased: set[torch.cuda.Stream] = set()
_POOLED_STREAMS = 32  # of each priority. torch hands them out in rotation.


def _lease_capture_stream(
    runner: CudaRunner, device: torch.device, graphs: dict[int, _Graph]
) -> torch.cuda.Stream | None:
    """A stream that no other runner gets while this one lives, or None if all are taken.

    Graphs that were captured on one stream share cuBLAS's workspace, and dropping any of them frees it. The stream is
    from the high-priority pool, because work that another thread queued on it would become part of a graph.
    """
    with _capturing:
        pool = (torch.cuda.Stream(device, priority=-1) for _ in range(_POOLED_STREAMS))
        if (stream := next((each for each in pool if each not in _leased), None)) is None:
            return None
        _leased.add(stream)

    def release() -> None:  # it takes no lock, since the garbage collector may call it from anywhere
        graphs.clear()
        _leased.remove(stream)

    weakref.finalize(runner, release).atexit = False
    return stream


class CudaRunner:
    """Replays CUDA graphs on one stream and copies results out on another.

    Only one thread at a time may call its methods. Any thread may call a `Wait`.
    """

    batches_in_flight = 2  # one running and one queued keep a GPU busy

    def __init__(self, backend: Backend, device: torch.device, filler: Tensor) -> None:
        self.backend = backend
        self._device = device
        self._filler = filler.to(device)  # [encoders, length]: a valid window for a graph's spare rows
        self._compute = torch.cuda.Stream(device)
        self._copy = torch.cuda.Stream(device)
        self._graphs: dict[int, _Graph] = {}
        # Capturing has a stream to itself: when another thread frees pinned memory, torch records
        # an event on each stream that used it, and a capturing stream would swallow that event.
        capturable = getattr(backend, "capturable", True)
        self._capture = _lease_capture_stream(self, device, self._graphs) if capturable else None
        self._sizes: list[int] = []

    @torch.no_grad()
    def prepare(self, batch_size: int) -> None:
        """Capture every shape now, largest first, so that the rest fit in the first one's memory."""
        self.shrink(batch_size)
        with torch.cuda.stream(self._compute):
            for size in self._sizes:
                self._graph(size)
            if not self._sizes:
                self.backend(self._filler.repeat(batch_size, 1, 1))

    def shrink(self, batch_size: int) -> None:
        """Release all working memory. Graphs are captured again as they are needed."""
        with _capturing:
            torch.cuda.synchronize(self._device)  # also waits for the weights to load before the first batch
            self._graphs.clear()  # their pool is freed only with the last of them
            torch.cuda.empty_cache()
        self._sizes = [] if self._capture is None else graph_sizes(batch_size)

    @torch.no_grad()
    def build(self, make: Callable[[], Built]) -> Built:
        """Make another back end on the stream that runs it, so that its memory is neither read nor reused too soon."""
        with torch.cuda.stream(self._compute):
            return make()

    @torch.no_grad()
    def submit(self, ids: Tensor, into: Outputs, other: Backend | None = None) -> Wait:
        """An `other` back end runs without graphs, which would take far longer to capture than it takes to build."""
        with torch.cuda.stream(self._compute):
            # A copy, because the next replay overwrites a graph's outputs while these are in transit.
            staged = into.staged(*self._run(ids, other))
        self._copy.wait_stream(self._compute)
        with torch.cuda.stream(self._copy):
            for target, source in zip(into, staged, strict=True):
                target.copy_(source, non_blocking=True)
                source.record_stream(self._copy)
        copied = torch.cuda.Event(blocking=True)  # sleeps, leaving the core to a writing thread
        copied.record(self._copy)
        return copied.synchronize

    def _run(self, ids: Tensor, other: Backend | None) -> tuple[Tensor, ...]:
        if other or not self._sizes:
            return (other or self.backend)(ids)
        count = len(ids)
        graph = self._graph(min(size for size in self._sizes if size >= count))
        graph.ids[:count].copy_(ids, non_blocking=True)
        graph.graph.replay()
        return tuple(output[:count] for output in graph.outputs)

    def _graph(self, size: int) -> _Graph:
        if size not in self._graphs:
            assert self._capture is not None
            ids = self._filler.repeat(size, 1, 1)
            self._capture.wait_stream(self._compute)
            with torch.cuda.stream(self._capture):
                self.backend(ids)  # compiling and timing kernels, and making cuBLAS's workspace, can't be captured
            graph = torch.cuda.CUDAGraph()
            pool = next((other.graph.pool() for other in self._graphs.values()), None)
            try:
                # "thread_local" lets other threads wait on events and pin memory meanwhile.
                with _capturing, torch.cuda.graph(graph, pool, self._capture, capture_error_mode="thread_local"):
                    outputs = self.backend(ids)
            except BaseException:
                # Dropping this graph frees the workspace of the others, so they all go now, and not with a traceback.
                graph.reset()
                self._graphs.clear()
                raise
            self._graphs[size] = _Graph(graph, ids, outputs)
        return self._graphs[size]
