"""Loading a language model from a checkpoint one block at a time, so that it is never in memory unconverted."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import nn

from hachimi_ray.checkpoint.encoders.config import T5_KINDS
from hachimi_ray.models.language import LanguageModel

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.encoders.encoder_set import EncoderSet

# Gives the module that replaces a linear layer, from the layer's name in the model, the layer and its precision.
Convert = Callable[[str, nn.Linear, torch.dtype], nn.Module]


def in_precision(name: str, linear: nn.Linear, dtype: torch.dtype) -> nn.Module:
    return linear.to(dtype)


def empty_language_model(checkpoint: EncoderSet) -> LanguageModel:
    """The model on the meta device."""
    assert checkpoint.language is not None
    config, blueprint = checkpoint.language.config, checkpoint.blueprint
    # Importing transformers' modules takes seconds, which a CLIP model should not pay.
    if config.kind in T5_KINDS:
        from hachimi_ray.models.t5 import T5

        with torch.device("meta"):
            return T5(config, masked=not blueprint.template.attends_to_padding).requires_grad_(False).eval()
    from hachimi_ray.models.qwen import Qwen

    with torch.device("meta"):
        model = Qwen(config, blueprint.penultimate, checkpoint.prefix, blueprint.template.dropped)
    return model.requires_grad_(False).eval()


def load_blocks(
    model: LanguageModel, checkpoint: EncoderSet, device: torch.device, table: torch.dtype = torch.float32
) -> Iterator[tuple[int, nn.Module]]:
    """Fill an empty model. Each block is yielded, in the precision of its file, before the next is read.

    The embedding table is narrowed to `table` if it is wider. It is only looked up, so it is never widened.
    """
    stored = checkpoint.language
    assert stored is not None

    def fill(module: nn.Module, prefix: str) -> None:
        state = {name: stored.read(f"{prefix}.{name}").to(device) for name, _ in module.named_parameters()}
        module.load_state_dict(state, assign=True)

    weight = stored.read("embedding.weight")
    weight = weight.to(table) if table.itemsize < weight.itemsize else weight
    model.embedding.load_state_dict({"weight": weight.to(device)}, assign=True)
    del weight
    fill(model.final_norm, "final_norm")
    model.final_norm.float()
    for n, block in enumerate(model.blocks):
        fill(block, f"blocks.{n}")
        model.take_block(block)
        yield n, block


def linear_names(block: nn.Module) -> list[str]:
    return [name for name, module in block.named_modules() if isinstance(module, nn.Linear)]


@torch.no_grad()
def load_language_model(
    checkpoint: EncoderSet, dtype: torch.dtype, device: torch.device, convert: Convert, table: torch.dtype
) -> LanguageModel:
    model = empty_language_model(checkpoint)
    for n, block in load_blocks(model, checkpoint, device, table):
        for name in linear_names(block):
            linear = block.get_submodule(name)
            assert isinstance(linear, nn.Linear)
            block.set_submodule(name, convert(f"{n}.{name}", linear, model.layer_precision(name, dtype)))
        model.set_block_precision(block, dtype)
    return model
