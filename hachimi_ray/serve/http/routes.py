"""The routes, as an ASGI application that any server can run."""

import asyncio
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import hachimi_ray
from hachimi_ray.encoder.sizing import precision_of
from hachimi_ray.errors import InputError
from hachimi_ray.families.registry import recorded_name
from hachimi_ray.hashing import digest
from hachimi_ray.location import redact
from hachimi_ray.serve.http.bodies import (
    AnyBody,
    Body,
    CompareRequest,
    EmbeddingsRequest,
    EncodeRequest,
    TokenizeRequest,
    parse,
)
from hachimi_ray.serve.http.gate import EXCHANGE, OPEN_PATHS, Gate
from hachimi_ray.serve.http.service import Service
from hachimi_ray.serve.metrics import merge
from hachimi_ray.serve.models import weights
from hachimi_ray.serve.options import MIB, ServeOptions
from hachimi_ray.serve.refusal import Refusal

BODY_SECONDS = 60

_ERRORS: dict[int | str, dict[str, Any]] = {
    400: {"description": "The body is not JSON in UTF-8, or an input of /v1/embeddings is too long."},
    404: {"description": "There is no model or LoRA of that name. `GET /v1/models` lists them."},
    413: {"description": "The request exceeds one of the limits that `GET /info` lists."},
    422: {"description": "A field is unknown, missing or invalid, or the dialect refuses a prompt."},
    503: {"description": "A queue or memory is full, or a replica or a file is being replaced. See Retry-After."},
}


