"""One shard: a safetensors file of windows, named by its checksum.

Trimmed windows differ in length, so a shard holds them packed: all of their rows, and where each window starts. fp32
windows are packed too, since that form has a scale for each row.
"""

import base64
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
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

# It is part of a shard's checksum, so a shard has the lowest that it can: 2 for packed windows, and otherwise 1.
SHARD_FORMAT = 2
SHARD_BYTES = 245_000_000  # the size to aim for
PRECISIONS = ("bf16", "fp16", "fp32")  # from worst to best
STORAGES = ("int8", "fp16")
SHARD_NAME = re.compile(r"([0-9a-f]{32})\.safetensors")

_ROWS, _STARTS, _SCALES = (f"{TEXT}_{name}" for name in ("rows", "starts", "scales"))
_LARGEST_EXPONENT = 15  # a value below 2**15 is finite in fp16
_DTYPES: dict[str, np.dtype] = {
    code: np.dtype(name)
    for code, name in {"F16": "<f2", "F32": "<f4", "I8": "i1", "I32": "<i4", "I64": "<i8", "U8": "u1"}.items()
}
_TEXT_FORMS = {  # the tensors that may hold `text_embeds`
    "fp16": ({TEXT}, {_ROWS, _STARTS}, {_ROWS, _STARTS, _SCALES}),
    "int8": ({f"{TEXT}_row0", f"{TEXT}_scales", f"{TEXT}_int8"},),
}
_NOT_TEXT = {"keys", *OUTPUT_NAMES} - {TEXT}
_MAX_HEADER_BYTES = 1 << 16  # earlier releases read no more either
_MOST_CHECKSUMS = 12_000  # that fit in a header. Readers compute those of a shard that has more windows.
_CHECKSUM = np.dtype("<u4")
_BLOCK_BYTES = 16 << 20

ReadAt = Callable[[int, int], Any]  # (size, offset) -> a buffer, like pyarrow's NativeFile.read_at


@dataclass(frozen=True)
class ShardHeader:
    identity: str
    precision: str
    storage: str
    size: int  # of the whole file
    tensors: dict[str, TensorEntry]
    digest: str  # of the header's own bytes. The shard table records it, which ties `checksums` to the shard's name.
    checksums: bytes  # of each window; empty in the shards of earlier releases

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
    if is_packed(layout):
        text = (layout.rows if rows is None else rows) * (2 * layout.width + 4 * (layout.dtype == "float32")) + 8
    else:
        text = 2 * layout.rows * layout.width if storage == "fp16" else (layout.rows - 1 + 2 * 2) * layout.width
    return text + layout.bytes_beside_text + 16


def is_packed(layout: Layout) -> bool:
    return layout.trimmed or layout.dtype == "float32"


def suits_int8(layout: Layout) -> bool:
    """int8 storage has a scale per channel for all rows but the first, which is measured only for CLIP's outputs."""
    return not layout.max_length


class Int8Text(NamedTuple):
    """`text_embeds` in int8 storage. A shard names each field `text_embeds_<field>`."""

    row0: np.ndarray  # [N, D], fp16
    scales: np.ndarray  # [N, D], fp16
    int8: np.ndarray  # [N, rows - 1, D]


def _text_tensors(text: np.ndarray | list[np.ndarray] | Int8Text, storage: str) -> dict[str, np.ndarray]:
    if isinstance(text, list) or (isinstance(text, np.ndarray) and text.dtype == np.float32):
        return _packed(text)
    if not isinstance(text, Int8Text):
        if storage == "fp16":
            return {TEXT: text}
        import torch  # writers have already imported it, and numpy's fp16 arithmetic is far slower

        from hachimi_ray.encoder.backends.outputs import to_int8

        text = Int8Text(text[:, 0], *(part.numpy() for part in to_int8(torch.from_numpy(text)[:, 1:])))
    return {f"{TEXT}_{name}": tensor for name, tensor in text._asdict().items()}


def _packed(windows: Sequence[np.ndarray] | np.ndarray) -> dict[str, np.ndarray]:
    """fp32 rows are stored in fp16 too. Each is divided by a power of two, which is 1 unless it would overflow."""
    rows = np.concatenate(windows)
    tensors = {_STARTS: np.cumsum([0, *map(len, windows)], dtype=np.int64)}
    if rows.dtype == np.float32:
        import torch  # writers have already imported it, and numpy's conversion to fp16 is far slower

        exponents = np.frexp(np.maximum(rows.max(1), -rows.min(1)))[1]
        tensors[_SCALES] = np.exp2(np.maximum(exponents - _LARGEST_EXPONENT, 0)).astype(np.float32)
        rows = torch.from_numpy(rows).div_(torch.from_numpy(tensors[_SCALES])[:, None]).half().numpy()
    return tensors | {_ROWS: rows}


