"""The application's one actor on the head node, which outlives every replica.

The replicas share their metrics through it, because a scrape reaches only one of them. They also learn which default
model the latest of them started with: after the model's files were replaced, it could load only the new ones.
And it holds the hash of the API key of a later `serve run`.
"""

import logging
import threading
import time
from collections.abc import Callable

import ray
from cachetools import TTLCache
from ray import serve
from ray.serve.config import DeploymentActorConfig

from hachimi_ray.cluster.ray_private import HEAD_NODE_RESOURCE
from hachimi_ray.cluster.sizing import AUTOSCALER_LOG_HINT, Pool
from hachimi_ray.serve.deploy.api_key import LaterKey

logger = logging.getLogger(__name__)

_ACTOR = "head"
_PUBLISH_SECONDS = 2
_EXPIRY_SECONDS = 30  # a replica that has published nothing for this long is gone
_TIMEOUT_SECONDS = 10
_WATCH_SECONDS = 2
_REPEAT_SECONDS = 60
_UNPLACED = "to be scheduled"  # in Serve's status, once a replica has waited for 30 s
# While Serve replaces the actor, looking it up raises ValueError.
_UNAVAILABLE = (ray.exceptions.RayError, ValueError)


class Head:
    """With a `pool`, it says what replicas wait for. The builder can't: applications are built before any has cores."""

    def __init__(self, pool: Pool | None = None, key: LaterKey | None = None) -> None:
        self._pages: TTLCache[str, str] = TTLCache(float("inf"), _EXPIRY_SECONDS, time.monotonic)
        self._identity: str | None = None
        self._key = key
        if pool:
            context = serve.get_deployment_actor_context()
            self._application, self._deployment, self._quiet_until = context.app_name, context.deployment, 0.0
            self._watch(pool)  # if this actor replaces another, no replica may ask for the key before it is known
            threading.Thread(target=self._watch_forever, args=[pool], name="watch", daemon=True).start()

    def started_with(self, identity: str) -> None:
        self._identity = identity

    def put(self, replica: str, page: str) -> str | None:
        self._pages[replica] = page
        return self._identity

    def get(self) -> dict[str, str]:
        with self._pages.timer:  # so that no page expires half-way
            return dict(self._pages)

    def later_key(self) -> bytes | None:
        return self._key.digest if self._key else None

    def _watch_forever(self, pool: Pool) -> None:
        while True:
            time.sleep(_WATCH_SECONDS)
            self._watch(pool)

    def _watch(self, pool: Pool) -> None:
        try:
            status = serve.status().applications[self._application]
            if self._key:
                self._key.notice(status.last_deployed_time_s)
            if _UNPLACED in status.deployments[self._deployment].message and time.monotonic() > self._quiet_until:
                logger.warning(wait_explanation(self._application, pool, ray.available_resources()))
                self._quiet_until = time.monotonic() + _REPEAT_SECONDS
        except (KeyError, ray.exceptions.RayError):  # the application is being deleted, or Serve's controller restarted
            return


def head_actor(pool: Pool, embedded: bool) -> DeploymentActorConfig:
    return DeploymentActorConfig(
        name=_ACTOR,
        actor_class=ray.remote(Head),
        init_args=() if embedded else (pool, LaterKey.from_now()),
        # Elsewhere, it could keep an idle GPU node from being removed.
        actor_options={"num_cpus": 0, "resources": {HEAD_NODE_RESOURCE: 0.001}},
    )


def wait_explanation(application: str, pool: Pool, free: dict[str, float]) -> str:
    """`free` holds the cluster's unreserved resources, by Ray's names for them."""
    needs, fixes = [], []
    if pool.gpus:
        needs.append(f"{pool.gpus:g} GPU ({free.get('GPU', 0):g} free in the cluster)")
        fixes.append(f"To share a GPU, lower gpus_per_replica in every application. {AUTOSCALER_LOG_HINT}")
    if pool.cpus:
        needs.append(f"{pool.cpus} CPU core{'s' * (pool.cpus > 1)} ({free.get('CPU', 0):g} free in the cluster)")
        fixes.append("To share a node, set cpus_per_replica in every application so that all their replicas fit.")
    waiting = f"A replica of the application {application!r} is waiting for a node with {' and '.join(needs)}."
    return " ".join([waiting, *fixes])


def publish_forever(
    replica: str,
    page: Callable[[], str],
    identity: str,
    agree_with: Callable[[str], None],
    take_key: Callable[[], None],
) -> None:
    """`agree_with` is called whenever a later replica has started with another identity, and `take_key` each time."""
    is_announced = False
    while True:
        try:
            take_key()
            actor = serve.get_deployment_actor(_ACTOR)
            if not is_announced:
                ray.get(actor.started_with.remote(identity), timeout=_TIMEOUT_SECONDS)
                is_announced = True
            latest = ray.get(actor.put.remote(replica, page()), timeout=_TIMEOUT_SECONDS)
            if latest not in (None, identity):
                agree_with(identity := latest)
        except _UNAVAILABLE as error:
            logger.warning("Could not share this replica's metrics: %s", error)
        time.sleep(_PUBLISH_SECONDS)


def later_key() -> bytes | None:
    digest: bytes | None = ray.get(serve.get_deployment_actor(_ACTOR).later_key.remote(), timeout=_TIMEOUT_SECONDS)
    return digest


def published_pages() -> dict[str, str]:
    """Each replica's latest page, by replica name. Empty while the actor is unavailable."""
    try:
        return ray.get(serve.get_deployment_actor(_ACTOR).get.remote(), timeout=_TIMEOUT_SECONDS)
    except _UNAVAILABLE as error:
        logger.warning("Could not read the other replicas' metrics: %s", error)
        return {}
