"""Checkpoints in diffusers' folder layout."""

from pathlib import Path
from typing import Any

from hachimi_ray.checkpoint.configs import TowerConfig, TowerName
from hachimi_ray.checkpoint.formats.files import TensorFile, read_bytes, read_json
from hachimi_ray.checkpoint.formats.folder_layout import (
    ENCODER_FOLDERS,
    MODEL_INDEX,
    other_pipeline,
    shard_count,
    weight_sets,
)
from hachimi_ray.checkpoint.formats.header import is_lfs_pointer
from hachimi_ray.checkpoint.formats.loose_files import holds_loose_files, read_loose_files
from hachimi_ray.checkpoint.formats.stored_tower import StoredTower
from hachimi_ray.checkpoint.keys import Naming
from hachimi_ray.errors import CheckpointError

# transformers omits a setting from config.json when it has its default value.
_DEFAULTS: dict[str, Any] = {
    "hidden_size": 512,
    "num_attention_heads": 8,
    "intermediate_size": 2048,
    "num_hidden_layers": 12,
    "hidden_act": "quick_gelu",
    "layer_norm_eps": 1e-5,
    "vocab_size": 49408,
    "projection_dim": 512,
}
_ACTIVATIONS: dict[str, Any] = {
    "quick_gelu": "quick_gelu",
    "gelu": "gelu",
    "gelu_new": "gelu_new",
    "gelu_pytorch_tanh": "gelu_new",
}


def read_model_index(folder: Path, name: str) -> dict[str, Any]:
    """The folder's index, if it has one. Refuses other models than SDXL by name."""
    index = read_json(folder / MODEL_INDEX) if (folder / MODEL_INDEX).exists() else {}
    if kind := other_pipeline(index):
        raise CheckpointError(
            f"{name} is {kind} whose text encoding is not known. If that is the same as in a supported family, "
            "pass --family."
        )
    return index


def read_folder(folder: Path, name: str) -> list[StoredTower]:
    index = read_model_index(folder, name)
    if holds_loose_files(folder):
        return read_loose_files(folder, name)
    if (folder / "text_encoder_3").is_dir():
        raise CheckpointError(f"{name} is not an SDXL checkpoint: it has a text_encoder_3/. Pass --family.")
    first, second = (
        (folder / part).is_dir() or index.get(part) not in (None, [None, None]) for part in ENCODER_FOLDERS
    )
    towers: list[tuple[str, TowerName]]
    if second:
        towers = [("text_encoder", "clip_l")] if first else []
        towers.append(("text_encoder_2", "clip_g"))
    elif first and index.get("requires_aesthetics_score"):
        towers = [("text_encoder", "clip_g")]
    elif first:
        raise CheckpointError(
            f"{name} is not an SDXL checkpoint: it has text_encoder/ but no text_encoder_2/, "
            "like Stable Diffusion 1.5 or 2. For a model of another family, pass --family."
        )
    else:
        files = sorted(p.name for p in folder.iterdir() if p.suffix in (".safetensors", ".ckpt"))
        hint = f" For a single-file checkpoint, name the file, such as {Path(name) / files[0]}." if files else ""
        raise CheckpointError(
            f"{name} is not an SDXL checkpoint: it has neither a text_encoder_2/ folder nor the files "
            f"clip_l.safetensors and clip_g.safetensors.{hint}"
        )
    return [read_tower_folder(folder / part, f"{name.rstrip('/')}/{part}", tower) for part, tower in towers]


def read_tower_folder(folder: Path, origin: str, name: TowerName) -> StoredTower:
    config = _config(_DEFAULTS | read_encoder_config(folder, origin), origin, name)
    files = encoder_files(folder, origin)
    prefix = "text_model." if any(key.startswith("text_model.") for key in files) else ""
    return StoredTower(config, Naming("transformers", prefix, "text_projection.weight"), files, origin)


def read_encoder_config(folder: Path, origin: str) -> dict[str, Any]:
    if not (folder / "config.json").exists():
        raise CheckpointError(f"{origin}/config.json is missing. Download the checkpoint again.")
    return read_json(folder / "config.json")


def encoder_files(folder: Path, origin: str, member: str | None = None) -> dict[str, TensorFile]:
    """The file that holds each tensor, by its key. `member` names a file of the variant to use."""
    files: dict[str, TensorFile] = {}
    for shard in _weight_files(folder, origin, member):
        file = TensorFile(folder / shard, f"{origin}/{shard}")
        files.update(dict.fromkeys(file.shapes, file))
    return files


def _weight_files(folder: Path, origin: str, member: str | None) -> list[str]:
    sets = [names for names in weight_sets([path.name for path in folder.iterdir()]) if member in (None, *names)]
    if not sets:
        raise CheckpointError(
            f"{origin} holds no weights (model.safetensors or pytorch_model.bin). Download the checkpoint again."
        )
    # A partial `git lfs pull` leaves one variant real and the others as pointers.
    real = (names for names in sets if not is_lfs_pointer(read_bytes(folder / names[0], 0, 64)))
    names = next(real, sets[0])
    if len(names) < (count := shard_count(names[0])):
        raise CheckpointError(f"{origin} has only {len(names)} of its {count} weight files. Download it again.")
    return names


def _config(values: dict[str, Any], origin: str, name: TowerName) -> TowerConfig:
    if (kind := values.get("model_type", "clip_text_model")) != "clip_text_model":
        raise CheckpointError(f"{origin} is a {kind} model, where a CLIP text encoder should be.")
    if (activation := str(values["hidden_act"])) not in _ACTIVATIONS:
        raise CheckpointError(f"{origin} uses the activation {activation}; supported are {', '.join(_ACTIVATIONS)}.")
    for key, default in _DEFAULTS.items():
        value = values[key]
        if key != "hidden_act" and not (isinstance(value, type(default)) and value > 0):
            raise CheckpointError(f"{origin}/config.json: {key} cannot be {value!r}.")
    if values["hidden_size"] % values["num_attention_heads"]:
        raise CheckpointError(f"{origin}/config.json: hidden_size is not a multiple of num_attention_heads.")
    return TowerConfig(
        name=name,
        width=values["hidden_size"],
        heads=values["num_attention_heads"],
        mlp_width=values["intermediate_size"],
        layers=values["num_hidden_layers"],
        activation=_ACTIVATIONS[activation],
        eps=values["layer_norm_eps"],
        vocab=values["vocab_size"],
        projection=values["projection_dim"] if name == "clip_g" else None,
    )
