"""Hashes the part of a LoRA that is in use, and merges it into the encoders' weights."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hachimi_ray.checkpoint.adapters.lora_file import LoraFile, Target, read_lora
from hachimi_ray.checkpoint.adapters.lora_forms import LORA, Form, apply
from hachimi_ray.checkpoint.adapters.lora_keys import LoraModule
from hachimi_ray.checkpoint.configs import Shape
from hachimi_ray.checkpoint.formats.files import TensorFile, tensor_digest
from hachimi_ray.errors import CheckpointError, warn_once
from hachimi_ray.families.family import Family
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
    updates: dict[tuple[str, str], list[Update]]  # by the kind of encoder and the tensor's name
    fingerprint: str

    @property
    def identity(self) -> str:
        return f"{self.fingerprint}:{self.scale!r}"

    @property
    def commutes(self) -> bool:
        """Whether it only adds to the weights. A DoRA also rescales what was merged before it."""
        return not any("magnitude" in update.keys for updates in self.updates.values() for update in updates)

    def merge(self, kind: str, name: str, tensor: "Tensor") -> "Tensor":
        for update in self.updates.get((kind, name), ()):
            tensor = tensor.float()
            tensors = {role: self.file.read(key).float() for role, key in update.keys.items() if role != "alpha"}
            apply(tensor[update.rows], update.form, tensors, update.factor, self.scale)
        return tensor


def in_merge_order(loras: Sequence[Lora]) -> list[Lora]:
    """The LoRAs that change anything. Neighbours that commute are sorted, so that their order does not matter."""
    runs = itertools.groupby((lora for lora in loras if lora.updates and lora.scale), lambda lora: lora.commutes)
    return [lora for commute, run in runs for lora in (sorted(run, key=lambda each: each.identity) if commute else run)]


def low_rank_terms(loras: Sequence[Lora], kind: str, name: str, shape: Shape) -> list[LowRank]:
    """All that the LoRAs add to a matrix. Empty if it is not of that form, or if it would be larger than the matrix."""
    updates = [(lora, update) for lora in loras for update in lora.updates.get((kind, name), ())]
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
    file, used = opened.file, {target.kind: target.used for target in targets}
    placed = [(module, place) for module, place in opened.modules if place.tensor in used[place.kind]]
    if not placed:
        warn_once(f"{file.name} has no text-encoder weights that this model uses, so it changes no embedding.")
        return Lora(file, scale, {}, "")

    def measure() -> dict[str, Any]:
        factors = [opened.factor(module) for module, _ in placed]
        values = {
            f"{place.kind} {place.tensor} {place.first_row}": [factor, *_hashes(file, module)]
            for (module, place), factor in zip(placed, factors, strict=True)
        }
        return {"factors": factors, "fingerprint": digest(values)}

    question = ["lora", opened.settings, [[module.keys, place] for module, place in placed]]
    measured = remembered(question, [file.path], measure)
    file.require_unchanged()  # or the cached hash could be that of the file which replaced it
    updates: dict[tuple[str, str], list[Update]] = {}
    for (module, place), factor in zip(placed, measured["factors"], strict=True):
        rows = slice(place.first_row, place.first_row + place.shape[0])
        updates.setdefault((place.kind, place.tensor), []).append(Update(rows, module.form, module.keys, factor))
    return Lora(file, scale, updates, measured["fingerprint"])


def open_local_lora(path: Path, scale: float, family: Family, targets: tuple[Target, ...]) -> Lora:
    """Like `place_lora`, but calls for the same unchanged file share what was read, whatever their scales."""
    settings = path.with_name("adapter_config.json")  # a PEFT adapter's alpha is there
    file_states = file_state(path), settings.exists() and file_state(settings)
    return replace(_recently_placed(path, file_states, family, targets), scale=scale)


@functools.lru_cache(maxsize=64)  # each holds its file's header, of about a megabyte
def _recently_placed(path: Path, file_states: object, family: Family, targets: tuple[Target, ...]) -> Lora:
    opened = read_lora(TensorFile(path, path.name), str(path), family, targets)
    if opened.objection:
        raise CheckpointError(opened.objection)
    return place_lora(opened, 1.0, targets)


def _hashes(file: TensorFile, module: LoraModule) -> list[object]:
    """A module's part of the fingerprint. Stores record that, so it must never change."""
    keys = {role: key for role, key in module.keys.items() if role != "alpha"}
    hashes = {role: tensor_digest(file.read(key), f"{file.name}: the tensor {key}") for role, key in keys.items()}
    if keys.keys() == {"down", "up"}:
        return [hashes["down"], hashes["up"]]
    # The same values in another shape are another LoKr, or a DoRA on the other axis.
    return [{role: [file.shapes[key][0], hashes[role]] for role, key in keys.items()}]
