"""Runs one of kohya's scripts for FLUX.1, Chroma or SD3 at tiny sizes, and records what the transformer is given.

It runs in kohya's environment: `recorded_t5_training.py SCRIPT ARGUMENTS...`. `record.pt` in the current folder gets
the conditioning of each step, how often T5's weights were loaded in training, and kohya's own encoding of each text in
`texts.json`.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from library import chroma_models, flux_models, flux_utils, sd3_models, sd3_utils, strategy_base, strategy_sd3

from testbed.trainers import tiny_kohya  # noqa: F401 - it shrinks the models
from testbed.trainers.patching import override, run_script

record = {"steps": [], "t5_loads": 0, "kohya": {}}


def remember(model, *names):
    def given(named):
        record["steps"] += zip(
            *(named[name].detach().float() for name in names if named[name] is not None), strict=True
        )
        return {}

    override(model, "forward", given)


def count_load(named):
    record["t5_loads"] += 1
    return {}


def concatenated(_, clip, t5, pooled):
    """kohya's own widens CLIP's rows to the real T5's width, which the tiny one shares with them."""
    return torch.cat([clip, t5], dim=-2), pooled


def own_encodings(load_t5, script):
    tokenizing, encoding = (
        strategy_base.TokenizeStrategy.get_strategy(),
        strategy_base.TextEncodingStrategy.get_strategy(),
    )
    is_sd3, files = "sd3" in script, "models/{}.safetensors".format
    loaders = (
        {"clip_l": sd3_utils.load_clip_l, "clip_g": sd3_utils.load_clip_g}
        if is_sd3
        else {"clip_l": flux_utils.load_clip_l}
    )
    models = [load(files(name), torch.float32, "cpu").eval() for name, load in (loaders | {"t5xxl": load_t5}).items()]
    for text in json.loads(Path("texts.json").read_text()):
        with torch.no_grad():
            outputs = encoding.encode_tokens(tokenizing, models, tokenizing.tokenize(text), *[None] * (1 + is_sd3))
        if is_sd3:
            own = encoding.concat_encodings(*outputs[:3])
        else:
            own = outputs[1], outputs[0], *[outputs[3]] * encoding.apply_t5_attn_mask
        record["kohya"][text] = [each[0].float() for each in own]


if __name__ == "__main__":
    override(transformers.CLIPConfig, "__init__", lambda named: {"hidden_act": "quick_gelu"})  # the model's own
    override(transformers.T5EncoderModel, "load_state_dict", count_load)
    strategy_sd3.Sd3TextEncodingStrategy.concat_encodings = concatenated
    # sd3_train.py keeps the file's fp16, which without mixed precision does not fit its own inputs.
    sd3_utils.load_mmdit = lambda *given, load=sd3_utils.load_mmdit: load(*given).float()
    remember(flux_models.Flux, "txt", "y", "txt_attention_mask")
    remember(chroma_models.Chroma, "txt", "txt_attention_mask")
    remember(sd3_models.MMDiT, "context", "y")
    load_t5, script = flux_utils.load_t5xxl, sys.argv[1]
    run_script(sys.argv[1:])
    loads = record["t5_loads"]
    own_encodings(load_t5, Path(script).name)
    torch.save(record | {"t5_loads": loads, "all_t5_loads": record["t5_loads"]}, "record.pt")
