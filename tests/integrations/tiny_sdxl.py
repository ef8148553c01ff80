"""Runs one of kohya's training scripts on a tiny random SDXL, and records what its UNet is conditioned on.

It runs in kohya's environment: `tiny_sdxl.py SCRIPT ARGUMENTS...`. kohya's loader builds only models of SDXL's real
size, so this replaces that one function. `record.pt` in the current folder gets each image's size and conditioning
at every step, and kohya's own encoding of each text in `texts.json`.
"""

import json
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import torch
from diffusers import AutoencoderKL
from library import sdxl_original_unet, sdxl_train_util, strategy_base, strategy_sdxl
from transformers import CLIPTextModel, CLIPTextModelWithProjection

record = {"sizes": [], "text": [], "pooled": [], "kohya": {}}


def load_tiny(folder, *_, **__):
    encoders = [
        CLIPTextModel.from_pretrained(folder, subfolder="text_encoder"),
        CLIPTextModelWithProjection.from_pretrained(folder, subfolder="text_encoder_2"),
    ]
    tokenizing = strategy_base.TokenizeStrategy.get_strategy()
    for text in json.loads(Path("texts.json").read_text()):
        with torch.no_grad():
            *hidden, pooled = strategy_sdxl.SdxlTextEncodingStrategy().encode_tokens(
                tokenizing, encoders, tokenizing.tokenize(text)
            )
        record["kohya"][text] = torch.cat(hidden, -1)[0], pooled[0]

    pooled_width, width = encoders[1].config.projection_dim, sum(encoder.config.hidden_size for encoder in encoders)
    transformer, small = (
        sdxl_original_unet.Transformer2DModel,
        {"cross_attention_dim": width, "num_transformer_layers": 1},
    )
    transformer.__init__ = lambda self, build=transformer.__init__, **sizes: build(self, **sizes | small)
    vars(sdxl_original_unet).update(MODEL_CHANNELS=32, TIME_EMBED_DIM=32, ADM_IN_CHANNELS=pooled_width + 6 * 256)
    unet = sdxl_original_unet.SdxlUNet2DConditionModel()

    def remember(_, inputs):
        record["text"] += inputs[2].detach()
        record["pooled"] += inputs[3].detach()[:, :pooled_width]

    unet.register_forward_pre_hook(remember)
    vae = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[32] * 4,
    )
    return True, *encoders, vae, unet, None, (0, 0)


def size_embeddings(sizes, *rest, original=sdxl_train_util.get_size_embeddings):
    record["sizes"] += sizes[:, 0].tolist()
    return original(sizes, *rest)


if __name__ == "__main__":
    multiprocessing.set_start_method(os.environ["START_METHOD"], force=True)
    sdxl_train_util._load_target_model = load_tiny
    sdxl_train_util.get_size_embeddings = size_embeddings
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
    torch.save(record, "record.pt")
