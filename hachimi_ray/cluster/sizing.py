"""Finds a cluster's nodes, how many actors they can hold, and the resources that each actor should request."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hachimi_ray.checkpoint.checkpoint import ModelSize
from hachimi_ray.encoder.identity import EncoderSpec
from hachimi_ray.errors import InputError
from hachimi_ray.hardware.profile import WINDOW_ROWS, WINDOWS_PER_CPU_THREAD
from hachimi_ray.store.shard import SHARD_BYTES, window_bytes

# Ray's autoscaler retries for ever, and the job is not told why a node failed to start.
AUTOSCALER_LOG_HINT = (
    "If no node joins, the autoscaler's log says why (`ray monitor cluster.yaml`). On AWS, the quota "
    '"All G and VT Spot Instance Requests" is 0 in a new account.'
)

_SHARD_ROWS = 768 * WINDOW_ROWS  # which at SDXL's width is SHARD_BYTES
_GPU_BATCH = 96
_SHARD_SECONDS = 25  # an actor works on two shards at a time, so a crash loses under a minute of work
_FLOPS_PER_THREAD = 50e9  # of a CPU without bf16
_FLOPS_PER_GPU = 100e12  # of a consumer card
_RAY_SECONDS = 15  # to start Ray, its actors and a dataset, beyond loading the model
_LONG_SECONDS = 300  # Ray adds little to a longer job, and replaces an encoder that dies in it
_SPARE_CPUS = 4  # on each node, for the other stages of a pipeline


@dataclass(frozen=True)
class Nodes:
    """A number of nodes that have the same resources."""

    cpus: float
    gpus: float
    memory: float = math.inf
    count: float = 1


@dataclass(frozen=True)
class Pool:
    """The size limits of a pool of actors, and the resources of each actor."""

    minimum: int
    initial: int
    maximum: float  # infinite if more nodes may join
    cpus: int
    gpus: float
    memory: int = 0


def cluster_nodes() -> tuple[list[Nodes], list[Nodes] | None]:
    """The nodes that are alive now, and the result of `possible_nodes`."""
    import ray

    return [_nodes(node["Resources"], 1) for node in ray.nodes() if node["Alive"]], possible_nodes()


def possible_nodes() -> list[Nodes] | None:
    """The most nodes that the autoscaler may start: an empty list without one, and None if its limits can't be read.

    Ray has no API for this. `ray up` leaves its configuration on the head node, and both it and KubeRay
    put each node's type in the environment.
    """
    import yaml

    file = Path.home() / "ray_bootstrap_config.yaml"
    config = yaml.safe_load(file.read_text()) if file.is_file() else None
    if config and "available_node_types" in config:
        most = config.get("max_workers", math.inf)
        return [
            _nodes(
                kind.get("resources", {}), min(kind.get("max_workers", most), most) + (name == config["head_node_type"])
            )
            for name, kind in config["available_node_types"].items()
        ]
    return None if {"RAY_NODE_TYPE_NAME", "RAY_CLOUD_INSTANCE_ID"} & os.environ.keys() else []


def _nodes(resources: dict[str, Any], count: float) -> Nodes:
    return Nodes(resources.get("CPU", 0), resources.get("GPU", 0), resources.get("memory") or math.inf, count)


def size_pool(
    present: Sequence[Nodes],
    possible: Sequence[Nodes] | None,
    *,
    actors: tuple[int, int] | None = None,
    gpus_per_actor: float | None = None,
    cpus_per_actor: int | None = None,
    threads: int = 16,
    actor_bytes: int = 0,
    embedded: bool = False,
    noun: str = "actor",
    count_flag: str = "--actors",
) -> Pool:
    """One actor per GPU, or as many CPU actors, of up to `threads` threads each, as the cores and memory allow.

    `possible` is the result of `possible_nodes`. An `embedded` cluster never gains nodes. A request that can never
    be met raises an error, which uses `noun` and `count_flag` to name the flags of the calling command.
    """
    if embedded:
        possible = []
    elif possible is None:
        if gpus_per_actor is None and not any(nodes.gpus for nodes in present):
            raise InputError(
                "This cluster has no GPU now, and does not say whether it can add one. "
                f"Pass --gpus-per-{noun} 1 to wait for GPUs, or 0 to run on CPUs."
            )
        shapes = [nodes for nodes in present if nodes.cpus >= 1] or [Nodes(threads, 0)]
        possible = [Nodes(max(nodes.cpus, cpus_per_actor or 0), 1, nodes.memory, math.inf) for nodes in shapes]
    every = [nodes for nodes in (*present, *possible) if nodes.count]
    gpus = float(any(nodes.gpus for nodes in every)) if gpus_per_actor is None else gpus_per_actor
    minimum = actors[0] if actors else 1

    def room(group: Sequence[Nodes], fits: Callable[[Nodes], float]) -> float:
        return sum(fits(nodes) * nodes.count for nodes in group if fits(nodes))

    def ceiling(fits: Callable[[Nodes], float]) -> float:
        return max(room(present, fits), room(possible, fits))

    if gpus:
        cpus, memory = cpus_per_actor or 0, 0  # by default, GPU actors leave all cores for planning

        def fits(nodes: Nodes) -> float:
            return min(nodes.gpus * math.floor(1 / gpus + 1e-9), nodes.cpus // cpus if cpus else math.inf)
    else:
        cpus = cpus_per_actor or int(min([threads, *(nodes.cpus for nodes in every if nodes.cpus >= 1)]))
        while actors and cpus > (cpus_per_actor or 1) and ceiling(lambda nodes: nodes.cpus // cpus) < actors[1]:  # noqa: B023
            cpus -= 1
        # The estimate of an actor's memory limits the default size, but never an explicit request.
        memory = 0 if actors else int(min([actor_bytes, *(nodes.memory for nodes in every if nodes.cpus >= 1)]))

        def fits(nodes: Nodes) -> float:
            return math.floor(min(nodes.cpus / cpus, nodes.memory / memory if memory else math.inf))

    if (most := ceiling(fits)) < minimum:
        need = f"{gpus:g} GPU" if gpus else "a CPU core"
        fix = f"Lower {count_flag}" if most else f"Pass --gpus-per-{noun} 0 to run on CPUs" if gpus else "Add a node"
        if cpus_per_actor and (not gpus or any(nodes.gpus for nodes in every)):
            need = (f"{need} and " if gpus else "") + f"{cpus} CPU core{'s' * (cpus > 1)}"
            fix = f"Lower --cpus-per-{noun}" + (f" or {count_flag}" if most else "")
        raise InputError(
            f"This cluster can never hold {minimum} {noun}{'s' * (minimum > 1)} with {need} each: "
            f"it has room for {most:.0f}. {fix}, or use a larger cluster."
        )
    now = int(room(present, fits))
    maximum = actors[1] if actors else math.inf
    if embedded:
        maximum = min(maximum, now)
    return Pool(minimum, int(max(minimum, min(now, maximum))), maximum, cpus, gpus, memory)


def reserved_cpus(pool: Pool, present: Sequence[Nodes], possible: Sequence[Nodes] | None) -> int:
    """The CPUs that an actor should request from Ray if other stages of a pipeline must be able to run beside it.

    Actors that held every CPU would wait forever for their input. They therefore request a number that leaves some
    free however Ray packs them, as it may after losing a node, and on small nodes that number is 0. They still run
    `pool.cpus` threads, and the operating system shares the cores.
    """
    sizes = [nodes.cpus for nodes in (*present, *(possible or ())) if nodes.cpus >= 1]
    now, most = (sum(nodes.cpus * nodes.count for nodes in group if nodes.cpus) for group in (present, possible or ()))
    can_grow = possible is None or most >= max(now, pool.minimum * pool.cpus) + _SPARE_CPUS
    leaving_room = (cpus for cpus in range(pool.cpus, 0, -1) if all(size % cpus >= _SPARE_CPUS for size in sizes))
    return next(leaving_room, pool.cpus if can_grow else 0)  # an autoscaler adds nodes only for what is requested


def cpu_actor_bytes(size: ModelSize, method: str | None = None) -> int:
    """An actor's memory: the fp32 or quantized weights, and room for torch, a batch and the shards being written."""
    if method and size.token_bytes:
        return size.quantized_bytes(method) + (2 << 30)
    return 4 * size.parameters + (1 << 30)


