"""The nodes. They import ComfyUI's modules only when they run, so that this package can be imported without it."""

from __future__ import annotations

import os
import uuid
from pathlib import Path, PureWindowsPath
from typing import Any

from safetensors import safe_open

from .clip import RemoteClip, open_clip
from .freshness import identities_of
from .server import DEFAULT_URL, URL_VARIABLE, NodeError, server_at

_URL = ("STRING", {"default": "", "tooltip": f"The server. If empty, {URL_VARIABLE}, or else {DEFAULT_URL}."})
_LORA_ENCODERS = ("lora_te", "text_encoder")  # what ComfyUI's keys for the text encoders start with, in a LoRA
_CHECKPOINT_ENCODERS = ("conditioner.", "cond_stage_model.", "text_encoders.")  # and in a checkpoint
_SCALES = ("scale_weight", "weight_scale")
_SAMPLED = 32  # values of each tensor, which keeps SD3's thousand tensors well within the server's limit on a body


class ClipLoader:
    DESCRIPTION = "A CLIP that encodes prompts on a hachimi server."
    CATEGORY, FUNCTION, RETURN_TYPES = "loaders/hachimi", "load", ("CLIP",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        tooltip = "The model's name on the server. It may be empty if the server has only one."
        return {"required": {"model_name": ("STRING", {"default": "", "tooltip": tooltip}), "url": _URL}}

    @classmethod
    def IS_CHANGED(cls, model_name: str | None = None, url: str | None = None) -> str:
        if model_name is None or url is None:  # it comes from a link, which ComfyUI does not resolve for this call
            return uuid.uuid4().hex
        return identities_of(server_at(url), model_name.strip()).version()

    def load(self, model_name: str, url: str) -> tuple[RemoteClip]:
        return (open_clip(server_at(url), model_name.strip()),)


class CheckpointLoader:
    DESCRIPTION = "Loads a checkpoint without its text encoders. Its CLIP is the hachimi server's model of that name."
    CATEGORY, FUNCTION, RETURN_TYPES = "loaders/hachimi", "load", ("MODEL", "CLIP", "VAE")

    def __init__(self) -> None:
        # A change on the server runs this node again, which should not read gigabytes again.
        self._loaded: dict[str, tuple[Any, ...]] = {}

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        tooltip = "The server must have a model with this file's name, without the folder and extension."
        return {"required": {"ckpt_name": (_files("checkpoints"), {"tooltip": tooltip}), "url": _URL}}

    @classmethod
    def IS_CHANGED(cls, ckpt_name: str | None = None, url: str | None = None) -> str:
        if ckpt_name is None:
            return uuid.uuid4().hex
        return f"{_stamp('checkpoints', ckpt_name)} {ClipLoader.IS_CHANGED(_stem(ckpt_name), url)}"

    def load(self, ckpt_name: str, url: str) -> tuple[Any, RemoteClip, Any]:
        import comfy.sd

        (clip,) = ClipLoader().load(_served_name("checkpoints", ckpt_name), url)
        if (stamp := _stamp("checkpoints", ckpt_name)) not in self._loaded:
            self._loaded.clear()
            path = _path("checkpoints", ckpt_name)
            model, _, vae, *_ = comfy.sd.load_checkpoint_guess_config(path, output_clip=False)
            self._loaded[stamp] = model, vae, _encoder_samples(path)
        model, vae, samples = self._loaded[stamp]
        if samples:
            _require_same_weights(clip, ckpt_name, samples)
        return model, clip, vae


class LoraLoader:
    DESCRIPTION = "Applies a LoRA to the diffusion model here, and to the text encoders on the hachimi server."
    CATEGORY, FUNCTION, RETURN_TYPES = "loaders/hachimi", "load", ("MODEL", "CLIP")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        strength = ("FLOAT", {"default": 1.0, "min": -100.0, "max": 100.0, "step": 0.01})
        tooltip = "The server's --lora-dir must have this file, unless it changes only the diffusion model."
        inputs = {"model": ("MODEL",), "clip": ("CLIP",), "lora_name": (_files("loras"), {"tooltip": tooltip})}
        return {"required": {**inputs, "strength_model": strength, "strength_clip": strength}}

    @classmethod
    def IS_CHANGED(cls, lora_name: str | None = None, **others: Any) -> str:
        return uuid.uuid4().hex if lora_name is None else _stamp("loras", lora_name)

    def load(
        self, model: Any, clip: Any, lora_name: str, strength_model: float, strength_clip: float
    ) -> tuple[Any, RemoteClip]:
        import nodes

        if not isinstance(clip, RemoteClip):
            raise NodeError("This CLIP is local. Use ComfyUI's own \"Load LoRA\", or connect a hachimi loader's CLIP.")
        if strength_clip and _changes_encoders(_path("loras", lora_name)):
            clip = clip.with_lora(_served_name("loras", lora_name), strength_clip)
        (model,) = nodes.LoraLoaderModelOnly().load_lora_model_only(model, lora_name, strength_model)
        return model, clip


def _files(folder: str) -> list[str]:
    import folder_paths

    return folder_paths.get_filename_list(folder)


def _path(folder: str, name: str) -> str:
    import folder_paths

    return folder_paths.get_full_path_or_raise(folder, name)


def _stamp(folder: str, name: str) -> str:
    status = os.stat(path := _path(folder, name))
    return f"{status.st_size} {status.st_mtime_ns} {uuid.uuid5(uuid.NAMESPACE_URL, path)}"  # it is saved in images


def _stem(name: str) -> str:
    return PureWindowsPath(name).stem  # this takes both kinds of slash


def _served_name(folder: str, name: str) -> str:
    if namesakes := [other for other in _files(folder) if other != name and _stem(other) == _stem(name)]:
        raise NodeError(
            f"{name} and {namesakes[0]} would both be {_stem(name)!r} on the server, so it might use the wrong one. "
            "Rename one of them."
        )
    return _stem(name)


def _changes_encoders(path: str) -> bool:
    if Path(path).suffix != ".safetensors":
        return True
    with safe_open(path, "pt") as file:
        return any(key.startswith(_LORA_ENCODERS) for key in file.keys())  # noqa: SIM118


def _encoder_samples(path: str) -> dict[str, dict[str, Any]]:
    """The first values of each of the text encoders' tensors. The file is mapped, so the rest is not read."""
    import comfy.utils

    tensors, samples = comfy.utils.load_torch_file(path), {}
    for key, tensor in tensors.items():
        if key.startswith(_CHECKPOINT_ENCODERS) and tensor.is_floating_point() and tensor.ndim:
            values = tensor.flatten()[:_SAMPLED].float().nan_to_num()
            scales = [tensors[each] for end in _SCALES if (each := key.removesuffix("weight") + end) in tensors]
            if not scales or scales[0].numel() == 1:
                values = values * scales[0].float().item() if scales else values
                samples[key] = {"shape": list(tensor.shape), "values": values.tolist(), "quantized": bool(scales)}
    return samples


def _require_same_weights(clip: RemoteClip, file: str, samples: dict[str, dict[str, Any]]) -> None:
    reply = clip.server.request("/v1/compare", {"model": clip.model.name, "tensors": samples}).json()
    clip.identities.note({"model": clip.model.name}, reply["identity"])
    if reply["difference"]:
        raise NodeError(
            f"The model {clip.model.name!r} on {clip.server} may not have the text encoders of {file}: "
            f"{reply['difference']}. Give the server this file. To use its encoders anyway, take the CLIP from "
            '"Load CLIP (hachimi)", and the rest from "Load Checkpoint".'
        )
