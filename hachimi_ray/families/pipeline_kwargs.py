"""The forms in which diffusers' pipelines take embeddings. Each public function gives a `PipelineKwargs`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hachimi_ray.families.family import LENGTHS, POOLED, TEXT, TOKEN_IDS, Tensors

if TYPE_CHECKING:
    from torch import Tensor

_NAMES = {TEXT: "prompt_embeds", POOLED: "pooled_prompt_embeds"}
_CUT_AT = 512  # a pipeline that takes a mask also cuts the embeddings that it is given, by default to this many rows


def as_stored(prompts: Tensors, negatives: Tensors | None, max_length: int) -> dict[str, Any]:
    names = {ours: theirs for ours, theirs in _NAMES.items() if ours in prompts}
    if negatives and not names.keys() <= negatives.keys():
        negatives = None
    return _both_sides(prompts, negatives, lambda side: {theirs: side[ours] for ours, theirs in names.items()})


def last_encoder(prompts: Tensors, negatives: Tensors | None, max_length: int) -> dict[str, Any]:
    """A refiner also takes its base model's embeddings. Its own channels come last, as many as are pooled."""

    def own(side: Tensors) -> Tensors:
        return {**side, TEXT: side[TEXT][..., -prompts[POOLED].shape[-1] :]}

    return as_stored(own(prompts), negatives and own(negatives), max_length)


def padded(prompts: Tensors, negatives: Tensors | None, max_length: int) -> dict[str, Any]:
    return _both_sides(prompts, negatives, lambda side: {"prompt_embeds": _filled(side, max_length)[0]})


def listed(prompts: Tensors, negatives: Tensors | None, max_length: int) -> dict[str, Any]:
    def named(side: Tensors) -> dict[str, Any]:
        return {"prompt_embeds": [text[:rows] for text, rows in zip(side[TEXT], side[LENGTHS].tolist(), strict=True)]}

    return _both_sides(prompts, negatives, named)


def masked(prompts: Tensors, negatives: Tensors | None, max_length: int) -> dict[str, Any]:
    def named(side: Tensors) -> dict[str, Any]:
        # The pipeline drops a mask that is all ones, but warns if it is given none.
        return {"prompt_embeds": side[TEXT], "prompt_embeds_mask": _filled(side)[1].long()}

    longer = {"max_sequence_length": max_length} if max_length > _CUT_AT else {}
    return _both_sides(prompts, negatives, named) | longer


def by_layer(layers: int, prompts: Tensors, negatives: Tensors | None, max_length: int) -> dict[str, Any]:
    def named(side: Tensors) -> dict[str, Any]:
        text, mask = _filled(side, _longest(prompts, negatives))
        return {"prompt_embeds": text.unflatten(-1, (layers, -1)), "prompt_embeds_mask": mask}

    return _both_sides(prompts, negatives, named)


def with_attention_mask(prompts: Tensors, negatives: Tensors | None, max_length: int) -> dict[str, Any]:
    def named(side: Tensors) -> dict[str, Any]:
        # The mask must be bool. Attention would add any other to the scores, which hides nothing.
        text, mask = _filled(side, _longest(prompts, negatives))
        return {"prompt_embeds": text, "prompt_attention_mask": mask}

    return _both_sides(prompts, negatives, named)


def with_token_ids(prompts: Tensors, negatives: Tensors | None, max_length: int) -> dict[str, Any]:
    """For a modular pipeline without its text encoder step."""

    def named(side: Tensors) -> dict[str, Any]:
        ids = side[TOKEN_IDS][:, : int((side[TOKEN_IDS] >= 0).sum(1).max())].long()
        text = {"qwen_prompt_embeds": side[TEXT], "qwen_attention_mask": _filled(side)[1].long()}
        return text | {"t5_input_ids": ids.clamp_min(0), "t5_attention_mask": (ids >= 0).long()}

    return _both_sides(prompts, negatives, named)


def _longest(*sides: Tensors | None) -> int:
    return max(side[TEXT].shape[1] for side in sides if side)


def _filled(side: Tensors, rows: int = 0) -> tuple[Tensor, Tensor]:
    """A trimmed batch, filled up with zeros to `rows`, and the mask of its prompts' own rows."""
    import torch

    text = torch.nn.functional.pad(side[TEXT], (0, 0, 0, rows - side[TEXT].shape[1])) if rows else side[TEXT]
    return text, torch.arange(text.shape[1], device=text.device) < side[LENGTHS][:, None]


def _both_sides(
    prompts: Tensors, negatives: Tensors | None, named: Callable[[Tensors], dict[str, Any]]
) -> dict[str, Any]:
    """diffusers names each argument for the negative prompts after that for the prompts."""
    against = named(negatives) if negatives else {}
    return named(prompts) | {f"negative_{name}": value for name, value in against.items()}
