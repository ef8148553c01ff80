"""What the replicas tell each other: their metrics, and which default model the latest of them started with.

A scrape reaches only one replica, and its reply must cover all of them. And a replica that starts after the model's
files were replaced can only load the new ones, which the others must then serve too.
"""

import logging
import time
from collections.abc import Callable

import ray
from ray import serve
from ray.serve.config import DeploymentActorConfig

from hachimi_ray.cluster.ray_private import HEAD_NODE_RESOURCE

logger = logging.getLogger(__name__)

# A helper actor runs on the head node, so that it never keeps an idle GPU node from being removed.
ON_HEAD_NODE = {"num_cpus": 0, "resources": {HEAD_NODE_RESOURCE: 0.001}}

_ACTOR = "metrics"
_PUBLISH_SECONDS = 2
_EXPIRY_SECONDS = 30  # a replica that has published nothing for this long is gone
_TIMEOUT_SECONDS = 10
# While Serve replaces the actor, looking it up raises ValueError.
_UNAVAILABLE = (ray.exceptions.RayError, ValueError)


class MetricsPages:
    """The actor that holds each replica's latest page of metrics, and the identity that the latest started with."""

    def __init__(self) -> None:
        self._pages: dict[str, tuple[float, str]] = {}
        self._identity: str | None = None

    def started_with(self, identity: str) -> None:
        self._identity = identity

    def put(self, replica: str, page: str) -> str | None:
        self._forget_expired()
        self._pages[replica] = time.monotonic(), page
        return self._identity

    def get(self) -> dict[str, str]:
        self._forget_expired()
        return {replica: page for replica, (_, page) in self._pages.items()}

    def _forget_expired(self) -> None:
        oldest = time.monotonic() - _EXPIRY_SECONDS
        self._pages = {replica: entry for replica, entry in self._pages.items() if entry[0] > oldest}


def metrics_actor() -> DeploymentActorConfig:
    return DeploymentActorConfig(name=_ACTOR, actor_class=ray.remote(MetricsPages), actor_options=ON_HEAD_NODE)


def publish_forever(replica: str, page: Callable[[], str], identity: str, agree_with: Callable[[str], None]) -> None:
    """`agree_with` is called whenever a later replica has started with another identity."""
    is_announced = False
    while True:
        try:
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


def published_pages() -> dict[str, str]:
    """Each replica's latest page, by replica name. Empty while the actor is unavailable."""
    try:
        return ray.get(serve.get_deployment_actor(_ACTOR).get.remote(), timeout=_TIMEOUT_SECONDS)
    except _UNAVAILABLE as error:
        logger.warning("Could not read the other replicas' metrics: %s", error)
        return {}
