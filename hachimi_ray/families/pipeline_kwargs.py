"""The forms in which diffusers' pipelines take embeddings. Each public function is a `PipelineKwargs`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hachimi_ray.families.family import LENGTHS, POOLED, TEXT, Tensors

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
    from torch.nn.functional import pad

    def named(side: Tensors) -> dict[str, Any]:
        return {"prompt_embeds": pad(side[TEXT], (0, 0, 0, max_length - side[TEXT].shape[1]))}

    return _both_sides(prompts, negatives, named)


def listed(prompts: Tensors, negatives: Tensors | None, max_length: int) -> dict[str, Any]:
    def named(side: Tensors) -> dict[str, Any]:
        return {"prompt_embeds": [text[:rows] for text, rows in zip(side[TEXT], side[LENGTHS].tolist(), strict=True)]}

    return _both_sides(prompts, negatives, named)


def masked(prompts: Tensors, negatives: Tensors | None, max_length: int) -> dict[str, Any]:
    import torch

    def named(side: Tensors) -> dict[str, Any]:
        # The pipeline drops a mask that is all ones, but warns if it is given none.
        mask = torch.arange(side[TEXT].shape[1], device=side[LENGTHS].device) < side[LENGTHS][:, None]
        return {"prompt_embeds": side[TEXT], "prompt_embeds_mask": mask.long()}

    longer = {"max_sequence_length": max_length} if max_length > _CUT_AT else {}
    return _both_sides(prompts, negatives, named) | longer


def _both_sides(
    prompts: Tensors, negatives: Tensors | None, named: Callable[[Tensors], dict[str, Any]]
) -> dict[str, Any]:
    """diffusers names each argument for the negative prompts after that for the prompts."""
    against = named(negatives) if negatives else {}
    return named(prompts) | {f"negative_{name}": value for name, value in against.items()}
