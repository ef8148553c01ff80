"""What this machine can do at most: matrix products, copies from the GPU, and writes to disk."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from hachimi_ray.checkpoint.config import ROWS, TowerConfig
from hachimi_ray.encoder.engine import DTYPES
from hachimi_ray.encoder.packed import PackedLinear, can_pack
from hachimi_ray.hardware import HardwareProfile

_WRITERS = 4


def window_flops(towers: Sequence[TowerConfig]) -> float:
    """The linears of all layers but the last over 77 rows, and the keys and values of bigG's last."""
    weights = sum((tower.layers - 1) * (4 * tower.width + 2 * tower.mlp_width) * tower.width for tower in towers)
    return 2.0 * ROWS * (weights + 2 * towers[-1].width ** 2)


def window_bytes(towers: Sequence[TowerConfig]) -> int:
    return 2 * (ROWS * sum(tower.width for tower in towers) + (towers[-1].projection or 0))


def calls_a_second(call: Callable[[], object], seconds: float) -> float:
    """Sustained over at least `seconds`. The caller warms up."""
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


@torch.no_grad()
def matmul_flops(tower: TowerConfig, profile: HardwareProfile, seconds: float) -> dict[str, float]:
    """For each precision, the best sustained rate of the tower's two MLP products, over batch sizes and libraries.

    A precision that a short probe finds at under a third of the best is left at that figure.
    """
    torch.set_num_threads(profile.ct2_threads)
    device = "cuda" if profile.has_cuda else "cpu"

    def measure(precision: str, windows: int, shape: tuple[int, int], duration: float) -> float:
        dtype, rows = DTYPES[precision], windows * ROWS
        linears = [torch.nn.Linear(*shape, bias=False, device=device, dtype=dtype)]
        if device == "cpu" and can_pack(dtype):
            linears.append(PackedLinear(linears[0], rows))
        x, best = torch.randn(rows, shape[0], device=device, dtype=dtype), 0.0
        for linear in linears:
            linear(x)
            best = max(best, calls_a_second(partial(linear, x), duration))
        return best * 2 * rows * shape[0] * shape[1]

    up, down = (tower.width, tower.mlp_width), (tower.mlp_width, tower.width)
    rates = {name: measure(name, 96 if profile.has_cuda else 2, up, seconds / 5) for name in DTYPES}
    for name in [name for name, rate in rates.items() if rate > max(rates.values()) / 3]:
        # A GPU runs faster until its power limit bites, so only long runs count.
        sizes, duration = ((96, 256), 2 * seconds) if profile.has_cuda else ((4, 16), seconds)
        rates[name] = max(measure(name, size, shape, duration) for size in sizes for shape in (up, down))
    return rates


def copy_bytes_a_second(size: int, seconds: float) -> float:
    source, target = torch.zeros(size, dtype=torch.uint8, device="cuda"), torch.empty(size, dtype=torch.uint8)
    return size * calls_a_second(partial(target.pin_memory().copy_, source), seconds)


def disk_bytes_a_second(folder: Path, seconds: float) -> float:
    """Several threads, each writing and syncing one file over and over."""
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
