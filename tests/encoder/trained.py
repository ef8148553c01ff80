"""Half-precision error on trained weights, ours beside transformers'. Random weights hide an inexact activation."""

import contextlib
import json
import shutil
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from hachimi_ray.encoder.quantize.samples import BUILT_IN
from hachimi_ray.families.registry import open_checkpoint
from hachimi_ray.options import ModelOptions
from hachimi_ray.text.clip_windows import ClipWindower

aten = torch.ops.aten
# In inference mode, `linear` and `matmul` arrive whole.
MATMULS = (aten.mm, aten.bmm, aten.addmm, aten.addmm_, aten._addmm_activation, aten.linear, aten.matmul)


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


class LikeCublas(TorchDispatchMode):
    """Half-precision matmuls on the CPU as a GPU does them: summed in fp32 and rounded once.

    The fused GELU is the tanh form there, while torch's CPU version of the same call is exact.
    """

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if function.overloadpacket not in MATMULS:
            return function(*arguments, **keywords)
        wide = [None if argument is None else argument.float() for argument in arguments]
        if function.overloadpacket is aten.addmm_:
            return arguments[0].copy_(torch.addmm(*wide, **keywords))
        if keywords.pop("use_gelu", False):
            return F.gelu(torch.addmm(*wide, **keywords), approximate="tanh").to(arguments[0].dtype)
        return function(*wide, **keywords).to(arguments[0].dtype)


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
