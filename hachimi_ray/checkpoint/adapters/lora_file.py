"""`--lora FILE[:SCALE]`: opens the file, and reads which layers it changes and by what factor."""

import functools
import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, NamedTuple

from hachimi_ray.checkpoint.adapters.lora_forms import magnitude_shapes
from hachimi_ray.checkpoint.adapters.lora_keys import PEFT_LABEL, LoraModule, find_modules, other_family, two_loras
from hachimi_ray.checkpoint.configs import Config, Shape, TowerConfig
from hachimi_ray.checkpoint.fetch.locate import fetch_file_option
from hachimi_ray.checkpoint.formats.files import TensorFile, read_json
from hachimi_ray.checkpoint.formats.folder_layout import WEIGHT_SUFFIXES
from hachimi_ray.checkpoint.keys import KeyTable
from hachimi_ray.errors import CheckpointError, warn_once
from hachimi_ray.families.family import KINDS, Family, Slot
from hachimi_ray.families.registry import FAMILIES

_PROJECTION = "projection.weight"


class Target(NamedTuple):
    """An encoder that LoRAs can change."""

    kind: str
    config: Config
    used: frozenset[str]  # the names of the tensors in use


class Place(NamedTuple):
    """The rows of one of our tensors that are a layer in transformers."""

    kind: str  # of its encoder
    tensor: str
    first_row: int
    shape: Shape


@dataclass(frozen=True)
class LoraFile:
    file: TensorFile
    modules: list[tuple[LoraModule, Place]]
    settings: dict[str, dict[str, Any]]  # PEFT's, by the label of the keys that they apply to
    objection: str | None  # why it should not be used with this family, although its layers fit

    def factor(self, module: LoraModule) -> float:
        """What the module's change is multiplied by: usually alpha over the rank."""
        file, settings = self.file, self.settings[module.label]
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
            raise CheckpointError(f"{file.name}: the alpha of {module.key} is not a number. The file is damaged.")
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


def open_lora_option(spec: str, family: Family, targets: Sequence[Target]) -> tuple[LoraFile, float]:
    text, scale = split_scale(spec)
    fetched = fetch_file_option(text, "--lora")
    return read_lora(TensorFile(fetched.path, fetched.name), text, family, targets), scale


def read_lora(file: TensorFile, text: str, family: Family, targets: Sequence[Target]) -> LoraFile:
    """Find the layer of each of the file's encoder keys. `text` is the path or URI that the file came from."""
    modules, objection = find_modules(file), None
    if title := other_family(file, modules, family):
        objection = f"{file.name} is a LoRA for {title}, not for {family.title}. Use a LoRA for this model."
    slots = {slot.kind: slot for slot in family.slots}
    placed: dict[Place, LoraModule] = {}
    # A refiner takes the LoRAs of its base model, and SD3 those with T5 even when it runs without.
    present = {target.kind for target in targets}
    absent = [slot for slot in FAMILIES[family.refines or family.name].slots if slot.kind not in present]
    for module in modules:
        allowed = [target for target in targets if module.may_be_for(slots[target.kind])]
        if place := next(filter(None, (_fitting(file, module, each, slots[each.kind]) for each in allowed)), None):
            if placed.setdefault(place, module) is not module:
                raise two_loras(file, module.key)
        elif not allowed and (slot := next(filter(module.may_be_for, absent), None)):
            warn_once(f"{file.name} also has weights for {slot.title}, which this model runs without.")
        else:
            shapes = " and ".join(str(list(shape)) for role, shape in module.shapes(file).items() if role != "alpha")
            raise CheckpointError(
                objection
                or f"{file.name} was trained for another model: {module.key}, with shapes {shapes}, fits no layer of "
                f"this checkpoint's {' or '.join(KINDS[target.kind].title for target in allowed or targets)}."
            )
    settings = {label: _peft_settings(file, text, label) for label in {module.label for module in modules}}
    return LoraFile(file, [(module, place) for place, module in placed.items()], settings, objection)


def _fitting(file: TensorFile, module: LoraModule, target: Target, slot: Slot) -> Place | None:
    """The module's place in this encoder, if it has one."""
    if (place := _places(target.kind, target.config).get(module.flat_name)) is None:
        return None
    shapes = module.shapes(file)
    shape = module.form.shape(shapes) or ()
    if place.tensor == _PROJECTION and place.tensor not in target.used:
        # Some trainers adapt a projection that the family never runs, and that files may lack.
        return place if slot.pooled != "projected" and shape[1:] == place.shape[1:] else None
    return place if shape == place.shape and shapes.get("magnitude") in (None, *magnitude_shapes(shape)) else None


@functools.lru_cache(maxsize=16)
def _places(kind: str, config: Config) -> dict[str, Place]:
    """By the parameter's name in transformers, with underscores for dots."""
    if isinstance(config, TowerConfig):
        config = replace(config, projection=config.projection or config.width)
    table, places = KeyTable(KINDS[kind].architecture), {}
    for name, (rows, *others) in config.tensor_shapes().items():
        keys = table.keys(name)
        for n, key in enumerate(keys):
            places[key.replace(".", "_")] = Place(kind, name, n * rows // len(keys), (rows // len(keys), *others))
    return places


def _peft_settings(file: TensorFile, text: str, label: str) -> dict[str, Any]:
    """Read PEFT's settings, such as alpha, from adapter_config.json or from diffusers' metadata."""
    if label == PEFT_LABEL:
        beside = text[: text.rfind("/") + 1] + "adapter_config.json"
        return read_json(fetch_file_option(beside, "This PEFT adapter's").path)
    try:
        metadata = dict(json.loads(file.metadata.get("lora_adapter_metadata", "{}")))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{file.name} has damaged LoRA metadata. Save or download it again.") from error
    return {key.removeprefix(label): value for key, value in metadata.items() if key.startswith(label)}
