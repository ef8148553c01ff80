"""Make an image with a pipeline that has no text encoders, taking the conditioning from a store.

hachimi extract examples/prompts.txt --out out/
python examples/from_store.py out/ --row 0 --out image.png
"""

import argparse
import sys

import torch
from diffusers import StableDiffusionXLPipeline

from hachimi_ray import HachimiError, Store


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store")
    parser.add_argument("--row", type=int, default=0)
    parser.add_argument("--prompt", help="the text of a stored prompt, instead of --row")
    parser.add_argument("--negative", help="the text of a stored prompt to use as the negative prompt")
    parser.add_argument("--model", default="stabilityai/stable-diffusion-xl-base-1.0", help="a diffusers pipeline")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="image.png")
    args = parser.parse_args()

    try:
        conditioning = Store(args.store).pipeline_kwargs(
            args.row if args.prompt is None else args.prompt, args.negative
        )
    except (HachimiError, LookupError) as error:
        sys.exit(f"Error: {error.args[0]}")

    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    pipeline = StableDiffusionXLPipeline.from_pretrained(
        args.model, text_encoder=None, text_encoder_2=None, tokenizer=None, tokenizer_2=None, dtype=dtype
    ).to(device)
    embeddings = {name: tensor.to(device, dtype) for name, tensor in conditioning.items()}
    generator = torch.Generator().manual_seed(args.seed)
    pipeline(**embeddings, num_inference_steps=args.steps, generator=generator).images[0].save(args.out)
    print(args.out)


if __name__ == "__main__":
    main()
