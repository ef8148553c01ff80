"""Runs in kohya's environment: saves what its dataset loads from a folder's caches, before and after it redoes them.

`RESULT` gets, for "exported" and for "own", each image's arrays as they are in a batch, and the keys of its file.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from library import config_util, strategy_base, strategy_flux, strategy_sd3
from transformers import CLIPTextModel, CLIPTextModelWithProjection, T5EncoderModel

family, model, tokenizers, length, folder, result = sys.argv[1:]

if family == "flux1":
    classes = [CLIPTextModel, T5EncoderModel]
    tokenizing = strategy_flux.FluxTokenizeStrategy(int(length), tokenizers)
    encoding = strategy_flux.FluxTextEncodingStrategy(apply_t5_attn_mask=False)
    caching = strategy_flux.FluxTextEncoderOutputsCachingStrategy(True, 1, False)
else:
    classes = [CLIPTextModelWithProjection, CLIPTextModelWithProjection, T5EncoderModel]
    tokenizing = strategy_sd3.Sd3TokenizeStrategy(int(length), tokenizers)
    encoding = strategy_sd3.Sd3TextEncodingStrategy(False, False)
    caching = strategy_sd3.Sd3TextEncoderOutputsCachingStrategy(True, 1, False)
strategy_base.TokenizeStrategy.set_strategy(tokenizing)
strategy_base.TextEncodingStrategy.set_strategy(encoding)
strategy_base.TextEncoderOutputsCachingStrategy.set_strategy(caching)


def load(encoders):
    """kohya encodes the captions that have no valid cache, which fails without encoders."""
    config = {"datasets": [{"resolution": 64, "subsets": [{"image_dir": folder, "caption_extension": ".txt"}]}]}
    generator = config_util.BlueprintGenerator(config_util.ConfigSanitizer(True, True, False, True))
    group, _ = config_util.generate_dataset_group_by_blueprint(
        generator.generate(config, SimpleNamespace()).dataset_group
    )
    group.set_current_strategies()
    (dataset,), loaded = group.datasets, {}
    dataset.debug_dataset = True  # which adds the images' paths to a batch
    dataset.new_cache_text_encoder_outputs(encoders, SimpleNamespace(num_processes=1, process_index=0))
    for batch in (dataset[number] for number in range(len(dataset))):
        (image,) = batch["image_keys"]
        with np.load(caching.get_outputs_npz_path(image)) as file:
            shapes = {name: array.shape for name, array in file.items()}
        loaded[Path(image).name] = shapes, [tensor[0] for tensor in batch["text_encoder_outputs_list"]]
    return loaded


exported = load(None)
for cache in Path(folder).glob("*.npz"):
    cache.unlink()
parts = zip(classes, ["text_encoder", "text_encoder_2", "text_encoder_3"])  # noqa: B905
own = load([kind.from_pretrained(model, subfolder=name) for kind, name in parts])
torch.save({"exported": exported, "own": own}, result)
