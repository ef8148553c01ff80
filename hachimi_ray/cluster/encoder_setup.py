"""Settling a job's encoder where the actors will run."""

import dataclasses
import logging
import os
from collections.abc import Sequence

from hachimi_ray.checkpoint.fetch.hub import Snapshot
from hachimi_ray.checkpoint.open import open_checkpoint
from hachimi_ray.cluster.nodes import GPU_QUOTA_HINT
from hachimi_ray.cluster.tasks import Outcome, captured, ray_errors
from hachimi_ray.encoder.spec import EncoderSpec, Recorded, resolve_spec
from hachimi_ray.location import is_uri
from hachimi_ray.options import ModelOptions

logger = logging.getLogger(__name__)


def with_absolute_paths(options: ModelOptions) -> ModelOptions:
    """A worker's folder is not the driver's."""

    def absolute(text: str) -> str:
        return text if is_uri(text) else os.path.abspath(os.path.expanduser(text))

    def unless_hub_id(text: str) -> str:
        return absolute(text) if os.path.exists(os.path.expanduser(text)) else text

    return dataclasses.replace(
        options,
        model=unless_hub_id(options.model),
        tokenizer=options.tokenizer and unless_hub_id(options.tokenizer),
        lora=tuple(map(absolute, options.lora)),
        embedding=tuple(map(absolute, options.embedding)),
    )


def resolve_on_cluster(
    options: ModelOptions,
    snapshots: Sequence[Snapshot],
    gpus: float,
    environment: dict[str, str],
    prompts: Sequence[str] = (),
    recorded: Recorded | None = None,
) -> EncoderSpec:
    """`resolve_spec` in a Ray task that holds `gpus`, since the driver's node may have none."""
    import ray

    task = ray.remote(num_cpus=0 if gpus else 1, num_gpus=gpus, max_retries=8, max_calls=1)(_resolve)
    free = ray.available_resources().get("GPU", 0) >= gpus
    waiting = f"Waiting for a GPU to prepare the quantized encoder on. {GPU_QUOTA_HINT}"
    logger.info("Preparing the quantized encoder." if free else waiting)
    with ray_errors():
        outcome = ray.get(task.remote(options, snapshots, prompts, recorded, environment))
    return outcome.unwrap()


def _resolve(
    options: ModelOptions,
    snapshots: Sequence[Snapshot],
    prompts: Sequence[str],
    recorded: Recorded | None,
    environment: dict[str, str],
) -> Outcome:
    import torch

    from hachimi_ray.hardware import detect_hardware_profile

    os.environ.update(environment)
    torch.set_num_threads(detect_hardware_profile().ct2_threads)
    with captured() as outcome:
        outcome.value = resolve_spec(options, open_checkpoint(options, snapshots), prompts=prompts, recorded=recorded)
    return outcome
