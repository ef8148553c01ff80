"""Finds what a file or folder holds, whatever its family: the text encoders, and what tells of the diffusion model.

An encoder is recognized by the names and shapes of its tensors, or by its config.json.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hachimi_ray.checkpoint.configs import (
    POSITION_BIAS,
    Config,
    LanguageConfig,
    Shape,
    TowerConfig,
    language_kind,
    read_language_config,
    read_tower_config,
)
from hachimi_ray.checkpoint.fetch.locate import Fetched
from hachimi_ray.checkpoint.formats.files import TensorFile, is_lfs_pointer, read_bytes, read_json
from hachimi_ray.checkpoint.formats.folder_layout import (
    ENCODER_FOLDERS,
    LEFT_OUT,
    MODEL_INDEXES,
    TRANSFORMER_CONFIG,
    WEIGHT_SUFFIXES,
    shard_count,
    weight_sets,
)
from hachimi_ray.checkpoint.formats.gguf_header import ARCHITECTURE
from hachimi_ray.checkpoint.formats.marks import UNSUPPORTED, lacks_guidance, marked_model
from hachimi_ray.checkpoint.formats.quantized import ADVICE, refuse_other_formats, unsupported
from hachimi_ray.checkpoint.keys import KeyTable, clip_table, key_tables
from hachimi_ray.checkpoint.stored import StoredEncoder, missing_tensor
from hachimi_ray.errors import CheckpointError
from hachimi_ray.families.family import KINDS, Slot
from hachimi_ray.families.registry import FAMILIES

SD2_WIDTH = 1024  # of OpenCLIP's ViT-H

_CLIP_HEAD_WIDTH, _QWEN_VL_HEAD_WIDTH = 64, 128
_CLIP_LAYERS, _QWEN3_LAYERS = {768: 12, 1280: 32}, {1024: 28, 2560: 36, 4096: 36}  # of the real models, by width
_GGUF_QWENS = {"qwen2vl": "qwen2_5_vl", "qwen3": "qwen3", "qwen3vl": "qwen3_vl"}  # by llama.cpp's architecture
_GGUF_SETTINGS = {
    "layers": "block_count",
    "heads": "attention.head_count",
    "eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
}
_SHARD = re.compile(r"(?P<start>.*\D|)(?P<number>\d+)(?P<end>-of-0*(?P<count>[1-9]\d{0,3})\..+)")
_KIND_BY_PREFIX = {slot.prefix: slot.kind for family in FAMILIES.values() for slot in family.slots if slot.prefix}


class Found(NamedTuple):
    """An encoder that has not been checked yet."""

    kind: str | None  # None for a folder that holds another model, or that can't be read
    name: str  # of its file or folder
    width: object
    open: Callable[[Slot], StoredEncoder]  # infers its sizes, and raises if it is not whole or not of this slot's kind


@dataclass(frozen=True)
class Contents:
    model: Fetched
    title: str | None = None  # of the model that its tensors or classes mark it as
    index: dict[str, Any] = field(default_factory=dict)  # diffusers' model_index.json
    folders: dict[str, Found] = field(default_factory=dict)  # diffusers' text_encoder*/, by their usual names
    encoders: list[Found] = field(default_factory=list)  # in the file, or in the folder's loose files
    keys: Mapping[str, Shape] = field(default_factory=dict)  # of all the file's tensors, with their shapes
    unread: list[str] = field(default_factory=list)  # what is wrong with those loose files that can't be read
    class_name: str = ""  # of its pipeline in diffusers, without any "Modular", or else that of its diffusion model
    lacks_guidance: bool = False  # whether it shows a diffusion model that has no guidance embedder

    @property
    def is_collection(self) -> bool:
        """Whether it is a folder of loose files, which may hold the encoders of several families."""
        return self.model.path.is_dir() and not self.index and not self.folders

    @property
    def kinds(self) -> set[str]:
        return {each.kind for each in self.encoders if each.kind}


def scan(model: Fetched) -> Contents:
    if not model.path.is_dir():
        shards = _with_other_shards(TensorFile(model.path, model.name))
        keys = {key: tuple(shape) for key, shape in json.loads(shards[0].metadata.get(LEFT_OUT, "{}")).items()}
        keys |= {key: shape for shard in shards for key, shape in shard.shapes.items()}
        encoders = _in_file(model, shards)
        if not encoders and "token_embd.weight" in keys:
            raise CheckpointError(
                f"{model.name} is a GGUF file of the architecture {shards[0].metadata.get(ARCHITECTURE)}, which no "
                f"family uses. Those that are read are t5, t5encoder, {', '.join(_GGUF_QWENS)}."
            )
        return Contents(model, marked_model(keys), encoders=encoders, keys=keys, lacks_guidance=lacks_guidance(keys))
    index = next(filter(None, (_optional_json(model / name) for name in MODEL_INDEXES)), {})
    transformer = _optional_json(model / TRANSFORMER_CONFIG)
    classes = [str(each.get("_class_name") or "").replace("Modular", "") for each in (index, transformer)]
    title = next((title for title, start, _ in UNSUPPORTED for each in classes if re.match(start, each)), None)
    contents = Contents(model, title, index, _in_folders(model, index), class_name=classes[0] or classes[1])
    contents = replace(contents, lacks_guidance=transformer.get("guidance_embeds") is False)
    if any((model.path / name).is_dir() for name in ENCODER_FOLDERS):
        return contents
    found, unread = [], []
    for path in sorted(model.path.iterdir()):
        if path.suffix.lower() in WEIGHT_SUFFIXES and not path.name.startswith("."):
            file = model / path.name
            try:
                found += _in_file(file, _with_other_shards(TensorFile(path, file.name)))
            except CheckpointError as error:
                unread.append(str(error))
    distinct = {(each.kind, each.name): each for each in found}  # shards give the same one
    return replace(contents, encoders=list(distinct.values()), unread=unread)


def _optional_json(file: Fetched) -> dict[str, Any]:
    return read_json(file.path) if file.path.exists() else {}


def _in_folders(model: Fetched, index: dict[str, Any]) -> dict[str, Found]:
    """A folder that only the index lists counts too, since a model on the hub is judged before it is downloaded."""
    listed = {name for name in ENCODER_FOLDERS if index.get(name) not in (None, [None, None])}
    places = {name: name for name in ENCODER_FOLDERS if name in listed or (model.path / name).is_dir()}
    if list(places) == ["text_encoder"] and index.get("requires_aesthetics_score"):
        places = {"text_encoder_2": "text_encoder"}  # some refiners keep their only encoder under the first one's name
    found = {}
    for usual, name in places.items():
        values = _optional_json(model / name / "config.json")
        described = values.get("model_type", "clip") if values else index.get(name)
        is_clip = "clip" in str(described).lower()
        kind = ("clip_l" if usual == "text_encoder" else "clip_g") if is_clip else language_kind(values)
        found[usual] = Found(kind, (model / name).name, _stated_width(values), partial(_from_folder, model / name))
    return found


def _stated_width(values: dict[str, Any]) -> object:
    return (values["text_config"] if isinstance(values.get("text_config"), dict) else values).get("hidden_size")


def _in_file(file: Fetched, shards: list[TensorFile]) -> list[Found]:
    """The weights in a language model's own transformers folder are read with its config.json, which says more."""
    folder = Fetched(file.path.parent, file.name.removesuffix(file.path.name).rstrip("/") or ".")
    values = _optional_json(folder / "config.json") if weight_sets([file.path.name]) else {}
    if own := language_kind(values):
        return [Found(own, folder.name, _stated_width(values), partial(_from_folder, folder, member=file.path.name))]
    name, files = shards[0].name, {key: shard for shard in shards for key in shard.shapes}
    return [
        Found(kind, name, _width(table), partial(_from_shapes, table, name))
        for kind, table in _encoders_among(files, file.path.name)
        if kind
    ]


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


