"""diffusers and transformers, as the reference that our outputs are compared with."""

from pathlib import Path

import torch

from hachimi_ray.quantization.int4 import import_bitsandbytes


def reference_pipeline(model, *, config=None, dtype=torch.float32):
    """diffusers' SDXL pipeline (or refiner) without UNet and VAE.

    For a single file, `config` is a diffusers folder of the same sizes, with the tokenizers.
    """
    import_bitsandbytes()  # or diffusers would import it in a way that asks the hub for a kernel
    from diffusers import StableDiffusionXLImg2ImgPipeline, StableDiffusionXLPipeline

    model = Path(model)
    parts = {"unet": None, "vae": None, "torch_dtype": dtype, "local_files_only": True}
    kind = StableDiffusionXLPipeline
    if not (Path(config or model) / "text_encoder").exists():
        kind = StableDiffusionXLImg2ImgPipeline
        parts |= {"text_encoder": None, "tokenizer": None}
    if model.is_dir():
        return kind.from_pretrained(model, **parts)
    return kind.from_single_file(str(model), config=str(config), **parts)


@torch.inference_mode()
def reference_encode(pipeline, prompts, prompts_2=None, *, layer=-2, batch_size=64):
    """`encode_prompt`'s hidden states [B, 77, width] and pooled vectors [B, projection]."""
    batches = [
        pipeline.encode_prompt(
            list(prompts[start : start + batch_size]),
            prompts_2 and list(prompts_2[start : start + batch_size]),
            device=pipeline.text_encoder_2.device,
            do_classifier_free_guidance=False,
            clip_skip=None if layer == -2 else -layer - 2,
        )
        for start in range(0, len(prompts), batch_size)
    ]
    return torch.cat([batch[0] for batch in batches]), torch.cat([batch[2] for batch in batches])


def worst_row_error(actual, expected):
    """The largest relative L2 error of any row."""
    assert actual.shape == expected.shape
    actual, expected = actual.float(), expected.float()
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
