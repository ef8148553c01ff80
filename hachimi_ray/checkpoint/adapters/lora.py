"""Validates a LoRA against the encoders, hashes it, and merges it into their weights."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hachimi_ray.checkpoint.adapters.lora_file import LoraFile, Target, read_lora
from hachimi_ray.checkpoint.adapters.lora_forms import LORA, Form, apply, magnitude_shapes
from hachimi_ray.checkpoint.adapters.lora_keys import LoraModule
from hachimi_ray.checkpoint.configs import Shape
from hachimi_ray.checkpoint.formats.files import TensorFile, tensor_digest
from hachimi_ray.errors import CheckpointError, warn_once
from hachimi_ray.families.family import KINDS
from hachimi_ray.hashing import digest, file_state, remembered

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Update:
    """Changes some rows of one of our tensors."""

    rows: slice
    form: Form
    keys: dict[str, str]  # by role
    factor: float

    @property
    def is_low_rank(self) -> bool:
        return self.form == LORA and "magnitude" not in self.keys


class LowRank(NamedTuple):
    """Adds `scale * up @ down` to some rows of a matrix."""

    rows: slice
    up: "Tensor"  # [rows, rank]
    down: "Tensor"  # [rank, columns]
    scale: float


@dataclass(frozen=True)
class Lora:
    file: TensorFile
    scale: float
    updates: dict[tuple[str, str], list[Update]]  # by tower and tensor
    fingerprint: str

    @property
    def identity(self) -> str:
        return f"{self.fingerprint}:{self.scale!r}"

    @property
    def commutes(self) -> bool:
        """Whether it only adds to the weights. A DoRA also rescales what was merged before it."""
        return not any("magnitude" in update.keys for updates in self.updates.values() for update in updates)

    def merge(self, tower: str, name: str, tensor: "Tensor") -> "Tensor":
        for update in self.updates.get((tower, name), ()):
            tensor = tensor.float()
            tensors = {role: self.file.read(key).float() for role, key in update.keys.items() if role != "alpha"}
            apply(tensor[update.rows], update.form, tensors, update.factor, self.scale)
        return tensor


def in_merge_order(loras: Sequence[Lora]) -> list[Lora]:
    """The LoRAs that change anything. Neighbours that commute are sorted, so that their order does not matter."""
    runs = itertools.groupby((lora for lora in loras if lora.updates and lora.scale), lambda lora: lora.commutes)
    return [lora for commute, run in runs for lora in (sorted(run, key=lambda each: each.identity) if commute else run)]


def low_rank_terms(loras: Sequence[Lora], tower: str, name: str, shape: Shape) -> list[LowRank]:
    """All that the LoRAs add to a matrix. Empty if it is not of that form, or if it would be larger than the matrix."""
    updates = [(lora, update) for lora in loras for update in lora.updates.get((tower, name), ())]
    if not all(update.is_low_rank for _, update in updates):
        return []
    sizes = (math.prod(lora.file.shapes[update.keys[role]]) for lora, update in updates for role in LORA.roles)
    if sum(sizes) >= math.prod(shape):
        return []
    return [
        LowRank(each.rows, lora.file.read(each.keys["up"]), lora.file.read(each.keys["down"]), lora.scale * each.factor)
        for lora, each in updates
    ]


def place_lora(opened: LoraFile, scale: float, targets: Sequence[Target]) -> Lora:
    """Find the tensors that the file changes, among those that are in use."""
    file = opened.file
    placed: list[tuple[LoraModule, slice]] = []
    for kind, config, used in targets:
        present = config.tensor_shapes()
        for module in opened.modules:
            # Some trainers adapt a final norm and a projection that the family never runs, and that files may lack.
            if module.tower == kind and (module.block is not None or f"{module.layer}.weight" in used):
                rows = _rows(file, module, present.get(module.tensor))
                if module.tensor in used:
                    placed.append((module, rows))
    if not placed:
        warn_once(f"{file.name} has no text-encoder weights that this model uses, so it changes no embedding.")
        return Lora(file, scale, {}, "")

    def measure() -> dict[str, Any]:
        factors = [opened.factor(module) for module, _ in placed]
        values = {
            f"{module.tower} {module.tensor} {rows.start}": [factor, *_hashes(file, module)]
            for (module, rows), factor in zip(placed, factors, strict=True)
        }
        return {"factors": factors, "fingerprint": digest(values)}

    question = ["lora", opened.settings, [[module.tower, module.keys, rows.start] for module, rows in placed]]
    measured = remembered(question, [file.path], measure)
    file.require_unchanged()  # or the cached hash could be that of the file which replaced it
    updates: dict[tuple[str, str], list[Update]] = {}
    for (module, rows), factor in zip(placed, measured["factors"], strict=True):
        updates.setdefault((module.tower, module.tensor), []).append(Update(rows, module.form, module.keys, factor))
    return Lora(file, scale, updates, measured["fingerprint"])


def open_local_lora(path: Path, scale: float, targets: tuple[Target, ...]) -> Lora:
    """Like `place_lora`, but calls for the same unchanged file share what was read, whatever their scales."""
    settings = path.with_name("adapter_config.json")  # a PEFT adapter's alpha is there
    file_states = file_state(path), settings.exists() and file_state(settings)
    return replace(_recently_placed(path, file_states, targets), scale=scale)


@functools.lru_cache(maxsize=64)  # each holds its file's header, of about a megabyte
def _recently_placed(path: Path, file_states: object, targets: tuple[Target, ...]) -> Lora:
    return place_lora(read_lora(TensorFile(path, path.name), str(path), targets), 1.0, targets)


def _hashes(file: TensorFile, module: LoraModule) -> list[object]:
    """A module's part of the fingerprint. Stores record that, so it must never change."""
    keys = {role: key for role, key in module.keys.items() if role != "alpha"}
    hashes = {role: tensor_digest(file.read(key), f"{file.name}: the tensor {key}") for role, key in keys.items()}
    if keys.keys() == {"down", "up"}:
        return [hashes["down"], hashes["up"]]
    # The same values in another shape are another LoKr, or a DoRA on the other axis.
    return [{role: [file.shapes[key][0], hashes[role]] for role, key in keys.items()}]


def _rows(file: TensorFile, module: LoraModule, ours: Shape | None) -> slice:
    """Check that the module fits our tensor of this shape, and return the rows that it changes."""
    shapes = module.shapes(file)
    if ours:
        shape = (ours[0] // 3, *ours[1:]) if module.is_fused else ours
        if module.form.shape(shapes) == shape and shapes.get("magnitude") in (None, *magnitude_shapes(shape)):
            first = shape[0] * "qkv".index(module.layer) if module.is_fused else 0
            return slice(first, first + shape[0])
    found = " and ".join(str(list(shape)) for role, shape in shapes.items() if role != "alpha")
    raise CheckpointError(
        f"{file.name} was trained for another model: {module.keys[module.form.roles[-1]]}, with shapes {found}, "
        f"fits no layer of this checkpoint's {KINDS[module.tower].title} encoder."
    )
