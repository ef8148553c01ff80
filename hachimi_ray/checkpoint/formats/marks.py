"""Tells from the names of a file's tensors which model it is. Several models use one encoder, each in its own way."""

import re
from collections.abc import Collection

from hachimi_ray.errors import CheckpointError
from hachimi_ray.families.registry import FAMILIES, UNSUPPORTED

UNKNOWN = "unknown"  # in place of the title of a diffusion model that no mark tells

# What the encoders' keys start with in a whole checkpoint.
_OWN_PREFIXES = [(each.title, slot.prefix) for each in FAMILIES.values() for slot in each.slots if slot.prefix]
BUNDLED_PREFIXES = ("text_encoders.", *(prefix for _, prefix in _OWN_PREFIXES))

_DENOISER = "model.diffusion_model."
_ADAPTER = re.compile(r"lora|lokr_|hada_|\.(alpha|diff|diff_b)$")  # whose keys are named after the model's
# An unsupported model also has its relative's mark, so it comes first.
_MARKS = [
    *((title, mark) for title, _, mark in UNSUPPORTED),
    *((family.title, family.mark) for family in FAMILIES.values() if family.mark),
    *_OWN_PREFIXES,
]
_OTHER_KINDS = (
    (r"lora[_.]|\.hada_|\.lokr_|\.diff(_b)?$", "a LoRA, not a checkpoint. Pass it as --lora"),
    (
        r"^(clip_[lg]|emb_params|text_encoders_[01]|<.+>)$|^bundle_emb\.",
        "a textual inversion, not a checkpoint. Pass it as --embedding",
    ),
    (r"^positional_embedding_res$", "a Long-CLIP encoder, which is not supported. Give an SDXL checkpoint"),
    (
        r"double_blocks\.|single_transformer_blocks\.|joint_blocks\.",
        "a Flux or Stable Diffusion 3 model without its text encoders. Give --model the folder that holds their "
        "files, and pass --family",
    ),
    (r"^text_encoders\.", "a checkpoint that does not say which kind of model it is for. Pass --family"),
    (r"^cond_stage_model\.model\.", "a Stable Diffusion 2 checkpoint, which is not supported"),
    (
        r"^(text_model\.)?encoder\.layers\.|^transformer\.resblocks\.",
        "one text encoder alone, not an SDXL checkpoint. Give a folder that holds both encoders, either as "
        "clip_l.safetensors and clip_g.safetensors or as text_encoder/ and text_encoder_2/. "
        "For another family, pass --family",
    ),
    (
        r"^(model\.diffusion_model|down_blocks|input_blocks)\.",
        "a UNet without its text encoders. Give the full checkpoint",
    ),
    (r"^(first_stage_model\.)?decoder\.", "a VAE, not a checkpoint"),
)


def marked_model(keys: Collection[str]) -> tuple[str | None, str | None]:
    """The title of the model that has these keys, if they tell of one, and a key that alone would tell it."""
    own = [key for key in keys if not _ADAPTER.search(key)]
    for title, mark in _MARKS:
        if found := next((key for key in own if key.startswith((mark, _DENOISER + mark))), None):
            return title, found
    found = next((key for key in own if key.startswith(_DENOISER)), None)
    return found and UNKNOWN, found


def other_kind(name: str, keys: Collection[str]) -> CheckpointError:
    """The error for a file that is no family's checkpoint, which says what it is instead."""
    kinds = (kind for pattern, kind in _OTHER_KINDS if any(map(re.compile(pattern).search, keys)))
    unknown = "not an SDXL checkpoint, nor one of another family: it holds no text encoder that is supported"
    return CheckpointError(f"{name} is {next(kinds, unknown)}.")
