"""What T5 and Qwen share: an embedding, blocks that work on packed rows, and a final norm.

The residual stream is always fp32. Both models have activations there that overflow fp16, and that bf16 rounds badly.
"""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hachimi_ray.checkpoint.configs import POSITION_BIAS
from hachimi_ray.models.packing import Packing
from hachimi_ray.models.text_model import Encoded, TextModel

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.configs import LanguageConfig

Module = TypeVar("Module", bound=nn.Module)


class RmsNorm(nn.Module):
    """Normalizes in fp32, and rounds the result to the precision of the layers that read it."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps, self.dtype = eps, torch.float32

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.weight.shape, self.weight, self.eps).to(self.dtype)


class Block(nn.Module):
    """It has a module for each of the block's stored weights, under the same name."""

    def __init__(self, config: LanguageConfig, number: int) -> None:
        super().__init__()
        self.config, self.number, shapes = config, number, config.block_shapes(number)
        for name, shape in shapes.items():
            *folders, leaf, kind = name.split(".")
            if kind == "bias":
                continue
            parent: nn.Module = self
            for folder in folders:
                if not hasattr(parent, folder):
                    parent.add_module(folder, nn.Module())
                parent = parent.get_submodule(folder)
            if len(shape) == 1:
                parent.add_module(leaf, RmsNorm(shape[0], config.eps))
            elif name == POSITION_BIAS:
                parent.add_module(leaf, nn.Embedding.from_pretrained(torch.empty(shape)))
            else:
                parent.add_module(leaf, nn.Linear(shape[1], shape[0], name.removesuffix(kind) + "bias" in shapes))


@dataclass
class Context:
    packing: Packing
    positions: Any  # what the blocks need to know of the rows' positions
    biases: list[Tensor | None] = field(default_factory=list)  # for each group, what attention adds to its scores
    states: list[Tensor] = field(default_factory=list)  # those of the hidden states so far that are taken


class LanguageModel(TextModel):
    """Maps ids [B, length], which are best left on the host, to hidden states in fp32.

    A window's tokens may be followed by MASKED, which is padding that sees the text but that nothing sees. Then comes
    ABSENT, which is not computed, and whose rows are zeros.
    """

    table = "embedding"
    dropped = 0  # how many leading rows the output leaves out

    def __init__(
        self, config: LanguageConfig, blocks: Iterable[Block], depths: Sequence[int], normed: bool, pad: int
    ) -> None:
        """The output has the hidden states after `depths` blocks side by side. `normed` applies to the last."""
        super().__init__()
        self.config, self.depths, self.pad = config, tuple(depths), pad
        self.embedding = nn.Embedding.from_pretrained(torch.empty(config.vocab, config.width))
        self.blocks = nn.ModuleList(blocks)
        self.final_norm = RmsNorm(config.width, config.eps) if normed else nn.Identity()

    @abstractmethod
    def context(self, ids: np.ndarray, device: torch.device) -> Context: ...

    def embed(self, ids: Tensor) -> Tensor:
        return self.embedding(torch.where(ids < 0, self.pad, ids)).float()

    def begin(self, ids: Tensor) -> tuple[Tensor, Context]:
        context = self.context(ids.cpu().numpy(), next(self.embedding.parameters()).device)
        return self.embed(context.packing.ids), context

    def step(self, block: Any, x: Tensor, context: Context) -> Tensor:
        x = block(x, context) if len(x) else x
        if block.number + 1 in self.depths:
            context.states.append(self.with_known_rows(x, block.number + 1))
        return x

    def end(self, x: Tensor, context: Context) -> Encoded:
        *earlier, last = context.states
        return Encoded(context.packing.unpacked([*earlier, self.final_norm(last)], self.dropped))

    def with_known_rows(self, x: Tensor, depth: int) -> Tensor:
        """The hidden states after `depth` blocks, with those that were computed while loading before the rest."""
        return x

    def observed(self, inputs: Tensor, context: Context) -> Tensor:
        return context.packing.repeated(inputs)

    def with_layers(self, layers: Mapping[str, nn.Module]) -> Self:
        """A model with other modules at these paths. It shares the rest with this one, which stays as it is."""
        twin = sharing(self)
        twin.blocks = nn.ModuleList(map(sharing, self.blocks))
        for path, layer in layers.items():
            *folders, leaf = path.split(".")
            parent: nn.Module = twin
            for folder in folders:
                parent.add_module(folder, sharing(parent.get_submodule(folder)))
                parent = parent.get_submodule(folder)
            parent.add_module(leaf, layer)
        return twin

    def set_block_precision(self, block: Any, dtype: torch.dtype) -> None:
        for name, module in block.named_modules():
            if isinstance(module, RmsNorm):  # the queries and keys are rounded only after their rotation
                module.float().dtype = torch.float32 if name.endswith(("q_norm", "k_norm")) else dtype


def sharing(module: Module) -> Module:
    """A copy whose layers and tensors can be replaced without affecting the original."""
    twin = copy.copy(module)
    for table in ("_modules", "_parameters", "_buffers"):
        vars(twin)[table] = dict(vars(module)[table])
    return twin
