"""A custom node file for the tests in ComfyUI. It adds the tiny models' sizes, and a node that saves results.

ComfyUI reads no sizes of text encoders from a checkpoint, so without this it could only load full-size ones.
"""

import importlib
import json
from pathlib import Path
from types import SimpleNamespace

import comfy.sd
import comfy.sd1_clip
import comfy.sdxl_clip
import comfy.supported_models
import comfy.text_encoders.qwen_vl
import folder_paths
import torch
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.taesd.taesd import TAESD
from safetensors.torch import load_file, save_file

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


# Each family's classes for its encoders and its tokenizer, as ComfyUI's loaders choose them, and its encoders' names.
FAMILIES = {
    "sd15": ("sd1_clip", "SD1ClipModel", "SD1Tokenizer", ["clip_l"]),
    "sd3": ("text_encoders.sd3_clip", "SD3ClipModel", "SD3Tokenizer", ["clip_l", "clip_g", "t5xxl"]),
    "flux1": ("text_encoders.flux", "FluxClipModel", "FluxTokenizer", ["clip_l", "t5xxl"]),
    "chroma": ("text_encoders.pixart_t5", "PixArtT5XXL", "PixArtTokenizer", ["t5xxl"]),
    "wan": ("text_encoders.wan", "WanT5Model", "WanT5Tokenizer", ["umt5xxl"]),
    "z-image": ("text_encoders.z_image", "ZImageTEModel", "ZImageTokenizer", ["qwen3_4b"]),
    "qwen-image": ("text_encoders.qwen_image", "QwenImageTEModel", "QwenImageTokenizer", ["qwen25_7b"]),
}
SIZES = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
SIZES += ["vocab_size", "d_model", "d_kv", "d_ff", "num_heads", "num_layers"]


class TinyCLIPLoader:
    """ComfyUI's own CLIP, with the sizes and the weights of a diffusers folder."""

    FUNCTION, RETURN_TYPES = "load", ("CLIP",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"family": ("STRING",), "folder": ("STRING",)}}

    def load(self, family, folder):
        module, encoders, tokenizer, names = FAMILIES[family]
        module, folders = importlib.import_module(f"comfy.{module}"), sorted(Path(folder).glob("text_encoder*"))
        options = {}
        for name, own in zip(names, folders, strict=True):
            config = json.loads((own / "config.json").read_text())
            options[f"{name}_model_config"] = {key: config[key] for key in SIZES if key in config}
        target = SimpleNamespace(clip=getattr(module, encoders), tokenizer=getattr(module, tokenizer), params={})
        data = {"spiece_model": Path(folder, "tokenizer", "spiece.model").read_bytes()} if family == "wan" else {}
        embeddings = folder_paths.get_folder_paths("embeddings")
        clip = comfy.sd.CLIP(target, embeddings, tokenizer_data=data, model_options=options)
        for name, own in zip(names, folders, strict=True):
            tensors = {key: value for file in own.glob("*.safetensors") for key, value in load_file(file).items()}
            if name.startswith("clip"):
                tensors = {
                    key if key.startswith("text_") else f"text_model.{key}": each for key, each in tensors.items()
                }
            missing, _ = getattr(clip.cond_stage_model, name).load_sd(tensors)
            assert set(missing) <= {"text_projection.weight"}, missing
        return (clip,)


def counted(self, *arguments, build=comfy.sd1_clip.SDClipModel.__init__, **keywords):
    """Every text encoder of ComfyUI's is of this class."""
    with (BASE / "encoders_built").open("a") as file:
        file.write(f"{type(self).__name__}\n")
    build(self, *arguments, **keywords)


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


comfy.sd1_clip.SDClipModel.__init__ = counted
comfy.text_encoders.qwen_vl.Qwen2VLVisionTransformer = torch.nn.Identity  # it has one size, and text never meets it
(BASE / "encoders_built").touch()
comfy.supported_models.models.insert(0, TinySDXL)
save_file(random_unet_and_vae(), BASE / "unet_and_vae.safetensors")
NODE_CLASS_MAPPINGS = {"SaveConditioning": SaveConditioning, "TinyCLIPLoader": TinyCLIPLoader}
