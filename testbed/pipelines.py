"""Small random pipelines around a generated checkpoint's text encoders."""

import numpy as np
import torch

from hachimi_ray.quantization.int4 import import_bitsandbytes

SIZE = 32  # pixels a side


def tiny_unet(context_width, pooled_width, *, time_ids=6):
    import_bitsandbytes()  # or diffusers would import it in a way that asks the hub for a kernel
    from diffusers import UNet2DConditionModel

    return UNet2DConditionModel(
        sample_size=SIZE // 2,
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=(2, 4),
        norm_num_groups=4,
        use_linear_projection=True,
        cross_attention_dim=context_width,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=time_ids * 8 + pooled_width,
    )


def tiny_pipeline(model, *, refiner=False):
    """The base (text to image) or refiner (image to image) pipeline, the same at every call.

    `pipeline.save_pretrained(folder)` gives a folder that the examples take as `--model`.
    """
    import_bitsandbytes()  # or diffusers would import it in a way that asks the hub for a kernel
    from diffusers import (
        AutoencoderKL,
        EulerDiscreteScheduler,
        StableDiffusionXLImg2ImgPipeline,
        StableDiffusionXLPipeline,
    )
    from transformers import CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

    clip_g = CLIPTextModelWithProjection.from_pretrained(model, subfolder="text_encoder_2", dtype=torch.float32)
    parts = {
        "text_encoder": None,
        "tokenizer": None,
        "text_encoder_2": clip_g,
        "tokenizer_2": CLIPTokenizer.from_pretrained(model, subfolder="tokenizer_2"),
        "scheduler": EulerDiscreteScheduler(
            beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1
        ),
    }
    width = clip_g.config.hidden_size
    if not refiner:
        parts["text_encoder"] = CLIPTextModel.from_pretrained(model, subfolder="text_encoder", dtype=torch.float32)
        parts["tokenizer"] = CLIPTokenizer.from_pretrained(model, subfolder="tokenizer")
        width += parts["text_encoder"].config.hidden_size

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        parts["unet"] = tiny_unet(width, clip_g.config.projection_dim, time_ids=5 if refiner else 6)
        parts["vae"] = AutoencoderKL(
            sample_size=SIZE,
            block_out_channels=(8, 16),
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            norm_num_groups=4,
        )
    if refiner:
        pipeline = StableDiffusionXLImg2ImgPipeline(
            **parts, requires_aesthetics_score=True, force_zeros_for_empty_prompt=False
        )
    else:
        pipeline = StableDiffusionXLPipeline(**parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def tiny_anima(blocks=None):
    """Anima's modular pipeline up to the latents, the same at every call, and without its text encoder step.

    `blocks` are steps to put before it, by name. Their components are for the caller to add.
    """
    import_bitsandbytes()  # or diffusers would import it in a way that asks the hub for a kernel
    import diffusers
    from diffusers.modular_pipelines import SequentialPipelineBlocks

    steps = {**(blocks or {}), "denoise": diffusers.AnimaAutoBlocks().sub_blocks["denoise"]}
    pipeline = SequentialPipelineBlocks.from_blocks_dict(steps).init_pipeline()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        conditioner = diffusers.AnimaTextConditioner(48, 32, 32, 1, 2, min_sequence_length=16)
        transformer = diffusers.CosmosTransformer3DModel(
            num_attention_heads=2, attention_head_dim=24, num_layers=1, text_embed_dim=32, adaln_lora_dim=4,
            max_size=(4, 32, 32), extra_pos_embed_type=None, concat_padding_mask=False,  # which needs torchvision
        )  # fmt: skip
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline.update_components(text_conditioner=conditioner.eval(), transformer=transformer.eval(), scheduler=scheduler)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def render(pipeline, **conditioning):
    """Images [B, SIZE, SIZE, 3] in 0..1 from fixed noise, given a prompt or embeddings."""
    if getattr(pipeline.config, "requires_aesthetics_score", False):
        ramp = np.linspace(0, 1, SIZE * SIZE * 3, dtype=np.float32).reshape(SIZE, SIZE, 3)
        conditioning = {"image": ramp, "strength": 1.0, **conditioning}
    return pipeline(
        **conditioning,
        num_inference_steps=2,
        generator=torch.Generator().manual_seed(0),
        output_type="np",
    ).images
