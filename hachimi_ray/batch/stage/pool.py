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
from hachimi_ray.batch.stage.tracker import Ledger, Progress
from hachimi_ray.batch.stage.worker import Assignment, ShardWorker
from hachimi_ray.batch.steps.plan import Plan
from hachimi_ray.checkpoint.config import ROWS, TowerConfig
from hachimi_ray.cluster.nodes import GPU_QUOTA_HINT
from hachimi_ray.cluster.sizing import Pool, shard_windows
from hachimi_ray.cluster.tasks import outcomes, quiet_datasets, ray_errors
from hachimi_ray.encoder.spec import EncoderSpec
from hachimi_ray.location import Location

logger = logging.getLogger(__name__)

OnProgress = Callable[[int, int], None]  # windows done, and in all

_BLOCKS_AHEAD = 32


@dataclass(frozen=True)
class Work:
    root: Location
    spec: EncoderSpec
    towers: tuple[TowerConfig, ...]
    storage: str
    plan: Plan
    missing: np.ndarray  # windows by part
    on_progress: OnProgress
    first: bool  # whether the store has no version yet


def encode_on_ray(work: Work, session: Session, make_actor: Callable[..., EncoderActor] = EncoderActor) -> Progress:
    pool, total = session.pool(work.towers, work.spec.backend), int(work.missing.sum())
    import ray

    if not session.embedded:
        share = f"{pool.gpus:g} GPU" if pool.gpus else f"{pool.cpus} CPU core(s)"
        logger.info(f"Starting with {pool.initial} actor(s) of {share} each.")
    beside_driver = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    ledger = ray.remote(num_cpus=0, label_selector=beside_driver)(Ledger).remote()
    assignment = Assignment(work.spec, work.root, work.storage, pool, session.shared, session.environment, make_actor)
    watcher = _Watcher(ledger, pool, session.embedded, lambda done: work.on_progress(done, total))
    try:
        with quiet_datasets() as context, watcher.running():
            dataset = _pipeline(work, assignment, ledger, beside_driver, context)
            with contextlib.closing(outcomes(dataset)) as finished:
                for outcome in finished:
                    outcome.unwrap()
        with ray_errors():
            return watcher.look()
    finally:
        ray.kill(ledger)


def _pipeline(work: Work, assignment: Assignment, ledger: Any, beside_driver: dict[str, str], context: Any) -> Any:
    import ray.data

    pool, parts = assignment.pool, np.flatnonzero(work.missing).tolist()
    block = shard_windows(pool, work.towers, int(work.missing.sum()), work.spec.options.batch_size)
    blocks = max(pool.minimum, int(np.ceil(work.missing / block).sum()))
    # Just under a shard's keys and ids, so that Ray neither joins nor cuts the blocks that `_load` yields.
    context.target_max_block_size = int(0.9 * block * (16 + 4 * ROWS * len(work.towers)))
    # The driver collects a task's blocks ten times a second, and by default a task waits after two: 13 shards a second.
    context._max_num_blocks_in_streaming_gen_buffer = _BLOCKS_AHEAD
    context.max_consecutive_actor_init_deaths = 10  # a node may go while an actor starts on it
    context.autoscaling_config.actor_pool_max_upscaling_delta = 8
    actors = ray.data.ActorPoolStrategy(
        min_size=pool.minimum,
        initial_size=min(pool.initial, blocks),
        max_size=min(pool.maximum, blocks),
        max_concurrent_calls_per_actor=assignment.shards_under_way,
        enable_true_multi_threading=True,
    )
    return (
        ray.data.from_items(parts, override_num_blocks=len(parts))
        .map_batches(
            functools.partial(_load, work.plan, block, assignment.environment),
            batch_format="pyarrow",
            compute=ray.data.TaskPoolStrategy(size=math.ceil(min(pool.maximum, blocks, 64) / 8)),
            num_cpus=0,  # actors may hold every core
            label_selector=beside_driver,  # a lost worker then takes no planned work with it
        )
        .map_batches(
            ShardWorker,
            fn_constructor_args=(assignment, ledger),
            batch_size=block,
            batch_format="pyarrow",
            compute=actors,
            num_cpus=pool.cpus,
            num_gpus=pool.gpus,
            memory=pool.memory or None,
        )
    )


def _load(plan: Plan, block: int, environment: dict[str, str], batch: pa.Table) -> Iterator[pa.Table]:
    os.environ.update(environment)
    for number in batch["item"].to_pylist():
        yield from plan.work(number, block)


class _Watcher:
    """Passes on the actors' progress and notices, and says when the job has nowhere to run."""

    def __init__(self, ledger: Any, pool: Pool, embedded: bool, on_progress: Callable[[int], None]) -> None:
        self._ledger, self._pool, self._embedded, self._on_progress = ledger, pool, embedded, on_progress
        self._said: set[str] = set()
        self._waiting = False
        self._patience = time.monotonic() + 90  # an actor's process starts in seconds

    def look(self) -> Progress:
        import ray

        progress: Progress = ray.get(self._ledger.progress.remote())
        for message in progress.notices.keys() - self._said:
            logger.log(progress.notices[message], message)
            self._said.add(message)
        self._on_progress(progress.encoded)
        return progress

    def _look_for_nodes(self, begun: bool) -> None:
        import ray

        resource = "GPU" if self._pool.gpus else "CPU"
        waiting = not ray.cluster_resources().get(resource)
        if waiting and not self._waiting:
            hint = f" {GPU_QUOTA_HINT}" if self._pool.gpus else ""
            logger.info(f"Waiting for {resource}s: the cluster has none now. The job goes on when a node joins.{hint}")
        elif not waiting and not begun and time.monotonic() > self._patience:
            logger.info(f"Waiting for {resource}s: no actor has started yet. Other jobs may be holding them.")
            self._patience = math.inf
        self._waiting = waiting

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        import ray

        stop = threading.Event()

        def watch() -> None:
            with contextlib.suppress(ray.exceptions.RayError):  # the pipeline reports whatever broke
                while not stop.wait(1):
                    begun = self.look().begun
                    if not self._embedded:
                        self._look_for_nodes(begun)

        self._on_progress(0)
        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(5)
