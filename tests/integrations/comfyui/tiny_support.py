"""A custom node file for the tests in ComfyUI. It adds SDXL at the tiny model's sizes, and a node that saves results.

ComfyUI reads no sizes of text encoders from a checkpoint, so without this it could only load full-size ones.
"""

from pathlib import Path

import comfy.sdxl_clip
import comfy.supported_models
import folder_paths
import torch
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.taesd.taesd import TAESD
from safetensors.torch import save_file

BASE = Path(folder_paths.base_path)
ENCODERS = {
    f"{name}_model_config": {
        "hidden_size": width,
        "projection_dim": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": width // 64,
        "num_hidden_layers": layers,
    }
    for name, width, layers in (("clip_l", 64, 3), ("clip_g", 128, 4))
}
UNET = {"model_channels": 32, "context_dim": 192, "adm_in_channels": 128 + 6 * 256, "use_linear_in_transformer": True}


class TinyEncoders(comfy.sdxl_clip.SDXLClipModel):
    def __init__(self, model_options, **others):
        super().__init__(model_options=model_options | ENCODERS, **others)


class TinySDXL(comfy.supported_models.SDXL):
    unet_config = UNET

    def clip_target(self, state_dict=None):
        target = super().clip_target()
        target.clip = TinyEncoders
        return target


class SaveConditioning:
    FUNCTION, RETURN_TYPES, OUTPUT_NODE = "save", (), True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"conditioning": ("CONDITIONING",), "name": ("STRING",)}}

    def save(self, conditioning, name):
        torch.save(conditioning, BASE / f"{name}.pt")
        return ()


def random_unet_and_vae():
    shape = {"num_res_blocks": [1, 1], "channel_mult": [1, 2], "num_head_channels": 64, "num_classes": "sequential"}
    depths = {"transformer_depth": [0, 1], "transformer_depth_middle": 1, "transformer_depth_output": [0, 0, 1, 1]}
    unet = UNetModel(32, 4, out_channels=4, use_spatial_transformer=True, legacy=False, **UNET, **shape, **depths)
    generator, tensors = torch.Generator().manual_seed(0), {}
    for prefix, module in (("model.diffusion_model.", unet), ("first_stage_model.", TAESD())):
        for key, value in module.state_dict().items():
            if value.ndim > 1:
                tensors[prefix + key] = torch.randn(value.shape, generator=generator) * value[0].numel() ** -0.5
            else:
                tensors[prefix + key] = torch.full(value.shape, float(key.endswith(("weight", "scale"))))
    return tensors


comfy.supported_models.models.insert(0, TinySDXL)
save_file(random_unet_and_vae(), BASE / "unet_and_vae.safetensors")
NODE_CLASS_MAPPINGS = {"SaveConditioning": SaveConditioning}
