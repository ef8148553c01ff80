"""Prepares an encoder on a worker node, because the driver's node may have no GPU.

That means calibrating a quantized encoder, and finding out whether CTranslate2 can use the cluster's GPUs.
"""

import logging
import os
import socket
from collections.abc import Sequence

from hachimi_ray.checkpoint.fetch.hub import Snapshot
from hachimi_ray.cluster.sizing import GPU_QUOTA_HINT
from hachimi_ray.cluster.tasks import TaskResult, captured, ray_errors
from hachimi_ray.encoder.selection import resolve_spec
from hachimi_ray.encoder.spec import EncoderSpec, Recorded
from hachimi_ray.errors import HachimiError
from hachimi_ray.families.registry import open_checkpoint
from hachimi_ray.options import ModelOptions

logger = logging.getLogger(__name__)


def resolve_on_cluster(
    options: ModelOptions,
    snapshots: Sequence[Snapshot],
    gpus: float,
    environment: dict[str, str],
    prompts: Sequence[str] = (),
    recorded: Recorded | None = None,
) -> EncoderSpec:
    """Run `resolve_spec` in a Ray task that holds `gpus` GPUs."""
    import ray

    task = ray.remote(num_cpus=0 if gpus else 1, num_gpus=gpus, max_retries=8, max_calls=1)(_resolve)
    available = ray.available_resources()
    if not gpus and available.get("CPU", 0) < 1:
        logger.warning(
            "Waiting for a free CPU core to prepare the quantized encoder on. If Serve applications hold all the "
            "cores, lower their cpus_per_replica."
        )
    free = available.get("GPU", 0) >= gpus
    waiting = f"Waiting for a GPU to prepare the quantized encoder on. {GPU_QUOTA_HINT}"
    logger.info("Preparing the quantized encoder." if free else waiting)
    with ray_errors():
        result = ray.get(task.remote(options, snapshots, prompts, recorded, environment))
    return result.unwrap()


def _resolve(
    options: ModelOptions,
    snapshots: Sequence[Snapshot],
    prompts: Sequence[str],
    recorded: Recorded | None,
    environment: dict[str, str],
) -> TaskResult:
    import torch

    from hachimi_ray.hardware import detect_hardware_profile

    os.environ.update(environment)
    torch.set_num_threads(detect_hardware_profile().ct2_threads)
    with captured() as result:
        result.value = resolve_spec(options, open_checkpoint(options, snapshots), prompts=prompts, recorded=recorded)
    return result


def would_idle_gpus(backend: str, gpus: float, environment: dict[str, str]) -> bool:
    """Whether actors that each hold `gpus` GPUs would still run on the CPU. If so, a warning says why."""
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
    """Check again in an actor that is about to load, since its node may differ from the one that was tested."""
    if backend == "ctranslate2" and gpus and (obstacle := _obstacle({})):
        raise HachimiError(
            f"CTranslate2 can't use the GPU that this {noun} holds on {socket.gethostname()}: {obstacle}. "
            f"Pass --gpus-per-{noun} 0 to run on CPUs, or use --backend torch."
        )


def _obstacle(environment: dict[str, str]) -> str | None:
    from hachimi_ray.encoder.backends.ct2_cuda import gpu_obstacle

    os.environ.update(environment)
    return gpu_obstacle()
