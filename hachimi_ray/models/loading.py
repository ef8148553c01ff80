"""Loading an encoder one block at a time, so that it is never in memory unconverted."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from hachimi_ray.checkpoint.configs import TowerConfig, is_t5
from hachimi_ray.hardware.probe import return_freed_memory
from hachimi_ray.models.clip import Tower
from hachimi_ray.models.coded_table import CodedTable
from hachimi_ray.models.qwen import Qwen
from hachimi_ray.models.t5 import T5
from hachimi_ray.models.text_model import TextModel

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.stored import StoredEncoder

# Gives the module that replaces a linear layer, from the layer's name in the model, the layer and its precision.
Convert = Callable[[str, nn.Linear, torch.dtype], nn.Module]


def empty_model(stored: StoredEncoder) -> Any:
    """The encoder's `TextModel` on the meta device."""
    config, slot, tokenizer = stored.extended_config, stored.slot, stored.tokenizer
    build: Callable[[], TextModel]
    if isinstance(config, TowerConfig):
        build = partial(
            Tower, config, slot, stored.depth, tokenizer.start.ids[0], tokenizer.end.ids[0], tokenizer.pad.ids[0]
        )
    elif is_t5(config.kind):
        build = partial(T5, config, stored.depths, slot.normed, tokenizer.pad)
    else:
        prefix = tokenizer.prefix(slot.template)
        build = partial(Qwen, config, stored.depths, slot.normed, tokenizer.pad, prefix, slot.template.dropped)
    with torch.device("meta"):
        return build().requires_grad_(False).eval()


def load_blocks(
    model: TextModel,
    stored: StoredEncoder,
    device: torch.device,
    table: torch.dtype = torch.float32,
    dtype: torch.dtype | None = None,
) -> Iterator[tuple[int, Any]]:
    """Fill an empty model. Each block is yielded before the next is read, and the rest is in fp32.

    The token table is narrowed to `table` if it is wider. It is only looked up, so it is never widened, and in place of
    fp32 a quantized one keeps its codes. If the blocks will compute in `dtype`, a quantized file's linear layers are
    decoded straight into that.
    """

    def fill(module: nn.Module, prefix: str) -> None:
        final = {f"{name}.weight": model.layer_precision(name, dtype) for name in linear_names(module)} if dtype else {}
        final |= {"weight": table} if prefix == model.table else {}
        state = {name: stored.read(f"{prefix}.{name}", final.get(name)) for name, _ in module.named_parameters()}
        if prefix == model.table and table.itemsize < state["weight"].itemsize:
            state["weight"] = state["weight"].to(table)
        module.load_state_dict({name: value.to(device) for name, value in state.items()}, strict=False, assign=True)

    for name, module in list(model.named_children()):
        if name == model.table and table == torch.float32 and (rows := stored.coded_table()):
            model.set_submodule(name, CodedTable(rows, device))
        elif module is not model.blocks:
            fill(module, name)
            if name != model.table:
                module.float()
    for n, block in enumerate(model.blocks):
        fill(block, f"blocks.{n}")
        model.take_block(n, block)
        yield n, block


def linear_names(block: nn.Module) -> list[str]:
    return [name for name, module in block.named_modules() if isinstance(module, nn.Linear)]


@torch.no_grad()
def load_model(stored: StoredEncoder, dtype: torch.dtype, device: torch.device, convert: Convert | None = None) -> Any:
    """The encoder's `TextModel`, which computes in `dtype`. `convert` quantizes its blocks' linear layers."""
    # CLIP's start row is computed from the exact table. A language model's would be most of a quantized one.
    table = torch.float32 if stored.slot.is_clip else torch.bfloat16 if convert else dtype
    model = empty_model(stored)
    for n, block in load_blocks(model, stored, device, table, None if convert or stored.slot.is_clip else dtype):
        for name in linear_names(block):
            linear, own = block.get_submodule(name), model.layer_precision(name, dtype)
            block.set_submodule(name, convert(f"{n}.{name}", linear, own) if convert else linear.to(own))
        model.set_block_precision(block, dtype)
        if convert:  # or the gaps that the fp32 weights leave can add up to several times the quantized model
            return_freed_memory()
    model.set_precision(dtype)
    return model
