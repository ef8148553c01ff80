"""Runs a batch on a CPU as one single-threaded stream per core.

When all threads share each operation, they wait for each other hundreds of times per batch and pass
activations between their caches. A stream keeps its windows on one core from the first layer to the last.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from hachimi_ray.models.clip import Backend


class Streams:
    """A back end that divides each batch among `count` threads, which all read the same weights."""

    def __init__(self, backend: Backend, count: int) -> None:
        self.backend, self._count = backend, count
        self._pool = ThreadPoolExecutor(count, thread_name_prefix="stream")
        all_started = threading.Barrier(count)

        def become_single_threaded(_: int) -> None:
            torch.get_num_threads()  # torch sets up a thread on first use, which would undo the next line
            torch.set_num_threads(1)
            all_started.wait()

        list(self._pool.map(become_single_threaded, range(count)))
        torch.set_num_threads(count)  # the last value set is also the default for threads that start later

    def __call__(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        each = len(ids) // self._count
        # A stream needs two windows to gain. A caller that has changed torch's thread count is obeyed:
        # it may be a forked DataLoader worker, in which the streams' threads do not exist.
        if each < 2 or torch.get_num_threads() != self._count:
            return self.backend(ids)
        divided = each * self._count
        results = list(self._pool.map(self._run, ids[:divided].split(each)))
        if divided < len(ids):  # all threads share the rest, so that no core idles
            results.append(self.backend(ids[divided:]))
        text, pooled = zip(*results, strict=True)
        return torch.cat(text), torch.cat(pooled)

    @torch.no_grad()
    def _run(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        return self.backend(ids)


def in_streams(backend: Backend, threads: int) -> Backend:
    # Only OpenMP keeps a separate thread count for each thread.
    return Streams(backend, threads) if threads > 1 and torch.backends.openmp.is_available() else backend
