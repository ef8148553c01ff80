"""A tiny model that kohya's sd-scripts can load."""

import dataclasses
import shutil
from unittest import mock

from hachimi_ray.checkpoint import generate

# The folders that kohya looks for in its --tokenizer_cache_dir.
TOKENIZERS = ("openai_clip-vit-large-patch14", "laion_CLIP-ViT-bigG-14-laion2B-39B-b160k")


def kohya_model(folder, **options):
    """Takes `generate_checkpoint`'s options. The folder also serves as kohya's --tokenizer_cache_dir."""
    clip_l, clip_g = generate.SIZES["tiny"]
    # kohya takes CLIP-L's hidden state number 11, which is the penultimate one only if there are 12 layers.
    with mock.patch.dict(generate.SIZES, tiny=(dataclasses.replace(clip_l, layers=12), clip_g)):
        generate.generate_checkpoint(folder, **options)
    for name in TOKENIZERS:  # both pad with the end token, and kohya then sets the second one's padding to 0
        shutil.copytree(folder / "tokenizer", folder / name)
    return folder
