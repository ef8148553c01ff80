"""Runs in musubi-tuner's environment: its Z-Image training script, with a tiny random transformer and random latents.

The first argument is the embeddings' width. `seen.pt` gets the embedding that reached the transformer in each step.
"""

import sys
from types import SimpleNamespace

import torch
from musubi_tuner import zimage_train_network
from musubi_tuner.dataset import cache_io, config_utils
from musubi_tuner.zimage import zimage_config, zimage_model
from safetensors.torch import save_file

width = int(sys.argv.pop(1))
sizes = {"DIM": 128, "N_LAYERS": 1, "N_REFINER_LAYERS": 1, "N_HEADS": 1, "N_KV_HEADS": 1, "CAP_FEAT_DIM": width}
for name, size in sizes.items():
    setattr(zimage_config, f"DEFAULT_TRANSFORMER_{name}", size)

torch.manual_seed(0)
shapes = zimage_model.create_model("torch", False, None).state_dict()
save_file({name: 0.1 * torch.randn(each.shape) for name, each in shapes.items()}, "dit.safetensors")

generator = config_utils.BlueprintGenerator(config_utils.ConfigSanitizer())
blueprint = generator.generate(config_utils.load_user_config("dataset.toml"), SimpleNamespace(), architecture="zi")
for dataset in config_utils.generate_dataset_group_by_blueprint(blueprint.dataset_group).datasets:
    for _, items in dataset.retrieve_latent_cache_batches(1):
        for item in items:
            cache_io.save_latent_cache_z_image(item, torch.randn(16, 8, 8))

seen = []


def note(module, inputs):
    if isinstance(module, torch.nn.Sequential) and inputs[0].shape[-1] == width:
        seen.append(inputs[0][0].detach())


torch.nn.modules.module.register_module_forward_pre_hook(note)
zimage_train_network.main()
torch.save(seen, "seen.pt")
