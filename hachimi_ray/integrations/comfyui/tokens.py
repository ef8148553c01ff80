"""Tokenizes with ComfyUI's own tokenizer, but with the server's textual inversions."""

from __future__ import annotations

import functools
import importlib
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from .server import NodeError

# By encoder, the windows. Each place of a window is (id, weight), and optionally a word's number.
Tokens = dict[str, list[list[tuple[Any, ...]]]]

# Where ComfyUI looks for an embedding. The name leaves out the commas, weight and bracket that may follow it.
_MENTION = re.compile(r"(?<![^ \n()])embedding:([^\s,:()\\]+(?:\\[^\s,:()\\]+)*)?")
_EXTENSION = re.compile(r"\.(safetensors|pt|bin)$")


class Tokenizer:
    """ComfyUI places an embedding by reading its vectors from a file. Here each file holds the server's ids instead."""

    def __init__(self, kind: Any, sentencepiece: bytes | None) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="hachimi-")
        data = {"spiece_model": sentencepiece} if sentencepiece else {}
        self._tokenizer = kind(embedding_directory=[self._folder.name], tokenizer_data=data)
        self._takes_embeddings = not hasattr(self._tokenizer, "llama_template")  # for Qwen, they are plain text

    def tokenize(self, text: str, embedding_ids: Callable[[str], dict[str, list[int]]], **options: Any) -> Tokens:
        """`embedding_ids` returns the ids that the server gave an embedding's vectors, for "clip_l" and "clip_g"."""
        names: list[str] = []

        def stand_in(mention: re.Match[str]) -> str:
            number = len(names)
            names.append(name := _EXTENSION.sub("", re.split(r"[/\\]", mention[1] or "")[-1]))
            if not name:
                raise NodeError("The prompt has `embedding:` without a name straight after it. Add one, or remove it.")
            rows = {key: torch.tensor([[id_, number] for id_ in ids]) for key, ids in embedding_ids(name).items()}
            Path(self._folder.name).mkdir(mode=0o700, exist_ok=True)  # the system may have removed it as unused
            save_file(rows, Path(self._folder.name, f"e{number}.safetensors"))
            return f"embedding:e{number}"  # before a closing bracket, a bare number would be read as a weight

        text = _MENTION.sub(stand_in, text) if self._takes_embeddings else text
        tokens = self._tokenizer.tokenize_with_weights(text, **options)
        placed = {int(token[1]) for window in tokens.get("l", ()) for token, *_ in window if torch.is_tensor(token)}
        for number, name in enumerate(names):
            if number not in placed:
                raise NodeError(f"ComfyUI would drop embedding:{name} here. Put a space before and after it.")
        return tokens | {
            key: [[(int(id_[0]) if torch.is_tensor(id_) else id_, *rest) for id_, *rest in each] for each in windows]
            for key, windows in tokens.items()
            if key in ("l", "g")
        }


@functools.lru_cache(8)
def tokenizer_for(path: str, sentencepiece: bytes | None) -> Tokenizer:
    module, _, name = f"comfy.{path}".rpartition(".")
    try:
        return Tokenizer(getattr(importlib.import_module(module), name), sentencepiece)
    except (ModuleNotFoundError, AttributeError) as error:
        raise NodeError(f"This ComfyUI can't tokenize for the server's model ({error}). Update ComfyUI.") from None
