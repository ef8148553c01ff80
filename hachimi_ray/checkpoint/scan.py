"""Recognizes the text encoders in a weight file by the names and shapes of its tensors, whatever the file is called."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from hachimi_ray.checkpoint.blueprint import LANGUAGE_WIDTHS
from hachimi_ray.checkpoint.configs import TowerName
from hachimi_ray.checkpoint.encoders.config import POSITION_BIAS, LanguageConfig
from hachimi_ray.checkpoint.stored import LanguageKeys, StoredLanguageModel
from hachimi_ray.checkpoint.formats.files import TensorFile
from hachimi_ray.checkpoint.formats.single_file import projection_key, tower_from_shapes
from hachimi_ray.checkpoint.formats.stored_tower import StoredTower, missing_tensor
from hachimi_ray.checkpoint.keys import Naming
from hachimi_ray.errors import CheckpointError

Stored = StoredTower | StoredLanguageModel

_CLIP_BY_WIDTH: dict[int, TowerName | None] = {768: "clip_l", 1280: "clip_g", 1024: None}  # 1024 is SD 2's ViT-H
_SHARD = re.compile(r"(?P<start>.*\D|)(?P<number>\d+)(?P<end>-of-0*(?P<count>[1-9]\d{0,3})\..+)")
_QWEN_VL_HEAD_WIDTH = 128
_QWEN3_LAYERS = {2560: 36}  # of the real model, by width


class Candidate(NamedTuple):
    kind: str
    name: str  # of its file or folder
    is_telling: bool  # whether it points to a family even if no diffusion model is beside it
    open: Callable[[], Stored]  # infers its sizes, and raises if the file is incomplete


def scan(file: TensorFile) -> list[Candidate]:
    """A file that is named as one shard of several stands for all of them."""
    found, shards = list(_clip_encoders(file)), _with_other_shards(file)
    for keys in language_keys({key: shard for shard in shards for key in shard.shapes}):
        if kind := _language_kind(keys):
            opener = partial(_language_from_shapes, kind, keys, shards[0].name)
            norm = keys.key("blocks.0.input_layernorm.weight") if kind == "qwen3" else ""
            width = math.prod(keys.files[norm].shapes[norm]) if norm in keys.files else None
            found.append(Candidate(kind, shards[0].name, is_telling(kind, width), opener))
    return found


def is_telling(kind: str, width: object) -> bool:
    """Whether this language model points to a family. Many models use a Qwen3 of some size."""
    return kind != "qwen3" or width == LANGUAGE_WIDTHS[kind]


def _with_other_shards(file: TensorFile) -> list[TensorFile]:
    if not (named := _SHARD.fullmatch(file.path.name)):
        return [file]
    start, number, end = named.group("start", "number", "end")
    names = [f"{start}{n:0{len(number)}}{end}" for n in range(1, int(named["count"]) + 1)]
    if absent := next((name for name in names if not file.path.with_name(name).exists()), None):
        raise CheckpointError(
            f"{file.name} is one of {len(names)} shards, and {absent} is not beside it. Put all in one local folder."
        )
    return [TensorFile(file.path.with_name(name), file.name.removesuffix(file.path.name) + name) for name in names]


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
            yield Candidate(kind, file.name, naming.prefix.startswith("cond_stage_model."), opener)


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


def _language_from_shapes(kind: str, keys: LanguageKeys, origin: str) -> StoredLanguageModel:
    def shape(name: str, dimensions: int = 2) -> tuple[int, ...]:
        if (key := keys.key(name)) not in keys.files:
            raise missing_tensor(origin, key, kind)
        if len(found := keys.files[key].shapes[key]) != dimensions or not all(found):
            raise CheckpointError(f"{origin}: {key} cannot have the shape {list(found)}. Use an unquantized file.")
        return found

    vocab, width = shape("embedding.weight")
    block = re.compile(re.escape(keys.block_prefix) + r"(\d+)\.")
    layers = 1 + max(int(found[1]) for key in keys.files if (found := block.match(key)))
    if keys.scheme != "qwen":
        buckets, heads = shape(f"blocks.0.{POSITION_BIAS}")
        head_width = shape("blocks.0.layer.0.SelfAttention.q.weight")[0] // heads
        mlp_width = shape("blocks.0.layer.1.DenseReluDense.wi_0.weight")[0]
        config = LanguageConfig(kind, width, heads, heads, head_width, mlp_width, layers, vocab, buckets=buckets)
        return StoredLanguageModel(config, keys, origin)
    head_width = shape("blocks.0.self_attn.q_norm.weight", 1)[0] if kind == "qwen3" else _QWEN_VL_HEAD_WIDTH
    queries, shared = (shape(f"blocks.0.self_attn.{name}_proj.weight")[0] for name in "qk")
    if queries % head_width or shared % head_width:
        raise CheckpointError(
            f"{origin} does not have Qwen's heads, which are {head_width} wide. Use a diffusers folder, which "
            "states the number of heads."
        )
    # Z-Image uses neither Qwen3's last layer nor its final norm, so a file with too few layers would otherwise load.
    if kind == "qwen3" and width in _QWEN3_LAYERS:
        layers = max(layers, _QWEN3_LAYERS[width])
    elif kind == "qwen3":
        shape("final_norm.weight", 1)
    mlp_width = shape("blocks.0.mlp.gate_proj.weight")[0]
    sizes = width, queries // head_width, shared // head_width, head_width, mlp_width, layers, vocab
    return StoredLanguageModel(LanguageConfig(kind, *sizes), keys, origin)
