"""One Serve replica: the models behind the HTTP API."""

import functools
import logging
import logging.handlers
import os
import threading
from typing import Any

import ray
from ray import serve

from hachimi_ray.cluster import ray_private
from hachimi_ray.cluster.connect import adopt_environment, log_folder
from hachimi_ray.cluster.encoder_setup import refuse_idle_gpu
from hachimi_ray.encoder.identity import EncoderSpec
from hachimi_ray.serve.deploy.api_key import updated_key
from hachimi_ray.serve.deploy.head import later_key, publish_forever, published_pages
from hachimi_ray.serve.deploy.placement import require_reachable
from hachimi_ray.serve.http.gate import access_log, api_key_digest, refuse_open_server
from hachimi_ray.serve.metrics import RayMetrics
from hachimi_ray.serve.options import MIB, ServeOptions

_ACCESS_LOG_BYTES, _ACCESS_LOG_BACKUPS = 64 * MIB, 3


class Replica:
    """Serve sends it no request, not even `/health`, until the constructor has warmed up the default model."""

    def __init__(
        self,
        specs: dict[str, EncoderSpec],
        options: ServeOptions,
        cpus: int | None,
        environment: dict[str, str],
        key_digest: bytes | None,
        deployed: float,
    ) -> None:
        from hachimi_ray.actor import EncoderActor
        from hachimi_ray.serve.http.service import Service

        adopt_environment(environment)
        # Again, because a program may build the application before it starts Serve.
        self._key_digest, host = key_digest or api_key_digest(), ray_private.serve_http_host()
        refuse_open_server(host, self._key_digest, options.no_auth)
        node = ray.util.get_node_ip_address()
        require_reachable(host, lambda head: head["NodeManagerAddress"] == node)
        if node.startswith("127."):
            ray_private.keep_replica_grpc_on(node)
        ours = logging.getLogger("hachimi_ray")
        ours.setLevel(logging.INFO)
        ours.addHandler(logging.StreamHandler())
        name = serve.get_replica_context().replica_id.unique_id
        _direct_access_log(None if options.no_access_log else os.path.join(log_folder(), f"access-{name}.log"))
        # The share comes from Ray, because a config file's `ray_actor_options` can override the builder's.
        share = ray.get_runtime_context().get_assigned_resources().get("GPU", 0.0)
        for backend in {spec.backend for spec in specs.values()}:
            refuse_idle_gpu(backend, share, "replica")
        load = functools.partial(EncoderActor, cpus=cpus, gpu_share=min(share, 1.0))
        self._service = Service(specs, load, options, name, deployed)
        catalog = self._service.catalog
        self._service.batcher.warm_up(catalog.first)
        self._take_key()
        shared = name, self._service.metrics.text, catalog.first.spec.identity, catalog.agree_with, self._take_key
        threading.Thread(target=publish_forever, args=shared, name="metrics", daemon=True).start()
        if os.environ.get("RAY_enable_metrics_collection") != "0":  # noqa: SIM112
            copy = RayMetrics(self._service.metrics.registry)
            threading.Thread(target=copy.update_forever, name="ray-metrics", daemon=True).start()

    def __serve_build_asgi_app__(self) -> Any:
        from hachimi_ray.serve.http.routes import create_api

        return create_api(self._service, lambda: self._key_digest, published_pages)

    def _take_key(self) -> None:
        self._key_digest = updated_key(self._key_digest, later_key(), self._service.options.no_auth)

    async def check_health(self) -> None:
        if failure := self._service.batcher.failure:
            raise RuntimeError(f"The encoder's device has failed: {failure}")


def _direct_access_log(path: str | None) -> None:
    """To a file of its own: Ray would copy every line of the replica's log to the terminal of `serve run`."""
    access_log.propagate, access_log.disabled = False, path is None
    if path:
        access_log.addHandler(
            logging.handlers.RotatingFileHandler(path, maxBytes=_ACCESS_LOG_BYTES, backupCount=_ACCESS_LOG_BACKUPS)
        )
