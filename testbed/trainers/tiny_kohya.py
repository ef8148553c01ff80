"""Runs kohya's scripts and model loaders as they are, except that the sizes which they hard-code are tiny.

It runs in kohya's environment, with kohya's folder and this repository on the path. `--then` separates commands:

    python -m testbed.trainers.tiny_kohya make FOLDER              write each family's files, with random weights
    python -m testbed.trainers.tiny_kohya SCRIPT ARGUMENTS...      train
    python -m testbed.trainers.tiny_kohya cache SCRIPT ARGUMENTS...   stop once the text is cached
    python -m testbed.trainers.tiny_kohya mend-gelu                give FLUX.1's CLIP-L its real activation from now on

The vocabularies keep their sizes, so the tokenizers are the real ones.
"""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from diffusers import AutoencoderKL
from library import (
    chroma_models,
    flux_models,
    model_util,
    qwen_image_autoencoder_kl,
    sd3_models,
    sdxl_model_util,
    sdxl_original_unet,
    strategy_base,
    train_util,
)

from testbed.trainers.patching import METADATA, commands, override, randomized, run_script, save

# By the real width. kohya takes CLIP-L's hidden state number 11, which is the penultimate one only of 12 layers.
CLIP = {
    real: {"hidden_size": width, "projection_dim": width, "intermediate_size": 2 * width}
    | {"num_attention_heads": width // 64, "num_hidden_layers": layers}
    for real, width, layers in ((768, 64, 12), (1280, 128, 3))
}
T5 = {"d_model": 192, "d_ff": 128, "num_heads": 2, "num_layers": 2}
QWEN3 = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
QWEN3 |= {"num_hidden_layers": 3, "layer_types": None}
TRANSFORMER = {"context_in_dim": 192, "hidden_size": 128, "num_heads": 1, "depth": 1, "depth_single_blocks": 1}


def shrink() -> None:
    for config in (transformers.CLIPConfig, transformers.CLIPTextConfig):
        override(config, "__init__", lambda named: CLIP.get(named.get("hidden_size", 0), {}))
    override(transformers.T5Config, "__init__", lambda named: T5)
    override(transformers.Qwen3Config, "__init__", lambda named: QWEN3)
    blocks = {"cross_attention_dim": 192, "num_transformer_layers": 1}
    override(sdxl_original_unet.Transformer2DModel, "__init__", lambda named: blocks)
    vars(sdxl_original_unet).update(MODEL_CHANNELS=32, TIME_EMBED_DIM=32, ADM_IN_CHANNELS=128 + 6 * 256)
    model_util.VAE_PARAMS_CH = 32
    for spec in flux_models.configs.values():
        spec.params = dataclasses.replace(spec.params, vec_in_dim=64, **TRANSFORMER)
        spec.ae_params = dataclasses.replace(spec.ae_params, ch=32)
    params = chroma_models.chroma_params
    chroma_models.chroma_params = dataclasses.replace(params, approximator_hidden_size=64, **TRANSFORMER)
    for half in (sd3_models.VAEEncoder, sd3_models.VAEDecoder):
        override(half, "__init__", lambda named: {"ch": 32})
    override(qwen_image_autoencoder_kl.AutoencoderKLQwenImage, "__init__", lambda named: {"base_dim": 8})


def make(folder: Path) -> None:
    """The files are laid out as people download them. Anima's transformer has only the part that tells what it is."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    clip_l, clip_g = (
        randomized(transformers.CLIPTextModelWithProjection(transformers.CLIPTextConfig(hidden_size=real)))
        for real in CLIP
    )
    torch.nn.init.orthogonal_(clip_g.text_projection.weight)  # so that a test can undo it
    qwen3 = transformers.Qwen3Model(transformers.Qwen3Config(head_dim=128))
    sd3 = sd3_models.SD3Params(2, 2, 32 * 32, 32, 192, None, [], 192, 128, "medium")
    files = {
        "clip_l": {"": clip_l},
        "clip_g": {"": clip_g},
        "t5xxl": {"": randomized(transformers.T5EncoderModel(transformers.T5Config(feed_forward_proj="gated-gelu")))},
        "qwen3": {"model.": randomized(qwen3)},
        **{f"flux1-{name}": {"": flux_models.Flux(spec.params)} for name, spec in flux_models.configs.items()},
        "chroma": {"": chroma_models.Chroma(chroma_models.chroma_params)},
        "ae": {"": flux_models.AutoEncoder(flux_models.configs["dev"].ae_params)},
        "sd3": {
            "model.diffusion_model.": randomized(sd3_models.create_sd3_mmdit(sd3)),
            "first_stage_model.": sd3_models.SDVAE(),
        },
        "anima": {"net.llm_adapter.embed.": torch.nn.Embedding(32128, 8)},
        "qwen_image_vae": {"": qwen_image_autoencoder_kl.AutoencoderKLQwenImage()},
    }
    for name, parts in files.items():
        tensors = {key: each for start, part in parts.items() for key, each in part.state_dict(prefix=start).items()}
        save(tensors, folder / f"{name}.safetensors")
    del clip_l.text_projection  # SDXL has none
    unet, vae = sdxl_original_unet.SdxlUNet2DConditionModel(), AutoencoderKL(**model_util.create_vae_diffusers_config())
    parts = clip_l, clip_g, unet, 0, 0, None, vae, torch.ones(()), METADATA, torch.float16
    sdxl_model_util.save_stable_diffusion_checkpoint(str(folder / "sdxl.safetensors"), *parts)


def cache(command: list[str]) -> None:
    """kohya caches the text in its training scripts. Its separate tool lacks most families, and fails for FLUX.1."""

    def and_stop(*given: Any, original: Any = train_util.DatasetGroup.new_cache_text_encoder_outputs) -> None:
        original(*given)
        raise StopIteration

    for kind in ("Tokenize", "TextEncoding", "TextEncoderOutputsCaching", "LatentsCaching"):
        getattr(strategy_base, f"{kind}Strategy")._strategy = None  # kohya sets each only once in a process
    stop = mock.patch.object(train_util.DatasetGroup, "new_cache_text_encoder_outputs", and_stop)
    with stop, contextlib.suppress(StopIteration):
        run_script(command)


shrink()

if __name__ == "__main__":
    for command in list(commands()):
        if command[0] == "make":
            make(Path(command[1]))
        elif command[0] == "cache":
            cache(command[1:])
        elif command[0] == "mend-gelu":
            override(transformers.CLIPConfig, "__init__", lambda named: {"hidden_act": "quick_gelu"})
        else:
            run_script(command)
