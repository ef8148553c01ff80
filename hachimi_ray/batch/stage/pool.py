"""The Ray Data pipeline that encodes a plan's missing windows on a pool of actors."""

import contextlib
import functools
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from hachimi_ray.actor import EncoderActor
from hachimi_ray.batch.context import Session
from hachimi_ray.batch.stage.tracker import BatchTracker, EncodeStats, alive_nodes
from hachimi_ray.batch.stage.worker import Assignment, ShardWorker
from hachimi_ray.cluster import ray_private
from hachimi_ray.cluster.sizing import shard_windows, window_cost
from hachimi_ray.cluster.tasks import quiet_datasets, ray_errors, task_results
from hachimi_ray.cluster.waiting import Need, waits_reported
from hachimi_ray.encoder.spec import EncoderSpec
from hachimi_ray.location import Location

logger = logging.getLogger(__name__)

OnProgress = Callable[[int, int], None]  # called with the windows done and their total
Batches = Callable[[int, int], Iterator[pa.Table]]  # given a part's number and a batch size, yields its missing windows

_BLOCKS_AHEAD = 32
_STALL_SECONDS = 90  # an actor's process starts in far less


@dataclass(frozen=True)
class Work:
    root: Location
    spec: EncoderSpec
    storage: str
    missing: np.ndarray  # the number of windows to encode in each part
    batches: Batches
    on_progress: OnProgress
    mean_rows: float  # of the missing windows


def encode_on_ray(work: Work, session: Session, make_actor: Callable[..., EncoderActor] = EncoderActor) -> EncodeStats:
    pool, total = session.pool(work.spec.size, work.spec.backend, work.spec.method), int(work.missing.sum())
    import ray

    if not session.embedded:
        share = f"{pool.gpus:g} GPU" if pool.gpus else f"{pool.cpus} CPU core(s)"
        logger.info(f"Starting with {pool.initial} actor(s) of {share} each.")
    driver_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    tracker = ray.remote(num_cpus=0, label_selector=driver_node)(BatchTracker).remote()
    assignment = Assignment(work.spec, work.root, work.storage, pool, session.shared, session.environment, make_actor)
    watcher = _Watcher(tracker, lambda done: work.on_progress(done, total))
    waits = waits_reported("to encode on", Need(pool.cpus, pool.gpus, pool.memory), watcher.is_stalled)
    try:
        with quiet_datasets() as context, watcher.running(), contextlib.nullcontext() if session.embedded else waits:
            dataset = _pipeline(work, assignment, tracker, driver_node, context)
            with contextlib.closing(task_results(dataset)) as results:
                for result in results:
                    result.unwrap()
        with ray_errors():
            return watcher.poll()
    finally:
        ray.kill(tracker)


def _pipeline(work: Work, assignment: Assignment, tracker: Any, driver_node: dict[str, str], context: Any) -> Any:
    import ray.data

    pool, parts = assignment.pool, np.flatnonzero(work.missing).tolist()
    block = shard_windows(
        pool, window_cost(work.spec, work.mean_rows), int(work.missing.sum()), work.spec.options.batch_size
    )
    blocks = max(pool.minimum, int(np.ceil(work.missing / block).sum()))
    # Slightly less than one shard's keys and ids, so that Ray neither merges nor splits the blocks that `_load` yields.
    context.target_max_block_size = int(0.9 * block * (16 + 4 * math.prod(work.spec.layout.ids)))
    # The driver collects a task's blocks ten times per second, and by default a task waits after two blocks.
    # That would limit the job to 13 shards per second.
    ray_private.set_blocks_ahead(context, _BLOCKS_AHEAD)
    context.max_consecutive_actor_init_deaths = 10  # a node may be lost while an actor starts on it
    context.autoscaling_config.actor_pool_max_upscaling_delta = 8
    actors = ray.data.ActorPoolStrategy(
        min_size=pool.minimum,
        initial_size=min(pool.initial, blocks),
        max_size=min(pool.maximum, blocks),
        max_concurrent_calls_per_actor=assignment.concurrent_shards,
        enable_true_multi_threading=True,
    )
    return (
        ray.data.from_items(parts, override_num_blocks=len(parts))
        .map_batches(
            functools.partial(_load, work.batches, block, assignment.environment),
            batch_format="pyarrow",
            compute=ray.data.TaskPoolStrategy(size=math.ceil(min(pool.maximum, blocks, 64) / 8)),
            num_cpus=0,  # actors may hold every core
            label_selector=driver_node,  # so that losing a worker node loses no queued batches
        )
        .map_batches(
            ShardWorker,
            fn_constructor_args=(assignment, tracker),
            batch_size=block,
            batch_format="pyarrow",
            compute=actors,
            num_cpus=pool.cpus,
            num_gpus=pool.gpus,
            memory=pool.memory or None,
        )
    )


def _load(batches: Batches, block: int, environment: dict[str, str], batch: pa.Table) -> Iterator[pa.Table]:
    os.environ.update(environment)
    for number in batch["item"].to_pylist():
        yield from batches(number, block)


class _Watcher:
    """Reports the actors' progress and log messages."""

    def __init__(self, tracker: Any, on_progress: Callable[[int], None]) -> None:
        self._tracker, self._on_progress = tracker, on_progress
        self._logged: set[str] = set()
        self._nodes: set[str] = set()
        self._last_at_work = time.monotonic()

    def poll(self) -> EncodeStats:
        import ray

        stats: EncodeStats = ray.get(self._tracker.stats.remote())
        for message in stats.notices.keys() - self._logged:
            logger.log(stats.notices[message], message)
            self._logged.add(message)
        self._nodes = stats.nodes
        self._on_progress(stats.windows)
        return stats

    def is_stalled(self) -> bool:
        """Whether the pool has long had no actor, as when its nodes were lost and other jobs hold the rest."""
        if self._nodes & alive_nodes():
            self._last_at_work = time.monotonic()
        return time.monotonic() > self._last_at_work + _STALL_SECONDS

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        import ray

        stop = threading.Event()

        def watch() -> None:
            with contextlib.suppress(ray.exceptions.RayError):  # the pipeline reports whatever broke
                while not stop.wait(1):
                    self.poll()

        self._on_progress(0)
        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(5)
