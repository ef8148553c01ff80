"""Textual inversions: checks and hashes their vectors, and adds their trigger words to a tokenizer."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hachimi_ray.checkpoint.adapters.inversion_file import (
    StoredInversion,
    Vectors,
    bundled_names,
    find_inversions,
    split_token,
)
from hachimi_ray.checkpoint.configs import TowerConfig
from hachimi_ray.checkpoint.formats.files import TensorFile, tensor_digest
from hachimi_ray.errors import CheckpointError
from hachimi_ray.families.family import KINDS, Family
from hachimi_ray.hashing import digest, remembered
from hachimi_ray.text.clip_tokenizer import Token, TokenizerData

if TYPE_CHECKING:
    from torch import Tensor

_BRACKETED = r"<[^<>\s]+>"
_ONE_PER_VECTOR = re.compile(rf"<s\d+>|{_BRACKETED}([ ,]*{_BRACKETED})+")  # such as <s0><s1>


@dataclass(frozen=True)
class Inversion:
    """One textual inversion."""

    vectors: dict[str, Vectors]  # by tower
    tokens: tuple[str, ...]  # one for all its vectors, or one for each
    fingerprint: str

    def read(self, tower: str) -> "Tensor":
        file, key = self.vectors[tower]
        return file.read(key).view(self.vectors[tower].rows, -1)  # [vectors, width]


def open_inversions(specs: Sequence[str], family: Family, towers: Sequence[TowerConfig]) -> list[Inversion]:
    """Open the inversions, sorted by content so that file names and argument order do not matter."""
    # Either file of a pair stands for both, so an inversion may be given twice, and named only once.
    given: dict[tuple[tuple[Path, str], ...], tuple[StoredInversion, set[str]]] = {}
    for text, token in map(split_token, specs):
        for stored in _chosen(find_inversions(text, family), token):
            place = tuple((file.path, key) for file, key in stored.vectors.values())
            given.setdefault(place, (stored, set()))[1].update([] if token is None else [token.strip()])
    inversions = [_checked(stored, name, towers) for stored, names in given.values() for name in names or [None]]
    return sorted(inversions, key=lambda each: (each.fingerprint, each.tokens))


def unloaded_bundles(loras: Sequence[TensorFile], inversions: Sequence[Inversion]) -> Iterator[str]:
    """A message for each LoRA whose file has inversions, unless --embedding has loaded any of them."""
    files = {file.path for inversion in inversions for file, _ in inversion.vectors.values()}
    tokens = {"".join(inversion.tokens) for inversion in inversions}
    for lora in (lora for lora in loras if lora.path not in files):
        if names := [name for name in bundled_names(lora) if name not in tokens]:
            yield (
                f"{lora.name} also holds textual inversions ({', '.join(names)}), without which those words are "
                f"encoded as ordinary text. Load them too: --embedding {shlex.quote(lora.name)}"
            )


def add_tokens(data: TokenizerData, tower: TowerConfig, inversions: Sequence[Inversion]) -> TokenizerData:
    """Add the inversions' tokens to the tokenizer, with ids that follow the tower's vocabulary."""
    if not inversions:
        return data
    vocab = json.loads(data.vocab)
    added, size = list(data.added), tower.vocab
    for inversion in inversions:
        vectors = inversion.vectors[tower.name]
        for token in inversion.tokens:
            ids = range(size, size + vectors.rows // len(inversion.tokens))
            if token in vocab or any(_clashes(token.lower(), len(ids), other) for other in added):
                raise CheckpointError(
                    f"{vectors.file.name} would add the token {token!r}, which the tokenizer has already or would "
                    "mistake for another. Choose another with --embedding FILE:TOKEN, and use that in prompts."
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


def _chosen(found: list[StoredInversion], token: str | None) -> list[StoredInversion]:
    """A token renames a file's only inversion, or selects one of several."""
    if token is not None and re.fullmatch(r"-?[\d.]+", token):
        raise CheckpointError(f"--embedding takes a trigger word after the colon, and no scale. Remove ':{token}'.")
    if token is None or len(found) == 1:
        return found
    if chosen := [stored for stored in found if stored.tokens == (token,)]:
        return chosen
    file, names = next(iter(found[0].vectors.values())).file, ", ".join(each.tokens[0] for each in found)
    raise CheckpointError(
        f"{file.name} holds several textual inversions ({names}), and none is called "
        f"{token!r}. Name one of them, or leave the token out to load them all."
    )


def _checked(stored: StoredInversion, name: str | None, towers: Sequence[TowerConfig]) -> Inversion:
    tokens = stored.tokens if name is None else (name,)
    if per_vector := _ONE_PER_VECTOR.fullmatch(name or ""):
        tokens = tuple(re.findall(_BRACKETED, per_vector[0]))
    for tower in towers:
        file, key = vectors = stored.vectors[tower.name]
        shape = file.shapes[key]
        if len(shape) not in (1, 2) or shape[-1] != tower.width or not shape[0]:
            raise CheckpointError(
                f"{file.name} was trained for another model: {key} has shape {list(shape)}, and this "
                f"checkpoint's {KINDS[tower.name].title} encoder takes vectors {tower.width} wide."
            )
        if not all(tokens):
            raise CheckpointError(f"The trigger word of {file.name} is blank. Give one with --embedding FILE:TOKEN.")
        if (per_vector or tokens[1:]) and len(tokens) != vectors.rows:
            raise CheckpointError(
                f"{''.join(tokens)} names {len(tokens)} of the vectors in {file.name}, which has {vectors.rows}. "
                "Give a token for each vector, such as <s0><s1> for two, or one word for all of them."
            )

    def measure() -> str:
        places = stored.vectors.items()
        return digest({tower: tensor_digest(f.read(key), f"{f.name}: the tensor {key}") for tower, (f, key) in places})

    question = ["inversion", {tower: [file.path.name, key] for tower, (file, key) in stored.vectors.items()}]
    fingerprint = remembered(question, [file.path for file, _ in stored.vectors.values()], measure)
    return Inversion(stored.vectors, tokens, fingerprint)
