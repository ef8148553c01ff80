"""What kohya makes of the checkpoint that a store was extracted from. Only headers are read, without torch.

A checkpoint that is not on this machine is judged by its name.
"""

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

from hachimi_ray.exports.stamps import read_safetensors_header
from hachimi_ray.location import Location

_SINGLE_FILES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin")


def is_schnell(model: str) -> bool:
    """FLUX.1 schnell has the same encoders as dev. kohya tells it by its transformer, which takes no guidance."""
    path = Path(model)
    if path.is_absolute():
        with contextlib.suppress(OSError, ValueError):
            return not json.loads((path / "transformer/config.json").read_bytes()).get("guidance_embeds")
        names = _tensor_names(path.glob("*.safetensors") if os.path.isdir(path) else [path])
        if any("double_blocks." in name or "single_transformer_blocks." in name for name in names):
            return not any("guidance_in." in name or "guidance_embedder." in name for name in names)
    return "schnell" in path.name.lower()


def has_other_pooled_vectors(model: str) -> bool:
    """Whether kohya's differ from those of diffusers, because it leaves a bare `text_projection` untransposed."""
    path = Path(model)
    if not (path.is_absolute() and os.path.exists(path)):
        return path.suffix.lower() in _SINGLE_FILES
    if os.path.isdir(path):  # kohya can't load any other folder, so it probably gets the file that this was made from
        return not os.path.isdir(path / "text_encoder_2")
    return not any(name.endswith(".model.text_projection.weight") for name in _tensor_names([path]))


def _tensor_names(files: Iterable[Path]) -> set[str]:
    names = set[str]()
    for file in files:
        with contextlib.suppress(OSError):
            names.update(Location(file).use(read_safetensors_header).tensors)
    return names
