"""Runs in ai-toolkit's environment: builds its dataset on a folder, and saves what it loads for each image."""

import json
import sys
from types import SimpleNamespace

import numpy as np
from toolkit.config_modules import DatasetConfig, ModelConfig
from toolkit.data_loader import AiToolkitDataset
from toolkit.stable_diffusion_model import StableDiffusion

folder, trigger, result = sys.argv[1:]


class Unloaded(StableDiffusion):
    """ai-toolkit's own SDXL model without weights, so that it can't encode a caption whose cache is missing."""

    def set_device_state_preset(self, name):
        raise SystemExit("ai-toolkit did not find a cache, and began to encode.")

    def get_bucket_divisibility(self):
        return 32


model = Unloaded("cpu", ModelConfig(name_or_path="unused", arch="sdxl"))
model.vae = model.unet = SimpleNamespace()
config = DatasetConfig(folder_path=folder, resolution=64, cache_text_embeddings=True, trigger_word=trigger or None)
dataset, arrays, captions = AiToolkitDataset(config, batch_size=1, sd=model), {}, {}
for batch in (dataset[number] for number in range(len(dataset))):
    for item in batch:
        captions[item.path] = item.caption
        arrays[f"{item.path} text"] = item.prompt_embeds.text_embeds.numpy()
        arrays[f"{item.path} pooled"] = item.prompt_embeds.pooled_embeds.numpy()
np.savez(result, captions=json.dumps(captions), **arrays)
