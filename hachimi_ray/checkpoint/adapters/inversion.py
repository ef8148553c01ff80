"""`--embedding FILE`: textual inversions. Each adds a token with one or more vectors per tower."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from hachimi_ray.checkpoint.config import TITLES, TowerConfig
from hachimi_ray.checkpoint.fetch.locate import fetch_adapter
from hachimi_ray.checkpoint.formats.files import TensorFile
from hachimi_ray.checkpoint.formats.stored_tower import tensor_digest
from hachimi_ray.checkpoint.memo import digest, remembered
from hachimi_ray.errors import CheckpointError
from hachimi_ray.text.clip import Token, TokenizerData


@dataclass(frozen=True)
class Inversion:
    """One textual inversion. Its file has one tensor per tower, under the tower's name."""

    file: TensorFile
    token: str
    fingerprint: str

    def vectors(self, tower: str) -> int:
        shape = self.file.shapes[tower]
        return shape[0] if len(shape) == 2 else 1


def open_inversions(specs: Sequence[str], towers: Sequence[TowerConfig]) -> list[Inversion]:
    """Open the inversions, sorted by content so that file names and argument order do not matter."""
    return sorted((_open(spec, towers) for spec in specs), key=lambda each: (each.fingerprint, each.token))


def add_tokens(data: TokenizerData, tower: TowerConfig, inversions: Sequence[Inversion]) -> TokenizerData:
    """Add the inversions' tokens to the tokenizer, with ids that follow the tower's vocabulary."""
    if not inversions:
        return data
    vocab = json.loads(data.vocab)
    added, size = list(data.added), tower.vocab
    for inversion in inversions:
        token, ids = inversion.token, range(size, size + inversion.vectors(tower.name))
        if token in vocab or any(_clashes(token.lower(), len(ids), other) for other in added):
            raise CheckpointError(
                f"{inversion.file.name} would add the token {token!r}, which the tokenizer has already or would "
                "mistake for another. Rename the file, and use its new stem in prompts."
            )
        added.append(Token(token, tuple(ids)))
        size = ids.stop
    return replace(data, added=tuple(added), size=size)


def _clashes(text: str, vectors: int, other: Token) -> bool:
    if not other.normalized and other.text in text:  # "!" would be split off first
        return True
    # In diffusers and in a saved tokenizer, `name_1` is the second vector of `name`.
    first, second = sorted((text, other.text.lower()), key=len)
    numbered = range(1, max(vectors, len(other.ids)) + 1)
    return second in (first, *(f"{first}_{n}" for n in numbered))


def _open(spec: str, towers: Sequence[TowerConfig]) -> Inversion:
    fetched = fetch_adapter(spec, "--embedding")
    file = TensorFile(fetched.path, fetched.name)
    for tower in towers:
        if tower.name not in file.shapes:
            raise CheckpointError(f"{file.name} {_what_instead(file, tower.name)}.")
        shape = file.shapes[tower.name]
        if len(shape) not in (1, 2) or shape[-1] != tower.width or not shape[0]:
            raise CheckpointError(
                f"{file.name} was trained for another model: {tower.name} has shape {list(shape)}, and this "
                f"checkpoint's {TITLES[tower.name]} encoder takes vectors {tower.width} wide."
            )
    names = [tower.name for tower in towers]

    def measure() -> str:
        return digest({name: tensor_digest(file.read(name), f"{file.name}: the tensor {name}") for name in names})

    token = PurePath(file.name).stem.strip()
    if not token:
        raise CheckpointError(f"The name of {file.name} is blank, but it is used as the trigger word. Rename the file.")
    return Inversion(file, token, remembered(["inversion", names], [file.path], measure))


def _what_instead(file: TensorFile, lacking: str) -> str:
    if any("lora" in key for key in file.shapes):
        return "is a LoRA, not a textual inversion. Pass it as --lora"
    if {"clip_l", "clip_g"} & file.shapes.keys():
        return f"lacks the tensor {lacking}. An SDXL textual inversion has both clip_l and clip_g"
    if len(file.shapes) <= 1:
        return "has no clip_l and clip_g, like a textual inversion for Stable Diffusion 1.5 or 2. Use one for SDXL"
    return "is not an SDXL textual inversion: it has no tensors clip_l and clip_g"
