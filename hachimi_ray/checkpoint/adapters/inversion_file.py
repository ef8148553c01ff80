"""`--embedding FILE[:TOKEN]`: finds the vectors of textual inversions in the layouts that trainers write."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import NamedTuple

from hachimi_ray.checkpoint.adapters.lora_keys import ADAPTER_KEY, BUNDLED
from hachimi_ray.checkpoint.fetch.locate import fetch_file_option
from hachimi_ray.checkpoint.formats.files import TensorFile
from hachimi_ray.checkpoint.formats.folder_layout import WEIGHT_SUFFIXES
from hachimi_ray.errors import CheckpointError
from hachimi_ray.families.family import KINDS, Family
from hachimi_ray.families.registry import FAMILIES

# The kind of encoder that each key's vectors are for. Stable Diffusion 1.5's files have the third or the fourth key.
_KEYS = {
    "clip_l": "clip_l",
    "clip_g": "clip_g",
    "emb_params": "clip_l",
    "string_to_param.*": "clip_l",
    "t5": "t5",
    "t5xxl": "t5",
}
_PIVOTAL_KEYS = {"text_encoders_0": "clip_l", "text_encoders_1": "clip_g"}
_FILE_THEN_TOKEN = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, WEIGHT_SUFFIXES))})):(.*)", re.IGNORECASE | re.DOTALL)
# diffusers names bigG's file learned_embeds_2.safetensors, or learned_embeds_2-steps-500.safetensors.
_HALF_NAME = re.compile(r"(?P<start>.*?)(?P<second>_2)?(?P<end>(-steps-\d+)?(\.\w+)?)", re.DOTALL)


class Vectors(NamedTuple):
    """The place of one tower's vectors."""

    file: TensorFile
    key: str

    @property
    def rows(self) -> int:
        shape = self.file.shapes[self.key]
        return shape[0] if len(shape) == 2 else 1


class StoredInversion(NamedTuple):
    tokens: tuple[str, ...]  # its trigger words, unless others are given: one for all its vectors, or one for each
    vectors: dict[str, Vectors]  # by tower


def split_token(spec: str) -> tuple[str, str | None]:
    """The file and the token. Either may contain a colon."""
    if os.path.exists(os.path.expanduser(spec)):
        return spec, None
    if found := _FILE_THEN_TOKEN.fullmatch(spec):
        return found[1], found[2]
    path, colon, token = spec.rpartition(":")
    return (path, token) if colon and os.path.isfile(os.path.expanduser(path)) else (spec, None)


def bundled_names(file: TensorFile) -> list[str]:
    """The textual inversions that a LoRA's file also holds."""
    keys = (key.removeprefix(BUNDLED) for key in file.shapes if key.startswith(BUNDLED))
    return sorted({key.partition(".string_to_")[0] if ".string_to_" in key else key.rpartition(".")[0] for key in keys})


def find_inversions(text: str, family: Family) -> list[StoredInversion]:
    """The inversions in the file at this path or URI, each with the vectors of all the family's CLIP encoders."""
    file, towers = _open(text), [slot.kind for slot in family.slots if slot.is_clip]
    trained_with = FAMILIES[family.refines or family.name].encoders

    def stored(tokens: Iterable[str], start: str, names: dict[str, str]) -> StoredInversion:
        keys = {kind: start + name for name, kind in names.items() if start + name in file.shapes}
        for kind in (kind for kind in keys if kind not in trained_with or KINDS[kind].architecture != "clip"):
            raise CheckpointError(
                f"{file.name} also has vectors for {KINDS[kind].title} ({keys[kind]}), and {family.title} can take "
                f"them only for {_titles(towers)}. Use a textual inversion that was trained for that alone."
            )
        for tower in (tower for tower in towers if tower not in keys):
            key = start + next(name for name, kind in names.items() if kind == tower)
            relative = ", like a textual inversion for Stable Diffusion 1.5" * (list(keys) == ["clip_l"])
            raise CheckpointError(
                f"{file.name} lacks the tensor {key}{relative}. {family.title} needs vectors for {_titles(towers)}."
            )
        return StoredInversion(tuple(tokens), {tower: Vectors(file, keys[tower]) for tower in towers})

    # The * is the placeholder that the trainer chose, which A1111 ignores.
    renamed = {key: "clip_l" for key in file.shapes if key.startswith("string_to_param.") and len(file.shapes) == 1}
    if renamed or file.shapes.keys() & _KEYS.keys():
        return [stored([PurePath(file.name).stem.strip()], "", _KEYS | renamed)]
    if names := bundled_names(file):
        return [stored([name], f"{BUNDLED}{name}.", _KEYS) for name in names]
    if keys := [key for key in _PIVOTAL_KEYS if key in file.shapes]:
        # The trainers that write this layout always number their tokens like this.
        return [stored((f"<s{n}>" for n in range(Vectors(file, keys[0]).rows)), "", _PIVOTAL_KEYS)]
    if _is_lora(file):
        raise CheckpointError(f"{file.name} is a LoRA without any textual inversion. Pass it as --lora.")
    if len(file.shapes) != 1:
        raise CheckpointError(f"{file.name} is not a textual inversion: it has no tensor such as clip_l or emb_params.")
    return [_pair(file, text, towers)]


def _titles(kinds: Iterable[str]) -> str:
    return " and ".join(KINDS[kind].title for kind in kinds)


def _open(text: str) -> TensorFile:
    fetched = fetch_file_option(text, "--embedding")
    return TensorFile(fetched.path, fetched.name)


def _pair(file: TensorFile, text: str, towers: Sequence[str]) -> StoredInversion:
    """diffusers saves each tower's vectors in a file of their own, under the token's name."""
    (token,), name = file.shapes, _HALF_NAME.fullmatch(text)
    assert name is not None, "every part of the pattern is optional"
    given = "clip_g" if name["second"] and "clip_g" in towers else "clip_l"
    files = {given: file}
    for tower in (tower for tower in towers if tower != given):
        mark = "" if name["second"] else "_2"
        try:
            files[tower] = other = _open(name["start"] + mark + name["end"])
        except CheckpointError as error:
            raise CheckpointError(
                f"{file.name} has the vectors of only one text encoder, so it is for Stable Diffusion 1.5 or 2, or is "
                "half of a pair such as learned_embeds.safetensors and learned_embeds_2.safetensors. Keep both files "
                f"of a pair in one folder. The other half can't be read: {error}"
            ) from error
        if list(other.shapes) != [token]:
            raise CheckpointError(
                f"{file.name} and {other.name} are not a pair: only the first holds the token {token!r} alone. "
                "Use two files from the same training run."
            )
    return StoredInversion((token,), {tower: Vectors(files[tower], token) for tower in towers})


def _is_lora(file: TensorFile) -> bool:
    return any("." in key and ADAPTER_KEY.search(key) for key in file.shapes)
