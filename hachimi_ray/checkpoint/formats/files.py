"""Reads a checkpoint's local files: JSON, and tensors one at a time."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from hachimi_ray.checkpoint.config import Shape
from hachimi_ray.checkpoint.formats.header import is_pickle, read_header, refuse_placeholder
from hachimi_ray.checkpoint.memo import remembered, stamp
from hachimi_ray.errors import CheckpointError

if TYPE_CHECKING:
    from torch import Tensor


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
        if self._is_pickle:
            shapes = remembered("shapes", [path], self._pickled_shapes)
        else:
            header = read_header(self.name, self._stamp[1], lambda *span: read_bytes(path, *span))
            shapes = {key: entry.shape for key, entry in header.tensors.items()}
            self.metadata = header.metadata
        self.shapes: dict[str, Shape] = {key: tuple(shape) for key, shape in shapes.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_mapped": None}

    def read(self, key: str) -> "Tensor":
        """A copy of the tensor, so that a later change to the file cannot reach a running model."""
        import torch

        if not self.path.exists() or stamp(self.path) != self._stamp:
            raise CheckpointError(f"{self.name} changed after it was opened. Run again.")
        if self._is_pickle:
            return self._pickled()[key].detach().clone(memory_format=torch.contiguous_format)
        try:
            with safe_open(self.path, framework="pt") as file:
                return file.get_tensor(key).clone()
        except SafetensorError as error:
            raise CheckpointError(f"{self.name} is damaged ({error}). Download it again.") from error

    def _pickled(self) -> "dict[str, Tensor]":
        from hachimi_ray.checkpoint.formats.pickled import load_pickled

        if self._mapped is None:
            self._mapped = load_pickled(self.path)
        return self._mapped

    def _pickled_shapes(self) -> dict[str, Shape]:
        return {key: tuple(tensor.shape) for key, tensor in self._pickled().items()}
