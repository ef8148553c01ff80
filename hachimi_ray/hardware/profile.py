"""The hardware profile: the settings that are recommended for some hardware, and the variables that override them."""

import logging
import math
import os
from dataclasses import dataclass

from hachimi_ray.errors import InputError
from hachimi_ray.hardware import probe

logger = logging.getLogger(__name__)

BATCH_SIZE_RANGE = (4, 128)
WORKER_RANGE = (1, 16)
WINDOW_ROWS = 77  # batch sizes are for windows of this length, and scale for a model with others
# Each thread reads all the weights, and this many windows amortize that. A multiple of 3 also fills oneDNN's tiles of
# 6 rows.
WINDOWS_PER_CPU_THREAD = 6
_NOTEBOOK_MARKERS = ("KAGGLE_KERNEL_RUN_TYPE", "KAGGLE_URL_BASE", "COLAB_GPU")


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def recommend_batch_size(cpu_logical: int, *, has_cuda: bool, vram_gb: float | None) -> int:
    """The profile's batch size: 8 per GiB of GPU memory, up to 96, or one per CPU core, rounded to a multiple of 4.

    On a CPU, the encoder uses `default_batch_size` instead.
    """
    if not has_cuda:
        size = cpu_logical
    elif vram_gb:
        size = min(int(8 * vram_gb), 96)
    else:
        size = 64
    return clamp(round(size / 4) * 4, *BATCH_SIZE_RANGE)


def recommend_ct2_threads(cpu_logical: int, *, has_cuda: bool) -> int:
    """Compute threads of one encoder: the core count, at most 12 with a GPU and 16 without."""
    return clamp(cpu_logical, 1, 12 if has_cuda else 16)


def recommend_tokenize_workers(cpu_logical: int) -> int:
    """Tokenizing tasks that may run at once: the core count, within 4..16."""
    return clamp(cpu_logical, 4, 16)


def overridden(name: str, recommended: int, low: int, high: int) -> int:
    """The variable's value clamped to low..high, or `recommended` if it is unset or not a number."""
    text = os.environ.get(name, "").strip()
    if not text:
        return recommended
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        logger.warning("Ignoring %s=%r, which is not a number; using %d.", name, text, recommended)
        return recommended
    return clamp(int(value), low, high)


def resolve_gpu_indices(cuda_device_count: int, env_value: str | None, *, auto_all: bool = True) -> list[int]:
    """The GPU indices in a value of HACHIMIMT_GPU_INDICES, in order and without repeats.

    An unset or blank value means all GPUs, or only the first if `auto_all` is false. A malformed value, or an index
    that this machine does not have, raises ValueError.
    """
    if cuda_device_count <= 0:
        return []
    present = list(range(cuda_device_count))
    if env_value is None or not env_value.strip():
        return present if auto_all else [0]
    items = [item.strip() for item in env_value.split(",") if item.strip()]
    if not items or not all(item.isdecimal() and int(item) in present for item in items):
        raise InputError(
            f"HACHIMIMT_GPU_INDICES={env_value!r} is not a list of this machine's GPUs. "
            f"Set it to some or all of {','.join(map(str, present))}, or unset it."
        )
    return list(dict.fromkeys(map(int, items)))


def auto_all_gpus_by_default() -> bool:
    """Whether to use all GPUs by default. HACHIMIMT_AUTO_ALL_GPUS decides; if unset, only Kaggle and Colab do.

    A notebook's GPUs all belong to its user, while a workstation's may be shared.
    """
    text = os.environ.get("HACHIMIMT_AUTO_ALL_GPUS", "").strip().lower()
    if text in ("1", "true", "yes", "on"):
        return True
    if text in ("0", "false", "no", "off"):
        return False
    if text:
        logger.warning("Ignoring HACHIMIMT_AUTO_ALL_GPUS=%r: set it to 1 or 0.", text)
    return any(os.environ.get(name) for name in _NOTEBOOK_MARKERS)


@dataclass(frozen=True)
class HardwareProfile:
    """One encoder's share of a machine, and the settings that it runs with."""

    cpu_logical: int
    has_cuda: bool
    gpu_name: str | None
    vram_gb: float | None
    batch_size: int
    ct2_threads: int
    tokenize_workers: int

    @property
    def summary(self) -> str:
        gpu = (self.gpu_name or "CUDA GPU") if self.has_cuda else "no GPU"
        if self.has_cuda and self.vram_gb:
            gpu += f" ({self.vram_gb:.1f} GiB)"
        return (
            f"{_count(self.cpu_logical, 'CPU core')}, {gpu}: batch size {self.batch_size}, "
            f"{_count(self.ct2_threads, 'thread')}, "
            f"{_count(self.tokenize_workers, 'tokenize worker')}"
        )


def detect_hardware_profile(*, cpus: int | None = None, gpu_share: float = 1.0) -> HardwareProfile:
    """Profile this machine, or the `cpus` cores and the fraction of a GPU that one actor has.

    A `gpu_share` of 0 gives a CPU profile. HACHIMIMT_BATCH_SIZE, HACHIMIMT_THREADS and
    HACHIMIMT_TOKENIZE_WORKERS override the recommended settings.
    """
    if not 0 <= gpu_share <= 1:
        raise InputError(f"gpu_share is a fraction of one GPU, from 0 to 1, not {gpu_share}.")
    cores = probe.available_cpus()
    if cpus is not None:
        cores = clamp(cpus, 1, cores)
    has_cuda = gpu_share > 0 and probe.cuda_device_count() > 0
    gpu_name = vram_gb = None
    if has_cuda:
        gpu_name, total_gb = probe.current_gpu()
        vram_gb = total_gb * gpu_share
    batch_size = recommend_batch_size(cores, has_cuda=has_cuda, vram_gb=vram_gb)
    threads = recommend_ct2_threads(cores, has_cuda=has_cuda)
    workers = recommend_tokenize_workers(cores)
    return HardwareProfile(
        cpu_logical=cores,
        has_cuda=has_cuda,
        gpu_name=gpu_name,
        vram_gb=vram_gb,
        batch_size=overridden("HACHIMIMT_BATCH_SIZE", batch_size, *BATCH_SIZE_RANGE),
        ct2_threads=overridden("HACHIMIMT_THREADS", threads, *WORKER_RANGE),
        tokenize_workers=overridden("HACHIMIMT_TOKENIZE_WORKERS", workers, *WORKER_RANGE),
    )


def default_batch_size(profile: HardwareProfile) -> int:
    """The batch size to use without --batch-size. On a CPU, each thread encodes its own part of a batch."""
    if profile.has_cuda:
        return profile.batch_size
    return overridden("HACHIMIMT_BATCH_SIZE", WINDOWS_PER_CPU_THREAD * profile.ct2_threads, *BATCH_SIZE_RANGE)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
