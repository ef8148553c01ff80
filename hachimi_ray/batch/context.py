"""A run's use of Ray, which starts only when a step needs it."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from hachimi_ray.checkpoint.config import TowerConfig
from hachimi_ray.cluster.connect import connect, forwarded_environment, uses_existing_cluster
from hachimi_ray.cluster.ct2_gpus import would_idle_gpus
from hachimi_ray.cluster.nodes import cluster_nodes
from hachimi_ray.cluster.shared_paths import Needed, require_everywhere, require_here
from hachimi_ray.cluster.sizing import Pool, cpu_actor_bytes, size_pool
from hachimi_ray.cluster.tasks import Mapper, in_process, on_ray
from hachimi_ray.hardware.environment import overridden
from hachimi_ray.hardware.recommend import WORKER_RANGE, recommend_tokenize_workers
from hachimi_ray.options import RunOptions

logger = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")


class Session:
    def __init__(self, options: RunOptions, shared: Sequence[Needed], stack: contextlib.ExitStack) -> None:
        self.options = options
        self.embedded = not uses_existing_cluster(options.address)
        self.shared = list(shared)
        self._stack = stack
        self._started = False

    @property
    def environment(self) -> dict[str, str]:
        return forwarded_environment(cpu_only=self.options.gpus_per_actor == 0)

    def start(self) -> None:
        if not self._started:
            self._stack.enter_context(connect(self.options.address))
            self._started = True
            require_everywhere(self.shared, self.environment)

    def mapper(self, large: bool, reads: Sequence[Needed] = ()) -> Mapper:
        """Ray tasks for large steps. Small ones are done here in less time than Ray takes to start."""
        return functools.partial(self._map, [*self.shared, *reads]) if large else in_process

    def _map(self, needed: list[Needed], step: Callable[[T], R], items: Sequence[T]) -> list[R]:
        if len(items) < 2:
            return in_process(step, items)
        self.start()
        present, possible = cluster_nodes()
        if not any(nodes.cpus >= 1 for nodes in present):
            if not any(nodes.cpus >= 1 and nodes.count for nodes in possible or ()):
                return in_process(step, items)
            logger.info("Waiting for the cluster to add a node with CPUs.")
        workers = sum(
            overridden("HACHIMIMT_TOKENIZE_WORKERS", recommend_tokenize_workers(int(nodes.cpus)), *WORKER_RANGE)
            for nodes in present
        )
        checked = functools.partial(_checked, [] if self.embedded else needed, step)
        return on_ray(checked, items, workers=workers, environment=self.environment)

    def pool(self, towers: Sequence[TowerConfig], backend: str = "torch") -> Pool:
        self.start()
        pool = size_pool(
            *cluster_nodes(),
            actors=self.options.actor_range(),
            gpus_per_actor=self.options.gpus_per_actor,
            threads=overridden("HACHIMIMT_THREADS", WORKER_RANGE[1], *WORKER_RANGE),
            actor_bytes=cpu_actor_bytes(towers),
            closed=self.embedded,
        )
        if would_idle_gpus(backend, pool.gpus, self.environment):
            self.options = dataclasses.replace(self.options, gpus_per_actor=0)
            return self.pool(towers)
        return pool


def _checked(needed: list[Needed], step: Callable[[T], R], item: T) -> R:
    require_here(needed)
    return step(item)
