"""Parses the header of a safetensors file, and diagnoses files that have none."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hachimi_ray.errors import CheckpointError

_LFS_POINTER = b"version https://git-lfs"
_LONGEST_HEADER = 100_000_000


@dataclass(frozen=True)
class Header:
    tensors: dict[str, dict[str, Any]]  # key: dtype, shape, data_offsets
    metadata: dict[str, str]
    data_start: int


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
    if start.startswith(b"GGUF"):
        raise CheckpointError(f"{name} is a GGUF file. Use the model's .safetensors file.")


def is_pickle(start: bytes) -> bool:
    """Whether torch.save wrote this file, in its zip format or its legacy format."""
    return start[8:9] != b"{" and start.startswith((b"PK\x03\x04", b"\x80"))


def read_header(name: object, size: int, read: Callable[[int, int], bytes]) -> Header:
    """Parse the header of a file of `size` bytes, given `read(offset, length)`."""
    start = read(0, min(size, 64))
    refuse_placeholder(name, start)
    length = int.from_bytes(start[:8], "little")
    if start[8:9] != b"{" or length > _LONGEST_HEADER:
        raise CheckpointError(f"{name} holds no model weights: it is neither a .safetensors nor a PyTorch file.")
    needed = 8 + length
    if size >= needed:
        try:
            tensors = json.loads(read(8, length))
            metadata = dict(tensors.pop("__metadata__", None) or {})
            needed += max((entry["data_offsets"][1] for entry in tensors.values()), default=0)
        except (ValueError, LookupError, TypeError) as error:
            raise CheckpointError(f"{name} has a damaged header. Download it again.") from error
    if size < needed:
        raise CheckpointError(
            f"{name} is cut off: it has {size:,} bytes and should have at least {needed:,}. "
            "The download is incomplete; download it again."
        )
    return Header(tensors, metadata, 8 + length)
