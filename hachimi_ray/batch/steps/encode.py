"""The encode step: write the missing windows to shards, on Ray actors or in this process."""

import collections
import contextlib
import functools
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from hachimi_ray.actor import EncoderActor
from hachimi_ray.batch.context import Run, Session
from hachimi_ray.batch.read_ahead import reading_ahead
from hachimi_ray.batch.scratch import as_numpy
from hachimi_ray.batch.steps.plan import RunPlan
from hachimi_ray.batch.tracker import ATTEMPTS, BatchTracker, EncodeStats, alive_nodes
from hachimi_ray.checkpoint.checkpoint import Checkpoint
from hachimi_ray.cluster import ray_private
from hachimi_ray.cluster.connect import adopt_environment, report_unchosen_gpus
from hachimi_ray.cluster.encoder_setup import refuse_idle_gpu
from hachimi_ray.cluster.shared_paths import SharedPath, require_here
from hachimi_ray.cluster.sizing import Pool, is_worth_starting, shard_windows, window_cost
from hachimi_ray.cluster.tasks import TaskResult, quiet_datasets, ray_errors, task_results
from hachimi_ray.cluster.waiting import Need, polling, waits_reported
from hachimi_ray.encoder.identity import EncoderSpec
from hachimi_ray.errors import HachimiError
from hachimi_ray.families.family import Layout
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import EncoderRecord
from hachimi_ray.store.unfinished import begin_run
from hachimi_ray.store.write.encoder_record import record_encoder

logger = logging.getLogger(__name__)

OnProgress = Callable[[int, int], None]  # called with the windows done and their total
Batches = Callable[[int, int], Iterator[pa.Table]]  # given a part's number and a batch size, yields its missing windows

_BLOCKS_AHEAD = 32
_STALL_SECONDS = 90  # an actor's process starts in far less
# A Hopper GPU produces 1.6 GB/s of embeddings, and one S3 connection carries under 0.1 GB/s.
# pyarrow uploads one part per I/O thread.
_UPLOAD_THREADS = 64
_SMALL_UPLOAD_BYTES = 10 << 30


@dataclass(frozen=True)
class Work:
    root: Location
    checkpoint: Checkpoint
    spec: EncoderSpec
    storage: str
    missing: np.ndarray  # the number of windows to encode in each part
    batches: Batches
    on_progress: OnProgress
    mean_rows: float  # of the missing windows


@dataclass(frozen=True)
class EncodeResult:
    encoder: EncoderRecord
    stats: EncodeStats
    rate: float | None  # windows per second, from the first encoder being ready to the last shard


def encode_missing(run: Run, plan: RunPlan, command: list[str] | None, on_progress: OnProgress) -> EncodeResult:
    """`command` is saved in the store first, so that `hachimi inspect` can show how to resume an interrupted run."""
    encoder, total = record_encoder(run.root, plan.spec), int(plan.missing.sum())
    if not total:
        return EncodeResult(encoder, EncodeStats(), None)
    size = None if plan.spec.layout.trimmed else int(plan.window_bytes)
    begin_run(run.root, run.base.version, plan.spec.identity, total, size, command)
    work = Work(
        run.root,
        run.checkpoint,
        plan.spec,
        plan.storage,
        plan.missing,
        plan.missing_windows,
        on_progress,
        plan.mean_rows,
    )
    stats = encode_anywhere(work, run.session)
    return EncodeResult(encoder, stats, total / (stats.ended - stats.started) if stats.ended > stats.started else None)


def encode_anywhere(work: Work, session: Session) -> EncodeStats:
    """Encode in this process if the session allows it and Ray would cost more than it gives."""
    if not session.may_encode_here:
        return encode_on_ray(work, session)
    spec, total = work.spec, int(work.missing.sum())
    pool, cost = session.pool_here(spec.size, spec.backend, spec.method), window_cost(spec, work.mean_rows)
    # This process has connected to the store with too few threads to upload as fast as a GPU encodes.
    is_large_upload = pool.gpus and not work.root.is_local and total * cost.bytes > _SMALL_UPLOAD_BYTES
    if is_large_upload or is_worth_starting(pool, total * cost.flops):
        return encode_on_ray(work, session)
    if pool.initial == 1:
        report_unchosen_gpus()
    work.on_progress(0, total)
    # With no other encoder to share the work with, its total does not limit a shard.
    block = shard_windows(pool, cost, math.inf, spec.options.batch_size)
    return encode_in_process(work, EncoderActor(spec, shared=False), block)


def unpack(batch: pa.Table, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """Convert a batch of windows to keys [N, 16] and ids [N, encoders, length]."""
    return as_numpy(batch["key"]), as_numpy(batch["ids"], np.int32).reshape(len(batch), *layout.ids)


def encode_in_process(work: Work, actor: EncoderActor, shard_windows: int) -> EncodeStats:
    stats, total = EncodeStats(started=time.monotonic(), hardware={actor.hardware}), int(work.missing.sum())

    def advance(windows: int) -> None:
        stats.windows += windows
        work.on_progress(stats.windows, total)

    # This thread encodes, since Ctrl-C reaches no other. Shards that are already encoded are then still written.
    most, writes = _concurrent_shards(work.root, actor.profile.has_cuda) - 1, collections.deque[Future[int]]()
    with ThreadPoolExecutor(most, thread_name_prefix="writer") as writers:
        for part in np.flatnonzero(work.missing).tolist():
            for batch in work.batches(part, shard_windows):
                for write in actor.encode_shards(work.root, work.storage, *unpack(batch, work.spec.layout), advance):
                    if len(writes) == most:
                        stats.bytes += writes.popleft().result()
                    writes.append(writers.submit(write))
        stats.bytes += sum(each.result() for each in writes)
    stats.ended = time.monotonic()
    return stats


def _concurrent_shards(root: Location, on_gpu: bool) -> int:
    """The shards in progress for one encoder: one is being encoded while the others are hashed and written.

    A fast GPU encodes a shard in 0.16 s, which is less than the round trips that open and complete an upload.
    """
    if not on_gpu:
        return 2
    return 4 if root.is_local else 8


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


def encode_on_ray(work: Work, session: Session, make_actor: Callable[..., EncoderActor] = EncoderActor) -> EncodeStats:
    with reading_ahead(work.checkpoint) if session.embedded else contextlib.nullcontext():
        return _run_actors(work, session, make_actor)


def _run_actors(work: Work, session: Session, make_actor: Callable[..., EncoderActor]) -> EncodeStats:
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
        work.on_progress(0, total)
        with (
            quiet_datasets() as context,
            polling(watcher.poll),
            contextlib.nullcontext() if session.embedded else waits,
        ):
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
        max_concurrent_calls_per_actor=_concurrent_shards(work.root, bool(pool.gpus)),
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
    adopt_environment(environment)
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


class _TrackerHandler(logging.Handler):
    def __init__(self, tracker: Any) -> None:
        super().__init__()
        self.tracker = tracker

    def emit(self, record: logging.LogRecord) -> None:
        self.tracker.notice.remote(record.levelno, record.getMessage())


class ShardWorker:
    """What Ray Data runs in each actor of the pool: an EncoderActor that reports to the tracker."""

    def __init__(self, assignment: Assignment, tracker: Any) -> None:
        adopt_environment(assignment.environment)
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
