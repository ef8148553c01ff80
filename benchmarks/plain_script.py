"""What a careful user would write with diffusers alone: `python -m benchmarks.plain_script MODEL PROMPTS OUT`.

It loads only the text encoders, encodes in batches, and writes one file without waiting for the disk.
"""

import sys
from pathlib import Path

import torch
from diffusers import StableDiffusionXLPipeline
from safetensors.torch import save_file
from transformers import CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

BATCH = 32


def main(model: str, prompts: str, out: str) -> None:
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    pipeline = StableDiffusionXLPipeline(
        text_encoder=CLIPTextModel.from_pretrained(model, subfolder="text_encoder", dtype=dtype),
        text_encoder_2=CLIPTextModelWithProjection.from_pretrained(model, subfolder="text_encoder_2", dtype=dtype),
        tokenizer=CLIPTokenizer.from_pretrained(model, subfolder="tokenizer"),
        tokenizer_2=CLIPTokenizer.from_pretrained(model, subfolder="tokenizer_2"),
        vae=None,
        unet=None,
        scheduler=None,
    ).to(device)
    lines, texts, pooled = Path(prompts).read_text(encoding="utf-8").splitlines(), [], []
    with torch.inference_mode():
        for start in range(0, len(lines), BATCH):
            outputs = pipeline.encode_prompt(
                lines[start : start + BATCH], device=device, do_classifier_free_guidance=False
            )
            texts.append(outputs[0].half().cpu())
            pooled.append(outputs[2].half().cpu())
    save_file({"text_embeds": torch.cat(texts), "pooled_text_embeds": torch.cat(pooled)}, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