def _encoders_among(files: dict[str, TensorFile], file_name: str) -> Iterator[tuple[str | None, KeyTable]]:
    for prefix, kind in _KIND_BY_PREFIX.items():
        if table := clip_table(files, prefix):
            yield kind, table
    for table in key_tables(files):
        if table.architecture != "clip":
            yield _language_kind(table), table
        elif table.has("token_embedding.weight") and not table.prefix.startswith(tuple(_KIND_BY_PREFIX)):
            yield _clip_kind(table, file_name), table


def _width(table: KeyTable) -> int | None:
    name = "token_embedding.weight" if table.architecture == "clip" else "embedding.weight"
    return (table.shape(table.keys(name)[0]) or (None,))[-1] if table.has(name) else None


def _clip_kind(table: KeyTable, file_name: str) -> str | None:
    """By its width. An encoder of no published size is taken for what its keys or its file are called."""
    width, label = _width(table), (table.prefix + file_name).lower()
    kinds = [name for name, kind in KINDS.items() if kind.architecture == "clip" and width != SD2_WIDTH]
    by_width = [name for name in kinds if KINDS[name].width == width]
    return next(iter(by_width or [name for name in reversed(kinds) if name in label]), None)


def _language_kind(table: KeyTable) -> str | None:
    if table.architecture == "t5":
        return "umt5" if table.scheme == "wan" or table.has(f"blocks.1.{POSITION_BIAS}") else "t5"
    if table.scheme == "qwen_gguf":
        return _GGUF_QWENS.get(table.metadata.get(ARCHITECTURE, ""))
    if table.has("blocks.0.self_attn.q_proj.bias"):
        return "qwen2_5_vl"
    # Gemma 3 and Qwen3-VL have all of Qwen3's tensors too, but compute something else with them.
    if not table.has("blocks.0.self_attn.q_norm.weight") or table.has("blocks.0.pre_feedforward_layernorm.weight"):
        return None
    return "qwen3_vl" if "language_model." in table.prefix or any("visual." in key for key in table.files) else "qwen3"


