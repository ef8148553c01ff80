"""Decides whether CTranslate2 can run on this process's GPU.

CTranslate2 detects GPUs through the driver, and does not load cuBLAS until its first matrix multiplication. If
loading fails then, the process crashes, so this module tries to load the library first.
"""

import ctypes
import logging
import os
import sys

import torch

from hachimi_ray.hardware import HardwareProfile, detect_hardware_profile, probe

log = logging.getLogger(__name__)

CUBLAS = "cublas64_12.dll" if sys.platform == "win32" else "libcublas.so.12"


def gpu_obstacle() -> str | None:
    """Why CTranslate2 must stay on the CPU here, or None if it can use a GPU."""
    import ctranslate2

    if not _is_forced():
        if not probe.cuda_device_count():
            if not _user_chose_gpu():
                return "torch can't use a GPU"
        elif not (torch.version.cuda or "").startswith("12."):
            return f"it needs CUDA 12, and torch is built for CUDA {torch.version.cuda}"
    if not ctranslate2.get_cuda_device_count():
        return "it finds no GPU that it supports"
    if not _cublas_loads():
        return f"it needs CUDA 12's {CUBLAS}, which is not on the library path"
    return None


def ct2_device(device: torch.device) -> str:
    """The device for CTranslate2, "cuda" or "cpu", given the device that torch uses."""
    wanted = device.type == "cuda" or _user_chose_gpu() or _is_forced()
    return "cuda" if wanted and gpu_obstacle() is None else "cpu"


def usable_profile(profile: HardwareProfile) -> HardwareProfile:
    """Return a CPU profile if CTranslate2 can't use the profile's GPU, so that torch stays off it too."""
    asked = profile.has_cuda or _is_forced()
    if not asked or (obstacle := gpu_obstacle()) is None:
        return profile
    log.warning("CTranslate2 runs on the CPU: %s.", obstacle)
    return detect_hardware_profile(cpus=profile.cpu_logical, gpu_share=0) if profile.has_cuda else profile


def _is_forced() -> bool:
    return os.environ.get("HACHIMIMT_FORCE_CT2_CUDA") == "1"


def _user_chose_gpu() -> bool:
    # In a Ray worker, the variable may have been set by Ray and not by the user.
    return bool(os.environ.get("CUDA_VISIBLE_DEVICES")) and os.environ.get("HACHIMIMT_GPUS_FROM_RAY") != "1"


def _cublas_loads() -> bool:
    try:
        # Load it by name, as CTranslate2 does. That also finds a copy that torch has already loaded.
        ctypes.CDLL(CUBLAS)
    except OSError:
        return False
    return True
