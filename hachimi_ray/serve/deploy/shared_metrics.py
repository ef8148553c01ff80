"""Shares metrics between replicas. A scrape reaches only one replica, and its reply must cover all of them."""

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
    """The actor that holds each replica's latest page of metrics."""

    def __init__(self) -> None:
        self._pages: dict[str, tuple[float, str]] = {}

    def put(self, replica: str, page: str) -> None:
        self._forget_expired()
        self._pages[replica] = time.monotonic(), page

    def get(self) -> dict[str, str]:
        self._forget_expired()
        return {replica: page for replica, (_, page) in self._pages.items()}

    def _forget_expired(self) -> None:
        oldest = time.monotonic() - _EXPIRY_SECONDS
        self._pages = {replica: entry for replica, entry in self._pages.items() if entry[0] > oldest}


def metrics_actor() -> DeploymentActorConfig:
    return DeploymentActorConfig(name=_ACTOR, actor_class=ray.remote(MetricsPages), actor_options=ON_HEAD_NODE)


def publish_forever(replica: str, page: Callable[[], str]) -> None:
    while True:
        try:
            ray.get(serve.get_deployment_actor(_ACTOR).put.remote(replica, page()), timeout=_TIMEOUT_SECONDS)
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
