"""`--lora FILE[:SCALE]`: validates a LoRA against the encoders, and merges it into their weights."""

import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hachimi_ray.checkpoint.adapters.lora_keys import BUNDLED, LoraModule, find_modules
from hachimi_ray.checkpoint.config import TITLES, Shape, TowerConfig, tensor_shapes
from hachimi_ray.checkpoint.fetch.locate import WEIGHT_SUFFIXES, fetch_adapter
from hachimi_ray.checkpoint.formats.files import TensorFile, read_json
from hachimi_ray.checkpoint.formats.stored_tower import tensor_digest
from hachimi_ray.checkpoint.memo import digest, remembered
from hachimi_ray.checkpoint.notices import warn_once
from hachimi_ray.errors import CheckpointError

if TYPE_CHECKING:
    from torch import Tensor

_COMPONENTS = {"clip_l": "text_encoder.", "clip_g": "text_encoder_2."}


@dataclass(frozen=True)
class Update:
    """Adds `factor * up @ down` to a tensor's rows from `row` on."""

    tower: str
    tensor: str
    row: int
    down: str
    up: str
    factor: float


@dataclass(frozen=True)
class Lora:
    file: TensorFile
    scale: float
    updates: tuple[Update, ...]
    fingerprint: str

    @property
    def identity(self) -> str:
        return f"{self.fingerprint}:{self.scale!r}"

    def merge(self, tower: str, name: str, tensor: "Tensor") -> "Tensor":
        for update in self.updates:
            if (update.tower, update.tensor) == (tower, name):
                tensor = tensor.float()
                up, down = self.file.read(update.up).float(), self.file.read(update.down).float()
                tensor[update.row : update.row + len(up)].addmm_(up, down, alpha=self.scale * update.factor)
        return tensor


def open_loras(specs: Sequence[str], towers: Sequence[TowerConfig], depths: Sequence[int]) -> list[Lora]:
    """Open the LoRAs that change the encoders, sorted so that file names and argument order do not matter."""
    loras = (_open(spec, towers, depths) for spec in specs)
    return sorted((lora for lora in loras if lora.updates and lora.scale), key=lambda lora: lora.identity)


def split_scale(spec: str) -> tuple[str, float]:
    path, colon, scale = spec.rpartition(":")
    if not colon or os.path.exists(spec):
        return spec, 1.0
    try:
        if math.isfinite(float(scale)):
            return path, float(scale)
    except ValueError:
        if not path.endswith(WEIGHT_SUFFIXES):
            return spec, 1.0
    raise CheckpointError(f"The scale in --lora FILE:SCALE is a number such as 0.8, not {scale!r}.")


def _open(spec: str, towers: Sequence[TowerConfig], depths: Sequence[int]) -> Lora:
    text, scale = split_scale(spec)
    fetched = fetch_adapter(text, "--lora")
    file = TensorFile(fetched.path, fetched.name)
    modules = find_modules(file)
    settings = _peft_settings(file, text, modules, towers)
    if any(key.startswith("lora_te_") for key in file.shapes):
        warn_once(f"{file.name} was trained for Stable Diffusion 1.5, not SDXL. It changes CLIP-L alone.")
    if bundled := sorted({key.split(".")[1] for key in file.shapes if key.startswith(BUNDLED)}):
        warn_once(
            f"{file.name} also holds textual inversions ({', '.join(bundled)}), which --lora does not load. "
            "Pass each one to --embedding as a separate file."
        )

    placed: list[tuple[LoraModule, int]] = []
    for config, depth in zip(towers, depths, strict=True):
        present, used = tensor_shapes(config, config.layers), tensor_shapes(config, depth)
        for module in modules:
            # SDXL never runs CLIP-L's projection, though some trainers adapt it.
            if module.tower == config.name and (module.block is not None or config.projection):
                row = _first_row(file, module, present.get(module.tensor))
                if module.tensor in used:
                    placed.append((module, row))
    if not placed:
        warn_once(f"{file.name} has no text-encoder weights that this model uses, so it changes no embedding.")
        return Lora(file, scale, (), "")

    def measure() -> dict[str, Any]:
        factors = [_factor(file, module, settings[module.tower]) for module, _ in placed]
        values = {
            f"{module.tower} {module.tensor} {row}": [factor, *(hashed(module.keys[role]) for role in ("down", "up"))]
            for (module, row), factor in zip(placed, factors, strict=True)
        }
        return {"factors": factors, "fingerprint": digest(values)}

    def hashed(key: str) -> str:
        return tensor_digest(file.read(key), f"{file.name}: the tensor {key}")

    question = ["lora", settings, [[module.tower, module.keys, row] for module, row in placed]]
    measured = remembered(question, [file.path], measure)
    updates = tuple(
        Update(module.tower, module.tensor, row, module.keys["down"], module.keys["up"], factor)
        for (module, row), factor in zip(placed, measured["factors"], strict=True)
    )
    return Lora(file, scale, updates, measured["fingerprint"])


def _first_row(file: TensorFile, module: LoraModule, shape: Shape | None) -> int:
    """Check that the module fits our tensor of this shape, and return the first row that it changes."""
    down, up = (file.shapes[module.keys[role]] for role in ("down", "up"))
    fused = module.linear in ("q", "k", "v")
    if shape and down and down[0]:
        rows = shape[0] // 3 if fused else shape[0]
        if (down, up) == ((down[0], shape[1]), (rows, down[0])):
            return rows * "qkv".index(module.linear) if fused else 0
    raise CheckpointError(
        f"{file.name} was trained for another model: {module.keys['down']}, with shapes {list(down)} and {list(up)}, "
        f"fits no layer of this checkpoint's {TITLES[module.tower]} encoder."
    )


def _peft_settings(
    file: TensorFile, text: str, modules: list[LoraModule], towers: Sequence[TowerConfig]
) -> dict[str, dict[str, Any]]:
    """Read PEFT's settings, such as alpha, from diffusers' metadata or from adapter_config.json."""
    if modules and not modules[0].tower:
        module = modules[0]
        widths = file.shapes[module.keys["up"]][:1] if module.linear == "fc2" else file.shapes[module.keys["down"]][1:]
        tower = next((tower.name for tower in towers if (tower.width,) == widths), towers[-1].name)
        for module in modules:
            module.tower = tower
        beside = text[: text.rfind("/") + 1] + "adapter_config.json"
        return {tower: read_json(fetch_adapter(beside, "This PEFT adapter's").path)}
    try:
        metadata = dict(json.loads(file.metadata.get("lora_adapter_metadata", "{}")))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{file.name} has damaged LoRA metadata. Save or download it again.") from error
    return {
        tower: {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        for tower, prefix in _COMPONENTS.items()
    }


def _factor(file: TensorFile, module: LoraModule, settings: dict[str, Any]) -> float:
    rank = file.shapes[module.keys["down"]][0]
    try:
        if "alpha" in module.keys:
            alpha = float(file.read(module.keys["alpha"]))
        else:
            patterns = (settings.get("alpha_pattern") or {}).items()
            matching = (value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module.path))
            alpha = float(next(matching, settings.get("lora_alpha", rank)))
    except (ValueError, TypeError, RuntimeError, AttributeError, re.error):
        alpha = math.nan
    if not math.isfinite(alpha):
        raise CheckpointError(f"{file.name}: the alpha of {module.keys['down']} is not a number. The file is damaged.")
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
