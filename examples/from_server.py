"""Make an image with a pipeline that has no text encoders, taking the conditioning from a server.

hachimi serve &
python examples/from_server.py "a red fox in the snow" --negative blurry --out fox.png
"""

import argparse
import sys

import torch
from diffusers import StableDiffusionXLPipeline

from hachimi_ray import Client, HachimiError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt")
    parser.add_argument("--negative", help="a negative prompt")
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="the server's URL")
    parser.add_argument("--model", default="stabilityai/stable-diffusion-xl-base-1.0", help="a diffusers pipeline")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="image.png")
    args = parser.parse_args()

    try:
        with Client(args.url) as client:
            # A negative prompt of None gives zeros, as the base model expects.
            conditioning = client.encode(args.prompt, negative_prompts=[args.negative])
    except HachimiError as error:
        sys.exit(f"Error: {error}")

    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    pipeline = StableDiffusionXLPipeline.from_pretrained(
        args.model, text_encoder=None, text_encoder_2=None, tokenizer=None, tokenizer_2=None, dtype=dtype
    ).to(device)
    embeddings = {name: tensor.to(device, dtype) for name, tensor in conditioning.pipeline_kwargs().items()}
    generator = torch.Generator().manual_seed(args.seed)
    pipeline(**embeddings, num_inference_steps=args.steps, generator=generator).images[0].save(args.out)
    print(args.out)


if __name__ == "__main__":
    main()
