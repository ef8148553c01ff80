"""Train a small SDXL-shaped UNet for a few steps, on conditioning that DataLoader workers read from a store.

hachimi extract examples/prompts.txt --out out/
python examples/train_step.py out/

The latents here are random noise instead of a VAE's output. Load your own images in `Pairs`.
"""

import argparse
import sys

import torch
from diffusers import DDPMScheduler, UNet2DConditionModel
from torch.utils.data import DataLoader, Dataset

from hachimi_ray import HachimiError, Store

LATENT = 16  # the width and height of the latents, which are an eighth of the image's


class Pairs(Dataset):
    """Pairs each row of the store with the latents of its image. Use `item["id"]` to find the image."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, row: int) -> dict:
        latents = torch.randn(4, LATENT, LATENT, generator=torch.Generator().manual_seed(row))
        return self.store[row] | {"latents": latents}


def small_unet(item: dict) -> UNet2DConditionModel:
    return UNet2DConditionModel(
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        norm_num_groups=4,
        cross_attention_dim=item["text_embeds"].shape[-1],
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + len(item["pooled_text_embeds"]),
    )


def loss_of(unet: torch.nn.Module, scheduler: DDPMScheduler, batch: dict) -> torch.Tensor:
    weight = next(unet.parameters())  # for its device and dtype
    latents, text, pooled = (batch[key].to(weight) for key in ("latents", "text_embeds", "pooled_text_embeds"))
    noise = torch.randn_like(latents)
    steps = torch.randint(scheduler.config.num_train_timesteps, (len(latents),), device=weight.device)
    side = 8 * LATENT
    time_ids = latents.new_tensor([side, side, 0, 0, side, side]).expand(len(latents), -1)  # size, crop, target size
    predicted = unet(
        scheduler.add_noise(latents, noise, steps),
        steps,
        encoder_hidden_states=text,
        added_cond_kwargs={"text_embeds": pooled, "time_ids": time_ids},  # diffusers' name for the pooled vector
    ).sample
    return torch.nn.functional.mse_loss(predicted, noise)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    try:
        store = Store(args.store, dropout=0.1, dropout_to="zeros")
    except HachimiError as error:
        sys.exit(f"Error: {error}")
    loader = DataLoader(
        Pairs(store),
        batch_size=args.batch_size,
        shuffle=True,
        num_workers=args.workers,
        persistent_workers=args.workers > 0,
        collate_fn=store.collate,
    )

    torch.manual_seed(0)
    unet = small_unet(store[0]).to("cuda" if torch.cuda.is_available() else "cpu")
    scheduler = DDPMScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")
    optimizer = torch.optim.AdamW(unet.parameters(), lr=2e-3)
    for epoch in range(args.epochs):
        store.set_epoch(epoch)  # selects each caption's next variant, and different captions to drop
        for step, batch in enumerate(loader):
            loss = loss_of(unet, scheduler, batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(f"epoch {epoch} step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
