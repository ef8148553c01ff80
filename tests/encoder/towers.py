"""Towers and windows for tests of the layers below `Encoder`."""

import torch

from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder.backends.cuda import FusedTower
from hachimi_ray.models.encoders import Encoders
from hachimi_ray.models.loading import load_model
from hachimi_ray.options import ModelOptions
from hachimi_ray.text.clip_windows import ClipWindower

PROMPTS = [
    "a red fox! in the snow",
    "a very long street with many small shops, " * 20,
    "",
    "portrait of an old sailor, oil on canvas",
    "two cats",
    "很难看到狒狒的照片。",
    "1girl, solo, star_(sky), ^_^",
]


def cpu_towers(model, dtype, **options):
    checkpoint = open_checkpoint(ModelOptions(model=model, **options))
    return [load_model(each, dtype, torch.device("cpu")) for each in checkpoint.towers]


def half_towers(model, dtype, **options):
    """The towers as they are on a GPU, where the norms and the residual are in `dtype` too."""
    towers = cpu_towers(model, dtype, **options)
    for tower in towers:
        for part in tower.children():
            if not isinstance(part, torch.nn.Embedding):
                part.to(dtype)
        tower.start_hidden = tower.start_hidden.to(dtype)
    return towers


def fused_backend(towers, capability):
    return Encoders([FusedTower(tower, capability) for tower in towers])


def some_ids(model, count=None):
    windower = ClipWindower(open_checkpoint(ModelOptions(model=model)).tokenizers)
    return torch.from_numpy(windower(PROMPTS[:count]).ids)


def error(actual, exact):
    """Relative L2 error, without the start row of a hidden state."""
    if exact.ndim == 3:
        actual, exact = actual[:, 1:], exact[:, 1:]
    return ((actual.float().cpu() - exact).norm() / exact.norm()).item()
