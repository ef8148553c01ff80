"""Preprocess an SDXL training set with Ray Data: images through the VAE, then captions through the text encoders.

ray job submit --runtime-env jobs/runtime_env.yaml -- python jobs/pipeline.py INPUT OUTPUT --image-column image

The result is Parquet, and --train-steps trains on it. Rows without a caption or an image are left out. Copy this
script, and add your own stages. INPUT and OUTPUT are URIs, or absolute paths that every node shares.
"""

import argparse
import io
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.fs
import ray.data
import torch
from PIL import Image, ImageOps
from ray.data.expressions import col

TRAINED_COLUMNS = ["latent_mean", "latent_std", "time_ids", "text_embeds", "pooled_text_embeds"]


def open_image(cell: bytes | str | dict[str, Any]) -> Image.Image:
    """A cell holds an image file's bytes, its absolute path or URI, or both, as Hugging Face's datasets do."""
    source = (cell["bytes"] or cell["path"]) if isinstance(cell, dict) else cell
    if isinstance(source, str):
        files, path = pyarrow.fs.FileSystem.from_uri(source)
        with files.open_input_stream(path) as stream:
            source = stream.read()
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(source))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def square(image: Image.Image, side: int) -> tuple[np.ndarray, list[int]]:
    """The pixels of the scaled image's centre, and SDXL's time ids: original size, crop offset and target size."""
    scale = side / min(image.size)
    width, height = (max(side, round(length * scale)) for length in image.size)
    left, top = (width - side) // 2, (height - side) // 2
    pixels = image.resize((width, height), Image.Resampling.LANCZOS).crop((left, top, left + side, top + side))
    return np.asarray(pixels), [image.height, image.width, top, left, side, side]


class EncodeImages:
    """Replaces each image by the mean and deviation of its latents, from which every epoch can draw anew."""

    def __init__(self, args: argparse.Namespace) -> None:
        from diffusers import AutoencoderKL

        self.args, self.device = args, worker_device(args)
        # SDXL's VAE overflows in fp16.
        self.vae = AutoencoderKL.from_pretrained(args.model, subfolder="vae").to(self.device, torch.float32)

    @torch.inference_mode()
    def __call__(self, batch: pa.Table) -> pa.Table:
        squares = []
        for row in batch.select([self.args.image_column, self.args.column]).to_pylist():
            try:
                squares.append(square(open_image(row[self.args.image_column]), self.args.resolution))
            except (OSError, ValueError, TypeError) as error:
                raise ValueError(
                    f"The image of the caption {row[self.args.column]!r} can't be read: {error}. "
                    "Give the bytes of an image file, an absolute path or a URI, or remove the row."
                ) from None
        pixels, time_ids = map(np.stack, zip(*squares, strict=True))
        images = torch.from_numpy(pixels).to(self.device).permute(0, 3, 1, 2) / 127.5 - 1  # [rows, 3, side, side]
        latents = self.vae.encode(images).latent_dist
        batch = batch.drop_columns(self.args.image_column)
        for name, values in {"latent_mean": latents.mean, "latent_std": latents.std}.items():
            batch = batch.append_column(name, pa.FixedShapeTensorArray.from_numpy_ndarray(values.cpu().numpy().copy()))
        return batch.append_column("time_ids", pa.FixedShapeTensorArray.from_numpy_ndarray(time_ids))


def train(args: argparse.Namespace) -> list[float]:
    """Train the UNet's text projections on the output for a few steps, and return the losses. Nothing is saved."""
    from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel

    device = worker_device(args)
    scaling = AutoencoderKL.load_config(args.model, subfolder="vae")["scaling_factor"]
    scheduler = DDPMScheduler.from_pretrained(args.model, subfolder="scheduler")
    unet = UNet2DConditionModel.from_pretrained(args.model, subfolder="unet").to(device).train()
    unet.enable_gradient_checkpointing()
    for name, weight in unet.named_parameters():
        weight.requires_grad_("attn2.to_k" in name or "attn2.to_v" in name)
    optimizer = torch.optim.AdamW([weight for weight in unet.parameters() if weight.requires_grad], lr=1e-5)

    dataset, losses = ray.data.read_parquet(args.output).select_columns(TRAINED_COLUMNS), []
    while len(losses) < args.train_steps:
        for batch in dataset.iter_torch_batches(batch_size=1, dtypes=torch.float32, device=device):
            latents = torch.normal(batch["latent_mean"], batch["latent_std"]) * scaling
            noise = torch.randn_like(latents)
            steps = torch.randint(scheduler.config.num_train_timesteps, (len(latents),), device=device)
            is_velocity = scheduler.config.prediction_type == "v_prediction"
            target = scheduler.get_velocity(latents, noise, steps) if is_velocity else noise
            # "text_embeds" is the UNet's name for the pooled vector.
            added = {"text_embeds": batch["pooled_text_embeds"], "time_ids": batch["time_ids"]}
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                noisy = scheduler.add_noise(latents, noise, steps)
                predicted = unet(noisy, steps, batch["text_embeds"], added_cond_kwargs=added).sample
            loss = torch.nn.functional.mse_loss(predicted.float(), target)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if len(losses) == args.train_steps:
                break
    return losses


