"""The Ray Serve application. Config files name it as `hachimi_ray.serve.app:build`."""

import dataclasses
import logging
import os
import time
import warnings
from typing import Any

import ray
from ray import serve
from ray.serve.config import AutoscalingConfig, BackpressureConfig

from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.cluster import ray_private
from hachimi_ray.cluster.connect import forwarded_environment
from hachimi_ray.cluster.encoder_setup import resolve_on_cluster, would_idle_gpus
from hachimi_ray.cluster.shared_paths import with_absolute_paths
from hachimi_ray.cluster.sizing import Pool, cluster_nodes
from hachimi_ray.encoder.identity import EncoderSpec
from hachimi_ray.encoder.selection import needs_device, resolve_spec
from hachimi_ray.errors import InputError
from hachimi_ray.options import ModelOptions, fill
from hachimi_ray.serve.deploy.api_key import deployed_key_digest
from hachimi_ray.serve.deploy.head import head_actor
from hachimi_ray.serve.deploy.placement import require_reachable, size_replicas
from hachimi_ray.serve.deploy.replica import Replica
from hachimi_ray.serve.http.gate import refuse_open_server
from hachimi_ray.serve.models.files import checked_lora_dir, require_settled, wait_until_settled
from hachimi_ray.serve.options import DRAIN_SECONDS, TOKENIZER_QUEUE_CHARS, ServeOptions, named_models, without_model

logger = logging.getLogger(__name__)

# Extra request slots, so that cached replies, health checks and error replies get through when the queues are full.
_SPARE_REQUESTS = 512


def build(args: dict[str, Any]) -> serve.Application:
    """Build the application. `args` holds the model options and the server options, by name."""
    model, options = fill(args, ModelOptions, ServeOptions)
    if "model" not in args:
        model = without_model(model, options)
    if not ray.is_initialized():
        raise InputError("Deploy this from a config file (serve run serve_config.yaml), or use `hachimi serve`.")
    host, key_digest = ray_private.serve_http_host(), deployed_key_digest(options.no_auth)
    refuse_open_server(host, key_digest, options.no_auth)
    require_reachable(host, lambda head: head["Resources"].get("GPU", 0) >= (options.gpus_per_replica or 0))
    if any(os.environ.get(name) != "1" for name in ("RAY_SERVE_ENABLE_HA_PROXY", "RAY_SERVE_THROUGHPUT_OPTIMIZED")):
        logger.warning(
            "With its default settings, Serve is slow for replies of this size, and buffers those that are not read. "
            "Start Ray with RAY_SERVE_ENABLE_HA_PROXY=1 and RAY_SERVE_THROUGHPUT_OPTIMIZED=1."
        )
    return application(model, options, embedded=False, key_digest=key_digest)


def application(
    model: ModelOptions, options: ServeOptions, embedded: bool, key_digest: bytes | None = None
) -> serve.Application:
    """The encoders are chosen and calibrated once, here, so that replicas that start later load the same ones."""
    pool = size_replicas(*cluster_nodes(), options, embedded)
    options = dataclasses.replace(options, lora_dir=checked_lora_dir(options.lora_dir))
    environment = forwarded_environment(cpu_only=options.gpus_per_replica == 0)
    deployed, models = time.time(), named_models(model, options)
    specs = {name: _resolve(each, options, pool, environment) for name, each in models.items()}
    if all(would_idle_gpus(backend, pool.gpus, environment) for backend in {spec.backend for spec in specs.values()}):
        options = dataclasses.replace(options, gpus_per_replica=0)
        pool, environment = size_replicas(*cluster_nodes(), options, embedded), forwarded_environment(cpu_only=True)
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="encoder",
        ray_actor_options={"num_cpus": pool.cpus, "num_gpus": pool.gpus},
        autoscaling_config=_autoscaling(pool, options),
        deployment_actors=[head_actor(pool, embedded)],
        max_ongoing_requests=(1 + len(TOKENIZER_QUEUE_CHARS)) * options.max_queue + _SPARE_REQUESTS,
        max_queued_requests=options.max_queue,
        backpressure_config=BackpressureConfig(status_code=503, retry_after_s=1),
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        max_constructor_retry_count=3,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(specs, options, pool.cpus or None, environment, key_digest, deployed)


def _resolve(model: ModelOptions, options: ServeOptions, pool: Pool, environment: dict[str, str]) -> EncoderSpec:
    model = with_absolute_paths(model)
    wait_until_settled(model, options.settle_seconds)
    require_settled(model, options.settle_seconds)
    checkpoint = open_checkpoint(model)
    if needs_device(model, checkpoint):
        return resolve_on_cluster(model, checkpoint.snapshots, pool.gpus, environment)
    return resolve_spec(model, checkpoint)


def _autoscaling(pool: Pool, options: ServeOptions) -> AutoscalingConfig:
    # Replicas report every 10 s by default, so a burst could go unnoticed for that long. The setting is
    # deprecated in favour of environment variables that Serve does not read yet.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return AutoscalingConfig(
            min_replicas=pool.minimum,
            initial_replicas=pool.initial,
            max_replicas=int(pool.maximum),
            target_ongoing_requests=options.target_requests or (32 if pool.gpus else 4),
            upscale_delay_s=options.upscale_delay,
            downscale_delay_s=options.downscale_delay,
            metrics_interval_s=1,
            look_back_period_s=min(10, max(2, options.downscale_delay)),
        )
