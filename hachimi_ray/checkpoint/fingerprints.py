"""What identifies a checkpoint's weights and tokenizers. Stores record the results, so they must never change."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from hachimi_ray.checkpoint.configs import LanguageConfig
from hachimi_ray.checkpoint.formats.files import tensor_digest
from hachimi_ray.checkpoint.stored import StoredEncoder
from hachimi_ray.checkpoint.tokenizer_files import fingerprint
from hachimi_ray.families.family import Family
from hachimi_ray.hashing import digest, remembered
from hachimi_ray.text.language import LanguageTokenizer


class Identity(NamedTuple):
    parts: dict[str, Any]  # everything that changes the function from ids to embeddings, as JSON
    tokenizers: str  # a hash of everything that changes the function from text to ids
    # What an earlier release recorded for the same files. Where it differs, that release gave some texts wrong ids.
    former_tokenizers: str | None
    hashes: tuple[str, ...]  # of each encoder's weights


def identity_of(
    family: Family,
    encoders: Sequence[StoredEncoder],
    hashes: Sequence[str],
    id_tokenizer: LanguageTokenizer | None = None,
) -> Identity:
    first, clip = encoders[0], [each.tokenizer for each in encoders if each.slot.is_clip]
    language = [each.tokenizer for each in encoders if not each.slot.is_clip]
    weights = weights_part(family, encoders, hashes)
    of_clip = [fingerprint(tuple(clip))] if clip else []
    layer = {} if family.language and first.slot.layer == family.slots[0].layer else {"layer": first.slot.layer}
    adapters = {
        "lora": [lora.identity for lora in first.loras],
        "embedding": [inversion.fingerprint for inversion in first.inversions],
    }
    if not family.is_recorded:
        return Identity({"weights": weights, **layer, **adapters}, of_clip[0], None, tuple(hashes))
    optional = {k: v for k, v in adapters.items() if v} | dict.fromkeys(family.masks, True)
    if masked := [each for each in encoders if each.slot.is_masked or each.slot.template.kept_padding]:
        # A window does not hold the ids of masked padding, so the keys can't tell them apart.
        optional["padding"] = [
            each.tokenizer.pad.ids[0] if each.slot.is_clip else each.tokenizer.pad for each in masked
        ]
    return Identity(
        {"weights": weights, **layer, **optional, "family": family.name},
        digest([*of_clip, *(each.fingerprint for each in (*language, id_tokenizer) if each)]),
        digest([*of_clip, language[0].former_fingerprint]) if language and not id_tokenizer else None,
        tuple(hashes),
    )


def weights_part(family: Family, encoders: Sequence[StoredEncoder], hashes: Sequence[str]) -> str:
    """The CLIP encoders count as one, beside a language model. A family that is not recorded has only that one."""
    clip = sum(each.slot.is_clip for each in encoders)
    weights = [digest(hashes[:clip])] * bool(clip) + list(hashes[clip:])
    return digest(weights) if family.is_recorded else weights[0]


def weights_hash(encoder: StoredEncoder) -> str:
    """A hash of the tensors in use and of the settings that affect the output, whatever the files' layout."""
    config, table, names = encoder.config, encoder.table, list(encoder.shapes)

    def compute() -> str:
        import torch

        tensors = {name: encoder.digest(name) for name in names}
        if isinstance(config, LanguageConfig):
            return digest([asdict(config), tensors])
        if "final_norm.weight" in tensors and config.projection is None:  # it counts as projected by the identity
            tensors["projection.weight"] = tensor_digest(torch.eye(config.width), "")
        return digest([config.width, config.heads, config.activation, config.eps, tensors])

    files = set(table.files.values())
    question = ["encoder", asdict(config), names, table.scheme, table.prefix]
    found = remembered(question, (file.path for file in files), compute)
    for file in files:
        file.require_unchanged()  # or the cached hash could be that of the file which replaced it
    return str(found)
