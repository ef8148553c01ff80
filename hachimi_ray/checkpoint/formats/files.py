"""Reads a checkpoint's files: JSON, and tensors one at a time. It diagnoses files that are neither."""

import json
import math
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from hachimi_ray.checkpoint.configs import Shape
from hachimi_ray.checkpoint.formats.gguf_header import MAGIC, decode_gguf_header
from hachimi_ray.errors import CheckpointError, warn_once
from hachimi_ray.hashing import file_state, remembered
from hachimi_ray.safetensors_header import Header, TensorEntry, decode_header, header_size

if TYPE_CHECKING:
    from torch import Tensor

_HASH_STEP = 1 << 15  # values; few enough to stay in the CPU's cache
TORCH_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "BOOL": "bool",
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_LFS_POINTER = b"version https://git-lfs"
_LONGEST_HEADER = 100_000_000
_LONGEST_SIGNATURE = 4096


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
    """A safetensors, GGUF or PyTorch file, detected from its content. Only listing a PyTorch file needs torch."""

    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path = path
        self.name = name or str(path)
        self.metadata: dict[str, Any] = {}  # all text, except in GGUF
        start = read_bytes(path, 0, 64)
        self._is_pickle, self.is_gguf = is_pickle(start), is_gguf(start)
        self._state = file_state(path)
        self._mapped: dict[str, Tensor] | None = None
        self._entries: dict[str, TensorEntry] = {}
        if self._is_pickle:
            shapes = remembered("shapes 2", [path], self._pickled_shapes)
        else:
            header = read_header(self.name, self._state[1], partial(read_bytes, path))
            shapes = {key: entry.shape for key, entry in header.tensors.items()}
            self.metadata, self._entries = header.metadata, header.tensors
        self.shapes: dict[str, Shape] = {key: tuple(shape) for key, shape in shapes.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_mapped": None}

    def require_unchanged(self) -> None:
        if not self.path.exists() or file_state(self.path) != self._state:
            raise self._changed()

    def dtype(self, key: str) -> str | None:
        """As the header names it. A PyTorch file has no header."""
        return None if self._is_pickle else self._entries[key].dtype

    def vocabulary(self) -> dict[str, Any]:
        """A GGUF file's metadata with its tokenizer's lists, which are too long to keep."""
        return decode_gguf_header(self._state[1], partial(read_bytes, self.path), vocabulary=True).metadata

    def content(self, key: str, start: int = 0, length: int | None = None) -> bytearray:
        """The tensor's bytes, or at most `length` of them."""
        if self._is_pickle:
            return bytearray(self.read(key).numpy().tobytes()[start:][:length])
        left = self._entries[key].nbytes - start
        self._read_into(buffer := bytearray(min(left, length or left)), self._entries[key].offset + start)
        return buffer

    def read(self, key: str) -> "Tensor":
        """A copy of the tensor, so that a later change to the file cannot reach a running model."""
        import torch

        if self._is_pickle:
            self.require_unchanged()
            return self._pickled()[key].detach().clone(memory_format=torch.contiguous_format)
        # The safetensors library would parse the whole header again for each tensor, and refuses trailing bytes.
        tensor = self._empty(key)
        self._read_into(tensor.view(-1).view(torch.uint8).numpy().data, self._entries[key].offset)
        return tensor

    def _read_into(self, buffer: bytearray | memoryview, offset: int) -> None:
        try:
            with open(self.path, "rb") as file:
                file.seek(offset)
                file.readinto(buffer)
                status = os.fstat(file.fileno())
        except FileNotFoundError:
            raise self._changed() from None
        except OSError as error:
            raise CheckpointError(f"Can't read {self.name}: {error.strerror}.") from error
        if (status.st_size, status.st_mtime_ns, status.st_ctime_ns) != self._state[1:]:
            raise self._changed()

    def _empty(self, key: str) -> "Tensor":
        import torch

        entry = self._entries[key]
        if entry.dtype not in TORCH_DTYPES:
            raise CheckpointError(f"{self.name}: the tensor {key} holds {entry.dtype} values. Use an unquantized file.")
        dtype = getattr(torch, TORCH_DTYPES[entry.dtype])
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
    return values_digest([tensor], what)


def values_digest(pieces: "Iterable[Tensor]", what: str) -> str:
    """A hash of the values, whatever their dtype and their pieces. Stores record it, so it must never change."""
    hashed = xxhash.xxh3_128()
    for piece in pieces:
        if not piece.is_floating_point():
            raise CheckpointError(f"{what} holds {piece.dtype} values. Use an unquantized file.")
        for part in piece.flatten().split(_HASH_STEP):
            values = part.float().numpy()
            if not np.isfinite(values).all():
                raise CheckpointError(
                    f"{what} holds NaN or infinite values, so the file is damaged or badly merged. Use another copy "
                    "of it."
                )
            hashed.update(values.data)
    return hashed.hexdigest()


def is_lfs_pointer(start: bytes) -> bool:
    return start.startswith(_LFS_POINTER)


def refuse_placeholder(name: object, start: bytes) -> None:
    """Raise a specific error if the file is a placeholder, such as a failed download or clone leaves behind."""
    if not start:
        raise CheckpointError(f"{name} is empty. Download it again.")
    if is_lfs_pointer(start):
        raise CheckpointError(
            f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its "
            "repository, or download the file directly."
        )
    if start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise CheckpointError(
            f"{name} is a web page, probably a login or error page saved by a download. "
            "Download the file again from its direct link."
        )


def is_gguf(start: bytes) -> bool:
    return start.startswith(MAGIC)


def is_pickle(start: bytes) -> bool:
    """Whether torch.save wrote this file, in its zip format or its legacy format."""
    return start[8:9] != b"{" and start.startswith((b"PK\x03\x04", b"\x80"))


def read_header(name: object, size: int, read: Callable[[int, int], bytes]) -> Header:
    """Parse the header of a file of `size` bytes, given `read(offset, length)`."""
    start = read(0, min(size, 64))
    refuse_placeholder(name, start)
    needed = header_size(start)
    if is_gguf(start):
        try:
            header = decode_gguf_header(size, read)
        except (ValueError, TypeError, RecursionError) as error:
            raise CheckpointError(f"{name} has a damaged header: {error}. Download it again.") from error
        needed = header.file_size
    elif start[8:9] != b"{" or needed > _LONGEST_HEADER:
        raise CheckpointError(f"{name} holds no model weights: it is neither a .safetensors, GGUF nor PyTorch file.")
    elif size >= needed:
        try:
            header = decode_header(read(0, needed))
            _check_entries(header, needed)
            needed = header.file_size
        except ValueError as error:
            raise CheckpointError(f"{name} has a damaged header. Download it again.") from error
    if size < needed:
        raise CheckpointError(
            f"{name} is cut off: it has {size:,} bytes and should have at least {needed:,}. "
            "The download is incomplete; download it again."
        )
    if extra := size - needed:
        # A download that restarted leaves the start of the file twice, so that the tensors are read from wrong places.
        if extra > _LONGEST_SIGNATURE or (extra < needed and read(extra, len(start)) == start):
            raise CheckpointError(
                f"{name} is {extra:,} bytes longer than its tensors, as if a download had restarted. Delete it, and "
                "download it again."
            )
        warn_once(f"{name} has {extra:,} bytes after its last tensor, which are ignored.")
    return header


def _check_entries(header: Header, position: int) -> None:
    """Tensors must follow each other without gaps or overlaps, or one would be read from another's bytes."""
    entries = header.tensors.values()
    sizes = [size for entry in entries for size in (entry.offset, entry.nbytes, *entry.shape)]
    if not set(map(type, sizes)) <= {int} or min(sizes, default=0) < 0:
        raise ValueError("an offset or a shape is invalid")
    for offset, nbytes in sorted((entry.offset, entry.nbytes) for entry in entries):
        if offset != position:
            raise ValueError("the tensors' offsets are invalid")
        position += nbytes
