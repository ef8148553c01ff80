"""The header of a GGUF file, which is llama.cpp's format: typed metadata, and then a table of the tensors.

The gguf library's reader maps a whole local file, and makes several arrays for each token of the vocabulary. This
module needs only ranged reads, and leaves the vocabulary out unless it is asked for.
"""

import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from hachimi_ray.safetensors_header import Header, TensorEntry

MAGIC = b"GGUF"
ARCHITECTURE = "general.architecture"

_VERSIONS = (2, 3)
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_VOCABULARY = "tokenizer."  # what the keys of its metadata start with
_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."  # of a tensor that ComfyUI-GGUF's converter reshaped to fit the blocks
_READ_AHEAD = 1 << 18


class _Cursor:
    def __init__(self, size: int, read: Callable[[int, int], bytes]) -> None:
        self.position, self._size, self._read, self._data = 0, size, read, b""

    def take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        if self.position > len(self._data):
            if self.position > self._size:
                raise ValueError("it ends too early")
            held, end = len(self._data), min(self._size, max(self.position, 2 * len(self._data), _READ_AHEAD))
            self._data += self._read(held, end - held)
        return self._data[start : self.position]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def text(self) -> str:
        return self.take(self.number(8)).decode(errors="replace")

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.text() for _ in range(count)]
        if kind == _ARRAY:
            return [self.values(self.number(4), self.number(8)) for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"it has a value of the unknown type {kind}")
        code = "<" + _NUMBERS[kind]
        return np.frombuffer(self.take(count * struct.calcsize(code)), code).tolist()


def decode_gguf_header(size: int, read: Callable[[int, int], bytes], *, vocabulary: bool = False) -> Header:
    """Parse the start of a file of `size` bytes, given `read(offset, length)`. Raises ValueError if it is invalid.

    A tensor's dtype is the name of its type, such as "Q8_0". Plain types have the same names as in safetensors.
    """
    from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT

    cursor = _Cursor(size, read)
    cursor.take(len(MAGIC))
    if (version := cursor.number(4)) not in _VERSIONS:
        raise ValueError(f"its GGUF version is {version}")
    tensor_count, value_count = cursor.number(8), cursor.number(8)
    metadata: dict[str, Any] = {}
    for _ in range(value_count):
        key, (value,) = cursor.text(), cursor.values(cursor.number(4), 1)
        if vocabulary or not (key.startswith(_VOCABULARY) and isinstance(value, list)):
            metadata[key] = value

    types, tensors, is_sized = {int(kind): (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}, {}, True
    for _ in range(tensor_count):
        key, shape = cursor.text(), tuple(cursor.number(8) for _ in range(cursor.number(4)))[::-1]
        kind, offset = cursor.number(4), cursor.number(8)
        # A type that the library does not know is refused only when such a tensor is needed.
        name, block, block_bytes = types.get(kind, (f"type {kind}", 1, 0))
        is_sized &= kind in types
        nbytes = math.prod(shape) // block * block_bytes
        tensors[key] = TensorEntry(name, tuple(metadata.get(_ORIGINAL_SHAPE + key, shape)), nbytes, offset)

    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError(f"its alignment is {alignment!r}")
    start = cursor.position + -cursor.position % alignment
    tensors = {key: entry._replace(offset=start + entry.offset) for key, entry in tensors.items()}
    end = max((entry.offset + entry.nbytes for entry in tensors.values()), default=cursor.position)
    is_padded = end <= size and (size - end < alignment or not is_sized)
    return Header(tensors, metadata, size if is_padded else end)
