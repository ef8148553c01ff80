"""SDXL, which joins the hidden states of CLIP-L and bigG, and its refiner, which uses bigG alone.

The light distribution has this module but no checkpoint readers or models, so the functions import what they need.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from hachimi_ray.families.family import POOLED, TEXT, Backend, Family, Layout, Tensors
from hachimi_ray.options import DIALECTS
from hachimi_ray.text.clip import ROWS, WINDOW_TOKENS

if TYPE_CHECKING:
    import torch

    from hachimi_ray.checkpoint.clip import ClipCheckpoint
    from hachimi_ray.checkpoint.fetch.hub import Snapshot
    from hachimi_ray.checkpoint.fetch.locate import Fetched
    from hachimi_ray.options import ModelOptions
    from hachimi_ray.text.clip_windows import ClipWindower
    from hachimi_ray.text.dialects.dialect import Dialect, Loras


def layout_of(widths: Sequence[int], pooled_width: int) -> Layout:
    outputs = {TEXT: (ROWS, sum(widths)), POOLED: (pooled_width,)}
    return Layout((len(widths), ROWS), WINDOW_TOKENS, tuple(widths), outputs)


def _holds(encoders: tuple[str, ...], model: Fetched) -> bool:
    from hachimi_ray.checkpoint.clip import clip_encoders

    return clip_encoders(model) == encoders


def _open(model: Fetched, options: ModelOptions, snapshots: Sequence[Snapshot]) -> ClipCheckpoint:
    from hachimi_ray.checkpoint.adapters.lora_file import lora_name, split_scale
    from hachimi_ray.checkpoint.clip import open_clip

    checkpoint = open_clip(model, options, snapshots)
    scales: dict[str, float] = {}
    for path, scale in map(split_scale, options.lora):  # also those that change only the UNet: a prompt may name them
        name = lora_name(path)
        scales[name] = scales.get(name, 0) + scale
    return dataclasses.replace(checkpoint, lora_scales=scales)


def _layout(checkpoint: ClipCheckpoint) -> Layout:
    return layout_of([tower.width for tower in checkpoint.towers], checkpoint.towers[-1].projection or 0)


def _windower(checkpoint: ClipCheckpoint, max_windows: int) -> ClipWindower:
    from hachimi_ray.text.clip_windows import ClipWindower

    return ClipWindower(checkpoint.tokenizers, max_windows)


def _dialect_windower(checkpoint: ClipCheckpoint, dialect: Dialect, max_windows: int, loras: Loras) -> ClipWindower:
    from hachimi_ray.text.clip_dialects import RepairingWindower, WeightingWindower

    if not dialect.syntax:
        return RepairingWindower(checkpoint.tokenizers, dialect, max_windows)
    names: list[str] = [tower.name for tower in checkpoint.towers]
    tokenizers = dict(zip(names, checkpoint.tokenizers, strict=True))
    return WeightingWindower(tokenizers, _layout(checkpoint).widths, dialect, max_windows, loras)


def _load(checkpoint: ClipCheckpoint, dtype: torch.dtype, device: torch.device) -> Backend:
    from hachimi_ray.models.clip import Towers  # only the processes that encode pay for importing torch
    from hachimi_ray.models.clip_loading import load_tower

    return Towers([load_tower(checkpoint, i, dtype, device) for i in range(len(checkpoint.towers))])


def _pipeline_kwargs(
    prompts: Tensors, negatives: Tensors | None, max_length: int, *, refiner: bool = False
) -> dict[str, Any]:
    # The refiner also takes the base model's embeddings. bigG's channels come last, as many as the pooled vector has.
    first = -prompts[POOLED].shape[-1] if refiner else 0
    kwargs = {"prompt_embeds": prompts[TEXT][..., first:], "pooled_prompt_embeds": prompts[POOLED]}
    if negatives is not None and POOLED in negatives:
        kwargs["negative_prompt_embeds"] = negatives[TEXT][..., first:]
        kwargs["negative_pooled_prompt_embeds"] = negatives[POOLED]
    return kwargs


SDXL = Family(
    name="sdxl",
    encoders=("clip_l", "clip_g"),
    recognizes=partial(_holds, ("clip_l", "clip_g")),
    open=_open,
    layout=_layout,
    windower=_windower,
    load=_load,
    pipeline_kwargs=_pipeline_kwargs,
    default_negative=None,
    options=("tokenizer", "layer", "lora", "embedding", "quantize", "backend", "max_windows"),
    adaptable=True,
    dialects=DIALECTS,
    dialect_windower=_dialect_windower,
)
REFINER = dataclasses.replace(
    SDXL,
    name="sdxl-refiner",
    encoders=("clip_g",),
    recognizes=partial(_holds, ("clip_g",)),
    pipeline_kwargs=partial(_pipeline_kwargs, refiner=True),
    default_negative="",
)
