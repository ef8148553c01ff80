"""Requests to a hachimi server."""

from __future__ import annotations

import os
import re
import shlex
import urllib.parse
from dataclasses import dataclass
from typing import Any

import requests
from requests.adapters import HTTPAdapter, Retry

URL_VARIABLE = "HACHIMIMT_URL"
KEY_VARIABLE = "HACHIMIMT_API_KEY"  # not an input, because ComfyUI saves a workflow's inputs in its images
DEFAULT_URL = "http://127.0.0.1:8000"

_TIMEOUTS = (5, 300)  # to connect, and for a reply, which may wait for a model to load
# ComfyUI can't cancel a node that is waiting, so the pauses add up to only about 15 s.
_RETRY = Retry(
    total=5,
    connect=2,
    read=1,
    backoff_factor=0.5,
    status_forcelist=(500, 502, 503, 504),
    allowed_methods=None,
    raise_on_status=False,
)


class NodeError(RuntimeError):
    """ComfyUI stops the workflow and shows the message."""


@dataclass(frozen=True)
class Server:
    url: str

    def __str__(self) -> str:
        return _shown(self.url)

    def request(self, route: str, body: dict[str, Any] | None = None) -> requests.Response:
        """POST `body`, or GET without one."""
        key = os.environ.get(KEY_VARIABLE, "").strip()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            with requests.Session() as session:
                session.mount(self.url, HTTPAdapter(max_retries=_RETRY))
                method = "GET" if body is None else "POST"
                reply = session.request(method, self.url + route, json=body, headers=headers, timeout=_TIMEOUTS)
        except requests.RequestException as error:
            raise NodeError(
                f"The hachimi server at {self} did not answer ({type(error).__name__}). "
                "Check the address, and that `hachimi serve` is running."
            ) from None
        if reply.status_code == 401:
            raise NodeError(f"{self} got no API key or a wrong one. Set {KEY_VARIABLE} and restart ComfyUI.")
        if not reply.ok:
            raise NodeError(f"The hachimi server at {self} refused the request: {_cause(reply)}")
        return reply

    def about(self, route: str, model: str) -> requests.Response:
        return self.request(f"{route}?{urllib.parse.urlencode({'model': model})}")

    def find_model(self, name: str) -> dict[str, Any]:
        """The server's description of a model. An empty name is enough if it has only one."""
        try:
            models = self.request("/v1/models").json()["data"]
            names = [model["name"] for model in models if "error" in model or model["family"]]
        except (ValueError, LookupError, TypeError):
            raise NodeError(
                f"{self} is not a hachimi server, or is older than these nodes. Check the address, or upgrade it."
            ) from None
        found = [model for model in models if name in ("", model["name"], model["id"])]
        if len(found) != 1:
            problem = f"has no model named {name!r}" if name else "has several models, so `model_name` must name one"
            fix = f" To add it, start the server with --checkpoint {shlex.quote(name + '=FILE')}." if name else ""
            raise NodeError(f"The hachimi server at {self} {problem}. Its models are: {', '.join(names)}.{fix}")
        if "error" in found[0]:
            raise NodeError(f"The hachimi server at {self} reports: {found[0]['error']}")
        return found[0]


def server_at(url: str) -> Server:
    """The server that a node's `url` input names. Workflows are shared, so one must not redirect the API key."""
    configured = _base(os.environ.get(URL_VARIABLE) or DEFAULT_URL)
    url = _base(url) or configured
    if not url.startswith(("http://", "https://")):
        raise NodeError(f"The server's address must look like {DEFAULT_URL}, not {_shown(url)!r}.")
    if url != configured and (os.environ.get(URL_VARIABLE) or os.environ.get(KEY_VARIABLE)):
        raise NodeError(
            f"This workflow names the server {_shown(url)}, but {URL_VARIABLE} or {KEY_VARIABLE} is set, so only "
            f"{_shown(configured)} may be used. Clear the node's url, or set {URL_VARIABLE} to that address and "
            "restart ComfyUI."
        )
    return Server(url)


def _base(url: str) -> str:
    return url.strip().rstrip("/").removesuffix("/v1")


def _shown(url: str) -> str:
    """Without its credentials and query."""
    return re.sub(r"^(\w+://)?.*@", r"\1", url).partition("?")[0]


def _cause(reply: requests.Response) -> str:
    try:
        return str(reply.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):  # a proxy answered, or another program
        return f"HTTP {reply.status_code} {reply.reason}. Check the address, and that the server is ready."
