"""The code that Ray Data runs in each actor of the pool: an EncoderActor that reports to the batch tracker."""

import functools
import logging
import os
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from hachimi_ray.actor import EncoderActor
from hachimi_ray.batch.scratch import as_numpy
from hachimi_ray.batch.stage.tracker import ATTEMPTS
from hachimi_ray.cluster.encoder_setup import refuse_idle_gpu
from hachimi_ray.cluster.shared_paths import SharedPath, require_here
from hachimi_ray.cluster.sizing import Pool
from hachimi_ray.cluster.tasks import TaskResult
from hachimi_ray.encoder.spec import EncoderSpec
from hachimi_ray.errors import HachimiError
from hachimi_ray.families.family import Layout
from hachimi_ray.location import Location

# A Hopper GPU produces 1.6 GB/s of embeddings, and one S3 connection carries under 0.1 GB/s.
# pyarrow uploads one part per I/O thread.
_UPLOAD_THREADS = 64


@dataclass(frozen=True)
class Assignment:
    """The settings that every actor of a run receives."""

    spec: EncoderSpec
    root: Location
    storage: str
    pool: Pool
    shared: list[SharedPath]
    environment: dict[str, str]
    make_actor: Callable[..., EncoderActor]

    @property
    def concurrent_shards(self) -> int:
        """The shards in progress in one actor: one is being encoded while the others are hashed and written.

        A fast GPU encodes a shard in 0.16 s, which is less than the round trips that open and complete an upload.
        """
        if not self.pool.gpus:
            return 2
        return 4 if self.root.is_local else 8


def unpack(batch: pa.Table, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """Convert a batch of windows to keys [N, 16] and ids [N, encoders, length]."""
    return as_numpy(batch["key"]), as_numpy(batch["ids"], np.int32).reshape(len(batch), *layout.ids)


class _TrackerHandler(logging.Handler):
    def __init__(self, tracker: Any) -> None:
        super().__init__()
        self.tracker = tracker

    def emit(self, record: logging.LogRecord) -> None:
        self.tracker.notice.remote(record.levelno, record.getMessage())


class ShardWorker:
    def __init__(self, assignment: Assignment, tracker: Any) -> None:
        os.environ.update(assignment.environment)
        if assignment.pool.gpus and "ARROW_IO_THREADS" not in os.environ:
            pa.set_io_thread_count(_UPLOAD_THREADS)  # before connecting, since it also sizes S3's connection pool
        logger = logging.getLogger("hachimi_ray")
        logger.setLevel(logging.INFO)
        logger.addHandler(_TrackerHandler(tracker))
        self._assignment, self._tracker = assignment, tracker
        self._actor: EncoderActor | None = None
        self._loading = threading.Lock()

    def __call__(self, batch: pa.Table) -> pa.Table:
        try:
            self._write(*unpack(batch, self._assignment.spec.layout))
        except (HachimiError, OSError) as error:
            return TaskResult(error=error).pack()
        return TaskResult().pack()

    def _write(self, keys: np.ndarray, ids: np.ndarray) -> None:
        import ray

        job, tracker, name = self._assignment, self._tracker, keys[0].tobytes()
        verdict = ray.get(tracker.begin.remote(name, ray.get_runtime_context().get_node_id()))
        if verdict == "fatal":
            raise HachimiError(
                f"A batch of {len(keys)} windows killed its actor {ATTEMPTS} times, on nodes that are still alive. "
                "The usual cause is too little memory: lower --batch-size or --actors, and run again. "
                "Finished shards are kept."
            )
        if verdict == "go":
            # A GPU finishes a shard in seconds, and per-batch reports from a large pool would overload the tracker.
            on_batch = None if job.pool.gpus else functools.partial(tracker.advance.remote, name)
            size = self._loaded().write_shard(job.root, job.storage, keys, ids, on_batch)
            ray.get(tracker.finish.remote(name, len(keys), size))

    def _loaded(self) -> EncoderActor:
        """The first batch loads the encoder, so that the tracker also counts actors that die while loading."""
        job = self._assignment
        with self._loading:
            if self._actor is None:
                self._actor = load_actor(job.make_actor, job.spec, job.pool, job.shared)
                self._tracker.ready.remote(self._actor.hardware)
        return self._actor


def load_actor(
    make_actor: Callable[..., EncoderActor], spec: EncoderSpec, pool: Pool, shared: list[SharedPath]
) -> EncoderActor:
    """Load the encoder in one of the pool's Ray actors. An error names the node."""
    require_here(shared)
    refuse_idle_gpu(spec.backend, pool.gpus, "actor")
    try:
        return make_actor(spec, cpus=_cores(pool), gpu_share=pool.gpus)
    except HachimiError as error:
        raise type(error)(f"On the node {socket.gethostname()}: {error}") from None


def _cores(pool: Pool) -> int:
    """A GPU actor's share of its node's cores is its share of the node's GPUs."""
    import ray

    if not pool.gpus:
        return pool.cpus
    here = ray.get_runtime_context().get_node_id()
    resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
    return max(1, int(resources.get("CPU", 1) * pool.gpus / resources["GPU"]))
