"""Running one batch through a back end into host memory: synchronously on a CPU, and queued on a GPU."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from hachimi_ray.encoder.backends.cuda_sharing import Sharing, self_test
from hachimi_ray.encoder.backends.outputs import Outputs
from hachimi_ray.families.family import Backend
from hachimi_ray.models.encoders import Encoders

Wait = Callable[[], None]  # returns once the batch's outputs are filled
Built = TypeVar("Built")


class CpuRunner:
    batches_in_flight = 0  # how many may be unfinished when the next is submitted

    def __init__(self, backend: Backend) -> None:
        self.backend, self._pid = backend, os.getpid()

    def prepare(self, batch_size: int) -> None:
        """A CPU has no graphs to capture."""

    def shrink(self, batch_size: int) -> None:
        """A CPU holds no memory between batches."""

    @torch.no_grad()
    def build(self, make: Callable[[], Built]) -> Built:
        """Make another back end for `submit`."""
        self._threads()
        return make()

    @torch.no_grad()
    def submit(self, ids: Tensor, into: Outputs, other: Backend | None = None) -> Wait:
        """Run a batch on the runner's own back end, or on the `other` one."""
        self._threads()
        into.fill(*(other or self.backend)(ids))
        return lambda: None

    def _threads(self) -> int:
        """Call this before computing. Asking torch also makes OpenMP in a new thread use the process's thread count."""
        if os.getpid() != self._pid:  # a forked process would wait forever for OpenMP's threads, which it lacks
            torch.set_num_threads(1)
        return torch.get_num_threads()


def graph_sizes(batch_size: int) -> list[int]:
    """The captured batch sizes, largest first: ..., 12, 8, 6, 4, 3, 2, 1. At most a third of a batch is padding."""
    steps = {base << shift for base in (1, 3) for shift in range(batch_size.bit_length())}
    return [batch_size, *sorted((size for size in steps if size < batch_size), reverse=True)]


_Shape = tuple[int, int | None]  # windows, and the rows that are computed if they share prefixes


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    ids: Tensor
    outputs: tuple[Tensor, ...]


# torch allows one capture at a time in a process, and a thread that waits for the device would ruin it.
_capturing = threading.Lock()
_leased: set[torch.cuda.Stream] = set()
_POOLED_STREAMS = 32  # of each priority. torch hands them out in rotation.


def _lease_capture_stream(
    runner: CudaRunner, device: torch.device, graphs: dict[_Shape, _Graph]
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

    def __init__(self, backend: Backend, device: torch.device, filler: Tensor, tolerance: float = 0) -> None:
        """With a `tolerance`, CLIP shares prefixes if that changes no window of a test batch by more."""
        self.backend = backend
        self._device = device
        self._filler = filler.to(device)  # [encoders, length]: a valid window for a graph's spare rows
        self._compute = torch.cuda.Stream(device)
        self._copy = torch.cuda.Stream(device)
        self._graphs: dict[_Shape, _Graph] = {}
        # Capturing has a stream to itself: when another thread frees pinned memory, torch records
        # an event on each stream that used it, and a capturing stream would swallow that event.
        capturable = getattr(backend, "capturable", True)
        self._capture = _lease_capture_stream(self, device, self._graphs) if capturable else None
        self._sizes: list[int] = []
        self._tolerance = tolerance
        self._sharing: Sharing | None = None

    @torch.no_grad()
    def prepare(self, batch_size: int) -> None:
        """Capture the shapes now, largest first, so that the rest fit in the first one's memory.

        Of those with shared prefixes, only the self-test's is captured before it is needed.
        """
        self.shrink(batch_size)
        with torch.cuda.stream(self._compute):
            for size in self._sizes:
                self._graph(size)
            if not self._sizes:
                self.backend(self._filler.repeat(batch_size, 1, 1))
            if self._tolerance and isinstance(self.backend, Encoders):
                towers = Encoders(list(self.backend.towers))  # without a language model, which would swamp the timing
                untested = Sharing(len(towers.towers), batch_size, fixed_shapes=bool(self._sizes))
                self._sharing = self_test(partial(self._try, towers), untested, self._filler.cpu(), self._tolerance)

    def _try(self, towers: Encoders, ids: Tensor, rows: int | None) -> list[Tensor]:
        outputs = self._replay(ids, len(ids), rows) if self._sizes else towers(ids, rows)
        copies = [output.clone() for output in outputs]
        self._compute.synchronize()
        return copies

    def shrink(self, batch_size: int) -> None:
        """Release all working memory. Graphs are captured again as they are needed."""
        with _capturing:
            torch.cuda.synchronize(self._device)  # also waits for the weights to load before the first batch
            self._graphs.clear()  # their pool is freed only with the last of them
            torch.cuda.empty_cache()
        self._sizes = [] if self._capture is None else graph_sizes(batch_size)
        if self._sharing:
            self._sharing = self._sharing.resized(batch_size)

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
        is_eager = other or not self._sizes
        size = len(ids) if is_eager else min(size for size in self._sizes if size >= len(ids))
        rows = self._sharing.rows(ids, size) if self._sharing else None
        if is_eager:
            return _call(other or self.backend, ids, rows)
        return self._replay(ids, self._sizes[0] if rows else size, rows)

    def _replay(self, ids: Tensor, size: int, rows: int | None) -> tuple[Tensor, ...]:
        count, graph = len(ids), self._graph(size, rows)
        graph.ids[:count].copy_(ids, non_blocking=True)
        if rows and count < size:  # copies of the last window share all of its rows
            graph.ids[count:].copy_(graph.ids[count - 1])
        graph.graph.replay()
        return tuple(output[:count] for output in graph.outputs)

    def _graph(self, size: int, rows: int | None = None) -> _Graph:
        if (size, rows) not in self._graphs:
            assert self._capture is not None
            ids = self._filler.repeat(size, 1, 1)
            self._capture.wait_stream(self._compute)
            with torch.cuda.stream(self._capture):
                _call(self.backend, ids, rows)  # compiling, timing and making cuBLAS's workspace can't be captured
            graph = torch.cuda.CUDAGraph()
            pool = next((other.graph.pool() for other in self._graphs.values()), None)
            try:
                # "thread_local" lets other threads wait on events and pin memory meanwhile.
                with _capturing, torch.cuda.graph(graph, pool, self._capture, capture_error_mode="thread_local"):
                    outputs = _call(self.backend, ids, rows)
            except BaseException:
                # Dropping this graph frees the workspace of the others, so they all go now, and not with a traceback.
                graph.reset()
                self._graphs.clear()
                raise
            self._graphs[size, rows] = _Graph(graph, ids, outputs)
        return self._graphs[size, rows]


def _call(backend: Any, ids: Tensor, rows: int | None) -> tuple[Tensor, ...]:
    return backend(ids, rows) if rows else backend(ids)
