"""Prepares an encoder on a worker node, because the driver's node may have no GPU.

That means calibrating a quantized encoder, and finding out whether CTranslate2 can use the cluster's GPUs.
"""

import logging
import socket
from collections.abc import Sequence

from hachimi_ray.checkpoint.fetch.hub import Snapshot
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.cluster.connect import adopt_environment
from hachimi_ray.cluster.tasks import TaskResult, captured, ray_errors
from hachimi_ray.cluster.waiting import Need, waits_reported
from hachimi_ray.encoder.identity import EncoderSpec, Recorded
from hachimi_ray.encoder.selection import resolve_spec
from hachimi_ray.errors import HachimiError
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

    need = Need(gpus=gpus) if gpus else Need(cpus=1)
    task = ray.remote(num_cpus=need.cpus, num_gpus=need.gpus, max_retries=8, max_calls=1)(_resolve)
    logger.info("Preparing the quantized encoder.")
    with ray_errors(), waits_reported("to prepare the quantized encoder on", need):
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

    adopt_environment(environment)
    torch.set_num_threads(detect_hardware_profile().ct2_threads)
    with captured() as result:
        result.value = resolve_spec(options, open_checkpoint(options, snapshots), prompts=prompts, recorded=recorded)
    return result


def would_idle_gpus(backend: str, gpus: float, environment: dict[str, str]) -> bool:
    """Whether actors that each hold `gpus` GPUs would still run on the CPU. If so, a warning says why."""
    if backend != "ctranslate2" or not gpus:
        return False
    import ray

    task = ray.remote(num_cpus=0, num_gpus=gpus, max_retries=8, max_calls=1)(_obstacle)
    with ray_errors(), waits_reported("to try CTranslate2 on", Need(gpus=gpus)):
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

    adopt_environment(environment)
    return gpu_obstacle()
