"""Middleware that checks the API key of every request and records the request metrics."""

import hashlib
import hmac
import ipaddress
import logging
import os
import time
from collections.abc import Collection

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hachimi_ray.client import API_KEY_VARIABLE, check_api_key
from hachimi_ray.serve.metrics import Metrics
from hachimi_ray.serve.refusal import Refusal

logger = logging.getLogger(__name__)

# Load balancers and browsers send no key, and these routes reveal nothing about the model.
OPEN_PATHS = frozenset({"/health", "/docs", "/openapi.json"})


def api_key_digest() -> bytes | None:
    """The hash of the API key in the environment. Replicas and Ray's records receive only this hash."""
    key = os.environ.get(API_KEY_VARIABLE)
    return None if key is None else hashlib.sha256(check_api_key(key).encode()).digest()


def warn_if_exposed(host: str) -> None:
    try:
        local = ipaddress.ip_address(host).is_loopback
    except ValueError:
        local = host == "localhost"
    if not local and api_key_digest() is None:
        logger.warning(
            "Listening on %s without an API key: anyone who reaches it can use it. Set %s.", host, API_KEY_VARIABLE
        )


class Gate:
    """Plain ASGI middleware, because Starlette's base class takes longer than serving a cached reply."""

    def __init__(self, app: ASGIApp, digest: bytes | None, metrics: Metrics, routes: Collection[str]) -> None:
        self._app, self._digest, self._metrics, self._routes = app, digest, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        route = path if path in self._routes else "other"
        arrived, status = time.monotonic(), 499  # 499: the client left before the reply

        async def observe(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            app = self._app if path in OPEN_PATHS or self._authorized(scope) else _unauthorized().response()
            await app(scope, receive, observe)
        except Exception:
            status = 500
            raise
        finally:
            self._metrics.requests.labels(route, status).inc()
            self._metrics.request_seconds.labels(route).observe(time.monotonic() - arrived)

    def _authorized(self, scope: Scope) -> bool:
        if self._digest is None:
            return True
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        # All hashes have the same length, so the timing does not reveal the key's length either.
        return hmac.compare_digest(hashlib.sha256(key.strip()).digest(), self._digest) and scheme.lower() == b"bearer"


def _unauthorized() -> Refusal:
    message = "The API key is missing or wrong. Send it as the header `Authorization: Bearer KEY`."
    return Refusal(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})
