"""Reads a model's weights into the operating system's cache, so that the disk works while Ray and its actors start."""

import contextlib
import threading
from collections.abc import Iterator

from hachimi_ray.checkpoint.checkpoint import Checkpoint
from hachimi_ray.errors import CheckpointError
from hachimi_ray.hardware.probe import available_memory

_PIECE_BYTES = 4 << 20
_BYTES_PER_PARAMETER = 6  # 2 in the cache, and up to 4 in the encoder that is loaded from it


@contextlib.contextmanager
def reading_ahead(checkpoint: Checkpoint) -> Iterator[None]:
    """Reads in another thread until the block ends, unless the weights would not stay in memory."""

    def read() -> None:
        with contextlib.suppress(CheckpointError):  # the actor that reads the same file reports it
            for _ in pieces_in_use(checkpoint):
                if stop.is_set():
                    return

    stop = threading.Event()
    if _BYTES_PER_PARAMETER * checkpoint.size.parameters < available_memory():
        threading.Thread(target=read, name="read-ahead", daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def pieces_in_use(checkpoint: Checkpoint) -> Iterator[bytearray]:
    """The encoders' own tensors, which are a quarter of a whole checkpoint. A PyTorch file would need torch."""
    for encoder in () if checkpoint.quantized else checkpoint.encoders:
        for key in (key for name in encoder.shapes for key in encoder.table.keys(name)):
            file, start = encoder.table.files[key], 0
            while file.dtype(key) and (piece := file.content(key, start, _PIECE_BYTES)):
                start += len(piece)
                yield piece
