"""What both trainers' patches use. It runs in a trainer's environment, so it imports nothing from hachimi."""

import functools
import itertools
import runpy
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

METADATA = {"format": "pt", "hachimi_random_weights": "true"}


def override(owner: Any, name: str, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Replace some of a function's keyword arguments. `change` gets those that it was called with."""
    original = getattr(owner, name)
    patched = functools.wraps(original)(lambda *given, **named: original(*given, **named | change(named)))
    setattr(owner, name, patched)


def randomized(model: torch.nn.Module) -> Any:
    """A model's own initial weights are too uniform or too small to show a mix-up."""
    with torch.no_grad():
        for name, weight in model.state_dict().items():
            if not weight.is_floating_point():
                continue
            if "norm" in name and not name.endswith("bias"):
                weight.normal_(1, 0.1)
            elif weight.ndim < 2:
                weight.normal_(0, 0.02)
            elif name.endswith(("embed_tokens.weight", "embedding.weight", "attention_bias.weight", "shared.weight")):
                weight.normal_(0, 0.5)
            else:  # T5 does not scale its scores, so its queries must be smaller
                weight.normal_(0, weight[0].numel() ** -0.5 / (8 if name.endswith(".q.weight") else 1))
    return model


def save(tensors: dict[str, torch.Tensor], file: Path, dtype: torch.dtype = torch.float16) -> None:
    save_file({key: value.to(dtype, copy=True).contiguous() for key, value in tensors.items()}, file, METADATA)


def commands() -> Iterator[list[str]]:
    """The command line's commands, which `--then` separates. A trainer is slow to import, so a process runs several."""
    return (list(words) for is_mark, words in itertools.groupby(sys.argv[1:], "--then".__eq__) if not is_mark)


def run_script(command: list[str]) -> None:
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")
