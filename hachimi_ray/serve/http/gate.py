"""Middleware around every request: the API key, the request's memory, its metrics and the access log."""

import datetime
import hashlib
import hmac
import ipaddress
import json
import logging
import math
import os
import socket
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hachimi_ray.client import API_KEY_VARIABLE, check_api_key
from hachimi_ray.errors import InputError
from hachimi_ray.serve.metrics import Metrics
from hachimi_ray.serve.options import MIB
from hachimi_ray.serve.refusal import Refusal

access_log = logging.getLogger("hachimi_ray.access")

# Load balancers and browsers send no key, and these routes reveal nothing about the model.
OPEN_PATHS = frozenset({"/health", "/docs", "/openapi.json"})
EXCHANGE = "hachimi.exchange"  # the key of a request's `Exchange` in its scope

UNKNOWN_KEY = b"unknown"  # in place of a hash: a key may have been set, so no request is let in

_LONGEST_ID = 128
_SPARED_SHARE = 1 / 8  # of the budget: the most that a request must leave free


@dataclass
class RequestMemory:
    """For use from one event loop."""

    budget: int
    size: int = 0

    @property
    def largest(self) -> int:
        """The most that one request may hold."""
        return int(self.budget * (1 - _SPARED_SHARE))

    def grow(self, held: int, more: int) -> None:
        """A request must leave as much free as it takes, so that large ones never shut out smaller ones."""
        if (total := held + more) > self.largest:
            message = (
                f"This request and its reply take {math.ceil(total / MIB)} MiB; the limit is {self.largest // MIB}. "
                "Send fewer prompts at once, or raise the server's --requests-mb."
            )
            raise Refusal(413, "reply_too_large", message)
        if self.size + more + min(total, self.budget * _SPARED_SHARE) > self.budget:
            message = (
                f"Other requests, and replies that are waiting to be read, hold {self.size // MIB} of "
                f"{self.budget // MIB} MiB. Retry in 1 s, or send fewer prompts at once."
            )
            raise Refusal(503, "overloaded", message, headers={"Retry-After": "1"})
        self.size += more


@dataclass
class Exchange:
    """What the gate needs to know about a request once it has ended."""

    memory: RequestMemory
    held: int = 0
    model: str = ""  # only ever one of the server's own names, since it becomes a label of metrics
    error: str = ""  # the code of the refusal

    def hold(self, size: int) -> None:
        """Count these bytes until `release`, or refuse the request."""
        self.memory.grow(self.held, size)
        self.held += size

    def release(self) -> None:
        self.memory.size -= self.held
        self.held = 0


def api_key_digest(environment: Mapping[str, str] = os.environ) -> bytes | None:
    """The hash of the API key in the environment. Replicas and Ray's records receive only this hash."""
    key = environment.get(API_KEY_VARIABLE)
    return None if key is None else hashlib.sha256(check_api_key(key).encode()).digest()


def is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in socket.getaddrinfo(host, 0))
    except (OSError, UnicodeError):
        return False


def refuse_open_server(host: str | None, digest: bytes | None, no_auth: bool) -> None:
    """A `host` of None is not known yet."""
    if host is not None and digest is None and not no_auth and not is_loopback(host):
        raise InputError(
            f"The address {host!r} is not loopback and there is no API key, so anyone who reaches this server could "
            f"use it. Set {API_KEY_VARIABLE} (on a cluster, for `serve run` or for `ray start`). To serve without a "
            "key, pass --no-auth, or put `no_auth: true` in a config's args."
        )


class Gate:
    """Plain ASGI middleware, because Starlette's base class takes longer than serving a cached reply."""

    def __init__(
        self,
        app: ASGIApp,
        digest: Callable[[], bytes | None],
        memory: RequestMemory,
        metrics: Metrics,
        routes: Collection[str],
    ) -> None:
        self._app, self._digest, self._memory, self._metrics, self._routes = app, digest, memory, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path, headers = scope["path"].removeprefix(scope.get("root_path", "")), dict(scope["headers"])
        route = path if path in self._routes else "other"
        exchange = scope[EXCHANGE] = Exchange(self._memory)
        arrived, status, sent = time.monotonic(), 499, 0  # 499: the client left before the reply

        async def observe(message: Message) -> None:
            nonlocal status, sent
            status = message.get("status", status)
            await send(message)
            sent += len(message.get("body", b""))

        try:
            app, digest = self._app, self._digest()
            if digest is not None and path not in OPEN_PATHS and not _has_key(headers, digest):
                refusal = _KEY_UNKNOWN if digest == UNKNOWN_KEY else _UNAUTHORIZED
                app, exchange.error = refusal.response(), refusal.code
            await app(scope, receive, observe)
        except Exception:
            status, exchange.error = 500, "internal_error"
            raise
        finally:
            exchange.release()
            seconds = time.monotonic() - arrived
            self._metrics.requests.labels(route, status, exchange.model).inc()
            self._metrics.request_seconds.labels(route, exchange.model).observe(seconds)
            if access_log.isEnabledFor(logging.INFO):
                line = {
                    "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
                    "request_id": headers.get(b"x-request-id", b"")[:_LONGEST_ID].decode("latin-1"),  # Serve adds one
                    "method": scope["method"],
                    "route": route,
                    "model": exchange.model,
                    "status": status,
                    "error": exchange.error,
                    "ms": round(1000 * seconds, 2),
                    "bytes": sent,
                }
                access_log.info(json.dumps(line))


def _has_key(headers: dict[bytes, bytes], digest: bytes) -> bool:
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    # All hashes have the same length, so the timing does not reveal the key's length either.
    return hmac.compare_digest(hashlib.sha256(key.strip()).digest(), digest) and scheme.lower() == b"bearer"


_KEY_UNKNOWN = Refusal(
    401,
    "invalid_api_key",
    f"The server can't tell which {API_KEY_VARIABLE} was set for the latest `serve run`. Run that command again, "
    "without --non-blocking and as the user of `ray start`.",
    headers={"WWW-Authenticate": "Bearer"},
)
_UNAUTHORIZED = Refusal(
    401,
    "invalid_api_key",
    "The API key is missing or wrong. Send it as the header `Authorization: Bearer KEY`.",
    headers={"WWW-Authenticate": "Bearer"},
)
