"""A trained stand-in for SDXL's encoders: GPT-2, which has CLIP's architecture and real outliers.

Random weights have no outliers, so they flatter any quantization. The second encoder (`clip_g`, the
last 768 channels) is all of GPT-2. The first is only its first layer's output, which keeps runs short.
"""

import json
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from hachimi_ray.errors import HachimiError

GPT2 = "openai-community/gpt2"
WIDTH = 768
_START, _END, _END_ID = "<|startoftext|>", "<|endoftext|>", 50256


def build_standin(out: Path, pad: str = _END) -> Path:
    """Write the stand-in as a diffusers folder. Raises HachimiError if GPT-2 can't be downloaded.

    `pad` fills the second encoder's windows. With "!", as in SDXL, the quantization error is about twice as large.
    """
    try:
        weights_file, tokenizer_file = (hf_hub_download(GPT2, name) for name in ("model.safetensors", "tokenizer.json"))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise HachimiError(f"{GPT2} can't be downloaded: {str(error).splitlines()[0]}") from error
    gpt2 = load_file(weights_file)
    tokenizer = Tokenizer.from_file(tokenizer_file)
    # GPT-2 starts and ends with one token. Pooling finds the end by its id, so the start gets a copy.
    tokenizer.add_special_tokens([_START])
    tokens = torch.cat([gpt2["wte.weight"], gpt2["wte.weight"][_END_ID, None]])

    for suffix, layers, kind in (("", 2, "CLIPTextModel"), ("_2", 12, "CLIPTextModelWithProjection")):
        tensors = {
            "text_model.embeddings.token_embedding.weight": tokens,
            "text_model.embeddings.position_embedding.weight": gpt2["wpe.weight"][:77],
            "text_model.final_layer_norm.weight": gpt2["ln_f.weight"],
            "text_model.final_layer_norm.bias": gpt2["ln_f.bias"],
            **({"text_projection.weight": torch.eye(WIDTH)} if suffix else {}),
        }
        for n in range(layers):
            tensors |= _layer(gpt2, n)
        config = {
            "architectures": [kind],
            "model_type": "clip_text_model",
            "hidden_size": WIDTH,
            "intermediate_size": 4 * WIDTH,
            "projection_dim": WIDTH,
            "num_attention_heads": 12,
            "num_hidden_layers": layers,
            "hidden_act": "gelu_new",
            "layer_norm_eps": 1e-5,
            "max_position_embeddings": 77,
            "vocab_size": len(tokens),
            "bos_token_id": _END_ID + 1,
            "eos_token_id": _END_ID,
        }
        encoder, words = out / f"text_encoder{suffix}", out / f"tokenizer{suffix}"
        encoder.mkdir(parents=True)
        words.mkdir()
        save_file({name: value.contiguous() for name, value in tensors.items()}, encoder / "model.safetensors")
        (encoder / "config.json").write_text(json.dumps(config))
        tokenizer.save(str(words / "tokenizer.json"))
        roles = {"bos_token": _START, "eos_token": _END, "unk_token": _END, "pad_token": pad if suffix else _END}
        (words / "tokenizer_config.json").write_text(json.dumps(roles))
    return out


def _layer(gpt2, n):
    """GPT-2's weights are [in, out], with q, k and v side by side."""
    names = {
        "ln_1": ["layer_norm1"],
        "attn.c_attn": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "attn.c_proj": ["self_attn.out_proj"],
        "ln_2": ["layer_norm2"],
        "mlp.c_fc": ["mlp.fc1"],
        "mlp.c_proj": ["mlp.fc2"],
    }
    return {
        f"text_model.encoder.layers.{n}.{target}.{kind}": part.clone()
        for source, targets in names.items()
        for kind in ("weight", "bias")
        for target, part in zip(targets, gpt2[f"h.{n}.{source}.{kind}"].t().chunk(len(targets)), strict=True)
    }


def make_like_sdxl(model: Path) -> None:
    """Give it SDXL's activations, and weights in fp16.

    GPT-2's own GELU is the tanh form, which would hide a kernel that takes that in place of the exact one. Rounding
    fp32 weights would add the same error to both sides, and bring their ratio closer to 1.
    """
    for encoder, activation in (("text_encoder", "quick_gelu"), ("text_encoder_2", "gelu")):
        file = model / encoder / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"hidden_act": activation}))
        weights = model / encoder / "model.safetensors"
        save_file({name: tensor.half() for name, tensor in load_file(weights).items()}, weights)
