"""Tensors as safetensors or JSON, streamed from the cache's own arrays.

A reply can be hundreds of MB. Built whole, it would stall the event loop and hold a copy for
every slow reader; streamed, it holds one chunk.
"""

import asyncio
import base64
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hachimi_ray.safetensors_header import array_entry, encode_header

CHUNK_BYTES = 1 << 19

Piece = bytes | memoryview


@dataclass(frozen=True)
class Scattered:
    """A tensor as contiguous arrays of one dtype, in row-major order."""

    shape: tuple[int, ...]
    parts: Sequence[np.ndarray]

    @property
    def dtype(self) -> np.dtype:
        return self.parts[0].dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def pieces(self) -> Iterator[Piece]:
        return (part.data.cast("B") for part in self.parts)


class Streamed(Response):
    def __init__(self, pieces: Iterable[Piece], length: int, media_type: str, headers: Mapping[str, str]) -> None:
        super().__init__(None, headers={**headers, "Content-Length": str(length)}, media_type=media_type)
        self._pieces, self._length = pieces, length

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        left = self._length
        for chunk in _chunks(self._pieces):
            left -= len(chunk)
            await send({"type": "http.response.body", "body": chunk, "more_body": left > 0})
            if left:
                await asyncio.sleep(0)  # `send` yields only when the reader is behind


def as_safetensors(tensors: Mapping[str, Scattered], facts: Mapping[str, Any], headers: Mapping[str, str]) -> Response:
    """`facts` become the file's metadata, in JSON unless they are text."""
    metadata = {name: fact if isinstance(fact, str) else json.dumps(fact) for name, fact in facts.items()}
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # keeps every tensor aligned
    entries = {name: array_entry(tensor.dtype, tensor.shape, tensor.size) for name, tensor in ordered}
    header = encode_header(entries, metadata)
    pieces = [header, *(piece for _, tensor in ordered for piece in tensor.pieces())]
    return Streamed(pieces, sum(map(len, pieces)), "application/octet-stream", headers)


def as_json(tensors: Mapping[str, Scattered], facts: Mapping[str, Any], headers: Mapping[str, str]) -> Response:
    """One object: `facts`, and each tensor as {"dtype", "shape", "data"} with little-endian bytes in base64."""
    start = json.dumps(facts).removesuffix("}").encode()
    openings = [
        f', "{name}": {{"dtype": "{tensor.dtype.name}", "shape": {list(tensor.shape)}, "data": "'.encode()
        for name, tensor in tensors.items()
    ]
    closing, end = b'"}', b"}"

    def pieces() -> Iterator[Piece]:
        yield start
        for opening, tensor in zip(openings, tensors.values(), strict=True):
            yield opening
            yield from _base64(tensor.pieces())
            yield closing
        yield end

    data = sum(4 * math.ceil(tensor.size / 3) + len(closing) for tensor in tensors.values())
    return Streamed(pieces(), len(start) + sum(map(len, openings)) + data + len(end), "application/json", headers)


def _base64(pieces: Iterable[Piece]) -> Iterator[bytes]:
    rest = b""
    for piece in pieces:
        data = rest + piece
        whole = len(data) - len(data) % 3
        rest = data[whole:]
        yield base64.b64encode(data[:whole])
    yield base64.b64encode(rest)


def _chunks(pieces: Iterable[Piece]) -> Iterator[bytes]:
    held: list[Piece] = []
    size = 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if size >= CHUNK_BYTES:
            yield b"".join(held)
            held, size = [], 0
    if size:
        yield b"".join(held)
