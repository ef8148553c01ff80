"""Tells from the names of a file's tensors which model it is. Several models use one encoder, each in its own way."""

import re
from collections.abc import Collection

from hachimi_ray.errors import CheckpointError
from hachimi_ray.families.registry import FAMILIES

UNKNOWN = "unknown"  # in place of the title of a diffusion model that no mark tells

# Models that could be taken for a family but read prompts differently: the title, a pattern for the start of their
# classes in diffusers, and marks. Such a model has keys that start with each mark, and none for a mark after "!".
# The first two versions of Qwen-Image-Edit have just the tensors of Qwen-Image.
UNSUPPORTED = (
    (
        "Stable Diffusion 2",
        "StableUnCLIP",
        ("cond_stage_model.model.", "!cond_stage_model.transformer.", "!conditioner."),
    ),
    ("FLUX.2 dev", "Flux2Pipeline", ("double_stream_modulation_img.", "guidance_in.")),
    ("FLUX.2 dev", "Flux2Pipeline", ("double_stream_modulation_img.", "time_guidance_embed.guidance_embedder.")),
    ("FLUX.3", "Flux3", ("early_stream_modulations.",)),
    ("HunyuanVideo or HunyuanImage", "Hunyuan(Video|Image)", ("txt_in.individual_token_refiner.",)),
    ("HunyuanVideo or HunyuanImage", "Hunyuan(Video|Image)", ("context_embedder.token_refiner.",)),
    ("Hunyuan3D", "Hunyuan3D", ("double_blocks.", "latent_in.")),
    ("HiDream", "HiDream", ("double_stream_blocks.", "caption_projection.")),
    ("JoyImage", "JoyImage", ("double_blocks.", "condition_embedder.")),
    ("Ovis-Image", "OvisImage", ("double_blocks.", "txt_norm.")),
    ("LongCat-Image", "LongCatImage", ("double_blocks.", "time_in.in_layer.bias", "!vector_in.")),
    ("LTX-2", "LTX2", ("av_ca_a2v_gate_adaln_single.",)),
    ("LTX-Video", "LTX", ("patchify_proj.",)),
    ("Z-Image-Omni", "ZImageOmni", ("siglip_pad_token",)),
    ("Qwen-Image-Edit", "QwenImageEdit", ("__index_timestep_zero__",)),
    ("Qwen-Image 2.1", "QwenImage21", ("txt_in.text_norm.",)),
    ("Nucleus-Image", "NucleusMoE", ("txt_norm.", "time_text_embed.norm.")),
    ("Lens", "Lens", ("transformer_blocks.0.img_mlp.w1.",)),
)

# What the encoders' keys start with in a whole checkpoint.
_OWN_PREFIXES = [(each.title, slot.prefix) for each in FAMILIES.values() for slot in each.slots if slot.prefix]
BUNDLED_PREFIXES = ("text_encoders.", *(prefix for _, prefix in _OWN_PREFIXES))

_DENOISER = "model.diffusion_model."
_STARTS = ("", _DENOISER, "net.")  # of a diffusion model's keys
_ADAPTER = re.compile(r"lora|lokr_|hada_|\.(alpha|diff|diff_b)$")  # whose keys are named after the model's
# A model may also have the mark of its relative, so the unsupported come first, and then the later rows.
_MARKS = [
    *((title, marks) for title, _, marks in UNSUPPORTED),
    *((family.title, (family.mark,)) for family in reversed(FAMILIES.values()) if family.mark),
    *((title, (prefix,)) for title, prefix in _OWN_PREFIXES),
]
_OTHER_KINDS = (
    (r"lora[_.]|\.hada_|\.lokr_|\.diff(_b)?$", "a LoRA, not a checkpoint. Pass it as --lora"),
    (
        r"^(clip_[lg]|emb_params|text_encoders_[01]|<.+>)$|^(bundle_emb|string_to_param)\.",
        "a textual inversion, not a checkpoint. Pass it as --embedding",
    ),
    (r"^positional_embedding_res$", "a Long-CLIP encoder, which is not supported. Give an SDXL checkpoint"),
    (
        r"double_blocks\.|single_transformer_blocks\.|joint_blocks\.",
        "a Flux or Stable Diffusion 3 model without its text encoders. Name their files with "
        "--encoder-file, and pass --family",
    ),
    (r"^text_encoders\.", "a checkpoint that does not say which kind of model it is for. Pass --family"),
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


def marked_model(keys: Collection[str]) -> str | None:
    """The title of the model that has these keys, if they tell of one."""
    own = [key for key in keys if not _ADAPTER.search(key)]
    told = (title for title, marks in _MARKS if all(_has(own, mark) for mark in marks))
    return next(told, UNKNOWN if any(key.startswith(_DENOISER) for key in own) else None)


def lacks_guidance(keys: Collection[str]) -> bool:
    """Whether the keys are those of a diffusion model that has no guidance embedder."""
    namings = {"double_blocks.": "guidance_in.", "single_transformer_blocks.": "time_text_embed.guidance_embedder."}
    return any(_has(keys, blocks) and not _has(keys, guidance) for blocks, guidance in namings.items())


def _has(keys: Collection[str], mark: str) -> bool:
    starts = tuple(start + mark.removeprefix("!") for start in _STARTS)
    return any(key.startswith(starts) for key in keys) != mark.startswith("!")


def other_kind(name: str, keys: Collection[str]) -> CheckpointError:
    """The error for a file that is no family's checkpoint, which says what it is instead."""
    kinds = (kind for pattern, kind in _OTHER_KINDS if any(map(re.compile(pattern).search, keys)))
    unknown = "not an SDXL checkpoint, nor one of another family: it holds no text encoder that is supported"
    return CheckpointError(f"{name} is {next(kinds, unknown)}.")
