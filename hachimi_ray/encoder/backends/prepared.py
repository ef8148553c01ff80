"""The adapted back ends that a loaded model keeps ready, within a bound in bytes."""

from hachimi_ray.checkpoint.checkpoint import Checkpoint
from hachimi_ray.checkpoint.clip import ClipCheckpoint
from hachimi_ray.encoder.backends.adapted import Adapted, adapt
from hachimi_ray.families.family import Backend


class Prepared:
    """Drops the least recently used first, but never the latest. Only one thread at a time may call `get`."""

    def __init__(self, base: Backend, most_bytes: int) -> None:
        self._base, self._most_bytes = base, most_bytes
        self._adapted: dict[str, Adapted] = {}  # by identity, oldest first
        self.nbytes = 0

    def get(self, identity: str, checkpoint: Checkpoint) -> Backend:
        if (adapted := self._adapted.pop(identity, None)) is None:
            assert isinstance(checkpoint, ClipCheckpoint), "only families of CLIP encoders take LoRAs and a layer"
            self._trim(keep=0)  # so that two oversized ones are never in memory together
            adapted = adapt(self._base, checkpoint)
            self.nbytes += adapted.nbytes
        self._adapted[identity] = adapted
        self._trim(keep=1)
        return adapted.backend

    def _trim(self, keep: int) -> None:
        while self.nbytes > self._most_bytes and len(self._adapted) > keep:
            self.nbytes -= self._adapted.pop(next(iter(self._adapted))).nbytes
