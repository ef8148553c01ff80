"""Queries the NVIDIA driver directly, whether or not torch can use the GPUs."""

import ctypes
import re
import subprocess
import sys
from dataclasses import dataclass

TIMEOUT_S = 10.0  # nvidia-smi never returns when the driver hangs


@dataclass(frozen=True)
class PhysicalGpu:
    name: str
    driver_cuda: tuple[int, int] | None  # the newest CUDA that the driver can run


def driver_installed() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def physical_gpu() -> PhysicalGpu | None:
    """The first GPU that nvidia-smi lists; None if it is missing, fails or hangs."""
    names = _nvidia_smi("--query-gpu=name", "--format=csv,noheader").splitlines()
    if not names:
        return None
    version = re.search(r"CUDA (?:UMD )?Version\s*:\s*(\d+)\.(\d+)", _nvidia_smi())
    return PhysicalGpu(names[0], (int(version[1]), int(version[2])) if version else None)


def compute_capabilities() -> list[float]:
    """Each GPU's compute capability, such as 8.9. Empty if the driver is too old to report it."""
    return list(map(float, re.findall(r"^\d+\.\d+$", _nvidia_smi("--query-gpu=compute_cap", "--format=csv"), re.M)))


def _nvidia_smi(*arguments: str) -> str:
    try:
        done = subprocess.run(
            ["nvidia-smi", *arguments],
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip()