def write_shard(
    root: Location,
    identity: str,
    precision: str,
    storage: str,
    keys: np.ndarray,  # [N, 16], uint8
    outputs: Mapping[str, Any],  # arrays [N, ...]. `text_embeds` may be an Int8Text, or a list of trimmed windows
) -> int:
    """Write a shard atomically, and return its size."""
    # Keys come first, so that they are next to the header when an unlisted shard is scanned.
    text = _text_tensors(outputs[TEXT], storage)
    starts = {_STARTS: text.pop(_STARTS)} if _STARTS in text else {}  # the widest values, which must be aligned
    tensors = {"keys": keys} | starts | {name: output for name, output in outputs.items() if name != TEXT} | text
    version = SHARD_FORMAT if _ROWS in tensors else 1
    metadata = {"format_version": str(version), "identity": identity, "precision": precision, "storage": storage}
    if len(keys) <= _MOST_CHECKSUMS:  # they are metadata because earlier releases refuse a tensor that they don't know
        metadata["checksums"] = base64.b64encode(_checksums_of(tensors)).decode()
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


def _window_checksum(parts: Iterable[Any]) -> int:
    """`parts` are a window's bytes in each tensor. A sum can be built up in any order, as a shard streams by."""
    return sum(map(xxhash.xxh3_64_intdigest, parts)) & 0xFFFFFFFF


def _checksums_of(tensors: Mapping[str, np.ndarray]) -> bytes:
    windows = range(len(tensors["keys"]) + 1)
    parts = [
        [_bytes_of(tensor[start:stop]) for start, stop in itertools.pairwise(bounds)]
        for name, tensor in tensors.items()
        if name not in ("keys", _STARTS)
        for bounds in [windows if name in _NOT_TEXT else tensors.get(_STARTS, windows)]
    ]
    checksums = [_window_checksum(window) for window in zip(*parts, strict=True)]
    return np.array(checksums, _CHECKSUM).tobytes()


def read_header(read_at: ReadAt) -> ShardHeader:
    """Raises ValueError if the file does not start like a shard."""
    size = min(header_size(bytes(read_at(LENGTH_BYTES, 0))), _MAX_HEADER_BYTES)
    data = bytes(read_at(size, 0))
    header = decode_header(data)
    metadata, tensors = header.metadata, header.tensors
    try:
        if int(metadata["format_version"]) > SHARD_FORMAT:
            raise StoreError("The store holds shards of a later format than this release reads. Upgrade hachimi-ray.")
        if (
            tensors.keys() - _NOT_TEXT not in _TEXT_FORMS[metadata["storage"]]
            or "keys" not in tensors
            or metadata["precision"] not in PRECISIONS
            or any(entry.dtype not in _DTYPES for entry in tensors.values())
            or any(math.prod(shape) * _DTYPES[code].itemsize != nbytes for code, shape, nbytes, _ in tensors.values())
        ):
            raise ValueError("not a shard header: it names an unknown tensor, type, size or precision")
        described = metadata["identity"], metadata["precision"], metadata["storage"], header.file_size, tensors
        return ShardHeader(*described, xxhash.xxh3_64_hexdigest(data), base64.b64decode(metadata.get("checksums", "")))
    except (KeyError, TypeError) as error:
        raise ValueError(f"not a shard header: {error!r}") from None


def read_rows(read_at: ReadAt, header: ShardHeader, name: str, start: int, count: int) -> np.ndarray:
    """Entries `start` to `start + count` of one tensor, as a view of the buffer that `read_at` returned."""
    code, shape, _, offset = header.tensors[name]
    dtype = _DTYPES[code]
    stride = math.prod(shape[1:]) * dtype.itemsize
    data = read_at(count * stride, offset + start * stride)
    return np.frombuffer(data, dtype).reshape(count, *shape[1:])


class _Tensor(NamedTuple):
    at: int  # in the file
    stride: int  # the bytes of one entry
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]  # of a window's part
    bounds: Sequence[int]  # the entries at which the windows start

    def span(self, window: int) -> tuple[int, int]:
        """The size and the offset in the file of a window's part."""
        start, stop = self.bounds[window], self.bounds[window + 1]
        return (stop - start) * self.stride, self.at + start * self.stride


