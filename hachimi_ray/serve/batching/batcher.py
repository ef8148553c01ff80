"""Dynamic batching by windows, behind a cache and a bounded queue.

There is no timer: whenever the encoder is free, it takes the waiting windows, up to a full batch.
A single request therefore starts immediately, and batches grow under load.
"""

import asyncio
import logging
import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from cachetools import LRUCache

from hachimi_ray.errors import InputError
from hachimi_ray.families.family import POOLED
from hachimi_ray.serve.batching.queue import Encoded, Job, Pace, WindowQueue
from hachimi_ray.serve.metrics import Metrics
from hachimi_ray.serve.models.catalog import Model, Variant, unavailable
from hachimi_ray.serve.models.loaded import LoadedModels, Stay
from hachimi_ray.serve.options import MIB, ServeOptions
from hachimi_ray.serve.refusal import Refusal
from hachimi_ray.text.windows import ABSENT, window_keys

logger = logging.getLogger(__name__)

# A hung device raises no error, so a batch that runs this long counts as a failure.
STALL_SECONDS = 600
_POOLED_ONLY = b"pooled "  # starts the key of a window of which only the pooled vector is computed


@dataclass
class Answer:
    """A request's windows, in the order requested, and the time that they took."""

    windows: list[Encoded]
    cached: int
    queue_seconds: float = 0.0
    compute_seconds: float = 0.0


