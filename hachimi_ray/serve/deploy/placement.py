"""Decides how many replicas a cluster can hold, and the resources that each requests."""

import dataclasses
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from hachimi_ray.cluster.ray_private import HEAD_NODE_RESOURCE
from hachimi_ray.cluster.sizing import Nodes, Pool, size_pool
from hachimi_ray.errors import InputError
from hachimi_ray.serve.http.gate import is_loopback
from hachimi_ray.serve.options import ServeOptions

logger = logging.getLogger(__name__)


def size_replicas(
    present: Sequence[Nodes], possible: Sequence[Nodes] | None, options: ServeOptions, embedded: bool
) -> Pool:
    """Refuses a request that can never be met, since Serve would wait forever. An `embedded` Ray gains no nodes."""
    least = max(1, options.min_replicas)
    share = options.gpus_per_replica
    expected = [] if embedded else possible or []
    on_gpus = any(nodes.gpus and nodes.count for nodes in (*present, *expected)) if share is None else share > 0
    # CPU replicas divide the cores, which slows a lone request, so there is only one unless the user asks for more.
    most = options.max_replicas or (2**31 if on_gpus else least)
    pool = size_pool(
        present,
        possible,
        actors=(least, most),
        gpus_per_actor=share,
        cpus_per_actor=options.cpus_per_replica,
        embedded=embedded,
        noun="replica",
        count_flag="--min-replicas",
    )
    if options.max_replicas is None:
        pool = dataclasses.replace(pool, maximum=pool.initial)
    elif pool.maximum < options.max_replicas:
        logger.info("This machine has room for %d of the %d replicas asked for.", pool.maximum, options.max_replicas)
    # Even a server that may scale to zero starts one replica, to check that the model loads.
    return dataclasses.replace(pool, minimum=options.min_replicas, initial=least)


def require_reachable(host: str | None, runs_on: Callable[[dict[str, Any]], bool]) -> None:
    """In HAProxy mode a replica listens on Serve's `host`. `runs_on` says whether it is on the head node."""
    import ray

    if os.environ.get("RAY_SERVE_ENABLE_HA_PROXY") != "1" or host is None or not is_loopback(host):
        return
    head = next(node for node in ray.nodes() if node["Alive"] and HEAD_NODE_RESOURCE in node["Resources"])
    if not is_loopback(head["NodeManagerAddress"]) and not runs_on(head):
        raise InputError(
            f"A replica on another node than the head would listen on {host}, where the head's proxy can't reach it. "
            "Set http_options.host to 0.0.0.0, run `serve shutdown`, and deploy again."
        )
