"""Runs in musubi-tuner's environment: saves what it trains on from a cache folder, before and after it redoes the text.

`RESULT` gets, for "exported" and for "own", each item's embedding as it is in a batch, and the metadata of its file.
The latents are zeros, under the names that musubi-tuner gives them.
"""

import functools
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import torch
from musubi_tuner import cache_text_encoder_outputs
from musubi_tuner.dataset import cache_io, config_utils
from safetensors import safe_open

family, model, tokenizer, settings, result = sys.argv[1:]
dataset_config, cpu = json.loads(settings), torch.device("cpu")

if family == "wan":
    from musubi_wan import script, t5

    code, key = "wan", "t5"
    length = script.wan_t2v_14B.t2v_14B.text_len
    encoder = t5.T5EncoderModel(length, torch.float32, cpu, tokenizer_path=tokenizer, weight_path=model)
    encode = functools.partial(script.encode_and_save_batch, encoder, device=cpu, accelerator=None)
elif family == "z-image":
    from musubi_tuner import zimage_cache_text_encoder_outputs as script
    from transformers import AutoTokenizer, Qwen3Model

    code, key = "zi", "llm_embed"
    encoder = Qwen3Model.from_pretrained(model, subfolder="text_encoder")
    encode = functools.partial(
        script.encode_and_save_batch, AutoTokenizer.from_pretrained(tokenizer), encoder, device=cpu
    )
else:
    from musubi_tuner import qwen_image_cache_text_encoder_outputs as script
    from transformers import Qwen2_5_VLForConditionalGeneration, Qwen2Tokenizer

    code, key = "qi", "vl_embed"
    encoder = Qwen2_5_VLForConditionalGeneration.from_pretrained(model, subfolder="text_encoder")
    parts = Qwen2Tokenizer.from_pretrained(tokenizer), encoder, None, None
    encode = functools.partial(script.encode_and_save_batch, *parts, device=cpu, accelerator=None)


def film(path):
    with av.open(str(path), "w") as video:
        stream = video.add_stream("mpeg4", 16, width=64, height=64)
        for frame in [av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8)) for _ in range(10)] + [None]:
            video.mux(stream.encode(frame))


def dataset(*, training):
    config = {"general": {"resolution": [64, 64], "caption_extension": ".txt"}, "datasets": [dataset_config]}
    blueprint = config_utils.BlueprintGenerator(config_utils.ConfigSanitizer()).generate(
        config, SimpleNamespace(), architecture=code
    )
    epoch = SimpleNamespace(value=0)
    return config_utils.generate_dataset_group_by_blueprint(blueprint.dataset_group, training, None, epoch).datasets[0]


def load():
    training, loaded = dataset(training=True), {}
    manager = training.batch_manager
    for number, (bucket, position) in enumerate(manager.bucket_batch_indices):
        item = manager.buckets[bucket][position]
        with safe_open(item.text_encoder_output_cache_path, "pt") as file:
            loaded[item.item_key] = file.metadata(), training[number][key][0]
    return loaded


for path in Path().rglob("*.mp4"):
    film(path)
for _, items in dataset(training=False).retrieve_latent_cache_batches(1):
    for item in items:
        cache_io.save_latent_cache_common(item, {"latents_1x8x8_float32": torch.zeros(1, 1, 8, 8)}, family)
exported = load()
for cache in Path(dataset_config["cache_directory"]).glob("*_te.safetensors"):
    cache.unlink()
cache_text_encoder_outputs.process_text_encoder_batches(
    1, False, 1, [dataset(training=False)], [set()], [set()], encode
)
torch.save({"exported": exported, "own": load()}, result)
