"""The quantization methods by name, and which of them a device can run."""

import logging
import os

import torch

from hachimi_ray.quantization.fp8 import Fp8Linear
from hachimi_ray.quantization.int4 import Int4Linear, import_bitsandbytes
from hachimi_ray.quantization.int8 import Int8Linear
from hachimi_ray.quantization.linear import QuantizedLinear

log = logging.getLogger(__name__)

LINEARS: dict[str, type[QuantizedLinear]] = {"int8": Int8Linear, "int4": Int4Linear, "fp8": Fp8Linear}


def obstacle(method: str, device: torch.device) -> str | None:
    """Why `method` can't run on `device`, or None if it can. All GPUs answer alike, since a cluster may mix them."""
    if method == "fp8" and device.type != "cuda" and os.environ.get("HACHIMIMT_SIMULATE_FP8") != "1":
        return "fp8 needs a GPU"
    if method == "int4":
        try:
            import_bitsandbytes()
        except (ImportError, OSError, RuntimeError) as error:
            return f"int4 needs bitsandbytes (`pip install bitsandbytes`), which can't be imported: {error}"
    return None


def runnable_method(method: str, device: torch.device) -> str:
    """Return `method`, or fall back to int8 with a warning if it can't run on `device`."""
    if reason := obstacle(method, device):
        log.warning("%s. Using int8 instead.", reason)
        return "int8"
    return method
