"""Runs musubi-tuner's scripts and encoder loaders as they are, except that the encoders are tiny and compute in fp32.

It runs in musubi-tuner's environment, with its `src` and this repository on the path. `--then` separates commands:

    python -m testbed.trainers.tiny_musubi make FOLDER             write each encoder's file, with random weights
    python -m testbed.trainers.tiny_musubi SCRIPT ARGUMENTS...     run a caching script
    python -m testbed.trainers.tiny_musubi skip-logits             predict only the last token from now on

The vocabularies keep their sizes, so the tokenizers are the real ones.
"""

from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

from testbed.trainers.patching import commands, override, randomized, run_script, save

UMT5 = {"dim": 32, "dim_attn": 128, "dim_ffn": 48, "num_heads": 2, "encoder_layers": 2}
# Qwen3 keeps its 36 layers, since two families take some of them by number.
QWEN3 = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
QWEN2 = QWEN3 | {"hidden_size": 256, "num_hidden_layers": 2, "layer_types": None}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 32}
FP32 = {"dtype": torch.float32}


def shrink(script: str) -> None:
    """Patches only what this script needs, so that it takes no longer to start than it does alone."""
    if script.startswith("wan"):
        with mock.patch("torch.cuda.current_device"):  # a default argument calls it
            from musubi_tuner.wan.modules import t5
        override(t5, "umt5_xxl", lambda named: UMT5)
        override(t5.T5EncoderModel, "__init__", lambda named: FP32)
    elif script.startswith("qwen_image"):
        from musubi_tuner.qwen_image import qwen_image_utils

        override(transformers.Qwen2_5_VLConfig, "__init__", lambda named: _with_vision(named, QWEN2))
        override(qwen_image_utils, "load_qwen2_5_vl", lambda named: FP32)
    elif script.startswith("krea2"):
        override(transformers.Qwen3VLConfig, "__init__", lambda named: _with_vision(named, QWEN3))
    else:
        override(transformers.Qwen3Config, "__init__", lambda named: QWEN3)
        if script.startswith("zimage"):
            from musubi_tuner.zimage import zimage_utils

            override(zimage_utils, "load_qwen3", lambda named: FP32 if "dtype" in named else {})
        else:
            from musubi_tuner.flux_2 import flux2_utils

            override(flux2_utils, "load_text_embedder", lambda named: FP32)


def _with_vision(named: dict[str, Any], text: dict[str, Any]) -> dict[str, Any]:
    sizes = {"text_config": text, "vision_config": VISION}
    parts = {name: (named.get(name) or {}) | values for name, values in sizes.items()}
    return parts | (text if "hidden_size" in named else {})


def make(folder: Path) -> None:
    """The files have the keys of those that musubi-tuner's manual names."""
    for script in ("wan", "zimage", "qwen_image", "krea2"):
        shrink(script)
    from musubi_tuner.krea2.krea2_encoder import QWEN3_VL_4B_INSTRUCT_CONFIG
    from musubi_tuner.wan.modules import t5

    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    torch.save(randomized(t5.umt5_xxl(encoder_only=True)).to(torch.bfloat16).state_dict(), folder / "umt5.pth")
    models = {
        "qwen3": transformers.Qwen3ForCausalLM(transformers.Qwen3Config(num_hidden_layers=36, head_dim=128)),
        "qwen2_5_vl": transformers.Qwen2_5_VLForConditionalGeneration(
            transformers.Qwen2_5_VLConfig(text_config={"rope_scaling": {"type": "default"}})
        ),
        "qwen3_vl": transformers.Qwen3VLForConditionalGeneration(
            transformers.Qwen3VLConfig.from_dict(QWEN3_VL_4B_INSTRUCT_CONFIG)
        ),
    }
    for name, model in models.items():
        tensors = {
            key.replace("model.language_model.", "model.").replace("model.visual.", "visual."): value
            for key, value in randomized(model).state_dict().items()
            if name == "qwen2_5_vl" or key != "lm_head.weight"  # the others' is tied
        }
        save(tensors, folder / f"{name}.safetensors", torch.bfloat16)


def skip_logits(script: str) -> None:
    """The scripts compute logits and discard them. That is a tenth of a real model's work, but most of a tiny one's."""
    names = {"qwen_image": "Qwen2_5_VLForConditionalGeneration", "krea2": "Qwen3VLForConditionalGeneration"}
    if not script.startswith("wan"):
        model = getattr(transformers, names.get(script.partition("_cache")[0], "Qwen3ForCausalLM"))
        override(model, "forward", lambda named: {"logits_to_keep": 1})


if __name__ == "__main__":
    has_logits = True
    for command in list(commands()):
        if command[0] == "make":
            make(Path(command[1]))
        elif command[0] == "skip-logits":
            has_logits = False
        else:
            shrink(Path(command[0]).name)
            if not has_logits:
                skip_logits(Path(command[0]).name)
            run_script(command)
