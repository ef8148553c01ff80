"""Single-file checkpoints, as A1111, ComfyUI and kohya's trainers write them."""

import re
from collections.abc import Collection

from hachimi_ray.checkpoint.blueprint import TITLES
from hachimi_ray.checkpoint.configs import HEAD_WIDTH, TowerConfig, TowerName
from hachimi_ray.checkpoint.formats.files import TensorFile
from hachimi_ray.checkpoint.formats.stored_tower import StoredTower, missing_tensor
from hachimi_ray.checkpoint.keys import (
    CLIP_G_PREFIX,
    CLIP_L_PREFIX,
    ENCODER_PREFIXES,
    REFINER_PREFIX,
    Naming,
)
from hachimi_ray.errors import CheckpointError

# The number of layers in SDXL's real encoders, by width.
_LAYERS = {768: 12, 1280: 32}

_NAME_ENCODERS = "Give --model the folder that holds their files, and pass --family"
_OTHER_KINDS = (
    (r"lora[_.]|\.hada_|\.lokr_|\.diff(_b)?$", "a LoRA, not a checkpoint. Pass it as --lora"),
    (
        r"^(clip_[lg]|emb_params|text_encoders_[01]|<.+>)$|^bundle_emb\.",
        "a textual inversion, not a checkpoint. Pass it as --embedding",
    ),
    (r"^positional_embedding_res$", "a Long-CLIP encoder, which is not supported. Give an SDXL checkpoint"),
    (r"double_blocks\.|single_transformer_blocks\.", "a Flux model without its text encoders. " + _NAME_ENCODERS),
    (r"joint_blocks\.", "a Stable Diffusion 3 model without its text encoders. " + _NAME_ENCODERS),
    (r"^text_encoders\.", "a checkpoint that does not say which kind of model it is for. Pass --family"),
    (r"^cond_stage_model\.transformer\.", "a Stable Diffusion 1.5 checkpoint with an incomplete text encoder"),
    (r"^cond_stage_model\.model\.", "a Stable Diffusion 2 checkpoint, which is not supported"),
    (
        r"^(text_model\.)?encoder\.layers\.|^transformer\.resblocks\.",
        "one text encoder alone, not an SDXL checkpoint. Give a folder that holds both encoders, either as "
        "clip_l.safetensors and clip_g.safetensors or as text_encoder/ and text_encoder_2/. "
        "For another family, pass --family",
    ),
    (
        r"^(model\.diffusion_model|down_blocks|input_blocks)\.",
        "a UNet without SDXL's text encoders. Give the full checkpoint",
    ),
    (r"^(first_stage_model\.)?decoder\.", "a VAE, not an SDXL checkpoint"),
)


def refuse_other_kinds(name: str, keys: Collection[str]) -> None:
    """Raise an error that says what the file is, unless it holds one of SDXL's encoders."""
    if any(key.startswith(ENCODER_PREFIXES) for key in keys):
        return
    for pattern, kind in _OTHER_KINDS:
        if any(map(re.compile(pattern).search, keys)):
            raise CheckpointError(f"{name} is {kind}.")
    raise CheckpointError(f"{name} is not an SDXL checkpoint: it has no tensors under `conditioner.embedders`.")


def read_single_file(file: TensorFile) -> list[StoredTower]:
    def holds(prefix: str) -> bool:
        return any(key.startswith(prefix) for key in file.shapes)

    def clip_g(prefix: str) -> StoredTower:
        return tower_from_shapes(file, "clip_g", Naming("open_clip", prefix, projection_key(file, prefix)))

    refuse_other_kinds(file.name, file.shapes)
    if holds(REFINER_PREFIX):
        refiner = clip_g(REFINER_PREFIX)
        # Stable Diffusion 2 in this layout has the same keys, for OpenCLIP's ViT-H.
        if refiner.config.width == 1024:
            raise CheckpointError(f"{file.name} is a Stable Diffusion 2 checkpoint, not SDXL.")
        return [refiner]
    prefix = CLIP_L_PREFIX
    if holds(prefix + "text_model.") or not holds(prefix):
        prefix += "text_model."
    return [tower_from_shapes(file, "clip_l", Naming("transformers", prefix, "")), clip_g(CLIP_G_PREFIX)]


def projection_key(file: TensorFile, prefix: str) -> str:
    key = prefix + "text_projection"
    return key + ".weight" if key not in file.shapes and key + ".weight" in file.shapes else key


def tower_from_shapes(file: TensorFile, name: TowerName, naming: Naming) -> StoredTower:
    """Infer a tower's configuration, which the file does not state."""

    def matrix(tensor: str) -> tuple[int, ...]:
        (key,) = naming.file_keys(tensor)
        if key not in file.shapes:
            raise missing_tensor(file.name, key, name)
        if len(shape := file.shapes[key]) != 2:
            raise CheckpointError(f"{file.name}: {key} has shape {list(shape)}, but should be a matrix.")
        return shape[::-1] if naming.is_transposed(tensor) else shape

    vocab, width = matrix("token_embedding.weight")
    mlp_width = matrix("blocks.0.fc1.weight")[0]
    if not width or width % HEAD_WIDTH:
        raise CheckpointError(
            f"{file.name}: {TITLES[name]} is {width} wide, which is not a multiple of CLIP's head "
            f"width, {HEAD_WIDTH}. Use a diffusers folder, which states the number of heads."
        )
    block = re.compile(re.escape(naming.block_prefix) + r"(\d+)\.")
    layers = 1 + max(int(found[1]) for key in file.shapes if (found := block.match(key)))
    # Pruned files omit the last layer. It must still be counted, or --layer would select the wrong one.
    if layers + 1 == _LAYERS.get(width):
        layers += 1
    config = TowerConfig(
        name=name,
        width=width,
        heads=width // HEAD_WIDTH,
        mlp_width=mlp_width,
        layers=layers,
        activation="gelu" if name == "clip_g" else "quick_gelu",
        eps=1e-5,
        vocab=vocab,
        projection=matrix("projection.weight")[0] if name == "clip_g" else None,
    )
    return StoredTower(config, naming, dict.fromkeys(file.shapes, file), file.name)
