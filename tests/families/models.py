"""What the tests of the families share."""

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from hachimi_ray import Encoder
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.options import ModelOptions

FAMILIES = ["sd15", "sd3", "flux1", "wan", "z-image", "qwen-image", "flux2-klein", "krea2", "anima", "chroma"]
TRIMMED = ["wan", "z-image", "qwen-image", "krea2", "anima", "chroma"]
PROMPTS = [
    "a lighthouse",
    "",
    "two children flying a kite on a windy beach",
    "a kite, " * 400,
    "\n a  &amp;amp; cafÃ© 雨 ",
]
LIMIT = 2e-3


def opened(model, **options):
    return open_checkpoint(ModelOptions(model=model, **options))


def reference(model, dtype=torch.float32, device="cpu", **options):
    from hachimi_ray.encoder.check.reference import Reference

    return Reference(opened(model, **options), dtype, device)


def load(model, **options):
    return Encoder.load(model, **{"precision": "fp32"} | options)


def tensors_of(folder, prefix=""):
    return {prefix + key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


def saved(tensors, path):
    path.parent.mkdir(exist_ok=True)
    (torch.save if path.suffix == ".pth" else save_file)(tensors, path)
    return path


def real_rows(out):
    """A `Conditioning` in the form that `Reference.encode` gives."""
    text = out.text_embeds
    if out.text_lengths is not None:
        text = text[torch.arange(text.shape[1]) < out.text_lengths[:, None]]
    return text, *(each for each in (out.pooled_text_embeds, out.token_ids) if each is not None)


def assert_close(got, wanted, limit=LIMIT):
    """Each row is within `limit` of its length, so a row of zeros must be exact. So must masks and ids.

    Returns the largest relative error of a row.
    """
    worst = 0.0
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours.shape == theirs.shape and (theirs.is_floating_point() or torch.equal(ours, theirs))
        misses, sizes = (ours.float() - theirs.float()).norm(dim=-1), theirs.float().norm(dim=-1)
        worst = float(np.nanmax((misses / sizes).numpy(), initial=worst))
        assert (misses <= limit * sizes).all(), worst
    return worst
