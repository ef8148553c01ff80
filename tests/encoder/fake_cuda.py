"""A stand-in for CUDA's streams, events and graphs, which puts off all work for as long as CUDA may.

An operation is only queued on the current stream, and its result holds junk until it has run. A stream runs
when something waits for it, so a missing wait reads junk, as it could on a GPU. As in torch, streams come from pools
of 32 in rotation, and dropping a graph frees the workspace of every graph that was captured on the same stream.
"""

import contextlib
import itertools
import weakref
from collections import defaultdict, deque

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

JUNK = -77


class Stream:
    def __init__(self):
        self.queue, self.done = deque(), 0
        self.workspace = 0  # changes when it is freed

    def position(self):
        return self.done + len(self.queue)

    def run_to(self, position):
        while self.done < position:
            self.done += 1
            self.queue.popleft()(self)

    def wait_stream(self, other):
        position = other.position()
        # The other stream does not stop at that point: it runs ahead, over whatever this one has yet to read.
        self.queue.append(lambda _: other.run_to(max(position, other.position())))


class FakeCuda(TorchDispatchMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self.streams = [Stream()]
        self.current = self.streams[0]
        self.pools = []  # that of each capture
        self._stream_pools = defaultdict(lambda: itertools.cycle(self._add_stream() for _ in range(32)))
        self._capturing, self._running = None, False
        self._allocations = {}  # by address: a weak reference to the tensor, the streams that may use it, its memory
        cuda = self

        class Event:
            def __init__(self, blocking):
                self.stream = None

            def record(self, stream):
                self.stream, self.position = stream, stream.position()

            def synchronize(self):
                if self.stream:
                    cuda._run(self.stream, self.position)

        class CUDAGraph(list):
            stream = None

            def pool(self):
                return (0, 1)

            def replay(self):
                assert self.workspace == self.stream.workspace, "the graph writes to memory that was freed"
                cuda.current.queue.extend(self)

            def reset(self):
                if self.stream:
                    self.stream.workspace += 1
                self.stream = None

            __del__ = reset

        for name, value in {
            "CUDAGraph": CUDAGraph,
            "Event": Event,
            "Stream": self.new_stream,
            "graph": self.capture,
            "stream": self.using,
            "synchronize": self.synchronize,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: self._users(tensor).add(stream))

    def new_stream(self, device, priority=0):
        return next(self._stream_pools[priority])

    def _add_stream(self):
        self.streams.append(Stream())
        return self.streams[-1]

    @contextlib.contextmanager
    def using(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def synchronize(self, device=None):
        assert self._capturing is None, "CUDA can't wait for a device while one of its streams is capturing"
        for stream in reversed(self.streams):  # consumers before producers
            self._run(stream, stream.position())

    @contextlib.contextmanager
    def capture(self, graph, pool, stream, capture_error_mode):
        self.synchronize()  # as torch does
        self.pools.append(pool)
        self._capturing = graph
        graph.stream, graph.workspace = stream, stream.workspace
        try:
            with self.using(stream):
                yield
        finally:
            self._capturing = None

    def _run(self, stream, position):
        self._running = True
        try:
            stream.run_to(position)
        finally:
            self._running = False

    def _users(self, tensor):
        return self._allocations[tensor.untyped_storage().data_ptr()][1]

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if self._running or function.is_view:
            return function(*arguments, **keywords)
        in_place, captured = function._schema.is_mutable, self._capturing is not None
        result = arguments[0]
        if not in_place:
            result = function(*tree_map_only(torch.Tensor, torch.zeros_like, arguments), **keywords).fill_(JUNK)
            # A graph's memory belongs to its pool, whichever stream replays it.
            users = set(self.streams) if captured else {self.current}
            storage = result.untyped_storage()  # kept, so that no later tensor gets its address
            self._allocations[storage.data_ptr()] = weakref.ref(result), users, storage
        # Like a kernel, the queue holds addresses and keeps no tensor alive.
        inputs, target = tree_map_only(
            torch.Tensor, lambda tensor: tensor.new_empty(0).set_(tensor), (arguments, result)
        )
        tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
        used = [self._allocations.get(tensor.untyped_storage().data_ptr()) for tensor in tensors]

        def run(stream):
            for tensor, allocation in zip(tensors, used, strict=True):
                if allocation and allocation[0]() is None and stream not in allocation[1]:
                    tensor.fill_(JUNK)  # it was freed, and its own stream has used the memory again
            value = function(*inputs, **keywords)
            if not in_place:
                target.copy_(value)

        (self._capturing if captured else self.current.queue).append(run)
        return result
