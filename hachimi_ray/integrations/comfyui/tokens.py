"""Tokenizes with ComfyUI's own tokenizer, but with the server's textual inversions."""

from __future__ import annotations

import functools
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from .server import NodeError

# By encoder ("l" and "g"), the windows. Each place of a window is (id, weight), and optionally a word's number.
Tokens = dict[str, list[list[tuple[Any, ...]]]]

# Where ComfyUI looks for an embedding. The name leaves out the commas, weight and bracket that may follow it.
_MENTION = re.compile(r"(?<![^ \n()])embedding:([^\s,:()\\]+(?:\\[^\s,:()\\]+)*)?")
_EXTENSION = re.compile(r"\.(safetensors|pt|bin)$")


def tokenize(text: str, embedding_ids: Callable[[str], dict[str, list[int]]], **options: Any) -> Tokens:
    """`embedding_ids` returns the ids that the server gave an embedding's vectors, for "clip_l" and "clip_g".

    ComfyUI places an embedding by reading its vectors from a file. Here each file holds the server's ids instead.
    """
    tokenizer, folder = _tokenizer()
    names: list[str] = []

    def stand_in(mention: re.Match[str]) -> str:
        number = len(names)
        names.append(_EXTENSION.sub("", re.split(r"[/\\]", mention[1] or "")[-1]))
        if not names[-1]:
            raise NodeError("The prompt has `embedding:` without a name straight after it. Add the name, or remove it.")
        rows = {key: torch.tensor([[id_, number] for id_ in ids]) for key, ids in embedding_ids(names[-1]).items()}
        Path(folder.name).mkdir(mode=0o700, exist_ok=True)  # the system may have removed it as unused
        save_file(rows, Path(folder.name, f"e{number}.safetensors"))
        return f"embedding:e{number}"  # before a closing bracket, a bare number would be read as a weight

    tokens = tokenizer.tokenize_with_weights(_MENTION.sub(stand_in, text), **options)
    placed = {int(token[1]) for window in tokens["g"] for token, *_ in window if torch.is_tensor(token)}
    for number, name in enumerate(names):
        if number not in placed:
            raise NodeError(f"ComfyUI would drop embedding:{name} from this prompt. Put a space before and after it.")
    return {
        encoder: [[(int(id_[0]) if torch.is_tensor(id_) else id_, *rest) for id_, *rest in each] for each in windows]
        for encoder, windows in tokens.items()
    }


@functools.cache
def _tokenizer() -> tuple[Any, tempfile.TemporaryDirectory[str]]:
    from comfy.sdxl_clip import SDXLTokenizer

    folder = tempfile.TemporaryDirectory(prefix="hachimi-")
    return SDXLTokenizer(embedding_directory=[folder.name]), folder
