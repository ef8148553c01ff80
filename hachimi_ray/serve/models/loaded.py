"""The models in a replica's memory: an LRU that is limited by its size in bytes.

Models load one at a time, in the order in which they were asked for, and room is made before each load. A model that
must give way first encodes the windows that it has accepted. Later windows wait for it to be loaded again, so neither
a popular model nor a rare one can keep the other out.
"""

import asyncio
import logging
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hachimi_ray.actor import EncoderActor
from hachimi_ray.encoder.identity import EncoderSpec
from hachimi_ray.encoder.sizing import batch_size_for, model_bytes
from hachimi_ray.hardware import HardwareProfile
from hachimi_ray.hardware.probe import available_cpus, available_memory, return_freed_memory
from hachimi_ray.serve.metrics import Metrics
from hachimi_ray.serve.models.catalog import Model, key_of
from hachimi_ray.serve.options import MIB, ServeOptions

logger = logging.getLogger(__name__)

# (spec, adaptation_bytes=...) -> the model, on this replica's share of the hardware
Load = Callable[..., EncoderActor]


@dataclass(eq=False)
class Stay:
    """One stay of a model in memory, from the first window that needs it until its eviction."""

    model: Model
    actor: EncoderActor | None = None  # None until it has loaded. Keep no other reference, or eviction frees nothing.
    reserved: int = 0  # bytes
    last_batch: float = 0.0
    windows: int = 0  # queued or running
    drained: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def size(self) -> int:
        return max(self.reserved, actor.nbytes if (actor := self.actor) else 0)

    def hold(self) -> None:
        self.windows += 1
        self.drained.clear()

    def release(self) -> None:
        self.windows -= 1
        if not self.windows:
            self.drained.set()


OnLoaded = Callable[[Stay, str | None], None]  # also takes the cause, if the model did not load


class LoadedModels:
    """For use from one event loop. The constructor loads `first`."""

    def __init__(self, first: Model, load: Load, options: ServeOptions, metrics: Metrics) -> None:
        self._load, self._options, self._metrics = load, options, metrics
        # By key, so that checkpoints with the same text encoders share one copy. Many fine-tunes leave them alone.
        self._accepting = {first.key: (stay := Stay(first))}
        self._worked: set[str] = set()  # the keys whose latest load succeeded
        self._in_memory = [stay]  # replaced and never changed, since the metrics' thread reads it
        self._one_at_a_time = asyncio.Lock()
        self._loads: set[asyncio.Task[None]] = set()
        self._batches: set[asyncio.Future[Any]] = set()
        self.is_paused = False  # while it is set, no batch may start
        free = available_memory()
        self._fill(stay)
        assert stay.actor is not None
        self.profile, self.device = stay.actor.profile, stay.actor.engine.device
        self.budget = _default_budget(self.profile, free) if options.models_mb is None else options.models_mb * MIB
        stay.reserved = self._bytes_for(first.spec)
        metrics.model_bytes.set_function(lambda: self.size)

    @property
    def size(self) -> int:
        return sum(stay.size for stay in self._in_memory)

    def actor(self, spec: EncoderSpec) -> EncoderActor | None:
        return stay.actor if (stay := self._accepting.get(key_of(spec))) else None

    def has_worked(self, model: Model) -> bool:
        return model.key in self._worked

    def batch_size(self, model: Model) -> int:
        if actor := self.actor(model.spec):
            return actor.engine.batch_size
        return batch_size_for(model.spec, self.profile, model_bytes(model.spec, self.profile))

    def expected_wait(self, model: Model) -> float:
        """How many seconds the loads that are already waiting will delay this model."""
        return 0.0 if self.actor(model.spec) else len(self._loads) * self._load_seconds

    def stay(self, model: Model, on_loaded: OnLoaded) -> Stay:
        """Where the model's next window goes. The caller must `hold` it before it yields to the event loop."""
        if model.key not in self._accepting:
            self._accepting[model.key] = stay = Stay(model)
            self._loads.add(task := asyncio.create_task(self._bring_in(stay, on_loaded)))
            task.add_done_callback(self._loads.discard)
        return self._accepting[model.key]

    def note_batch(self, running: asyncio.Future[Any]) -> None:
        self._batches.add(running)
        running.add_done_callback(self._batches.discard)

    async def _bring_in(self, stay: Stay, on_loaded: OnLoaded) -> None:
        async with self._one_at_a_time:
            if not stay.windows:  # its clients have left
                del self._accepting[stay.model.key]
                return
            stay.reserved = self._bytes_for(stay.model.spec)
            while self._in_memory and self.size + stay.size > self.budget:
                await self._evict(min(self._in_memory, key=lambda other: (other.windows > 0, other.last_batch)))
            self._in_memory = [*self._in_memory, stay]
            if self.device.type == "cuda":
                await self._pause()
            if failure := await asyncio.to_thread(self._try_to_fill, stay):
                stay.model.is_in_doubt = True
                self._worked.discard(stay.model.key)
                await self._remove(stay)
                del self._accepting[stay.model.key]
            self.is_paused = False
            on_loaded(stay, failure)

    async def _pause(self) -> None:
        """Loading captures CUDA graphs. torch reuses its streams, so a capture could record another model's batch."""
        # However many loads are waiting, the batches get half of the time.
        while self._batches and time.monotonic() < self._loaded_at + self._load_seconds:
            await asyncio.wait(self._batches)
        self.is_paused = True
        if self._batches:
            await asyncio.wait(self._batches)

    async def _evict(self, stay: Stay) -> None:
        del self._accepting[stay.model.key]
        if stay.windows:
            await stay.drained.wait()
        await self._remove(stay)

    async def _remove(self, stay: Stay) -> None:
        await asyncio.to_thread(_empty, stay)  # freeing gigabytes takes a while
        self._in_memory = [other for other in self._in_memory if other is not stay]

    def _try_to_fill(self, stay: Stay) -> str | None:
        """Only the text of a failure leaves this function, because its traceback holds the half-loaded model."""
        try:
            self._fill(stay)
        except Exception as error:
            logger.error("The model %s could not be loaded.\n%s", stay.model.name, traceback.format_exc())
            return str(error) or type(error).__name__
        return None

    def _fill(self, stay: Stay) -> None:
        started, spec = time.monotonic(), stay.model.spec
        actor = self._load(spec, adaptation_bytes=_lora_bytes(spec))
        stay.model.require_unchanged()
        # A model that is broken must fail here. Later, its failures would be taken for those of the device.
        actor.encode(actor.engine.windower.empty[None])
        return_freed_memory()
        self._loaded_at = stay.last_batch = time.monotonic()
        self._load_seconds, stay.actor = self._loaded_at - started, actor
        self._worked.add(stay.model.key)
        self._metrics.model_loads.labels(stay.model.name).inc()

    def _bytes_for(self, spec: EncoderSpec) -> int:
        return model_bytes(spec, self.profile) + (_lora_bytes(spec) if self._options.lora_dir else 0)


def _empty(stay: Stay) -> None:
    stay.actor = None
    return_freed_memory()


def _lora_bytes(spec: EncoderSpec) -> int:
    """The room for a model's recently used LoRAs: a quarter of its size in fp16."""
    return spec.size.parameters // 2


def _default_budget(profile: HardwareProfile, free_bytes: int) -> int:
    """Half of the replica's share of the memory, which leaves the rest for batches and the cache."""
    if profile.has_cuda and profile.vram_gb:
        return int(profile.vram_gb * 2**30) // 2
    return free_bytes * profile.cpu_logical // available_cpus() // 2
