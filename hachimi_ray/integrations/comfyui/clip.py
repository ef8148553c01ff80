"""The stand-in for ComfyUI's `CLIP` object. It tokenizes here, encodes on the server, and applies the weights here."""

from __future__ import annotations

import dataclasses
from typing import Any

import safetensors.torch
import torch

from .freshness import Identities, identify, identities_of
from .server import NodeError, Server
from .tokens import Tokens, tokenize

DEFAULT_LAYER = -2
_WINDOWS_PER_REQUEST = 32
_ENCODERS = {"clip_l": "l", "clip_g": "g"}  # the server's names, and ComfyUI's


class NeedsLocalEncoder(NodeError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` and `copy` work."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"This node needs local text encoders (it uses CLIP's `{name}`), but this CLIP runs on a hachimi server. "
            'For a LoRA, use "Load LoRA (hachimi)". Give any other such node a CLIP from one of ComfyUI\'s own loaders.'
        )


@dataclasses.dataclass(eq=False)
class RemoteClip:
    """The methods and `layer_idx` are those of ComfyUI's class. A node that reads or sets anything else fails."""

    server: Server
    identities: Identities
    model: str
    encoders: tuple[str, ...]
    served_layer: int
    layer_idx: int | None = None
    loras: tuple[tuple[str, float], ...] = ()

    def clone(self) -> RemoteClip:
        return dataclasses.replace(self)

    def clip_layer(self, layer_idx: int | None) -> None:
        self.layer_idx = layer_idx

    def with_lora(self, name: str, scale: float) -> RemoteClip:
        clip = dataclasses.replace(self, loras=(*self.loras, (name, scale)))
        identify(self.server, clip._settings())  # so that a LoRA that the server lacks fails in its own node
        return clip

    def tokenize(self, text: str, return_word_ids: bool = False, **options: Any) -> Tokens:
        return tokenize(text, self._embedding_ids, return_word_ids=return_word_ids, **options)

    def encode(self, text: str) -> torch.Tensor:
        return self.encode_from_tokens(self.tokenize(text))

    def encode_from_tokens(self, tokens: Tokens, return_pooled: bool | str = False, return_dict: bool = False) -> Any:
        if return_pooled == "unprojected":
            raise NodeError("A hachimi server has no unprojected pooled vector. Give this node a local CLIP.")
        states, pooled = self._weighted(tokens)
        if return_dict:
            return {"cond": states, "pooled_output": pooled}
        return (states, pooled) if return_pooled else states

    def encode_from_tokens_scheduled(
        self, tokens: Tokens, unprojected: bool = False, add_dict: dict[str, Any] | None = None, show_pbar: bool = True
    ) -> list[list[Any]]:
        states, pooled = self.encode_from_tokens(tokens, "unprojected" if unprojected else True)
        return [[states, {"pooled_output": pooled, **(add_dict or {})}]]

    def __getattr__(self, name: str) -> Any:
        raise NeedsLocalEncoder(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dataclass_fields__:  # it would have no effect
            raise NeedsLocalEncoder(name)
        super().__setattr__(name, value)

    def _settings(self) -> dict[str, Any]:
        """Only what differs from the model as it is served, because a quantized model refuses these fields."""
        settings: dict[str, Any] = {"model": self.model}
        if (layer := DEFAULT_LAYER if self.layer_idx is None else self.layer_idx) != self.served_layer:
            settings["layer"] = layer
        if self.loras:
            settings["loras"] = [{"name": name, "scale": scale} for name, scale in self.loras]
        return settings

    def _embedding_ids(self, name: str) -> dict[str, list[int]]:
        body = {"prompts": f"embedding:{name}", "dialect": "comfyui", **self._settings()}
        reply = self.server.request("/v1/tokenize", body).json()
        self.identities.note(self._settings(), reply["identity"])
        (prompt,) = reply["prompts"]
        if prompt["truncated"]:
            raise NodeError(f"embedding:{name} is longer than the server allows. Raise its --max-windows.")
        ids = {key: [id_ for window in windows for id_ in window[1:-1]] for key, windows in prompt["ids"].items()}
        return {key: ids.get(key, ids["clip_g"])[: prompt["tokens"]] for key in _ENCODERS}

    def _weighted(self, tokens: Tokens) -> tuple[torch.Tensor, torch.Tensor]:
        windows = self._table(tokens, 0)  # [window, encoder, place]
        weights = self._table(tokens, 1).float()
        weighted = bool((weights != 1).any())
        if weighted:
            windows = torch.cat([windows, self._table(self.tokenize(""), 0)])
        states, pooled = self._encoded(windows.long())  # [window, place, channel], [window, bigG's channels]
        if weighted:
            states, empty = states[:-1], states[-1]
            scale = weights[:, 0, :, None].expand_as(states).clone()
            scale[..., -pooled.shape[1] :] = weights[:, -1, :, None]
            states = torch.where(scale == 1, states, empty + scale * (states - empty))
        if not states.isfinite().all():
            raise NodeError("A weight in this prompt is too large or is not a number. Use one such as (word:1.2).")
        return states.flatten(0, 1)[None], pooled[:1]

    def _table(self, tokens: Tokens, column: int) -> torch.Tensor:
        try:
            rows = [[[place[column] for place in window] for window in tokens[_ENCODERS[key]]] for key in self.encoders]
            return torch.tensor(rows, dtype=torch.float64).transpose(0, 1)
        except (LookupError, TypeError, ValueError):
            raise NodeError(
                "These tokens are not token ids in an equal number of windows for each of SDXL's encoders. "
                "Tokenize with this same CLIP, or give this node a local one."
            ) from None

    def _encoded(self, windows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each window is sent as a prompt of its own, so that the server neither pads nor cuts anything."""
        replies = []
        for part in windows.split(_WINDOWS_PER_REQUEST):
            reply = self.server.request("/v1/encode", {"input_ids": part[:, :, None].tolist(), **self._settings()})
            self.identities.note({"model": self.model}, reply.headers["X-Model-Identity"])
            self.identities.note(self._settings(), reply.headers["X-Encoder-Identity"])
            replies.append(safetensors.torch.load(reply.content))
        states = torch.cat([reply["text_embeds"] for reply in replies])
        return states.float(), torch.cat([reply["pooled_text_embeds"] for reply in replies]).float()


def open_clip(server: Server, name: str) -> RemoteClip:
    model, identities = server.find_model(name), identities_of(server, name)
    if model["encoders"] not in (["clip_l", "clip_g"], ["clip_g"]):
        raise NodeError(
            f"These nodes are only for SDXL and its refiner, but the model {model['name']!r} on {server} has the "
            f"encoders {', '.join(model['encoders'])}. Name an SDXL model, or use one of ComfyUI's own loaders."
        )
    identities.note({"model": model["name"]}, model["identity"])
    return RemoteClip(server, identities, model["name"], tuple(model["encoders"]), model["layer"])