class Batcher:
    """For use from one event loop."""

    def __init__(self, models: LoadedModels, options: ServeOptions, metrics: Metrics) -> None:
        self._models = models
        self._lanes = 2 if models.device.type == "cuda" else 1  # one batch is copied out while the next computes
        self._options, self._metrics = options, metrics
        self._cache: LRUCache[bytes, Encoded] = LRUCache(options.cache_mb * MIB, _size)
        self._threads = ThreadPoolExecutor(self._lanes, thread_name_prefix="encoder")
        self._jobs: dict[bytes, Job] = {}  # queued or running
        self._queue = WindowQueue()
        self._running: dict[asyncio.Future[list[Encoded | Refusal]], list[Job]] = {}
        self._requests = 0
        self._pace = Pace(models.batch_size)
        self._failure: str | None = None
        metrics.cache_bytes.set_function(lambda: self._cache.currsize)
        metrics.queued_requests.set_function(lambda: self._requests)

    @property
    def failure(self) -> str | None:
        """The reason why this replica must be replaced, or None if it is healthy."""
        if any(time.monotonic() - batch[0].started > STALL_SECONDS for batch in self._running.values()):
            return f"a batch has been running for over {STALL_SECONDS} s"
        return self._failure

    def warm_up(self, model: Model) -> None:
        """Measure a loaded model's speed for the first time, which `--max-wait` needs."""
        actor, ids = self._models.actor(model.spec), np.stack([model.windower.empty] * 2)
        assert actor is not None
        self._threads.submit(actor.encode, ids).result()
        started = time.monotonic()
        self._threads.submit(actor.encode, ids).result()
        self._pace.note_batch(model, time.monotonic() - started, sum(map(model.work, ids)))

    async def try_out(self, model: Model) -> None:
        """Encode one window, whatever the cache holds. The model is loaded if it has to be."""
        variant = Variant(model, model.windower, None, model.spec.identity)
        await self._compute(variant, {model.key.encode(): model.windower.empty}, Answer([], 0))

    async def encode(self, variant: Variant, ids: np.ndarray, *, pooled_only: bool = False) -> Answer:
        """ids is [N, encoders, length]. With `pooled_only`, the windows of the answer may lack their other outputs."""
        keys = _keys(variant, ids)
        if clip_only := pooled_only and variant.model.spec.layout.max_length:
            # The pooled vector is CLIP's, so the language model is left out, unless the whole window is cached.
            ids, partial = ids.copy(), [row for row, key in enumerate(keys) if key not in self._cache]
            ids[partial, -1] = ABSENT
            for row, key in zip(partial, _keys(variant, ids[partial]), strict=True):
                keys[row] = _POOLED_ONLY + key
        found: dict[bytes, Encoded] = {}
        missing: dict[bytes, np.ndarray] = {}
        for key, window in zip(keys, ids, strict=True):
            if (hit := self._cache.get(key)) is None:
                missing[key] = window
            else:
                found[key] = {POOLED: hit[POOLED]} if clip_only else hit
        if missing:
            self._admit(variant.model, [window for key, window in missing.items() if key not in self._jobs])
        self._metrics.cache_hits.inc(len(found))
        answer = Answer([], cached=len(found))
        if missing:
            found |= await self._compute(variant, missing, answer)
        answer.windows = [found[key] for key in keys]
        return answer

    def _admit(self, model: Model, new: list[np.ndarray]) -> None:
        if self._failure:
            raise self._device_failed()
        limits, windows = self._options, self._queue.windows
        encoding = self._pace.wait(model, sum(map(model.work, new)), self._queue.work())
        if (
            self._requests >= limits.max_queue
            or windows >= limits.max_queued_windows
            # On a CPU, clients would time out long before a full queue drained.
            or encoding + self._models.expected_wait(model) > limits.max_wait
        ):
            wait = str(min(60, max(1, math.ceil(self._pace.batch_seconds(model)))))  # a batch's end makes room
            message = (
                f"The queue is full ({self._requests} requests, {windows} windows, a wait of {encoding:.0f} s). "
                f"Retry in {wait} s, or send fewer prompts at once."
            )
            raise Refusal(503, "overloaded", message, headers={"Retry-After": wait})

    async def _compute(
        self, variant: Variant, missing: dict[bytes, np.ndarray], answer: Answer
    ) -> dict[bytes, Encoded]:
        arrived = time.monotonic()
        jobs = [self._join(variant, key, window) for key, window in missing.items()]
        self._requests += 1
        computed = {}
        try:
            self._dispatch()
            for job in jobs:
                # Others may wait for the same window, so it must not be cancelled if this client leaves.
                result = await asyncio.shield(job.done)
                if isinstance(result, Refusal):
                    raise Refusal(result.status, result.code, str(result), param=result.param, headers=result.headers)
                computed[job.key] = result
        finally:
            self._requests -= 1
            for job in jobs:
                job.waiters -= 1
                if not job.waiters and self._queue.remove(job):
                    self._forget(job)
        started = max(arrived, min(job.started for job in jobs))
        answer.queue_seconds, answer.compute_seconds = started - arrived, time.monotonic() - started
        return computed

    def _join(self, variant: Variant, key: bytes, window: np.ndarray) -> Job:
        if job := self._jobs.get(key):
            self._metrics.cache_shared.inc()
        else:
            self._metrics.cache_misses.inc()
            stay = self._models.stay(variant.model, self._on_loaded)
            done, share = asyncio.get_running_loop().create_future(), variant.model.spec.layout.batch_share(window)
            job = self._jobs[key] = Job(key, window, variant, stay, done, share, variant.model.work(window))
            stay.hold()
            self._queue.add(job)
        job.waiters += 1
        return job

    def _forget(self, job: Job) -> None:
        del self._jobs[job.key]
        job.stay.release()

    def _on_loaded(self, stay: Stay, failure: str | None) -> None:
        if failure:
            if "CUDA error" in failure:  # no other model may be left in memory to show that the device is lost
                self._failure = failure
            for job in self._queue.waiting_for(stay):
                self._queue.remove(job)
                self._forget(job)
                job.done.set_result(unavailable(stay.model.name, failure))
        self._dispatch()

    def _dispatch(self) -> None:
        while len(self._running) < self._lanes and not self._models.is_paused and (batch := self._queue.next_batch()):
            for job in batch:
                job.started = time.monotonic()
                self._metrics.queue_seconds.observe(job.started - job.queued)
            ids = np.stack([job.ids for job in batch])
            running = asyncio.get_running_loop().run_in_executor(self._threads, self._run, batch[0], ids)
            self._running[running] = batch
            running.add_done_callback(self._finish)
            self._models.note_batch(running)

    def _finish(self, running: asyncio.Future[list[Encoded | Refusal]]) -> None:
        batch = self._running.pop(running)
        seconds = time.monotonic() - batch[0].started
        self._dispatch()
        if (work := sum(job.work for job in batch)) >= 1:  # a few windows of CLIP alone take mostly overhead
            self._pace.note_batch(batch[0].stay.model, seconds, work)
        self._metrics.batch_windows.observe(len(batch))
        self._metrics.compute_seconds.observe(seconds)
        for job, result in zip(batch, running.result(), strict=True):
            self._forget(job)
            if not isinstance(result, Refusal):
                result = {POOLED: result[POOLED]} if job.key.startswith(_POOLED_ONLY) else result
                if _size(result) <= self._cache.maxsize:
                    self._cache[job.key] = result
            job.done.set_result(result)

    def _run(self, first: Job, ids: np.ndarray) -> list[Encoded | Refusal]:
        """Runs in an encoder thread. After a failure it tests the device, then bisects to find the bad windows."""
        if self._failure:
            return [self._device_failed()] * len(ids)
        actor = first.stay.actor
        assert actor is not None, "a model stays loaded until its windows are encoded"
        try:
            outputs = actor.encode(ids, adaptation=first.variant.adaptation)
            return [{name: output[row].copy() for name, output in outputs.items()} for row in range(len(ids))]
        except InputError as error:  # an adaptation's tensors are read when it is first used
            return [first.variant.explain(error)] * len(ids)
        except Exception as error:
            cause = str(error)
        try:
            actor.encode(actor.engine.windower.empty[None])
        except Exception as error:
            logger.exception("The encoder's device has failed.")
            self._failure = str(error) or type(error).__name__
            return [self._device_failed()] * len(ids)
        if len(ids) > 1:
            return self._run(first, ids[: len(ids) // 2]) + self._run(first, ids[len(ids) // 2 :])
        return [Refusal(500, "encoding_failed", f"A prompt of this request could not be encoded: {cause}")]

    def _device_failed(self) -> Refusal:
        message = "This replica's device has failed and the replica is being replaced. Retry."
        return Refusal(503, "device_failed", message, headers={"Retry-After": "1"})


def _keys(variant: Variant, ids: np.ndarray) -> list[bytes]:
    prefix = f"{variant.identity} {variant.model.key}".encode()
    return [prefix + key.tobytes() for key in window_keys(ids)]


def _size(window: Encoded) -> int:
    return sum(output.nbytes for output in window.values())
