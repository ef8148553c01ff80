"""Reads a checkpoint's local files: JSON, and tensors one at a time."""

import json
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from hachimi_ray.checkpoint.configs import Shape
from hachimi_ray.checkpoint.formats.header import is_pickle, read_header, refuse_placeholder
from hachimi_ray.errors import CheckpointError
from hachimi_ray.hashing import remembered, stamp
from hachimi_ray.safetensors_header import TensorEntry

if TYPE_CHECKING:
    from torch import Tensor

_HASH_STEP = 1 << 15  # values; few enough to stay in the CPU's cache
_TORCH_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "BOOL": "bool",
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


def read_bytes(path: Path, offset: int = 0, length: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)
    except FileNotFoundError as error:
        raise CheckpointError(f"{path} does not exist.") from error
    except OSError as error:
        raise CheckpointError(f"Can't read {path}: {error.strerror}.") from error


def read_json(path: Path) -> dict[str, Any]:
    content = read_bytes(path)
    refuse_placeholder(path, content[:64])
    try:
        value = json.loads(content)
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}). Download it again.") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} should hold a JSON object. Download it again.")
    return value


class TensorFile:
    """A safetensors or PyTorch file, detected from its content. Listing a safetensors file needs no torch."""

    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path = path
        self.name = name or str(path)
        self.metadata: dict[str, str] = {}
        self._is_pickle = is_pickle(read_bytes(path, 0, 64))
        self._stamp = stamp(path)
        self._mapped: dict[str, Tensor] | None = None
        self._entries: dict[str, TensorEntry] = {}
        if self._is_pickle:
            shapes = remembered("shapes", [path], self._pickled_shapes)
        else:
            header = read_header(self.name, self._stamp[1], lambda *span: read_bytes(path, *span))
            shapes = {key: entry.shape for key, entry in header.tensors.items()}
            self.metadata, self._entries = header.metadata, header.tensors
        self.shapes: dict[str, Shape] = {key: tuple(shape) for key, shape in shapes.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_mapped": None}

    def require_unchanged(self) -> None:
        if not self.path.exists() or stamp(self.path) != self._stamp:
            raise self._changed()

    def read(self, key: str) -> "Tensor":
        """A copy of the tensor, so that a later change to the file cannot reach a running model."""
        import torch

        if self._is_pickle:
            self.require_unchanged()
            return self._pickled()[key].detach().clone(memory_format=torch.contiguous_format)
        # The safetensors library would parse the whole header again for each tensor, and refuses trailing bytes.
        tensor = self._empty(key)
        try:
            with open(self.path, "rb") as file:
                file.seek(self._entries[key].offset)
                file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
                status = os.fstat(file.fileno())
        except FileNotFoundError:
            raise self._changed() from None
        except OSError as error:
            raise CheckpointError(f"Can't read {self.name}: {error.strerror}.") from error
        if (status.st_size, status.st_mtime_ns, status.st_ctime_ns) != self._stamp[1:]:
            raise self._changed()
        return tensor

    def _empty(self, key: str) -> "Tensor":
        import torch

        entry = self._entries[key]
        if entry.dtype not in _TORCH_DTYPES:
            raise CheckpointError(f"{self.name}: the tensor {key} holds {entry.dtype} values. Use an unquantized file.")
        dtype = getattr(torch, _TORCH_DTYPES[entry.dtype])
        if math.prod(entry.shape) * dtype.itemsize != entry.nbytes:
            raise CheckpointError(f"{self.name} is damaged: the size of {key} is wrong. Download it again.")
        return torch.empty(entry.shape, dtype=dtype)

    def _changed(self) -> CheckpointError:
        return CheckpointError(f"{self.name} changed after it was opened. Run again.")

    def _pickled(self) -> "dict[str, Tensor]":
        from hachimi_ray.checkpoint.formats.pickled import load_pickled

        if self._mapped is None:
            self._mapped = load_pickled(self.path, self.name)
        return self._mapped

    def _pickled_shapes(self) -> dict[str, Shape]:
        return {key: tuple(tensor.shape) for key, tensor in self._pickled().items()}


def tensor_digest(tensor: "Tensor", what: str) -> str:
    """A hash of the values that does not depend on their dtype. Stores record it, so it must never change."""
    if not tensor.is_floating_point():
        raise CheckpointError(f"{what} holds {tensor.dtype} values. Use an unquantized file.")
    hashed = xxhash.xxh3_128()
    for part in tensor.flatten().split(_HASH_STEP):
        values = part.float().numpy()
        if not np.isfinite(values).all():
            raise CheckpointError(
                f"{what} holds NaN or infinite values, so the file is damaged or badly merged. Use another copy of it."
            )
        hashed.update(values.data)
    return hashed.hexdigest()
