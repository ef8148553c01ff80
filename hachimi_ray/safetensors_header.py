"""The header of a safetensors file: its length as 8 little-endian bytes, then a JSON table of the tensors.

The safetensors library reads only whole local files or buffers, returns no metadata for a buffer, and copies every
tensor in order to write it. Use the library where that is enough. This module is for ranged reads and streamed writes.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np

LENGTH_BYTES = 8


class TensorEntry(NamedTuple):
    dtype: str  # as safetensors names it, such as "F16"
    shape: tuple[int, ...]
    nbytes: int
    offset: int = 0  # from the start of the file; `encode_header` ignores it


@dataclass(frozen=True)
class Header:
    tensors: dict[str, TensorEntry]
    metadata: dict[str, str]
    file_size: int  # the size that the whole file must have


def array_entry(dtype: np.dtype, shape: tuple[int, ...], nbytes: int) -> TensorEntry:
    """The entry for a NumPy array of floats or integers."""
    return TensorEntry(f"{dtype.kind.upper()}{8 * dtype.itemsize}", shape, nbytes)


def encode_header(tensors: Mapping[str, TensorEntry], metadata: Mapping[str, str], *, align: int = 8) -> bytes:
    """The start of a file in which the tensors' bytes follow in the given order, from a multiple of `align`.

    Shards are named by their checksum, so the bytes that this returns must not change.
    """
    table: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, tensor in tensors.items():
        table[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (end, end + tensor.nbytes)}
        end += tensor.nbytes
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-(LENGTH_BYTES + len(text)) % align)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def header_size(start: bytes) -> int:
    """The number of bytes that `decode_header` needs, given at least the first 8 bytes of the file."""
    return LENGTH_BYTES + int.from_bytes(start[:LENGTH_BYTES], "little")


def decode_header(start: bytes) -> Header:
    """Parse the start of a file. Raises ValueError unless it holds a complete safetensors header."""
    size = header_size(start)
    if len(start) < size:
        raise ValueError("the safetensors header is incomplete")
    try:
        table = json.loads(start[LENGTH_BYTES:size])
        metadata = dict(table.pop("__metadata__", None) or {})
        tensors = {}
        for name, entry in table.items():
            first, end = entry["data_offsets"]
            tensors[name] = TensorEntry(entry["dtype"], tuple(entry["shape"]), end - first, size + first)
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"not a safetensors header: {error!r}") from None
    return Header(tensors, metadata, max((entry.offset + entry.nbytes for entry in tensors.values()), default=size))
