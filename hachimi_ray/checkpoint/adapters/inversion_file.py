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

_PIVOTAL_KEYS = {"clip_l": "text_encoders_0", "clip_g": "text_encoders_1"}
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


def find_inversions(text: str, towers: Sequence[str]) -> list[StoredInversion]:
    """The inversions in the file at this path or URI, each with the vectors of all these towers."""
    file = _open(text)

    def stored(tokens: Iterable[str], keys: dict[str, str]) -> StoredInversion:
        for key in (keys[tower] for tower in towers if keys[tower] not in file.shapes):
            raise CheckpointError(
                f"{file.name} lacks the tensor {key}. An SDXL textual inversion has both {' and '.join(keys.values())}."
            )
        return StoredInversion(tuple(tokens), {tower: Vectors(file, keys[tower]) for tower in towers})

    if file.shapes.keys() & _PIVOTAL_KEYS.keys():
        return [stored([PurePath(file.name).stem.strip()], {tower: tower for tower in _PIVOTAL_KEYS})]
    if names := bundled_names(file):
        return [stored([name], {tower: f"{BUNDLED}{name}.{tower}" for tower in _PIVOTAL_KEYS}) for name in names]
    if keys := [key for key in _PIVOTAL_KEYS.values() if key in file.shapes]:
        # The trainers that write this layout always number their tokens like this.
        return [stored((f"<s{n}>" for n in range(Vectors(file, keys[0]).rows)), _PIVOTAL_KEYS)]
    if len(file.shapes) == 1 and "emb_params" not in file.shapes and not _is_lora(file):
        return [_pair(file, text, towers)]
    raise CheckpointError(f"{file.name} {_what_instead(file)}.")


def _open(text: str) -> TensorFile:
    fetched = fetch_file_option(text, "--embedding")
    return TensorFile(fetched.path, fetched.name)


def _pair(file: TensorFile, text: str, towers: Sequence[str]) -> StoredInversion:
    """diffusers saves each tower's vectors in a file of their own, under the token's name."""
    (token,), name = file.shapes, _HALF_NAME.fullmatch(text)
    assert name is not None, "every part of the pattern is optional"
    given = "clip_g" if name["second"] else "clip_l"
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


def _what_instead(file: TensorFile) -> str:
    if _is_lora(file):
        return "is a LoRA without any textual inversion. Pass it as --lora"
    if len(file.shapes) <= 1:
        return "has no clip_l and clip_g, like a textual inversion for Stable Diffusion 1.5 or 2. Use one for SDXL"
    return "is not an SDXL textual inversion: it has no tensors clip_l and clip_g"