def _from_folder(folder: Fetched, slot: Slot, member: str | None = None) -> StoredEncoder:
    """`member` names a file of the variant to use."""
    origin, architecture = folder.name, KINDS[slot.kind].architecture
    if not (folder.path / "config.json").exists():
        raise CheckpointError(f"{origin}/config.json is missing. Download the checkpoint again.")
    values = read_json(folder.path / "config.json")
    if not slot.is_clip and language_kind(values) != slot.kind:
        raise CheckpointError(f"{origin} is a {values.get('model_type')} model, where {slot.title} should be.")
    if isinstance(quantization := values.get("quantization_config"), dict) and (
        (method := quantization.get("quant_method", "bitsandbytes")) != "bitsandbytes"
    ):
        raise unsupported(origin, method)
    config = read_tower_config(values, origin, slot.kind) if slot.is_clip else read_language_config(values, origin)
    shards = [TensorFile(folder.path / name, f"{origin}/{name}") for name in _weight_files(folder, member)]
    files = {key: shard for shard in shards for key in shard.shapes}
    found = clip_table(files, "") if slot.is_clip else next(key_tables(files), None)
    table = found or KeyTable(architecture, "", files)
    if table.architecture != architecture:
        raise CheckpointError(f"The weights in {origin} are not those of its config.json. Download it again.")
    _refuse_other_formats(table, origin)
    # transformers would compute with the codes of a quantized folder, which adds an error of its own.
    return _with_projection(StoredEncoder(slot, config, table, origin, is_in_folder=not quantization))


def _weight_files(folder: Fetched, member: str | None) -> list[str]:
    sets = [names for names in weight_sets([path.name for path in folder.path.iterdir()]) if member in (None, *names)]
    if not sets:
        raise CheckpointError(
            f"{folder.name} holds no weights (model.safetensors or pytorch_model.bin). Download the checkpoint again."
        )
    # A partial `git lfs pull` leaves one variant real and the others as pointers.
    real = (names for names in sets if not is_lfs_pointer(read_bytes(folder.path / names[0], 0, 64)))
    names = next(real, sets[0])
    if len(names) < (count := shard_count(names[0])):
        raise CheckpointError(f"{folder.name} has only {len(names)} of its {count} weight files. Download it again.")
    return names


def _from_shapes(table: KeyTable, origin: str, slot: Slot) -> StoredEncoder:
    """Infer the encoder's sizes, which only a GGUF file states."""
    _refuse_other_formats(table, origin)
    inferrers: dict[str, Callable[..., Config]] = {"clip": _clip_config, "t5": _t5_config, "qwen": _qwen_config}
    config = inferrers[table.architecture](slot.kind, partial(_shape, table, origin, slot.kind), table.layers, origin)
    if isinstance(config, LanguageConfig) and ARCHITECTURE in table.metadata:
        config = _with_gguf_settings(config, table.metadata, origin)
    return _with_projection(StoredEncoder(slot, config, table, origin))


def _refuse_other_formats(table: KeyTable, origin: str) -> None:
    refuse_other_formats(origin, [key for key in table.files if key.startswith(table.block_prefix)])


