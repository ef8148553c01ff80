"""Runs in SimpleTuner's environment: gathers a folder's captions, and saves what its cache loads for each."""

import json
import os
import sys
from types import SimpleNamespace

import numpy as np
from accelerate import Accelerator
from simpletuner.helpers.caching.text_embeds import TextEmbeddingCache
from simpletuner.helpers.data_backend.local import LocalDataBackend
from simpletuner.helpers.models.sdxl.model import SDXL
from simpletuner.helpers.prompts import PromptHandler
from simpletuner.helpers.training.state_tracker import StateTracker

folder, cache_folder, instance_prompt, result = sys.argv[1:]
accelerator = Accelerator(cpu=True)
StateTracker.set_accelerator(accelerator)
StateTracker.set_args(SimpleNamespace(output_dir=os.getcwd(), model_family="sdxl", text_cache_disable=False))
model = SDXL.__new__(SDXL)  # without weights, so that it can't encode a caption whose cache is missing
model.accelerator, model.config = accelerator, StateTracker.get_args()
images, embeds = (LocalDataBackend(accelerator, id=name) for name in ("images", "text-embeds"))
# As the trainer does first. Without this list, SimpleTuner leaves out the subfolders.
StateTracker.set_image_files(images.list_files(["png"], folder), "images")
settings = {"prepend_instance_prompt": bool(instance_prompt), "instance_prompt": instance_prompt}
captions, _ = PromptHandler.get_all_captions(folder, True, data_backend=images, caption_strategy="textfile", **settings)
cache = TextEmbeddingCache(
    "text-embeds", embeds, None, None, accelerator, cache_dir=cache_folder, model_type="sdxl", model=model
)
cache.discover_all_files()
cache.compute_embeddings_for_prompts(captions, return_concat=False, load_from_cache=False)  # its start-up pass
arrays = {}
for number, caption in enumerate(captions):
    loaded = cache.compute_embeddings_for_prompts([caption])
    arrays[f"{number} text"] = loaded["prompt_embeds"].numpy()
    arrays[f"{number} pooled"] = loaded["pooled_prompt_embeds"].numpy()
np.savez(result, captions=json.dumps(captions), **arrays)
