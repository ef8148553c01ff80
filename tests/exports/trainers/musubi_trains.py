"""Runs in musubi-tuner's environment: trains a LoRA on a tiny Z-Image, and saves the text that each step was given.

The latents are random, under the names that musubi-tuner gives them.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from musubi_tuner.dataset import cache_io, config_utils
from musubi_tuner.zimage import zimage_config, zimage_model

from testbed.trainers.patching import override, randomized, run_script, save

script, config, steps, result = sys.argv[1:]

sizes = {"DIM": 128, "N_LAYERS": 1, "N_REFINER_LAYERS": 1, "N_HEADS": 1, "N_KV_HEADS": 1, "CAP_FEAT_DIM": 32}
vars(zimage_config).update({f"DEFAULT_TRANSFORMER_{name}": size for name, size in sizes.items()})
save(
    randomized(zimage_model.create_model("torch", False, None).to_empty(device="cpu")).state_dict(),
    Path("dit.safetensors"),
)

blueprint = config_utils.BlueprintGenerator(config_utils.ConfigSanitizer()).generate(
    config_utils.load_user_config(config), SimpleNamespace(), architecture="zi"
)
for dataset in config_utils.generate_dataset_group_by_blueprint(blueprint.dataset_group).datasets:
    for _, items in dataset.retrieve_latent_cache_batches(1):
        for item in items:
            cache_io.save_latent_cache_z_image(item, torch.randn(16, 8, 8))

given = []
override(zimage_model.ZImageTransformer2DModel, "forward", lambda named: given.extend(named["cap_feats"]) or {})
flags = [f"--dataset_config={config}", "--dit=dit.safetensors", "--sdpa", f"--max_train_steps={steps}", "--seed=1"]
flags += ["--network_module=networks.lora_zimage", "--network_dim=2", "--optimizer_type=adamw", "--mixed_precision=no"]
run_script([script, *flags, "--max_data_loader_n_workers=0", "--output_dir=out", "--output_name=tiny"])
torch.save(given, result)
