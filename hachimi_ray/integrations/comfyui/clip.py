"""The stand-in for ComfyUI's `CLIP` object. It tokenizes here, and encodes on the server."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import safetensors.torch
import torch

from .conditioning import conditioning, end_row
from .families import CLIPS, RECIPES, Served
from .freshness import Identities, identify, identities_of
from .server import NodeError, Server
from .tokens import Tokenizer, Tokens, tokenizer_for

_WINDOWS_PER_REQUEST = 32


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
    model: Served
    reader: Tokenizer
    layer_idx: int | None = None
    loras: tuple[tuple[str, float], ...] = ()
    tokenizer_options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def clone(self) -> RemoteClip:
        return dataclasses.replace(self, tokenizer_options=dict(self.tokenizer_options))

    def set_tokenizer_option(self, option_name: str, value: Any) -> None:
        self.tokenizer_options[option_name] = value

    def clip_layer(self, layer_idx: int | None) -> None:
        self.layer_idx = layer_idx

    def with_lora(self, name: str, scale: float) -> RemoteClip:
        clip = dataclasses.replace(self.clone(), loras=(*self.loras, (name, scale)))
        identify(self.server, clip._settings())  # so that a LoRA that the server lacks fails in its own node
        return clip

    def tokenize(self, text: str, return_word_ids: bool = False, **options: Any) -> Tokens:
        if self.tokenizer_options:
            options["tokenizer_options"] = self.tokenizer_options | options.get("tokenizer_options", {})
        return self.reader.tokenize(text, self._embedding_ids, return_word_ids=return_word_ids, **options)

    def encode(self, text: str) -> torch.Tensor:
        return self.encode_from_tokens(self.tokenize(text))

    def encode_from_tokens(self, tokens: Tokens, return_pooled: bool | str = False, return_dict: bool = False) -> Any:
        if return_pooled == "unprojected" and "clip_g" in self.model.clips:
            raise NodeError("A hachimi server has no unprojected pooled vector of bigG. Give this node a local CLIP.")
        empty = functools.partial(self.reader.tokenize, "", self._embedding_ids)
        # Asked each time: ComfyUI keeps this object when the server restarts with another --max-length.
        max_length = self._info()["limits"]["max_length"] if self.model.language else 0
        result = conditioning(self.model, tokens, empty, self._encoded, max_length)
        if result["pooled_output"] is None and self.model.clips:
            result["pooled_output"] = end_row(tokens, empty(), dataclasses.replace(self, layer_idx=-1)._encoded)
        if return_dict:
            return result
        return (result["cond"], result["pooled_output"]) if return_pooled else result["cond"]

    def encode_from_tokens_scheduled(
        self, tokens: Tokens, unprojected: bool = False, add_dict: dict[str, Any] | None = None, show_pbar: bool = True
    ) -> list[list[Any]]:
        extras = self.encode_from_tokens(tokens, "unprojected" if unprojected else True, return_dict=True)
        return [[extras.pop("cond"), extras | (add_dict or {})]]

    def __getattr__(self, name: str) -> Any:
        raise NeedsLocalEncoder(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dataclass_fields__:  # it would have no effect
            raise NeedsLocalEncoder(name)
        super().__setattr__(name, value)

    def _settings(self) -> dict[str, Any]:
        """Only what differs from the model as it is served, because a quantized model refuses these fields."""
        model, settings = self.model, dict[str, Any](model=self.model.name)
        if self.layer_idx is not None and not model.recipe.skips:
            raise NodeError(
                "For this model, ComfyUI's clip skip also changes the language model's layer, which a hachimi server "
                'does not do. Remove "CLIP Set Last Layer".'
            )
        layer = model.recipe.layer if self.layer_idx is None else self.layer_idx
        if model.layer not in (None, layer):
            settings["layer"] = layer
        if self.loras:
            settings["loras"] = [{"name": name, "scale": scale} for name, scale in self.loras]
        return settings

    def _info(self) -> dict[str, Any]:
        info = self.server.about("/info", self.model.name).json()
        self.identities.note({"model": self.model.name}, info["identity"])
        return info

    def _embedding_ids(self, name: str) -> dict[str, list[int]]:
        if not self.model.clips:
            raise NodeError(f"This model has no CLIP encoder, so embedding:{name} can't apply. Remove it.")
        if not (ids := self._info()["encoder"]["embeddings"].get(name.lower())):
            raise NodeError(f"The server has no embedding {name!r}. Start it with --embedding FILE, or remove that.")
        return {kind: ids.get(kind, ids[self.model.clips[0]]) for kind in CLIPS}

    def _encoded(self, windows: list[list[list[int]]]) -> list[tuple[torch.Tensor, Any]]:
        """Each window is sent as a prompt of its own, so that the server neither pads nor cuts anything."""
        encoded: list[tuple[torch.Tensor, Any]] = []
        for start in range(0, len(windows), _WINDOWS_PER_REQUEST):
            part = [[[ids] for ids in window] for window in windows[start : start + _WINDOWS_PER_REQUEST]]
            reply = self.server.request("/v1/encode", {"input_ids": part, **self._settings()})
            self.identities.note({"model": self.model.name}, reply.headers["X-Model-Identity"])
            self.identities.note(self._settings(), reply.headers["X-Encoder-Identity"])
            outputs = {name: tensor.float() for name, tensor in safetensors.torch.load(reply.content).items()}
            encoded += zip(outputs["text_embeds"], outputs.get("pooled_text_embeds", [None] * len(part)), strict=True)
        return encoded


def open_clip(server: Server, name: str) -> RemoteClip:
    entry, identities = server.find_model(name), identities_of(server, name)
    if entry["family"] not in RECIPES:
        raise NodeError(
            f"The model {entry['name']!r} on {server} is of the family {entry['family']}, and these nodes are for "
            f"{', '.join(RECIPES)}. Use one of ComfyUI's own loaders."
        )
    model = Served.of(entry)
    identities.note({"model": model.name}, entry["identity"])
    recipe = model.recipe
    if recipe.unprojected and recipe.unprojected in server.about("/info", model.name).json()["encoder"]["projected"]:
        raise NodeError(
            f"The CLIP-L of {model.name!r} on {server} has a text projection, which ComfyUI leaves out for this model. "
            "Start the server with --encoder-file and a clip_l.safetensors that has none, such as Stability AI's."
        )
    pieces = server.about("/v1/sentencepiece", model.name).content if recipe.sentencepiece else None
    return RemoteClip(server, identities, model, tokenizer_for(recipe.tokenizer, pieces))
