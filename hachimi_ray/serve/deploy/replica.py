"""One Serve replica: an `EncoderActor` behind the HTTP API."""

import json
import logging
import os
import threading
import time
from typing import Any

import ray
from ray import serve
from ray.experimental import internal_kv

from hachimi_ray.cluster.encoder_setup import refuse_idle_gpu
from hachimi_ray.encoder.spec import EncoderSpec
from hachimi_ray.serve.http.gate import api_key_digest
from hachimi_ray.serve.options import ServeOptions

logger = logging.getLogger(__name__)

_SHARE_SECONDS = 2


class Replica:
    """Serve sends it no request, `/health` included, until it is built, and so warm."""

    def __init__(
        self,
        spec: EncoderSpec,
        options: ServeOptions,
        cpus: int | None,
        environment: dict[str, str],
        key_digest: bytes | None,
    ) -> None:
        from hachimi_ray.actor import EncoderActor
        from hachimi_ray.serve.http.service import Service

        os.environ.update(environment)
        _keep_grpc_on_loopback()
        ours = logging.getLogger("hachimi_ray")
        ours.setLevel(logging.INFO)
        ours.addHandler(logging.StreamHandler())
        context = serve.get_replica_context()
        # Asked of Ray, since a config file's `ray_actor_options` can override the builder's.
        share = ray.get_runtime_context().get_assigned_resources().get("GPU", 0.0)
        refuse_idle_gpu(spec.backend, share, "replica")
        actor = EncoderActor(spec, cpus=cpus, gpu_share=min(share, 1.0))
        self._service = Service(actor, options, context.replica_id.unique_id)
        self._service.batcher.warm_up(actor.engine.windower(["", "warm up!"]).ids)  # "!" builds both tokenizers
        self._key_digest = key_digest or api_key_digest()
        self._prefix = f"hachimi/metrics/{context.app_name}/"
        threading.Thread(target=self._share_metrics, name="metrics", daemon=True).start()

    def __serve_build_asgi_app__(self) -> Any:
        from hachimi_ray.serve.http.routes import create_api

        return create_api(self._service, self._key_digest, self._shared_metrics)

    async def check_health(self) -> None:
        if failure := self._service.batcher.failure:
            raise RuntimeError(f"The encoder's device has failed: {failure}")

    def _share_metrics(self) -> None:
        """A scrape reaches one replica, so each leaves its page where the others can read it."""
        while True:
            try:
                entry = json.dumps([time.time(), self._service.metrics.text()])
                internal_kv._internal_kv_put(self._prefix + self._service.replica, entry)
            except ray.exceptions.RayError as error:
                logger.warning("Could not share this replica's metrics: %s", error)
            time.sleep(_SHARE_SECONDS)

    def _shared_metrics(self) -> dict[str, str]:
        pages = {}
        for key in internal_kv._internal_kv_list(self._prefix):
            written, page = json.loads(internal_kv._internal_kv_get(key) or '[0, ""]')
            if time.time() - written < 15 * _SHARE_SECONDS:
                pages[key.decode().removeprefix(self._prefix)] = page
            else:  # its replica is gone
                internal_kv._internal_kv_del(key)
        return pages


def _keep_grpc_on_loopback() -> None:
    """Serve opens each replica's gRPC port on every interface, even in a Ray that is on loopback."""
    from ray.serve._private import replica

    node = ray.util.get_node_ip_address()
    add_port = getattr(replica, "add_port_to_grpc_server", None)
    if add_port and node.startswith("127."):
        replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", node))
