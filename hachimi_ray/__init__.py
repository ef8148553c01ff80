"""Text conditioning for SDXL and other diffusion models, in bulk on Ray Data and online on Ray Serve."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hachimi_ray.batch.datasets.encode import encode_dataset
    from hachimi_ray.batch.datasets.read import read_store
    from hachimi_ray.batch.run import extract
    from hachimi_ray.client import Client
    from hachimi_ray.encoder.encoder import Encoder
    from hachimi_ray.errors import HachimiError
    from hachimi_ray.hardware import detect_hardware_profile
    from hachimi_ray.quantization.quantizer import QuantizationConfig, Quantizer
    from hachimi_ray.store.read.dataset import Store

__version__ = "0.2.0"
__all__ = [
    "Client",
    "Encoder",
    "HachimiError",
    "QuantizationConfig",
    "Quantizer",
    "Store",
    "detect_hardware_profile",
    "encode_dataset",
    "extract",
    "read_store",
]

# Each name is imported on first use, so that a client pays for neither Ray nor the encoder.
_MODULES = {
    "Client": "client",
    "Encoder": "encoder.encoder",
    "HachimiError": "errors",
    "QuantizationConfig": "quantization.quantizer",
    "Quantizer": "quantization.quantizer",
    "Store": "store.read.dataset",
    "detect_hardware_profile": "hardware",
    "encode_dataset": "batch.datasets.encode",
    "extract": "batch.run",
    "read_store": "batch.datasets.read",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith(f"{__name__}."):
            raise
        raise ImportError(
            f"hachimi-ray-light has Store and Client, but not {name}. Install hachimi-ray in an environment of its own."
        ) from None


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
