"""Runs a batch on a CPU as one single-threaded stream per core.

When all threads share each operation, they wait for each other hundreds of times per batch and pass
activations between their caches. A stream keeps its windows on one core from the first layer to the last.
"""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from hachimi_ray.families.family import Backend


class Streams:
    """A back end that divides each batch among `count` threads, which all read the same weights."""

    def __init__(self, backend: Backend, count: int) -> None:
        self.backend, self._count, self._pid = backend, count, os.getpid()
        self._pool = ThreadPoolExecutor(count, thread_name_prefix="stream")
        all_started = threading.Barrier(count)

        def become_single_threaded(_: int) -> None:
            torch.get_num_threads()  # torch sets up a thread on first use, which would undo the next line
            torch.set_num_threads(1)
            all_started.wait()

        try:
            list(self._pool.map(become_single_threaded, range(count)))
        except BaseException:
            all_started.abort()  # otherwise the threads that did start wait forever, and the process can't exit
            self._pool.shutdown()
            raise
        finally:
            torch.set_num_threads(count)  # the last value set is also the default for threads that start later

    def __call__(self, ids: Tensor) -> tuple[Tensor, ...]:
        if os.getpid() != self._pid:  # a forked process has neither the streams' threads nor OpenMP's
            torch.set_num_threads(1)
        each = len(ids) // self._count
        # Streams are faster only with at least two windows each. If the caller changed the thread count, respect it.
        if each < 2 or torch.get_num_threads() != self._count:
            return self.backend(ids)
        divided = each * self._count
        try:
            running = self._pool.map(self._run, ids[:divided].split(each))
        except RuntimeError:  # Python closes every pool when the main thread ends, while other threads may go on
            return self.backend(ids)
        results = list(running)
        if divided < len(ids):  # all threads share the rest, so that no core idles
            results.append(self.backend(ids[divided:]))
        return tuple(torch.cat(parts) for parts in zip(*results, strict=True))

    @torch.no_grad()
    def _run(self, ids: Tensor) -> tuple[Tensor, ...]:
        return self.backend(ids)


def in_streams(backend: Backend, threads: int) -> Backend:
    if threads > 1 and torch.backends.openmp.is_available():  # only OpenMP has a thread count per calling thread
        with contextlib.suppress(RuntimeError):  # no more threads can be started
            return Streams(backend, threads)
    return backend
