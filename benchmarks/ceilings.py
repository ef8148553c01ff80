"""Measures this machine's limits: matrix multiplications, copies from the GPU and writes to disk."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

from hachimi_ray.checkpoint.configs import LanguageConfig, TowerConfig
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder.backends.cpu import can_pack, pack_weight, product, transposed
from hachimi_ray.encoder.backends.load import DTYPES
from hachimi_ray.hardware import HardwareProfile, detect_hardware_profile
from hachimi_ray.options import ModelOptions
from hachimi_ray.text.clip_tokenizer import ROWS

_WRITERS = 4
_LANGUAGE_ROWS = 480  # on a CPU. oneDNN is fastest at 256 to 512 rows, and its tiles have 6.

_Matmul = tuple[Callable[[], object], int, int]  # a call, its FLOPs, and the number of threads that each make it


class Ceiling(NamedTuple):
    name: str
    rate: float  # prompts per second
    detail: str


def measure(model: str, precision: str, folder: Path, seconds: float) -> dict[str, Ceiling]:
    """The matmul, copy (on a GPU) and disk ceilings. `seconds` is the length of one timing."""
    profile = detect_hardware_profile()
    towers = [tower.config for tower in open_checkpoint(ModelOptions(model=model)).towers]
    flops, size = matmul_flops(towers[-1], profile, precision, seconds), window_bytes(towers)
    name = f"matrix multiplications in {precision}"
    found = {"matmul": Ceiling(name, flops / window_flops(towers), f"{flops / 1e9:,.0f} GFLOP/s")}
    if profile.has_cuda:
        copy = copy_bytes_per_second(profile.batch_size * size, seconds)
        found["copy"] = Ceiling("copying from the GPU", copy / size, f"{copy / 1e9:.1f} GB/s")
    disk = disk_bytes_per_second(folder, 3 * seconds)
    return found | {"disk": Ceiling("writing to disk", disk / size, f"{disk / 1e9:.2f} GB/s")}


def window_flops(towers: Sequence[TowerConfig]) -> float:
    """The FLOPs per window: all linear layers before the last block, and the keys and values of bigG's last."""
    weights = sum((tower.layers - 1) * (4 * tower.width + 2 * tower.mlp_width) * tower.width for tower in towers)
    return 2.0 * ROWS * (weights + 2 * towers[-1].width ** 2)


def window_bytes(towers: Sequence[TowerConfig]) -> int:
    return 2 * (ROWS * sum(tower.width for tower in towers) + (towers[-1].projection or 0))


def calls_per_second(call: Callable[[], object], seconds: float) -> float:
    """The sustained rate over at least `seconds`. The caller does the warm-up."""
    on_gpu = torch.cuda.is_initialized()
    if on_gpu:
        torch.cuda.synchronize()
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < seconds:
        call()
        calls += 1
    if on_gpu:
        torch.cuda.synchronize()
    return calls / (time.perf_counter() - start)


def _linears(
    rows: int, shape: tuple[int, int], device: str, dtype: torch.dtype
) -> tuple[torch.Tensor, dict[str, Callable[[torch.Tensor], torch.Tensor]]]:
    """An input, and a linear layer of this shape from each library, with its fastest layout."""
    weight = torch.randn(shape[0], device=device, dtype=dtype).repeat(shape[1], 1)
    plain = transposed(weight) if device == "cpu" and dtype == torch.float32 else weight
    linears: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {"torch": partial(F.linear, weight=plain)}
    if device == "cpu" and can_pack(dtype):
        linears["oneDNN"] = partial(product, weight=pack_weight(weight, rows), bias=None, plus=None)
    return torch.randn(rows, shape[0], device=device, dtype=dtype), linears


class LanguageMatmuls:
    """Each library's fastest matrix multiplication of a language model's feed-forward layer, to be timed in turns.

    It is the best over both shapes, and on a CPU over threads that share a call or each make their own.
    """

    def __init__(self, config: LanguageConfig, precision: str) -> None:
        profile = detect_hardware_profile()
        self._threads, self._pool = profile.ct2_threads, ThreadPoolExecutor(profile.ct2_threads)
        device, sizes = ("cuda", (8192, 16384)) if profile.has_cuda else ("cpu", (_LANGUAGE_ROWS,))
        shapes = (config.width, config.mlp_width), (config.mlp_width, config.width)
        found: dict[str, dict[_Matmul, float]] = {}
        for rows, shape in itertools.product(sizes, shapes):
            x, linears = _linears(rows, shape, device, DTYPES[precision])
            for library, streams in itertools.product(linears, {1, 1 if profile.has_cuda else self._threads}):
                matmul = partial(linears[library], x), 2 * x.numel() * shape[1], streams
                found.setdefault(library, {})[matmul] = max(self._rate(*matmul, 0.1) for _ in range(2))
        self._best = {library: max(rates, key=rates.__getitem__) for library, rates in found.items()}

    def rates(self, seconds: float) -> dict[str, float]:
        """FLOP/s by library."""
        return {library: self._rate(*matmul, seconds) for library, matmul in self._best.items()}

    def _rate(self, call: Callable[[], object], flops: int, streams: int, seconds: float) -> float:
        together = threading.Barrier(streams)

        def run(_: int) -> float:
            torch.get_num_threads()  # torch sets up a thread on first use, which would undo the next line
            torch.set_num_threads(self._threads // streams)
            together.wait()
            return flops * calls_per_second(call, seconds)

        return run(0) if streams == 1 else sum(self._pool.map(run, range(streams)))


@torch.no_grad()
def matmul_flops(tower: TowerConfig, profile: HardwareProfile, precision: str, seconds: float) -> float:
    """The best sustained FLOP/s of the tower's two MLP matmuls, across batch sizes and libraries."""
    torch.set_num_threads(profile.ct2_threads)
    device = "cuda" if profile.has_cuda else "cpu"

    def rate(windows: int, shape: tuple[int, int], duration: float) -> float:
        rows, best = windows * ROWS, 0.0
        x, linears = _linears(rows, shape, device, DTYPES[precision])
        for linear in linears.values():
            linear(x)
            best = max(best, calls_per_second(partial(linear, x), duration))
        return best * 2 * rows * shape[0] * shape[1]

    # A GPU runs faster until it reaches its power limit, so it needs longer timings.
    sizes, duration = ((96, 256), 2 * seconds) if profile.has_cuda else ((4, 16), seconds)
    shapes = (tower.width, tower.mlp_width), (tower.mlp_width, tower.width)
    return max(rate(size, shape, duration) for size in sizes for shape in shapes)


def copy_bytes_per_second(size: int, seconds: float) -> float:
    source, target = torch.zeros(size, dtype=torch.uint8, device="cuda"), torch.empty(size, dtype=torch.uint8)
    return size * calls_per_second(partial(target.pin_memory().copy_, source), seconds)


def disk_bytes_per_second(folder: Path, seconds: float) -> float:
    """The write rate of several threads that each repeatedly write and sync a file."""
    data, start = os.urandom(32 << 20), time.perf_counter()

    def write(number: int) -> int:
        path, written = folder / f"probe-{number}", 0
        while not written or time.perf_counter() - start < seconds:
            with path.open("wb") as file:
                written += file.write(data)
                file.flush()
                os.fsync(file.fileno())
            path.unlink()
        return written

    with ThreadPoolExecutor(_WRITERS) as pool:
        return sum(pool.map(write, range(_WRITERS))) / (time.perf_counter() - start)
