"""The replies of `/info` and `/v1/models`. Neither loads a model."""

import dataclasses
from typing import Any

import hachimi_ray
from hachimi_ray.encoder.sizing import precision_of
from hachimi_ray.families.registry import recorded_name
from hachimi_ray.hashing import digest
from hachimi_ray.location import redact
from hachimi_ray.serve.http.service import Service
from hachimi_ray.serve.options import MIB
from hachimi_ray.serve.refusal import Refusal


async def describe_models(service: Service) -> dict[str, Any]:
    catalog = service.catalog
    loras = await catalog.loras.stamps()
    return {
        "object": "list",
        "data": [await _entry(service, name) for name in catalog.names],
        "loras": [{"name": name, "version": digest(stamp)} for name, stamp in loras.items()],
    }


async def _entry(service: Service, name: str) -> dict[str, Any]:
    catalog = service.catalog
    entry = {"id": catalog.public_id(name), "object": "model", "created": 0, "owned_by": ""}
    entry |= {"name": name, "default": name == catalog.names[0]}
    try:
        spec = await catalog.spec(name)
    except Refusal as refusal:  # one broken model must not hide the others
        return entry | {"identity": None, "error": str(refusal)}
    return entry | {
        "id": catalog.public_id(name),  # again, since the files may just have been read
        "identity": spec.identity,
        "layer": spec.parts.get("layer"),
        "encoders": spec.family.encoders,
        "loaded": service.loaded.actor(spec) is not None,
    }


async def describe_server(service: Service, name: str | None) -> dict[str, Any]:
    model, loaded, options = await service.catalog.model(name), service.loaded, service.options
    spec, family = model.spec, recorded_name(model.spec.family)
    precision = actor.engine.precision if (actor := loaded.actor(spec)) else precision_of(spec, loaded.device)
    batch_size = loaded.batch_size(model)
    return {
        "version": hachimi_ray.__version__,
        "identity": spec.identity,
        "replica": service.replica,
        "encoder": {
            "name": model.name,
            "model": redact(spec.options.model),
            "parts": spec.parts,
            "random_weights": spec.random_weights,
            **({"family": family} if family else {}),
            "dialect": model.windower.dialect.name,
            "width": spec.layout.width,
            "pooled_width": spec.layout.pooled_width,
            "precision": precision,
            "backend": spec.backend,
            "quantize": spec.method,
            "fidelity": spec.fidelity,
        },
        "hardware": dataclasses.asdict(loaded.profile) | {"device": str(loaded.device), "batch_size": batch_size},
        "limits": {
            "max_body_bytes": options.max_body_mb * MIB,
            "max_prompts": options.max_prompts,
            "max_prompt_chars": options.max_prompt_chars,
            "max_windows": spec.max_windows,
            **({"max_length": spec.layout.max_length} if spec.layout.max_length else {}),
            "max_tokens": spec.max_tokens,
            "max_reply_windows": options.max_reply_windows,
            "max_queue": options.max_queue,
            "max_wait_seconds": options.max_wait,
            "cache_bytes": options.cache_mb * MIB,
            "request_bytes": service.memory.budget,
            "model_bytes": loaded.budget,
        },
    }
