"""One shard: a safetensors file of windows, named by its checksum."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from hachimi_ray.checkpoint.config import ROWS
from hachimi_ray.errors import StoreError
from hachimi_ray.location import Location
from hachimi_ray.safetensors_header import (
    LENGTH_BYTES,
    TensorEntry,
    array_entry,
    decode_header,
    encode_header,
    header_size,
)

SHARD_FORMAT = 1  # part of the bytes that name a shard, so it rises only for shards that need it to
PRECISIONS = ("bf16", "fp16", "fp32")  # from worst to best
STORAGES = ("int8", "fp16")
SHARD_NAME = re.compile(r"([0-9a-f]{32})\.safetensors")

_DTYPES: dict[str, np.dtype] = {"F16": np.dtype("<f2"), "I8": np.dtype("i1"), "U8": np.dtype("u1")}
_TENSORS = {
    "fp16": {"keys", "pooled_text_embeds", "text_embeds"},
    "int8": {"keys", "pooled_text_embeds", "text_embeds_row0", "text_embeds_scales", "text_embeds_int8"},
}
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


def window_bytes(width: int, pooled_width: int, storage: str) -> int:
    text = ROWS * width * 2 if storage == "fp16" else (ROWS - 1) * width + 2 * 2 * width
    return text + 2 * pooled_width + 16


class Int8Text(NamedTuple):
    """`text_embeds` as int8 storage keeps it. A shard names each field `text_embeds_<field>`."""

    row0: np.ndarray  # [N, D], fp16
    scales: np.ndarray  # [N, D], fp16
    int8: np.ndarray  # [N, 76, D]


def _text_tensors(text: np.ndarray | Int8Text, storage: str) -> dict[str, np.ndarray]:
    if not isinstance(text, Int8Text):
        if storage == "fp16":
            return {"text_embeds": text}
        import torch  # only writers get here, and they have it loaded; numpy's fp16 arithmetic is far slower

        from hachimi_ray.encoder.backends.outputs import to_int8

        text = Int8Text(text[:, 0], *(part.numpy() for part in to_int8(torch.from_numpy(text)[:, 1:])))
    return {f"text_embeds_{name}": tensor for name, tensor in text._asdict().items()}


def write_shard(
    root: Location,
    identity: str,
    precision: str,
    storage: str,
    keys: np.ndarray,  # [N, 16], uint8
    text: np.ndarray | Int8Text,  # [N, 77, D] in fp16, or converted already for int8 storage
    pooled: np.ndarray,  # [N, P], fp16
) -> int:
    """Write a shard whole or not at all, and return its size."""
    # Keys come first, so that the read that fetches the header of an unlisted shard is near them.
    tensors = {"keys": keys, "pooled_text_embeds": pooled}
    tensors |= _text_tensors(text, storage)
    metadata = {"format_version": str(SHARD_FORMAT), "identity": identity, "precision": precision, "storage": storage}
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
            tensors.keys() != _TENSORS[metadata["storage"]]
            or metadata["precision"] not in PRECISIONS
            or any(entry.dtype not in _DTYPES for entry in tensors.values())
        ):
            raise ValueError("not a shard header: it names an unknown tensor, type or precision")
        return ShardHeader(metadata["identity"], metadata["precision"], metadata["storage"], header.file_size, tensors)
    except (KeyError, TypeError) as error:
        raise ValueError(f"not a shard header: {error!r}") from None


def read_rows(read_at: ReadAt, header: ShardHeader, name: str, start: int, count: int) -> np.ndarray:
    """Windows `start` to `start + count` of one tensor, as a view of what `read_at` gave."""
    code, shape, _, offset = header.tensors[name]
    dtype = _DTYPES[code]
    stride = math.prod(shape[1:]) * dtype.itemsize
    data = read_at(count * stride, offset + start * stride)
    return np.frombuffer(data, dtype).reshape(count, *shape[1:])


def read_windows(read_at: ReadAt, header: ShardHeader, start: int, count: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """`text_embeds` [count, 77, D] and `pooled_text_embeds` [count, P] in fp16; they may be read-only views."""

    def read(name: str) -> np.ndarray:
        return read_rows(read_at, header, name, start, count)

    if header.storage == "fp16":
        return read("text_embeds"), read("pooled_text_embeds")
    import torch

    first = read("text_embeds_row0")
    text = np.empty((count, ROWS, first.shape[1]), np.float16)
    text[:, 0] = first
    scales = torch.tensor(read("text_embeds_scales"))[:, None].float()  # [count, 1, D]
    torch.from_numpy(text)[:, 1:] = torch.tensor(read("text_embeds_int8")) * scales
    return text, read("pooled_text_embeds")


def file_checksum(file: Location) -> str:
    def digest(stream: Any) -> str:
        checksum = xxhash.xxh3_128()
        while block := stream.read(16 << 20):
            checksum.update(block)
        return checksum.hexdigest()

    return file.use(digest)
