"""Splitting keys by their leading bits, so that no task holds more than a bucket of them."""

import numpy as np
import pyarrow as pa

BUCKET_KEYS = 2_000_000


def bucket_count(keys: int) -> int:
    """A power of two, so that the buckets of one run nest in those of another."""
    return 1 << (max(keys - 1, 0) // BUCKET_KEYS).bit_length()


def fixed_width(values: np.ndarray) -> pa.Array:
    """Each row of an array as one binary value."""
    width = values.itemsize * int(np.prod(values.shape[1:]))
    return pa.Array.from_buffers(pa.binary(width), len(values), [None, pa.py_buffer(np.ascontiguousarray(values))])


def as_numpy(column: pa.ChunkedArray, dtype: type = np.uint8) -> np.ndarray:
    """The reverse of `fixed_width`: [rows, values a row]."""
    array, width = column.combine_chunks(), column.type.byte_width
    data = np.frombuffer(array.buffers()[1] or b"", np.uint8, len(array) * width, array.offset * width)
    return data.reshape(len(array), width).view(dtype)


def bucket_of(keys: pa.ChunkedArray, buckets: int) -> np.ndarray:
    prefixes = as_numpy(keys).view(">u4")[:, 0].astype(np.int64)
    return prefixes * buckets >> 32


def split(table: pa.Table, buckets: int) -> list[pa.Table]:
    """A table a bucket, each in the order of the whole."""
    numbers = bucket_of(table["key"], buckets)
    ordered = table.take(np.argsort(numbers, kind="stable"))
    sizes = np.bincount(numbers, minlength=buckets)
    return [ordered.slice(end - size, size) for size, end in zip(sizes, sizes.cumsum(), strict=True)]
