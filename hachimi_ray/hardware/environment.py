"""The HACHIMIMT_* variables that override recommendations and choose GPUs."""

import logging
import math
import os

from hachimi_ray.errors import InputError
from hachimi_ray.hardware.recommend import clamp

logger = logging.getLogger(__name__)

_NOTEBOOK_MARKERS = ("KAGGLE_KERNEL_RUN_TYPE", "KAGGLE_URL_BASE", "COLAB_GPU")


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
