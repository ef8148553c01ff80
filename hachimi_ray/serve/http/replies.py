"""Tensors as safetensors or JSON, streamed from the cache's own arrays.

A reply can be hundreds of MB. Building it in one piece would stall the event loop and hold a copy
for every slow reader. Streaming holds only one chunk per reader.
"""

import asyncio
import base64
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hachimi_ray.conditioning import Scattered
from hachimi_ray.safetensors_header import array_entry, encode_header

CHUNK_BYTES = 1 << 19

Piece = bytes | memoryview


def _dtype(tensor: Scattered) -> np.dtype:
    return tensor.parts[0].dtype


def _size(tensor: Scattered) -> int:
    return math.prod(tensor.shape) * _dtype(tensor).itemsize


def _pieces(tensor: Scattered) -> Iterator[Piece]:
    return (part.data.cast("B") for part in tensor.parts)


class Streamed(Response):
    def __init__(self, pieces: Iterable[Piece], length: int, media_type: str, headers: Mapping[str, str]) -> None:
        super().__init__(None, headers={**headers, "Content-Length": str(length)}, media_type=media_type)
        self._pieces, self._length = pieces, length

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            left = self._length
            for chunk in _chunks(self._pieces):
                left -= len(chunk)
                await send({"type": "http.response.body", "body": chunk, "more_body": left > 0})
                if left:
                    await asyncio.sleep(0)  # `send` yields only when the reader is behind
        finally:
            self._pieces = ()  # a traceback may keep this object alive


def buffered_bytes(length: int) -> int:
    """The most that sending a reply of this length holds besides its tensors: a chunk, and the socket's copy of one."""
    return 2 * min(length, 2 * CHUNK_BYTES)


def as_safetensors(tensors: Mapping[str, Scattered], facts: Mapping[str, Any], headers: Mapping[str, str]) -> Streamed:
    """`facts` become the file's metadata, in JSON unless they are text."""
    metadata = {name: fact if isinstance(fact, str) else json.dumps(fact) for name, fact in facts.items()}
    ordered = sorted(tensors.items(), key=lambda item: -_dtype(item[1]).itemsize)  # keeps every tensor aligned
    entries = {name: array_entry(_dtype(tensor), tensor.shape, _size(tensor)) for name, tensor in ordered}
    header = encode_header(entries, metadata)
    pieces = [header, *(piece for _, tensor in ordered for piece in _pieces(tensor))]
    return Streamed(pieces, sum(map(len, pieces)), "application/octet-stream", headers)


def as_json(tensors: Mapping[str, Scattered], facts: Mapping[str, Any], headers: Mapping[str, str]) -> Streamed:
    """One object: `facts`, and each tensor as {"dtype", "shape", "data"} with little-endian bytes in base64."""
    start = json.dumps(facts).removesuffix("}").encode()
    openings = [
        f', "{name}": {{"dtype": "{_dtype(tensor).name}", "shape": {list(tensor.shape)}, "data": "'.encode()
        for name, tensor in tensors.items()
    ]
    closing, end = b'"}', b"}"

    def pieces() -> Iterator[Piece]:
        yield start
        for opening, tensor in zip(openings, tensors.values(), strict=True):
            yield opening
            yield from _base64(_pieces(tensor))
            yield closing
        yield end

    data = sum(4 * math.ceil(_size(tensor) / 3) + len(closing) for tensor in tensors.values())
    return Streamed(pieces(), len(start) + sum(map(len, openings)) + data + len(end), "application/json", headers)


def _sliced(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """One window of a language model is many chunks."""
    return (memoryview(piece)[at : at + CHUNK_BYTES] for piece in pieces for at in range(0, len(piece), CHUNK_BYTES))


def _base64(pieces: Iterable[Piece]) -> Iterator[bytes]:
    rest = b""
    for piece in _sliced(pieces):
        data = rest + piece
        whole = len(data) - len(data) % 3
        rest = data[whole:]
        yield base64.b64encode(data[:whole])
    yield base64.b64encode(rest)


def _chunks(pieces: Iterable[Piece]) -> Iterator[bytes]:
    held: list[Piece] = []
    size = 0
    for piece in _sliced(pieces):
        held.append(piece)
        size += len(piece)
        if size >= CHUNK_BYTES:
            yield b"".join(held)
            held, size = [], 0
    if size:
        yield b"".join(held)
