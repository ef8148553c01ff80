"""Says what a replica is waiting for when the cluster has no room for it, and how to make room."""

import logging
import threading
import time

import ray
from ray import serve
from ray.serve.config import DeploymentActorConfig

from hachimi_ray.cluster.sizing import AUTOSCALER_LOG_HINT, Pool
from hachimi_ray.serve.deploy.head import ON_HEAD_NODE

logger = logging.getLogger(__name__)

_POLL_SECONDS = 5
_REPEAT_SECONDS = 60
_UNPLACED = "to be scheduled"  # in Serve's status, once a replica has waited for 30 s


def explanation(application: str, pool: Pool, free: dict[str, float]) -> str:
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


class WaitReporter:
    """An actor, because the application's builder can't know: applications are built before any takes its cores."""

    def __init__(self, pool: Pool) -> None:
        context = serve.get_deployment_actor_context()
        watched = context.app_name, context.deployment, pool
        threading.Thread(target=_report_forever, args=watched, name="waits", daemon=True).start()


def wait_reporter(pool: Pool) -> DeploymentActorConfig:
    actor = ray.remote(WaitReporter)
    return DeploymentActorConfig(name="waits", actor_class=actor, init_args=(pool,), actor_options=ON_HEAD_NODE)


def _report_forever(application: str, deployment: str, pool: Pool) -> None:
    while True:
        if _is_waiting(application, deployment):
            logger.warning(explanation(application, pool, ray.available_resources()))
            time.sleep(_REPEAT_SECONDS)
        time.sleep(_POLL_SECONDS)


def _is_waiting(application: str, deployment: str) -> bool:
    try:
        return _UNPLACED in serve.status().applications[application].deployments[deployment].message
    except (KeyError, ray.exceptions.RayError):  # the application is being deleted, or Serve's controller restarted
        return False