class ShardReader:
    """The windows of one open shard. Raises ValueError if its tensors do not fit the layout."""

    def __init__(self, read_at: ReadAt, header: ShardHeader, layout: Layout) -> None:
        self._read_at, self._header = read_at, header
        windows = range(header.windows + 1)
        text_bounds: Sequence[int] = windows
        shapes = dict(layout.outputs)
        if is_packed(layout):
            if _STARTS not in header.tensors or header.tensors[_STARTS].shape != (header.windows + 1,):
                raise ValueError("the shard does not say where its windows start")
            text_bounds = _packed_bounds(read_rows(read_at, header, _STARTS, 0, header.windows + 1), layout)
            del shapes[TEXT]
            shapes |= {_ROWS: (layout.width,)} | ({_SCALES: ()} if layout.dtype == "float32" else {})
        elif header.storage == "int8":
            rows, width = shapes.pop(TEXT)
            shapes |= {f"{TEXT}_row0": (width,), f"{TEXT}_scales": (width,), f"{TEXT}_int8": (rows - 1, width)}
        self._tensors = []
        for name, shape in shapes.items():
            entry, bounds = header.tensors.get(name), windows if name in _NOT_TEXT else text_bounds
            # One character is all that tells U8 from I8, and the bytes would match their checksum as either.
            if entry is None or entry.shape != (bounds[-1], *shape) or entry.dtype == "U8":
                raise ValueError(f"the shard has no {name} of shape {shape}")
            dtype, own_shape = _DTYPES[entry.dtype], shape if bounds is windows else (-1, *shape)
            stride = math.prod(shape) * dtype.itemsize
            self._tensors.append(_Tensor(entry.offset, stride, name, dtype, own_shape, bounds))

    def window(self, offset: int, checksums: bytes) -> dict[str, np.ndarray] | None:
        """A window's outputs, which may be read-only views, or None if its bytes do not match its checksum."""
        spans = [each.span(offset) for each in self._tensors]
        parts = [
            self._read_at(size, at) if size else b"" for size, at in spans
        ]  # object storage refuses an empty range
        if not self._matches(parts, checksums, offset):
            return None
        tensors = {
            each.name: np.frombuffer(part, each.dtype).reshape(each.shape)
            for each, part in zip(self._tensors, parts, strict=True)
        }
        if _ROWS in tensors:
            rows, scales = tensors.pop(_ROWS), tensors.pop(_SCALES, None)
            return {TEXT: rows if scales is None else rows * scales[:, None], **tensors}
        if self._header.storage == "int8":
            text = _from_int8(Int8Text(*(tensors.pop(f"{TEXT}_{name}") for name in Int8Text._fields)))
            return {TEXT: text, **tensors}
        return tensors

    def key(self, offset: int) -> bytes:
        return read_rows(self._read_at, self._header, "keys", offset, 1).tobytes()

    def _matches(self, parts: list[Any], checksums: bytes, offset: int) -> bool:
        return _window_checksum(parts).to_bytes(4, "little") == checksums[4 * offset : 4 * offset + 4]

    def scan(self, file: pa.NativeFile) -> tuple[str, bytes]:
        """The checksum of the whole file and those of its windows, from one pass over the same bytes."""
        stream, whole = pa.BufferedInputStream(file, _BLOCK_BYTES), xxhash.xxh3_128()
        sums = np.zeros(self._header.windows, _CHECKSUM)

        def take(size: int) -> bytes:
            whole.update(data := stream.read(max(size, 0)))
            return data

        position = 0
        for tensor in sorted(self._tensors):
            take(tensor.at - position)
            position = tensor.at + tensor.bounds[-1] * tensor.stride
            parts = (take((stop - start) * tensor.stride) for start, stop in itertools.pairwise(tensor.bounds))
            sums += np.array([_window_checksum([part]) for part in parts], _CHECKSUM)
        while take(_BLOCK_BYTES):
            pass
        return whole.hexdigest(), sums.tobytes()


def _packed_bounds(starts: np.ndarray, layout: Layout) -> list[int]:
    """Raises ValueError if the windows that begin at these rows do not fit the layout."""
    lengths = np.diff(starts)
    least = min(1, int(layout.rows_for(np.array(0)))) if layout.trimmed else layout.rows
    if starts[0] or (lengths < least).any() or (lengths > layout.rows).any():
        raise ValueError("a window of the shard has an impossible length")
    return starts.tolist()


def _from_int8(window: Int8Text) -> np.ndarray:
    import torch

    text = np.empty((len(window.int8) + 1, len(window.row0)), np.float16)
    text[0] = window.row0
    torch.from_numpy(text)[1:] = torch.tensor(window.int8) * torch.tensor(window.scales).float()
    return text


def file_checksum(file: Location) -> str:
    def digest(stream: Any) -> str:
        checksum = xxhash.xxh3_128()
        while block := stream.read(_BLOCK_BYTES):
            checksum.update(block)
        return checksum.hexdigest()

    return file.use(digest)