def worker_device(args: argparse.Namespace) -> str:
    if args.gpus_per_actor:
        return "cuda"
    torch.set_num_threads(len(os.sched_getaffinity(0)))  # Ray gives a worker one
    return "cpu"


def gpu_share() -> float:
    """Half a GPU for an actor of each stage, so that both stages can run even on a single GPU."""
    ray.init(ignore_reinit_error=True)
    if ray.cluster_resources().get("GPU"):
        return 0.5
    if "RAY_NODE_TYPE_NAME" in os.environ:  # set by `ray up` and KubeRay
        raise ValueError("The cluster has no GPU now. Pass --gpus-per-actor 0.5 to wait for some, or 0 to use CPUs.")
    return 0


def check_model(args: argparse.Namespace) -> None:
    """An error in an actor's constructor would show only after several restarts."""
    from diffusers import AutoencoderKL, UNet2DConditionModel

    try:
        AutoencoderKL.load_config(args.model, subfolder="vae")
        unet = UNet2DConditionModel.load_config(args.model, subfolder="unet") if args.train_steps else None
    except OSError as error:
        raise ValueError(f"With --image-column, --model must be a whole diffusers folder or Hub id. {error}") from None
    if unet and unet.get("addition_embed_type") != "text_time":
        raise ValueError("--train-steps trains SDXL's UNet, and this model has another. Leave the option out.")


def run(args: argparse.Namespace) -> None:
    from hachimi_ray import encode_dataset

    dataset = ray.data.read_parquet(args.input)
    for name in filter(None, [args.column, args.image_column]):
        if name not in dataset.columns():
            raise ValueError(f"The input has no column {name!r}. It has: {', '.join(dataset.columns())}.")
        dataset = dataset.filter(expr=col(name).is_not_null())
    if not dataset.limit(1).count():
        raise ValueError("The input has no complete row.")

    if args.image_column:
        check_model(args)
        if args.gpus_per_actor is None:
            args.gpus_per_actor = gpu_share()
        dataset = dataset.map_batches(
            EncodeImages,
            fn_constructor_args=[args],
            batch_size=2,  # a 1024 x 1024 image takes several GB in fp32
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=None if args.gpus_per_actor else 1),
            num_cpus=0,  # actors that held every CPU would wait for ever for their input
            num_gpus=args.gpus_per_actor,
        )
    dataset = encode_dataset(
        dataset,
        column=args.column,
        model=args.model,
        max_windows=args.max_windows,
        actors=args.actors,
        gpus_per_actor=args.gpus_per_actor,
        peek=False,  # that would load the VAE only to learn the columns
    )
    dataset.write_parquet(args.output, mode=ray.data.SaveMode.ERROR)  # appending would repeat the rows
    print(f"Wrote {args.output}")

    if args.train_steps:
        task = ray.remote(train).options(num_cpus=0, num_gpus=1 if args.gpus_per_actor else 0)
        for step, loss in enumerate(ray.get(task.remote(args)), 1):
            print(f"step {step} loss {loss:.4f}")


def lasting(path: str) -> str:
    if "://" not in path and not os.path.isabs(path):
        raise argparse.ArgumentTypeError("a job runs in a temporary folder, so give an absolute path or a URI")
    return path


def main() -> None:
    from hachimi_ray import HachimiError

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("input", help="a Parquet file, or a folder of them")
    add("output", type=lasting, help="a new folder")
    add("--column", default="caption", help="the column of the captions (default: %(default)s)")
    add("--image-column", help="the column of the images; without it, only the captions are encoded")
    add("--model", default="stabilityai/stable-diffusion-xl-base-1.0")
    add("--resolution", type=int, default=1024, help="the side of the square crop (default: %(default)s)")
    add("--max-windows", type=int, default=1)
    add("--actors", metavar="N|MIN:MAX", help="for the captions")
    add("--gpus-per-actor", type=float, help="in each stage; 0 uses CPUs (default: 0.5 with images, else 1)")
    add("--train-steps", type=int, default=0, help="train on the output for this many steps")
    args = parser.parse_args()
    if args.train_steps and not args.image_column:
        parser.error("--train-steps needs --image-column")
    if args.resolution < 8 or args.resolution % 8:
        parser.error("--resolution must be a positive multiple of 8")
    try:
        run(args)
    except (HachimiError, OSError, ValueError, ray.exceptions.RayTaskError) as error:
        while isinstance(error, ray.exceptions.RayTaskError):
            error = error.cause
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    # The package need not be installed. A job's workers find it in the job's working_dir.
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    main()
