"""The encoder actor that the batch job and the server share. It does not depend on Ray."""

import functools
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from hachimi_ray.encoder.adaptation import PREPARED_BYTES, Adaptation
from hachimi_ray.encoder.identity import EncoderSpec
from hachimi_ray.errors import HachimiError
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.hardware.probe import unusable_gpu_advice
from hachimi_ray.location import Location
from hachimi_ray.store.shard import SHARD_BYTES, Int8Text, window_bytes, write_shard

logger = logging.getLogger(__name__)


class EncoderActor:
    """One encoder, sized for its share of the node. Loading checks that the node's files match the spec."""

    def __init__(
        self,
        spec: EncoderSpec,
        *,
        cpus: int | None = None,
        gpu_share: float = 1.0,
        shared: bool = True,
        adaptation_bytes: int = PREPARED_BYTES,
    ) -> None:
        """With `shared=False` it computes in the calling thread, where Ctrl-C can stop it.

        Recently used adaptations stay prepared, up to `adaptation_bytes`. The latest one stays whatever its size.
        """
        from hachimi_ray.encoder.engine import Engine  # here, so that the driver need not import torch

        self.spec = spec
        self.profile = detect_hardware_profile(cpus=cpus, gpu_share=gpu_share)
        if gpu_share and not self.profile.has_cuda and (advice := unusable_gpu_advice()):
            logger.warning(advice)
        if shared and not self.profile.has_cuda:
            # One thread runs every multi-threaded operation. Each additional thread would start its own OpenMP
            # team, and OpenMP threads that outnumber the cores sleep at every barrier.
            thread = ThreadPoolExecutor(1, thread_name_prefix="encoder")
            self.engine = thread.submit(Engine, spec, self.profile, thread, adaptation_bytes).result()
        else:
            self.engine = Engine(spec, self.profile, None, adaptation_bytes)
        self.profile = self.engine.profile  # without the GPU, if the back end can't use it

    @property
    def nbytes(self) -> int:
        """The size of the weights that it holds now: the model's, and those of its prepared adaptations."""
        return self.engine.nbytes

    def encode(
        self, ids: np.ndarray, on_batch: Callable[[int], None] | None = None, adaptation: Adaptation | None = None
    ) -> dict[str, Any]:
        """Encode ids [N, encoders, length] into the family's outputs, each with N entries. Any thread may call this."""
        return self.engine.encode(ids, self.spec.layout.dtype, on_batch, adaptation)

    def _encode_int8(self, ids: np.ndarray, on_batch: Callable[[int], None] | None) -> dict[str, np.ndarray | Int8Text]:
        row0, scales, values, *others, _ = (out.numpy() for out in self.engine.encode_int8(ids, on_batch))
        return dict(zip(self.spec.layout.outputs, (Int8Text(row0, scales, values), *others), strict=True))

    @property
    def hardware(self) -> str:
        device = self.profile.gpu_name or f"{self.profile.ct2_threads}-thread CPU"
        return f"{device}, {self.engine.precision}, batch {self.engine.batch_size}"

    def write_shard(
        self,
        root: Location,
        storage: str,
        keys: np.ndarray,  # [N, 16]
        ids: np.ndarray,  # [N, encoders, length]
        on_batch: Callable[[int], None] | None = None,
    ) -> int:
        """Encode windows into a shard and return its size. While one thread writes, the next encodes."""
        return sum(write() for write in self.encode_shards(root, storage, keys, ids, on_batch))

    def encode_shards(
        self, root: Location, storage: str, keys: np.ndarray, ids: np.ndarray, on_batch: Callable[[int], None] | None
    ) -> Iterator[Callable[[], int]]:
        """Encode windows, and yield a function that writes their shard and returns its size.

        Trimmed windows are handed out by their average length, so a run of long ones makes several shards.
        """
        layout = self.spec.layout
        size = window_bytes(layout, storage, layout.rows_in(ids)).sum() if layout.trimmed else 0
        if size > 2 * SHARD_BYTES and (half := len(ids) // 2):
            for part in slice(half), slice(half, None):
                yield from self.encode_shards(root, storage, keys[part], ids[part], on_batch)
        else:
            encode = self._encode_int8 if storage == "int8" else self.encode
            yield functools.partial(self._write, root, storage, keys, encode(ids, on_batch))

    def _write(self, root: Location, storage: str, keys: np.ndarray, outputs: dict[str, Any]) -> int:
        try:
            return write_shard(root, self.spec.identity, self.engine.precision, storage, keys, outputs)
        except OSError as error:
            raise HachimiError(
                f"Can't write a shard to {root}: {error}. Make room or restore access, then run again: "
                "finished shards are kept."
            ) from None