class WindowCost(NamedTuple):
    rows: float
    flops: float
    bytes: float


def window_cost(spec: EncoderSpec, rows: float) -> WindowCost:
    """Of a window with this many rows, which only in a trimmed layout are fewer than all."""
    return WindowCost(rows, spec.size.window_flops * rows / spec.layout.rows, window_bytes(spec.layout, "fp16", rows))


def shard_windows(pool: Pool, cost: WindowCost, total: float, batch_size: int | None) -> int:
    """Windows per shard: whole batches, only seconds of work, and few enough to keep every actor busy to the end."""
    batch_rows = WINDOW_ROWS * (_GPU_BATCH if pool.gpus else WINDOWS_PER_CPU_THREAD * pool.cpus)
    batch = batch_size or max(1, int(batch_rows // cost.rows))
    most = min(_SHARD_ROWS / cost.rows, SHARD_BYTES / cost.bytes, total / (8 * pool.initial))
    if not pool.gpus:
        most = min(most, _SHARD_SECONDS * _actor_flops(pool) / cost.flops)
    return batch * max(1, int(most // batch))


def is_worth_starting(pool: Pool, flops: float) -> bool:
    """Whether Ray with this pool would give more than it costs, against one encoder that does all the work."""
    alone = flops / _actor_flops(pool)
    return alone > _LONG_SECONDS or alone - alone / pool.initial > _RAY_SECONDS


def _actor_flops(pool: Pool) -> float:
    return _FLOPS_PER_GPU if pool.gpus else pool.cpus * _FLOPS_PER_THREAD
