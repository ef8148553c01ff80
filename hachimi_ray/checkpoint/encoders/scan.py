"""Recognizes the text encoders in a weight file by the names and shapes of its tensors, whatever the file is called."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from hachimi_ray.checkpoint.config import TowerName
from hachimi_ray.checkpoint.encoders.config import POSITION_BIAS, LanguageConfig
from hachimi_ray.checkpoint.encoders.stored import LanguageKeys, StoredLanguageModel
from hachimi_ray.checkpoint.formats.files import TensorFile
from hachimi_ray.checkpoint.formats.single_file import projection_key, tower_from_shapes
from hachimi_ray.checkpoint.formats.stored_tower import StoredTower, missing_tensor
from hachimi_ray.checkpoint.formats.tensor_names import BUNDLED_PREFIXES, Naming
from hachimi_ray.errors import CheckpointError

Stored = StoredTower | StoredLanguageModel

_CLIP_BY_WIDTH: dict[int, TowerName | None] = {768: "clip_l", 1280: "clip_g", 1024: None}  # 1024 is SD 2's ViT-H
_QWEN_VL_HEAD_WIDTH = 128
_QWEN3_LAYERS = {2560: 36}  # of the real model, by width


class Candidate(NamedTuple):
    kind: str
    file: TensorFile
    bundled: bool  # whether the file is a whole checkpoint
    open: Callable[[], Stored]  # infers its sizes, and raises if the file is incomplete


def scan(file: TensorFile) -> list[Candidate]:
    found = list(_clip_encoders(file))
    for keys in language_keys(dict.fromkeys(file.shapes, file)):
        if kind := _language_kind(keys):
            opener = partial(_language_from_shapes, kind, keys, file)
            found.append(Candidate(kind, file, keys.prefix.startswith(BUNDLED_PREFIXES), opener))
    return found


def language_keys(files: dict[str, TensorFile]) -> Iterator[LanguageKeys]:
    """Each language model among these keys."""
    for prefix in _prefixes(files, "encoder.block.0.layer.0.SelfAttention.q.weight"):
        yield LanguageKeys("t5", prefix, files)
    for prefix in _prefixes(files, "blocks.0.pos_embedding.embedding.weight"):
        yield LanguageKeys("wan", prefix, files)
    for prefix in _prefixes(files, "layers.0.mlp.gate_proj.weight"):
        yield LanguageKeys("qwen", prefix, files)


def _prefixes(keys: Mapping[str, object], suffix: str) -> list[str]:
    return [key.removesuffix(suffix) for key in keys if key == suffix or key.endswith("." + suffix)]


def _clip_encoders(file: TensorFile) -> Iterator[Candidate]:
    namings = [
        Naming("transformers", prefix, projection_key(file, prefix.removesuffix("text_model.")))
        for prefix in _prefixes(file.shapes, "embeddings.token_embedding.weight")
    ]
    if "token_embedding.weight" in file.shapes and "transformer.resblocks.0.ln_1.weight" in file.shapes:
        namings.append(Naming("open_clip", "", projection_key(file, "")))
    for naming in namings:
        (embedding,) = naming.file_keys("token_embedding.weight")
        label = (naming.prefix + file.path.name).lower()
        named: TowerName | None = "clip_l" if "clip_l" in label or label.startswith("cond_stage_model.") else None
        if kind := _CLIP_BY_WIDTH.get(file.shapes[embedding][-1], "clip_g" if "clip_g" in label else named):
            opener = partial(tower_from_shapes, file, kind, naming)
            yield Candidate(kind, file, naming.prefix.startswith(BUNDLED_PREFIXES), opener)


def _language_kind(keys: LanguageKeys) -> str | None:
    def has(name: str) -> bool:
        return keys.key(f"blocks.{name}") in keys.files

    if keys.scheme != "qwen":
        return "umt5" if keys.scheme == "wan" or has(f"1.{POSITION_BIAS}") else "t5"
    if has("0.self_attn.q_proj.bias"):
        return "qwen2_5_vl"
    # Gemma 3 and Qwen3-VL have all of Qwen3's tensors too, but compute something else with them.
    is_other = has("0.pre_feedforward_layernorm.weight") or any("visual." in key for key in keys.files)
    return "qwen3" if has("0.self_attn.q_norm.weight") and not is_other else None


def _language_from_shapes(kind: str, keys: LanguageKeys, file: TensorFile) -> StoredLanguageModel:
    def shape(name: str, dimensions: int = 2) -> tuple[int, ...]:
        if (key := keys.key(name)) not in file.shapes:
            raise missing_tensor(file.name, key, kind)
        if len(found := file.shapes[key]) != dimensions or not all(found):
            raise CheckpointError(f"{file.name}: {key} cannot have the shape {list(found)}. Use an unquantized file.")
        return found

    vocab, width = shape("embedding.weight")
    block = re.compile(re.escape(keys.block_prefix) + r"(\d+)\.")
    layers = 1 + max(int(found[1]) for key in file.shapes if (found := block.match(key)))
    if keys.scheme != "qwen":
        buckets, heads = shape(f"blocks.0.{POSITION_BIAS}")
        head_width = shape("blocks.0.layer.0.SelfAttention.q.weight")[0] // heads
        mlp_width = shape("blocks.0.layer.1.DenseReluDense.wi_0.weight")[0]
        config = LanguageConfig(kind, width, heads, heads, head_width, mlp_width, layers, vocab, buckets=buckets)
        return StoredLanguageModel(config, keys, file.name)
    head_width = shape("blocks.0.self_attn.q_norm.weight", 1)[0] if kind == "qwen3" else _QWEN_VL_HEAD_WIDTH
    queries, shared = (shape(f"blocks.0.self_attn.{name}_proj.weight")[0] for name in "qk")
    if queries % head_width or shared % head_width:
        raise CheckpointError(
            f"{file.name} does not have Qwen's heads, which are {head_width} wide. Use a diffusers folder, which "
            "states the number of heads."
        )
    # A file may omit the last layer, which Z-Image does not use. It still counts, or the wrong one would be taken.
    layers += kind == "qwen3" and layers + 1 == _QWEN3_LAYERS.get(width)
    mlp_width = shape("blocks.0.mlp.gate_proj.weight")[0]
    sizes = width, queries // head_width, shared // head_width, head_width, mlp_width, layers, vocab
    return StoredLanguageModel(LanguageConfig(kind, *sizes), keys, file.name)
