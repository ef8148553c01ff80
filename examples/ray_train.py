"""Train a small SDXL-shaped UNet with Ray Train, on conditioning that Ray Data reads from a store.

hachimi extract examples/prompts.txt --out out/
python examples/ray_train.py out/

The latents here are random noise instead of a VAE's output. To use your images, ask `read_store` for the
"image_path" column, and load them in a `map_batches` stage after it.
"""

import argparse
import os
import sys

import ray
import ray.train
import torch
from diffusers import DDPMScheduler
from ray.train.torch import TorchTrainer, prepare_model
from train_step import LATENT, loss_of, small_unet

from hachimi_ray import HachimiError, read_store


def train(config: dict) -> None:
    """Each worker runs this on its own share of the rows."""
    shard, rank = ray.train.get_dataset_shard("train"), ray.train.get_context().get_world_rank()
    torch.manual_seed(rank)
    unet = prepare_model(small_unet(config["item"]))  # every worker starts from the first one's weights
    scheduler = DDPMScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")
    optimizer = torch.optim.AdamW(unet.parameters(), lr=2e-3)
    for epoch in range(config["epochs"]):
        losses, rows = [], 0
        for batch in shard.iter_torch_batches(batch_size=config["batch_size"], local_shuffle_buffer_size=256):
            count = len(batch["text_embeds"])
            loss = loss_of(unet, scheduler, batch | {"latents": torch.randn(count, 4, LATENT, LATENT)})
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            rows += count
        print(f"worker {rank} epoch {epoch} rows {rows} loss {sum(losses) / len(losses):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpu", action="store_true", help="give each worker a GPU")
    args = parser.parse_args()

    if os.environ.get("RAY_ADDRESS", "local") == "local":
        # Each worker holds one of Ray's CPUs throughout, so a small machine must declare more for the read tasks.
        ray.init(address="local", num_cpus=max(os.cpu_count() or 1, args.workers + 2))
    try:
        dataset = read_store(args.store, columns=["text_embeds", "pooled_text_embeds"])
    except HachimiError as error:
        sys.exit(f"Error: {error}")
    TorchTrainer(
        train,
        train_loop_config={"item": dataset.take(1)[0], "epochs": args.epochs, "batch_size": args.batch_size},
        datasets={"train": dataset},
        scaling_config=ray.train.ScalingConfig(num_workers=args.workers, use_gpu=args.gpu),
    ).fit()


if __name__ == "__main__":
    main()
