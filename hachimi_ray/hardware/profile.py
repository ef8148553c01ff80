"""The hardware profile: the detected hardware and the settings chosen for it."""

from dataclasses import dataclass

from hachimi_ray.errors import InputError
from hachimi_ray.hardware import probe
from hachimi_ray.hardware.environment import overridden
from hachimi_ray.hardware.recommend import (
    BATCH_SIZE_RANGE,
    WINDOWS_PER_CPU_THREAD,
    WORKER_RANGE,
    clamp,
    recommend_batch_size,
    recommend_ct2_threads,
    recommend_tokenize_workers,
)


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
