"""One shard: a safetensors file of windows, named by its checksum."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from hachimi_ray.errors import StoreError
from hachimi_ray.families.family import OUTPUT_NAMES, TEXT, Layout
from hachimi_ray.location import Location
from hachimi_ray.safetensors_header import (
    LENGTH_BYTES,
    TensorEntry,
    array_entry,
    decode_header,
    encode_header,
    header_size,
)
from hachimi_ray.store import trimmed

# It is part of a shard's checksum, so a shard has the lowest that it can: 2 for trimmed windows, and otherwise 1.
SHARD_FORMAT = 2
SHARD_BYTES = 245_000_000  # the size to aim for
PRECISIONS = ("bf16", "fp16", "fp32")  # from worst to best
STORAGES = ("int8", "fp16")
SHARD_NAME = re.compile(r"([0-9a-f]{32})\.safetensors")

_DTYPES: dict[str, np.dtype] = {
    code: np.dtype(name) for code, name in {"F16": "<f2", "F32": "<f4", "I8": "i1", "I64": "<i8", "U8": "u1"}.items()
}
_TEXT_FORMS = {  # the tensors that may hold `text_embeds`
    "fp16": ({TEXT}, {trimmed.ROWS, trimmed.STARTS}, {trimmed.ROWS, trimmed.STARTS, trimmed.SCALES}),
    "int8": ({f"{TEXT}_row0", f"{TEXT}_scales", f"{TEXT}_int8"},),
}
_NOT_TEXT = {"keys", *OUTPUT_NAMES} - {TEXT}
_MAX_HEADER_BYTES = 1 << 16

ReadAt = Callable[[int, int], Any]  # (size, offset) -> a buffer, like pyarrow's NativeFile.read_at


@dataclass(frozen=True)
class ShardHeader:
    identity: str
    precision: str
    storage: str
    size: int  # of the whole file
    tensors: dict[str, TensorEntry]

    @property
    def windows(self) -> int:
        return self.tensors["keys"].shape[0]


def shard_folder(root: Location, identity: str) -> Location:
    return root / "shards" / identity


def shard_file(root: Location, identity: str, checksum: str) -> Location:
    return shard_folder(root, identity) / f"{checksum}.safetensors"


def list_shards(root: Location, identity: str) -> dict[str, int]:
    """The size of each shard file, by checksum."""
    files = shard_folder(root, identity).list()
    return {name[1]: file.size for file in files if (name := SHARD_NAME.fullmatch(file.base_name))}


def window_bytes(layout: Layout, storage: str, rows: Any = None) -> Any:
    """The bytes that one window takes in a shard, with its key. A trimmed one has `rows`, which may be an array."""
    if layout.trimmed:
        return (layout.rows if rows is None else rows) * (2 * layout.width + 4 * (layout.dtype == "float32")) + 8 + 16
    text = 2 * layout.rows * layout.width if storage == "fp16" else (layout.rows - 1 + 2 * 2) * layout.width
    return text + sum(2 * math.prod(shape) for name, shape in layout.outputs.items() if name != TEXT) + 16


def suits_int8(layout: Layout) -> bool:
    """int8 storage has a scale per channel for all rows but the first, which is measured only for CLIP's outputs."""
    return not layout.max_length


class Int8Text(NamedTuple):
    """`text_embeds` in int8 storage. A shard names each field `text_embeds_<field>`."""

    row0: np.ndarray  # [N, D], fp16
    scales: np.ndarray  # [N, D], fp16
    int8: np.ndarray  # [N, rows - 1, D]


def _text_tensors(text: np.ndarray | list[np.ndarray] | Int8Text, storage: str) -> dict[str, np.ndarray]:
    if isinstance(text, list):
        return trimmed.pack(text)
    if not isinstance(text, Int8Text):
        if storage == "fp16":
            return {TEXT: text}
        import torch  # writers have already imported it, and numpy's fp16 arithmetic is far slower

        from hachimi_ray.encoder.backends.outputs import to_int8

        text = Int8Text(text[:, 0], *(part.numpy() for part in to_int8(torch.from_numpy(text)[:, 1:])))
    return {f"{TEXT}_{name}": tensor for name, tensor in text._asdict().items()}


