"""Reads the tensors of a .ckpt, .bin or .pt file without running any code in it."""

import pickle
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from hachimi_ray.errors import CheckpointError


class _Inert:
    """Stands in for a class or function that a trainer pickled beside the weights."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _InertMapping:
    """Stands in for a dict subclass. torch's loader sets items only on the dict types that it knows."""

    def __new__(cls, *args: object) -> Any:
        return OrderedDict()


def _stand_in(name: str) -> tuple[type, str]:
    # torch indexes its allowed globals by object too, so each name needs a class of its own.
    base = _InertMapping if name.lower().endswith("dict") else _Inert
    return type("StandIn", (base,), {}), name


def load_pickled(path: Path, name: str) -> dict[str, torch.Tensor]:
    """The file's tensors, memory-mapped where its format allows."""
    try:
        zipped = zipfile.is_zipfile(path)
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
        allowed: list[Any] = list(map(_stand_in, foreign))
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{name} cannot be read as weights alone: it holds pickled code or objects, which "
            "are never run. Use a .safetensors version of it."
        ) from error
    except Exception as error:  # a broken archive or pickle can fail in any way
        raise CheckpointError(f"{name} is cut off or damaged. Download it again.") from error
    if isinstance(content, dict) and isinstance(content.get("state_dict"), dict):
        content = content["state_dict"]
    if not isinstance(content, dict):
        raise CheckpointError(f"{name} holds no named tensors, so it is not a file of weights.")
    if isinstance(vectors := content.get("string_to_param"), dict):  # a textual inversion, as A1111 saves it
        # The first trainers saved a ParameterDict, whose stand-in has the tensors among its attributes.
        vectors = getattr(vectors, "_parameters", vectors)
        content = {f"string_to_param.{key}": value for key, value in vectors.items()}
    return {str(key): value for key, value in content.items() if isinstance(value, torch.Tensor)}
