"""Runs measurements in separate processes, so that no contender inherits another's memory or threads."""

import contextlib
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil

from hachimi_ray.errors import HachimiError

Result = TypeVar("Result")


def in_fresh_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


class Worker:
    """An object that lives in a process of its own, so that contenders can take turns without reloading."""

    def __init__(self, cls: Callable[..., Any], *arguments: Any) -> None:
        self._pool = ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))
        self._pool.submit(_create, cls, *arguments).result()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: self._pool.submit(_call, method, *arguments).result()

    def close(self) -> None:
        self._pool.shutdown()


def _create(cls: Callable[..., Any], *arguments: Any) -> None:
    global _resident
    _resident = cls(*arguments)


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_resident, method)(*arguments)


def peak_host_bytes() -> int:
    """The most memory that this process has had resident, mapped files included."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/status") as status:  # getrusage would count the parent's peak too
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int  # of the command and all its descendants, with each shared page counted once


def run_python(*arguments: object, watch_memory: bool = False) -> Run:
    """Time `python ARGUMENTS`. Sampling its memory uses a little CPU time, so it is optional."""
    with tempfile.TemporaryFile("w+") as output:
        start, peak = time.perf_counter(), 0
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=output, stderr=output)
        while watch_memory and process.poll() is None:
            began = time.perf_counter()
            peak = max(peak, _tree_bytes(process.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):  # sampling uses at most 1% of a core
                process.wait(max(0.25, 100 * (time.perf_counter() - began)))
        if process.wait():
            output.seek(0)
            raise HachimiError(f"python {' '.join(map(str, arguments))} failed:\n{output.read()[-4000:]}")
        return Run(time.perf_counter() - start, peak)


def _tree_bytes(pid: int) -> int:
    total = 0
    try:
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)
    except psutil.Error:  # one of them has just ended; the next sample is soon
        return 0
    return total
