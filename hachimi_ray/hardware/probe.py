"""Detects this machine's cores, its memory and the GPUs that torch can use."""

import ctypes
import os
import re
import sys
from pathlib import Path

from hachimi_ray.hardware import cgroup, nvidia

CPUINFO = Path("/proc/cpuinfo")

_TORCH_BUILDS = "https://pytorch.org/get-started/locally/"


def available_cpus() -> int:
    """The logical cores that this process may use, given its affinity and its container."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quota = cgroup.cpu_limit()
    # Round down, because one thread beyond the quota gets all threads throttled.
    return cores if quota is None else max(1, min(cores, int(quota)))


def available_memory() -> int:
    """The bytes that this process could still allocate, given its container."""
    import psutil

    free = psutil.virtual_memory().available
    headroom = cgroup.memory_headroom()
    return free if headroom is None else min(free, headroom)


def return_freed_memory() -> None:
    """glibc keeps what is freed between live allocations, or by another thread than the one that will allocate next."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def native_bf16() -> bool:
    """Whether the CPU has bf16 instructions. Emulated bf16 is slower than fp32."""
    flags = CPUINFO.read_text().split() if CPUINFO.exists() else []
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(flags)


def cuda_device_count() -> int:
    """The number of GPUs that torch can use. Without a driver, this skips the slow import of torch."""
    if "torch" not in sys.modules and not nvidia.driver_installed():
        return 0
    import torch

    if not torch.cuda.is_available() or _too_old_gpu():
        return 0
    return torch.cuda.device_count()


def current_gpu() -> tuple[str, float]:
    """The name and total memory in GiB of the first GPU that this process sees."""
    import torch

    properties = torch.cuda.get_device_properties(0)
    return properties.name, properties.total_memory / 2**30


def unusable_gpu_advice() -> str | None:
    """Why a GPU that this machine has goes unused, and the fix; None if there is no such GPU."""
    if cuda_device_count() or (gpu := nvidia.physical_gpu()) is None:
        return None
    return f"This machine has a GPU ({gpu.name}) but will run on the CPU: {_cause_and_fix(gpu)}"


def _cause_and_fix(gpu: nvidia.PhysicalGpu) -> str:
    import torch

    driver = "CUDA {}.{}".format(*gpu.driver_cuda) if gpu.driver_cuda else "your driver's CUDA"
    install = f"run `pip uninstall torch` and install a build for {driver} or older"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is a CPU-only build. To fix it, {install} ({_TORCH_BUILDS})."
    # A driver supports every minor version of its major CUDA version.
    if gpu.driver_cuda and gpu.driver_cuda[0] < int(torch.version.cuda.split(".")[0]):
        return (
            f"torch was built for CUDA {torch.version.cuda}, and the driver goes up to {driver}. "
            f"Update the NVIDIA driver, or {install} ({_TORCH_BUILDS})."
        )
    if torch.cuda.is_available() and (old := _too_old_gpu()):
        return (
            f"torch {torch.__version__} has no kernels for the {old}. Install a build for an older "
            f"CUDA ({_TORCH_BUILDS}), or hide that GPU with CUDA_VISIBLE_DEVICES."
        )
    if visible is not None:
        return f"CUDA_VISIBLE_DEVICES={visible!r} shows torch no usable GPU. Unset it to use them."
    return (
        'torch cannot start CUDA; `python -c "import torch; torch.cuda.init()"` prints why. '
        "After a driver update, reboot; in a container, pass `--gpus all`."
    )


def _too_old_gpu() -> str | None:
    """The name of a visible GPU that is too old for this torch. torch reports it as available, and then fails."""
    import torch

    if torch.version.cuda is None:
        return None
    built = map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list())))
    oldest = min(built, default=0)
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        if 10 * gpu.major + gpu.minor < oldest:
            return gpu.name
    return None