def create_api(
    service: Service,
    key_digest: Callable[[], bytes | None] = lambda: None,
    other_pages: Callable[[], Mapping[str, str]] = dict,
) -> FastAPI:
    """Build the application. `other_pages` returns the metrics of the other replicas, by replica name."""
    api = FastAPI(
        title="hachimi-ray",
        version=hachimi_ray.__version__,
        summary="Text conditioning for SDXL and other diffusion models.",
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    limits = service.options
    binary: dict[int | str, dict[str, Any]] = {200: {"content": {"application/octet-stream": {}}}}

    @api.post("/v1/encode", openapi_extra=_takes(EncodeRequest), responses={**binary, **_ERRORS})
    async def encode(request: Request) -> Response:
        """Returns `text_embeds`, `pooled_text_embeds` and `windows`. With negative prompts, it also returns
        `negative_text_embeds` and `negative_pooled_text_embeds`. With `"padding": "own"`, each prompt has its own
        tensors, whose names end in its index: `text_embeds.0`. Some families have no pooled vector, and some add
        `text_lengths` or `token_ids`.

        The reply is a safetensors file whose metadata gives `identity`, `truncated` and `notices`.
        As JSON, each tensor is an object with `dtype`, `shape` and `data` in base64.
        """
        accept = request.headers.get("accept", "")
        wants_json = "application/json" in accept and "application/octet-stream" not in accept
        return await service.encode(await _read(request, EncodeRequest, limits), request.scope[EXCHANGE], wants_json)

    @api.post("/v1/embeddings", openapi_extra=_takes(EmbeddingsRequest), responses=_ERRORS)
    async def embeddings(request: Request) -> Response:
        """Returns the pooled vectors, not normalised, in the format of OpenAI's embeddings API."""
        return await service.embeddings(await _read(request, EmbeddingsRequest, limits), request.scope[EXCHANGE])

    @api.post("/v1/tokenize", openapi_extra=_takes(TokenizeRequest), responses=_ERRORS)
    async def tokenize(request: Request) -> Response:
        """Returns each prompt's token count, its token ids per encoder and window, and any text that is cut off."""
        return await service.tokenize(await _read(request, TokenizeRequest, limits), request.scope[EXCHANGE])

    @api.post("/v1/compare", openapi_extra=_takes(CompareRequest), responses=_ERRORS)
    async def compare(request: Request) -> dict[str, Any]:
        """Compares the text encoders among a checkpoint's tensors with the model's. `difference` is null if they
        differ only by rounding."""
        return await service.compare(await _read(request, CompareRequest, limits), request.scope[EXCHANGE])

    @api.get("/v1/sentencepiece", response_class=Response, responses={**binary, 404: _ERRORS[404]})
    async def sentencepiece(request: Request, model: str | None = None) -> Response:
        """Returns the SentencePiece model of a model's T5 or umT5."""
        return await service.sentencepiece(model, request.scope[EXCHANGE])

    @api.get("/v1/models")
    async def models() -> dict[str, Any]:
        """Lists the models in the format of OpenAI's model list, and the LoRAs."""
        return await _describe_models(service)

    @api.get("/info")
    async def info(model: str | None = None) -> dict[str, Any]:
        """Returns a model's identity, the hardware of the replica that answers, and the limits."""
        return await _describe_server(service, model)

    @api.head("/health", include_in_schema=False)
    @api.get("/health")
    async def health() -> dict[str, str]:
        """Returns 200 if the replica can serve the default model."""
        await service.require_ready()
        return {"status": "ready"}

    @api.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """Returns the metrics of all replicas, in Prometheus' text format."""
        own = {service.replica: service.metrics.text()}
        page = await asyncio.to_thread(lambda: merge({**other_pages(), **own}))
        return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    paths = list(dict.fromkeys(route.path for route in api.routes))  # type: ignore[attr-defined]

    async def refuse(request: Request, error: Exception) -> Response:
        refusal = _as_refusal(error, paths)
        request.scope[EXCHANGE].error = refusal.code
        return refusal.response()

    for kind in (Refusal, InputError, HTTPException, ClientDisconnect, Exception):
        api.add_exception_handler(kind, refuse)
    api.add_middleware(Gate, digest=key_digest, memory=service.memory, metrics=service.metrics, routes=frozenset(paths))
    if key_digest() is not None:
        _document_key(api)
    return api


def _takes(schema: type[Body]) -> dict[str, Any]:
    # Routes read their own bodies, since FastAPI would read one of any size before looking at it.
    described = schema.model_json_schema()
    content = {"application/json": {"schema": _inlined(described, described.pop("$defs", {}))}}
    return {"requestBody": {"required": True, "content": content}}


def _inlined(value: Any, definitions: dict[str, Any]) -> Any:
    """pydantic's references start at the schema, but would be read as starting at the OpenAPI document."""
    match value:
        case {"$ref": reference}:
            return definitions[reference.rpartition("/")[2]]
        case dict():
            return {key: _inlined(item, definitions) for key, item in value.items()}
        case list():
            return [_inlined(item, definitions) for item in value]
    return value


def _document_key(api: FastAPI) -> None:
    document = api.openapi()
    document.setdefault("components", {})["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, methods in document["paths"].items():
        for operation in methods.values():
            operation["security"] = [] if path in OPEN_PATHS else [{"key": []}]


async def _read(request: Request, schema: type[AnyBody], limits: ServeOptions) -> AnyBody:
    def require_within_limit(size: int) -> None:
        if size > limits.max_body_mb * MIB:
            message = f"The body is over the limit of {limits.max_body_mb} MiB. Send several requests."
            raise Refusal(413, "body_too_large", message)

    if request.headers.get("content-encoding", "identity") != "identity":
        raise Refusal(415, "compressed_body", "Compressed bodies are not accepted. Send plain JSON.")
    require_within_limit(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                require_within_limit(len(body) + len(chunk))
                request.scope[EXCHANGE].hold(len(chunk))
                body += chunk
    except TimeoutError:
        raise Refusal(408, "body_too_slow", f"The body did not arrive within {BODY_SECONDS} s.") from None
    return parse(schema, bytes(body), limits)


def _as_refusal(error: Exception, paths: list[str]) -> Refusal:
    match error:
        case Refusal():
            return error
        case InputError():
            return Refusal(422, "invalid_request", str(error))
        case ClientDisconnect():
            return Refusal(499, "client_left", "The connection closed before the body had arrived.")
        case HTTPException(status_code=405, headers=headers) if headers:
            return Refusal(405, "wrong_method", f"This route takes {headers['Allow']}.", headers=dict(headers))
        case HTTPException(status_code=404):
            routes = ", ".join(path for path in paths if not path.startswith("/docs/"))
            return Refusal(404, "no_such_route", f"There is no such route. The routes are: {routes}.")
        case _:
            return Refusal(500, "internal_error", "The server failed on this request. The replica's log has the cause.")


async def _describe_models(service: Service) -> dict[str, Any]:
    catalog = service.catalog
    loras = await catalog.loras.stamps()
    return {
        "object": "list",
        "data": [await _model_entry(service, name) for name in catalog.names],
        "loras": [{"name": name, "version": digest(stamp)} for name, stamp in loras.items()],
    }


async def _model_entry(service: Service, name: str) -> dict[str, Any]:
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
        "family": spec.family.name,
        "encoders": spec.family.id_rows,
        "widths": dict(zip(spec.family.encoders, spec.layout.widths, strict=False)),
        "loaded": service.loaded.actor(spec) is not None,
    }


async def _describe_server(service: Service, name: str | None) -> dict[str, Any]:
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
            "embeddings": weights.embedding_ids(model),
            "projected": model.projected,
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
