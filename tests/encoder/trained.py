"""Half-precision error on trained weights, ours beside transformers'. Random weights hide an inexact activation."""

import contextlib
import json
import shutil
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder.quantize.samples import BUILT_IN
from hachimi_ray.options import ModelOptions
from hachimi_ray.text.clip_windows import ClipWindower
from testbed.cublas import LikeCublas


def variant_of(standin, out, activation, layers=12):
    """The stand-in's second encoder alone, cut to `layers`, with its weights in fp16 as SDXL's are."""
    shutil.copytree(standin / "tokenizer_2", out / "tokenizer_2")
    source, target = standin / "text_encoder_2", out / "text_encoder_2"
    target.mkdir()
    dropped = tuple(f"text_model.encoder.layers.{n}." for n in range(layers, 12))
    tensors = load_file(source / "model.safetensors")
    kept = {name: value.half() for name, value in tensors.items() if not name.startswith(dropped)}
    save_file(kept, target / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | {"hidden_act": activation, "num_hidden_layers": layers}))
    return out


def windows(model, prompts=BUILT_IN):
    return torch.from_numpy(ClipWindower(open_checkpoint(ModelOptions(model=model)).tokenizers)(list(prompts)).ids)


class Encoded(NamedTuple):
    hidden: torch.Tensor  # [N, 76, width], without the start row
    pooled: torch.Tensor  # [N, width]
    # The pooled vector at every row. There are enough of these to apply the limit without a margin for noise.
    every_pooled: torch.Tensor | None = None  # [N, 76, width]


def fused_encode(backend, ids):
    tower = backend.towers[0].tower
    with LikeCublas():
        hidden, pooled = backend(ids)
        return Encoded(hidden[:, 1:], pooled, tower.projection(tower.final_norm(tower.layers()[-1](hidden[:, 1:]))))


@torch.no_grad()
def transformers_encode(model, ids, dtype, device="cpu"):
    """What diffusers' `encode_prompt` takes from the encoder."""
    from transformers import CLIPTextModelWithProjection

    encoder = CLIPTextModelWithProjection.from_pretrained(model / "text_encoder_2", dtype=dtype).to(device)
    with LikeCublas() if device == "cpu" else contextlib.nullcontext():
        out = encoder(ids[:, 0].long().to(device), output_hidden_states=True)
        parts = out.hidden_states[-2][:, 1:], out.text_embeds, encoder.text_projection(out.last_hidden_state[:, 1:])
    return Encoded(*(part.cpu() for part in parts))
