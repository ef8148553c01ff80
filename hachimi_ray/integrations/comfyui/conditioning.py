"""From ComfyUI's tokens to its conditioning. The server encodes plain ids, and the weights are applied here."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .families import KEYS, Served
from .server import NodeError
from .tokens import Tokens

# From windows, each with a list of ids per encoder, to the server's `text_embeds` and `pooled_text_embeds` for each.
Encode = Callable[[list[list[list[int]]]], list[tuple[Tensor, Any]]]

_CLIP_ROWS, _T5_END, _QWEN_PAD = 77, 1, 151643
_QWEN_USER = [151644, 872, 198]  # "<|im_start|>user\n"


class _Input(NamedTuple):
    ids: list[Any]  # for each window. With weights, the empty prompt's is last.
    weights: Tensor  # [windows, encoders, places], without the empty prompt's

    @property
    def is_weighted(self) -> bool:
        return len(self.ids) > len(self.weights)


def conditioning(
    model: Served, tokens: Tokens, empty: Callable[[], Tokens], encode: Encode, max_length: int
) -> dict[str, Any]:
    """What ComfyUI's `encode_from_tokens` returns as a dict. `empty` tokenizes the empty prompt."""
    clip, language = _clip_input(model, tokens, empty), _language_input(model, tokens, max_length)
    # A window needs ids for CLIP, but may have none for the language model, which then does not run.
    pairs = itertools.zip_longest(clip.ids, language.ids)
    has_language = len(model.encoders) > len(model.clips)
    encoded = encode([[*(own or next(iter(clip.ids), ())), *[ids or []] * has_language] for own, ids in pairs])

    parts, width = [], encoded[0][0].shape[-1]
    if clip.ids and not model.recipe.pooled_only:
        widths = torch.tensor([model.widths[kind] for kind in model.clips])
        rows = torch.stack([text[:_CLIP_ROWS, : widths.sum()] for text, _ in encoded[: len(clip.ids)]])
        weighted = _weighted(rows, clip, clip.weights.transpose(1, 2).repeat_interleave(widths, dim=2))
        parts.append(_padded(weighted, len(weighted), width))
    if language.ids:
        first, weights = _CLIP_ROWS * len(parts), language.weights[..., model.recipe.dropped :].transpose(1, 2)
        own = zip(encoded, language.ids, strict=False)
        texts = [text[first : first + len(ids) - model.recipe.dropped] for (text, _), ids in own]
        rows = torch.stack([_padded(text, weights.shape[1], width) for text in texts])
        parts.append(_weighted(rows, language, weights))
    states = torch.cat(parts)[None]
    if not states.isfinite().all():
        raise NodeError("A weight in this prompt is too large or is not a number. Use one such as (word:1.2).")
    pooled = None if encoded[0][1] is None else encoded[0][1][None]
    mask = {"attention_mask": torch.ones(states.shape[:2], dtype=torch.long)} if model.recipe.gives_mask else {}
    return {"cond": states, "pooled_output": pooled, **mask}


def end_row(tokens: Tokens, empty: Tokens, encode: Encode) -> Tensor:
    """CLIP-L's row at the first end token. In the last layer, that is its unprojected pooled vector."""
    ids, end = [place[0] for place in tokens["l"][0]], empty["l"][0][1][0]
    return encode([[ids]])[0][0][None, ids.index(end)]


def _clip_input(model: Served, tokens: Tokens, empty: Callable[[], Tokens]) -> _Input:
    def table(given: Tokens, column: int) -> Tensor:
        # As in ComfyUI, an encoder's windows beyond the other's are left out.
        windows = zip(*(given[KEYS[kind]] for kind in model.clips), strict=False)
        return _tensor(lambda: [[[place[column] for place in own] for own in each] for each in windows])

    if not model.clips:
        return _Input([], torch.empty(0))
    _require_keys(tokens, model.clips)
    ids, weights = table(tokens, 0).long().tolist(), table(tokens, 1).float()
    if model.recipe.pooled_only:
        return _Input(ids[:1], weights[:1])
    return _Input(ids + table(empty(), 0).long().tolist() if (weights != 1).any() else ids, weights)


def _language_input(model: Served, tokens: Tokens, max_length: int) -> _Input:
    if not (kind := model.language):
        return _Input([], torch.empty(0))
    _require_keys(tokens, [kind])
    recipe, (places, *more) = model.recipe, tokens[KEYS[kind]]
    if more or any(isinstance(place[0], dict) for place in places):
        raise NodeError("A hachimi server encodes only one text, without images. Give this node a local CLIP.")
    # ComfyUI gives T5 a textual inversion's vectors too, and then replaces them with padding at the end.
    ids = [place[0] for place in places if not torch.is_tensor(place[0])]
    ids += [0] * (len(places) - len(ids))
    weights = _tensor(lambda: [[[place[1] for place in places]]]).float()
    empty = [*recipe.empty, *[0] * (len(ids) - len(recipe.empty))]
    if recipe.zeroed:
        ids, empty = (each[: each.index(_T5_END) + 1] if _T5_END in each else each for each in (ids, empty))
    _refuse_inexact(model, kind, ids, max_length)
    return _Input([ids, empty] if (weights != 1).any() else [ids], weights)


def _refuse_inexact(model: Served, kind: str, ids: list[int], max_length: int) -> None:
    dropped = model.recipe.dropped
    if (length := len(ids) - dropped) > max_length:
        raise NodeError(
            f"ComfyUI never cuts a prompt, and this one takes {length} tokens, but the server's limit is "
            f"{max_length}. Shorten it, or start the server with --max-length {length} or more."
        )
    if kind.startswith("qwen") and _QWEN_PAD in ids:
        raise NodeError("ComfyUI would mask everything after <|endoftext|> in this prompt. Remove it.")
    if dropped and ids[dropped - len(_QWEN_USER) : dropped] != _QWEN_USER:
        raise NodeError(
            "This prompt starts with a line break or has its own template, so ComfyUI would keep rows that the "
            "server leaves out. Remove that, or give this node a local CLIP."
        )


def _require_keys(tokens: Tokens, kinds: list[str]) -> None:
    if lacking := [KEYS[kind] for kind in kinds if not tokens.get(KEYS[kind])]:
        raise NodeError(
            f"There are no tokens for `{lacking[0]}`. Tokenize with this same CLIP, or give this node a local one."
        )


def _tensor(values: Callable[[], Any]) -> Tensor:
    try:
        return torch.tensor(values(), dtype=torch.float64)
    except (LookupError, TypeError, ValueError):
        raise NodeError(
            "These tokens are not windows of ids and weights. Tokenize with this same CLIP, or give this node a "
            "local one."
        ) from None


def _weighted(rows: Tensor, given: _Input, scale: Tensor) -> Tensor:
    """[windows, places, width] to [windows * places, width]"""
    if given.is_weighted:
        rows, empty = rows[:-1], rows[-1]
        rows = torch.where(scale == 1, rows, empty + scale * (rows - empty))
    return rows.flatten(0, 1)


def _padded(text: Tensor, rows: int, width: int) -> Tensor:
    return torch.nn.functional.pad(text, (0, width - text.shape[1], 0, rows - len(text)))
