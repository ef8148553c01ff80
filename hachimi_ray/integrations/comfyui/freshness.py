"""Keeps ComfyUI's cache from outliving the encoders that filled it.

ComfyUI reuses a node's output while its inputs, and the value of `IS_CHANGED` in it and in every node before it, stay
the same. The server can change without any input changing. So each reply's identity is noted here, and before each run
the loader asks the server whether all of them still hold. The LoRA node can't ask, as `IS_CHANGED` is not given links.
"""

from __future__ import annotations

import functools
import json
import uuid
from typing import Any

from .server import NodeError, Server

# Each costs one small request per run. With more, the cached results are given up instead.
MOST_SETTINGS = 16


class Identities:
    """The identities behind one model's cached results, by their settings: the model, the layer and the LoRAs."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._expire()

    def note(self, settings: dict[str, Any], identity: str) -> None:
        if self._seen.setdefault(json.dumps(settings), identity) != identity:
            self._expire()
            raise NodeError(f"A model or LoRA on {self._server} changed while the workflow was running. Run it again.")

    def version(self) -> str:
        """A value that stays the same only as long as the server would give the same results again."""
        if len(self._seen) > MOST_SETTINGS or not self._all_hold():
            self._expire()
        return self._version

    def _all_hold(self) -> bool:
        try:
            return all(identify(self._server, json.loads(key)) == identity for key, identity in self._seen.items())
        except NodeError:  # the nodes will run again, and report it
            return False

    def _expire(self) -> None:
        self._version = uuid.uuid4().hex
        self._seen: dict[str, str] = {}


@functools.cache
def identities_of(server: Server, model: str) -> Identities:
    return Identities(server)


def identify(server: Server, settings: dict[str, Any]) -> str:
    """The identity that these settings have now. The server checks them, but loads and encodes nothing."""
    return server.request("/v1/tokenize", {"prompts": "", **settings}).json()["identity"]
