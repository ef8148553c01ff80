"""Runs batches on a CPU as one single-threaded stream per core.

When all threads share each operation, they wait for each other hundreds of times per batch and pass
activations between their caches. A stream keeps its windows on one core from the first layer to the last,
and then takes the next windows in the queue, so a slow or busy core does not hold up the others.
"""

import contextlib
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch
from torch import Tensor

from hachimi_ray.encoder.backends.outputs import Outputs
from hachimi_ray.encoder.backends.runners import CpuRunner, Wait
from hachimi_ray.families.family import Backend


class StreamRunner(CpuRunner):
    """Divides each batch among `count` threads, which all read the same weights."""

    batches_in_flight = 1

    def __init__(self, backend: Backend, count: int) -> None:
        super().__init__(backend)
        self._count = count
        self._pool = ThreadPoolExecutor(count, thread_name_prefix="stream")
        self._queued: list[Future[Wait]] = []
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

    def submit(self, ids: Tensor, into: Outputs, other: Backend | None = None) -> Wait:
        if os.getpid() != self._pid:  # a forked process does not have the streams' threads
            self._queued = []
        each, shares = len(ids) // self._count, []
        # Streams are faster only with at least two windows each. If the caller changed the thread count, respect it.
        if each >= 2 and self._threads() == self._count:
            with contextlib.suppress(RuntimeError):  # Python closes every pool when the main thread ends
                for start in range(0, each * self._count, each):
                    rows = slice(start, start + each)
                    shares.append(self._pool.submit(super().submit, ids[rows], into.rows(rows), other))
        self._queued = [share for share in (*self._queued, *shares) if not share.done()]
        if (rest := slice(each * len(shares), len(ids))).start < rest.stop:
            wait(self._queued)  # all threads share the remaining windows, so they need all the cores
            super().submit(ids[rest], into.rows(rest), other)

        def finish() -> None:
            for share in shares:
                share.result()

        return finish


def cpu_runner(backend: Backend, threads: int) -> CpuRunner:
    if threads > 1 and torch.backends.openmp.is_available():  # only OpenMP has a thread count per calling thread
        with contextlib.suppress(RuntimeError):  # no more threads can be started
            return StreamRunner(backend, threads)
    return CpuRunner(backend)
