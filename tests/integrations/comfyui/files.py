"""Adapters for the tiny model, and the nodes' folder."""

import torch
from safetensors.torch import load_file, save_file

from tests.conftest import ROOT

NODES = ROOT / "hachimi_ray" / "integrations" / "comfyui"
EXAMPLE = NODES / "example_workflows" / "sdxl_with_lora.json"

_UNET_LAYER = {"lora_unet_input_blocks_3_1_transformer_blocks_0_attn2_to_v": (192, 64)}
_ENCODER_LAYERS = {
    f"lora_te{number}_text_model_encoder_layers_{layer}_{name}": (width, width * factor)
    for number, width, layers in ((1, 64, 3), (2, 128, 4))
    for layer in range(layers)
    for name, factor in (("self_attn_q_proj", 1), ("self_attn_v_proj", 1), ("mlp_fc1", 4))
}


def save_lora(path, seed, encoders=True, kind="lora"):
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, (inputs, outputs) in (_UNET_LAYER | (_ENCODER_LAYERS if encoders else {})).items():
        down, up = (4, inputs), (outputs, 4)
        shapes = {
            "lora": {"lora_down.weight": down, "lora_up.weight": up},
            "loha": {"hada_w1_a": up, "hada_w1_b": down, "hada_w2_a": up, "hada_w2_b": down},
            "lokr": {"lokr_w1": (4, 4), "lokr_w2": (outputs // 4, inputs // 4)},
        }
        for part, shape in shapes[kind].items():
            tensors[f"{name}.{part}"] = 0.15 * torch.randn(shape, generator=generator).half()
        tensors[f"{name}.alpha"] = torch.tensor(2.0)
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path)


_LORA_STARTS = {  # of each encoder's keys, in a layout that ComfyUI applies
    "sd15": ["lora_te_"],
    "sd3": ["lora_te1_", "lora_te2_", "lora_te3_"],
    "flux1": ["lora_te1_", "lora_te3_"],
    "chroma": ["text_encoders.t5xxl.transformer."],
    "wan": ["text_encoders.umt5xxl.transformer."],
    "z-image": ["text_encoders.qwen3_4b.transformer."],
    "qwen-image": ["text_encoders.qwen25_7b.transformer."],
}


def save_encoder_lora(path, family, model):
    """For the value and last feed-forward layers of every encoder in a family's diffusers folder."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for start, folder in zip(_LORA_STARTS[family], sorted(model.glob("text_encoder*")), strict=True):
        for key, weight in (item for file in folder.glob("*.safetensors") for item in load_file(file).items()):
            if key.endswith(("v_proj.weight", ".v.weight", "fc2.weight", "wo.weight", "down_proj.weight")):
                name = key.removesuffix(".weight")
                name = f"text_model.{name}" if name.startswith("encoder.layers") else name
                name = start + (name.replace(".", "_") if start.endswith("_") else name)
                outputs, inputs = weight.shape
                tensors[f"{name}.lora_down.weight"] = torch.randn(4, inputs, generator=generator) * inputs**-0.5
                tensors[f"{name}.lora_up.weight"] = 0.5 * torch.randn(outputs, 4, generator=generator)
                tensors[f"{name}.alpha"] = torch.tensor(2.0)
    save_file(tensors, path)


def error(actual, expected):
    """The relative L2 error of the worst row."""
    assert (actual.shape, actual.dtype) == (expected.shape, torch.float32)
    return ((actual - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp_min(1e-30)).max().item()