def write_shard(
    root: Location,
    identity: str,
    precision: str,
    storage: str,
    keys: np.ndarray,  # [N, 16], uint8
    outputs: Mapping[str, Any],  # fp16 arrays [N, ...]. `text_embeds` may be an Int8Text, or a list of trimmed windows
) -> int:
    """Write a shard atomically, and return its size."""
    # Keys come first, so that they are next to the header when an unlisted shard is scanned.
    tensors = {"keys": keys} | {name: output for name, output in outputs.items() if name != TEXT}
    tensors |= _text_tensors(outputs[TEXT], storage)
    version = SHARD_FORMAT if trimmed.ROWS in tensors else 1
    metadata = {"format_version": str(version), "identity": identity, "precision": precision, "storage": storage}
    entries = {name: array_entry(tensor.dtype, tensor.shape, tensor.nbytes) for name, tensor in tensors.items()}
    if unknown := {entry.dtype for entry in entries.values()} - _DTYPES.keys():
        raise TypeError(f"A shard can't hold tensors of type {', '.join(sorted(unknown))}.")
    buffers: list[Any] = [encode_header(entries, metadata, align=64), *map(_bytes_of, tensors.values())]
    checksum = xxhash.xxh3_128()
    for buffer in buffers:
        checksum.update(buffer)
    shard_file(root, identity, checksum.hexdigest()).write(*buffers)
    return sum(map(len, buffers))


def _bytes_of(tensor: np.ndarray) -> memoryview:
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data


def read_header(read_at: ReadAt) -> ShardHeader:
    """Raises ValueError if the file does not start like a shard."""
    size = min(header_size(bytes(read_at(LENGTH_BYTES, 0))), _MAX_HEADER_BYTES)
    header = decode_header(bytes(read_at(size, 0)))
    metadata, tensors = header.metadata, header.tensors
    try:
        if int(metadata["format_version"]) > SHARD_FORMAT:
            raise StoreError("The store holds shards of a later format than this release reads. Upgrade hachimi-ray.")
        if (
            tensors.keys() - _NOT_TEXT not in _TEXT_FORMS[metadata["storage"]]
            or "keys" not in tensors
            or metadata["precision"] not in PRECISIONS
            or any(entry.dtype not in _DTYPES for entry in tensors.values())
        ):
            raise ValueError("not a shard header: it names an unknown tensor, type or precision")
        return ShardHeader(metadata["identity"], metadata["precision"], metadata["storage"], header.file_size, tensors)
    except (KeyError, TypeError) as error:
        raise ValueError(f"not a shard header: {error!r}") from None


def read_rows(read_at: ReadAt, header: ShardHeader, name: str, start: int, count: int) -> np.ndarray:
    """Entries `start` to `start + count` of one tensor, as a view of the buffer that `read_at` returned."""
    code, shape, _, offset = header.tensors[name]
    dtype = _DTYPES[code]
    stride = math.prod(shape[1:]) * dtype.itemsize
    data = read_at(count * stride, offset + start * stride)
    return np.frombuffer(data, dtype).reshape(count, *shape[1:])


def window_reader(read_at: ReadAt, header: ShardHeader, layout: Layout) -> Callable[[int], dict[str, np.ndarray]]:
    """A function from an offset to that window's outputs, which may be read-only views.

    Raises ValueError if the shard's tensors do not fit the layout. The work that all windows share is done here, once.
    """

    def tensor(name: str, *shape: int) -> Callable[[int], np.ndarray]:
        entry = header.tensors.get(name)
        if entry is None or entry.shape[1:] != shape:
            raise ValueError(f"the shard has no {name} of shape {shape}")
        dtype, start = _DTYPES[entry.dtype], entry.offset
        size = math.prod(shape) * dtype.itemsize
        return lambda offset: np.frombuffer(read_at(size, start + offset * size), dtype).reshape(shape)

    def int8_text(rows: int, width: int) -> Callable[[int], np.ndarray]:
        row0, scales = tensor(f"{TEXT}_row0", width), tensor(f"{TEXT}_scales", width)
        values = tensor(f"{TEXT}_int8", rows - 1, width)

        def restore(offset: int) -> np.ndarray:
            import torch

            text = np.empty((rows, width), np.float16)
            text[0] = row0(offset)
            torch.from_numpy(text)[1:] = torch.tensor(values(offset)) * torch.tensor(scales(offset)).float()
            return text

        return restore

    if layout.trimmed:
        shapes = {name: entry.shape for name, entry in header.tensors.items()}
        text = trimmed.reader(functools.partial(read_rows, read_at, header), shapes, layout)
        return lambda offset: {TEXT: text(offset)}
    readers = {
        name: int8_text(*shape) if name == TEXT and header.storage == "int8" else tensor(name, *shape)
        for name, shape in layout.outputs.items()
    }
    return lambda offset: {name: read(offset) for name, read in readers.items()}


def file_checksum(file: Location) -> str:
    def digest(stream: Any) -> str:
        checksum = xxhash.xxh3_128()
        while block := stream.read(16 << 20):
            checksum.update(block)
        return checksum.hexdigest()

    return file.use(digest)
