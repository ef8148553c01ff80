"""`--lora FILE[:SCALE]`: opens the file, and reads which layers it changes and by what factor."""

import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

from hachimi_ray.checkpoint.adapters.lora_keys import LoraModule, find_modules
from hachimi_ray.checkpoint.configs import Config
from hachimi_ray.checkpoint.fetch.locate import fetch_file_option
from hachimi_ray.checkpoint.formats.files import TensorFile, read_json
from hachimi_ray.checkpoint.formats.folder_layout import WEIGHT_SUFFIXES
from hachimi_ray.errors import CheckpointError, warn_once

_COMPONENTS = {"clip_l": "text_encoder.", "clip_g": "text_encoder_2."}


class Target(NamedTuple):
    """An encoder that LoRAs can change."""

    kind: str
    config: Config
    used: frozenset[str]  # the names of the tensors in use


@dataclass(frozen=True)
class LoraFile:
    file: TensorFile
    modules: list[LoraModule]
    settings: dict[str, dict[str, Any]]  # PEFT's, by tower

    def factor(self, module: LoraModule) -> float:
        """What the module's change is multiplied by: usually alpha over the rank."""
        file, settings = self.file, self.settings[module.tower]
        rank: Any = module.form.rank(module.shapes(file))

        def setting(patterns: str, name: str, default: object) -> Any:
            items = (settings.get(patterns) or {}).items()
            matching = (value for pattern, value in items if re.fullmatch(rf"(.*\.)?({pattern})", module.path))
            return next(matching, settings.get(name, default))

        try:
            if settings.get("peft_type") in ("LOHA", "LOKR"):  # these scale even a LoKr of two full matrices
                alpha, rank = setting("alpha_pattern", "alpha", None), setting("rank_pattern", "r", None)
            elif rank is None:
                return 1.0
            elif "alpha" in module.keys:
                alpha = file.read(module.keys["alpha"])
            else:
                alpha = setting("alpha_pattern", "lora_alpha", rank)
            factor = float(alpha) / (math.sqrt(rank) if settings.get("use_rslora") else rank)
        except CheckpointError:
            raise
        except (ValueError, TypeError, RuntimeError, AttributeError, ZeroDivisionError, re.error):
            factor = math.nan
        if not math.isfinite(factor):
            key = module.keys[module.form.roles[-1]]
            raise CheckpointError(f"{file.name}: the alpha of {key} is not a number. The file is damaged.")
        return factor


def split_scale(spec: str) -> tuple[str, float]:
    path, colon, scale = spec.rpartition(":")
    is_port = re.search(r"[?&]endpoint_override=(\w+://)?[^:&]+:[0-9]{2,}$", spec)
    if not colon or is_port or os.path.exists(spec):
        return spec, 1.0
    try:
        if math.isfinite(float(scale)):
            return path, float(scale)
    except ValueError:
        if not path.endswith(WEIGHT_SUFFIXES):
            return spec, 1.0
    raise CheckpointError(f"The scale in --lora FILE:SCALE is a number such as 0.8, not {scale!r}.")


def lora_name(path: str) -> str:
    """What prompts call the LoRA at this path or URI. Stores record it, so it must not hold a URI's secret."""
    if "://" in path:
        from hachimi_ray.location import redact  # local files need no pyarrow

        path = redact(path)
    return PurePath(path).stem


def lora_scales(specs: Sequence[str]) -> dict[str, float]:
    """The scale of each LoRA by its name. One that changes only the UNet counts too, since a prompt may name it."""
    scales: dict[str, float] = {}
    for path, scale in map(split_scale, specs):
        name = lora_name(path)
        scales[name] = scales.get(name, 0) + scale
    return scales


def open_lora_option(spec: str, targets: Sequence[Target]) -> tuple[LoraFile, float]:
    text, scale = split_scale(spec)
    fetched = fetch_file_option(text, "--lora")
    return read_lora(TensorFile(fetched.path, fetched.name), text, targets), scale


def read_lora(file: TensorFile, text: str, targets: Sequence[Target]) -> LoraFile:
    """`text` is the path or URI that the file came from."""
    modules = find_modules(file)
    if any(key.startswith("lora_te_") for key in file.shapes):
        warn_once(f"{file.name} was trained for Stable Diffusion 1.5, not SDXL. It changes CLIP-L alone.")
    return LoraFile(file, modules, _peft_settings(file, text, modules, targets))


def _peft_settings(
    file: TensorFile, text: str, modules: list[LoraModule], targets: Sequence[Target]
) -> dict[str, dict[str, Any]]:
    """Read PEFT's settings, such as alpha, from diffusers' metadata or from adapter_config.json."""
    if modules and not modules[0].tower:
        shape = modules[0].form.shape(modules[0].shapes(file)) or ()
        widths = shape[:1] if modules[0].layer == "fc2" else shape[1:]
        tower = next((each.kind for each in targets if (each.config.width,) == widths), targets[-1].kind)
        for module in modules:
            module.tower = tower
        beside = text[: text.rfind("/") + 1] + "adapter_config.json"
        return {tower: read_json(fetch_file_option(beside, "This PEFT adapter's").path)}
    try:
        metadata = dict(json.loads(file.metadata.get("lora_adapter_metadata", "{}")))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{file.name} has damaged LoRA metadata. Save or download it again.") from error
    return {
        tower: {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        for tower, prefix in _COMPONENTS.items()
    }
