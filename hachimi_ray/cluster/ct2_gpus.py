"""Keeping CTranslate2's actors off GPUs that it can't use. Only a GPU node can tell, and the driver's may have none."""

import logging
import os
import socket

from hachimi_ray.cluster.nodes import GPU_QUOTA_HINT
from hachimi_ray.cluster.tasks import ray_errors
from hachimi_ray.errors import HachimiError

logger = logging.getLogger(__name__)


def would_idle_gpus(backend: str, gpus: float, environment: dict[str, str]) -> bool:
    """Whether actors that held `gpus` each would still run on the CPU. If so, the user is told why."""
    if backend != "ctranslate2" or not gpus:
        return False
    import ray

    if ray.available_resources().get("GPU", 0) < gpus:
        logger.info(f"Waiting for a GPU, to see whether CTranslate2 can use it. {GPU_QUOTA_HINT}")
    task = ray.remote(num_cpus=0, num_gpus=gpus, max_retries=8, max_calls=1)(_obstacle)
    with ray_errors():
        obstacle = ray.get(task.remote(environment))
    if obstacle:
        logger.warning(f"CTranslate2 runs on CPUs and leaves the GPUs free: {obstacle}. --backend torch can use them.")
    return bool(obstacle)


def refuse_idle_gpu(backend: str, gpus: float, noun: str) -> None:
    """For an actor about to load: its node may differ from the one that was asked."""
    if backend == "ctranslate2" and gpus and (obstacle := _obstacle({})):
        raise HachimiError(
            f"CTranslate2 can't use the GPU that this {noun} holds on {socket.gethostname()}: {obstacle}. "
            f"Pass --gpus-per-{noun} 0 to run on CPUs, or use --backend torch."
        )


def _obstacle(environment: dict[str, str]) -> str | None:
    from hachimi_ray.encoder.backends.ct2_cuda import gpu_obstacle

    os.environ.update(environment)
    return gpu_obstacle()
