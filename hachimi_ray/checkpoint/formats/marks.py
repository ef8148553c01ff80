"""Recognizes the diffusion model beside the text encoders. Several models use one encoder, each in its own way."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path

from hachimi_ray.checkpoint.formats.files import TensorFile, read_json
from hachimi_ray.checkpoint.formats.folder_layout import MODEL_INDEX
from hachimi_ray.errors import CheckpointError

_UNKNOWN = "unknown"
_ADAPTER = re.compile(r"lora|lokr_|hada_|\.(alpha|diff|diff_b)$")  # whose keys are named after the model's
_PREFIX = "model.diffusion_model."
# What only this model's keys start with, by its title. A model comes before any whose keys it also has.
_TENSORS: dict[str | None, str] = {
    "FLUX.2": "double_stream_modulation_img.",
    "Chroma": "distilled_guidance_layer.",
    "Hunyuan": "txt_in.individual_token_refiner.",
    "Z-Image-Omni": "siglip_pad_token",
    "FLUX.1": "double_blocks.",
    "Stable Diffusion 3": "joint_blocks.",
    "Wan": "head.modulation",
    "Z-Image": "cap_pad_token",
    "Qwen-Image": "txt_norm.",
    None: "input_blocks.",  # a UNet, whose checkpoint names its encoders in a way that tells the family
}
# The models that have a supported family's encoders but read prompts differently, with their classes in diffusers.
_UNSUPPORTED = {
    "FLUX.2": "Flux2",
    "Chroma": "Chroma",
    "Hunyuan": "Hunyuan(Video|Image)",
    "Z-Image-Omni": "ZImageOmni",
    "Qwen-Image-Edit": "QwenImageEdit",
}


def diffusion_model(keys: Collection[str]) -> tuple[str | None, str | None]:
    """The title of the diffusion model that has some of these keys, if any, and a key that alone would tell it."""
    own = [key for key in keys if not _ADAPTER.search(key)]
    for title, start in _TENSORS.items():
        if found := next((key for key in own if key.startswith((start, _PREFIX + start))), None):
            return title, found
    found = next((key for key in own if key.startswith(_PREFIX)), None)
    return found and _UNKNOWN, found


def unsupported_model(path: Path, name: str) -> str | None:
    """The title of the model in this file or diffusers folder, if it is known not to be of any family."""
    with contextlib.suppress(CheckpointError):  # a family's reader says what is wrong with a file
        if not path.is_dir():
            title = diffusion_model(TensorFile(path, name).shapes)[0]
            return title if title in _UNSUPPORTED else None
        descriptions = (path / MODEL_INDEX, path / "transformer" / "config.json")
        classes = [str(read_json(file).get("_class_name")) for file in descriptions if file.exists()]
        return next((title for title, start in _UNSUPPORTED.items() for each in classes if re.match(start, each)), None)
    return None