def _with_gguf_settings(config: LanguageConfig, metadata: dict[str, Any], origin: str) -> LanguageConfig:
    start = f"{metadata[ARCHITECTURE]}."
    if (scaling := metadata.get(start + "rope.scaling.type", "none")) != "none":
        raise CheckpointError(
            f"{origin} uses the rotary scaling {scaling!r}, which is not supported. Use the standard encoder."
        )
    stated = {name: metadata[start + key] for name, key in _GGUF_SETTINGS.items() if start + key in metadata}
    for name, value in stated.items():
        if type(value) is not type(getattr(config, name)) or not value > 0:
            raise CheckpointError(f"{origin}: {start}{_GGUF_SETTINGS[name]} cannot be {value!r}. Download it again.")
        if isinstance(value, float):  # it is stored in fp32, whose shortest spelling is that of config.json
            stated[name] = float(str(np.float32(value)))
    # A pruned file states only the layers that it has, and a family's layer is counted back from the real last one.
    stated["layers"] = max(config.layers, stated.get("layers", 0))
    return replace(config, **stated)


def _shape(table: KeyTable, origin: str, kind: str, name: str, dimensions: int = 2) -> Shape:
    (key,) = table.keys(name)
    if key not in table.files:
        raise missing_tensor(origin, key, kind)
    if len(shape := table.shape(key)) != dimensions or not all(shape):
        raise CheckpointError(f"{origin}: {key} has shape {list(shape)}, which it cannot. {ADVICE}")
    return shape[::-1] if table.is_transposed(name) else shape


def _with_projection(encoder: StoredEncoder) -> StoredEncoder:
    slot, table, config, name = encoder.slot, encoder.table, encoder.config, "projection.weight"
    # Single files have no projection for CLIP-L. diffusers and kohya then use the identity.
    if (
        not isinstance(config, TowerConfig)
        or slot.pooled != "projected"
        or (slot.kind == "clip_l" and not table.has(name))
    ):
        return encoder
    return replace(encoder, config=replace(config, projection=_shape(table, encoder.origin, slot.kind, name)[0]))


def _clip_config(kind: str, shape: Callable[..., Shape], layers: int, origin: str) -> TowerConfig:
    vocab, width = shape("token_embedding.weight")
    if width % _CLIP_HEAD_WIDTH:
        raise CheckpointError(
            f"{origin}: {KINDS[kind].title} is {width} wide, which is not a multiple of CLIP's head "
            f"width, {_CLIP_HEAD_WIDTH}. Use a diffusers folder, which states the number of heads."
        )
    # Pruned files omit the last layer. It must still be counted, or --layer would select the wrong one.
    layers += layers + 1 == _CLIP_LAYERS.get(width)
    heads, mlp_width = width // _CLIP_HEAD_WIDTH, shape("blocks.0.fc1.weight")[0]
    return TowerConfig(kind, width, heads, mlp_width, layers, "gelu" if kind == "clip_g" else "quick_gelu", 1e-5, vocab)


def _t5_config(kind: str, shape: Callable[..., Shape], layers: int, origin: str) -> LanguageConfig:
    (vocab, width), (buckets, heads) = shape("embedding.weight"), shape(f"blocks.0.{POSITION_BIAS}")
    head_width = shape("blocks.0.layer.0.SelfAttention.q.weight")[0] // heads
    mlp_width = shape("blocks.0.layer.1.DenseReluDense.wi_0.weight")[0]
    return LanguageConfig(kind, width, heads, heads, head_width, mlp_width, layers, vocab, buckets=buckets)


def _qwen_config(kind: str, shape: Callable[..., Shape], layers: int, origin: str) -> LanguageConfig:
    vocab, width = shape("embedding.weight")
    head_width = shape("blocks.0.self_attn.q_norm.weight", 1)[0] if KINDS[kind].head_norms else _QWEN_VL_HEAD_WIDTH
    queries, shared = (shape(f"blocks.0.self_attn.{name}_proj.weight")[0] for name in "qk")
    if queries % head_width or shared % head_width:
        raise CheckpointError(
            f"{origin} does not have Qwen's heads, which are {head_width} wide. Use a diffusers folder, which "
            "states the number of heads."
        )
    # A family may use neither the last layer nor the final norm, so a file with too few layers would otherwise load.
    if KINDS[kind].head_norms and width in _QWEN3_LAYERS:
        layers = max(layers, _QWEN3_LAYERS[width])
    elif KINDS[kind].head_norms:
        shape("final_norm.weight", 1)
    mlp_width = shape("blocks.0.mlp.gate_proj.weight")[0]
    sizes = width, queries // head_width, shared // head_width, head_width, mlp_width, layers, vocab
    return LanguageConfig(kind, *sizes, rope_theta=KINDS[kind].rope_theta)
