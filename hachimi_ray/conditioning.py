"""Assembly: applying prompt weights to encoded windows, and joining them into the conditioning for a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hachimi_ray.errors import InputError, WeightError
from hachimi_ray.families.family import LENGTHS, OUTPUT_NAMES, TEXT
from hachimi_ray.families.registry import family_named

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from hachimi_ray.text.dialects.dialect import Weighting

NEGATIVE = "negative_"  # the prefix that names an output of the negative prompts
_BATCHED = (*OUTPUT_NAMES, LENGTHS)

Window = Mapping[str, Any]  # one encoded window: its outputs by name, as numpy arrays (or for `assemble`, tensors)


class Scattered(NamedTuple):
    """A tensor that has not been copied together yet. Concatenating `parts` and reshaping to `shape` gives it."""

    shape: tuple[int, ...]
    parts: list[Any]


def apply_weights(window: Window, weights: np.ndarray, empty: Window, weighting: Weighting) -> Window:
    """A window with weights [encoders, rows] applied in fp32, in its own dtype. `empty` is the empty prompt's window.

    Only `text_embeds` changes. Nothing but this window counts, so a result never depends on the batch that it is in.
    """
    text, start = window[TEXT].copy(), 0
    with np.errstate(all="ignore"):  # the result is checked below
        for own, width in zip(weights, weighting.widths, strict=True):
            channels, start = np.s_[:, start : start + width], start + width
            if (own != 1).any():
                hidden, blank = (each[TEXT][channels].astype(np.float32) for each in (window, empty))
                text[channels] = weighting.weigh(hidden, own[:, None], blank)
    if not np.isfinite(text).all():
        raise WeightError(
            f"A prompt's weight of {weights.flat[np.abs(weights - 1).argmax()]:g} gives an embedding that is not "
            f"finite in {text.dtype}. Use a weight nearer to 1. If the brackets are meant as text, as in (year:2024), "
            "put a backslash before each."
        )
    return {**window, TEXT: text}


def assemble(
    prompts: Sequence[Sequence[Window] | None], zeros: Window, empty: Window | None = None, length: int = 1
) -> dict[str, Scattered]:
    """Join each prompt's windows into a batch, copying nothing. The result has the outputs that `zeros` has.

    Prompts are padded to `length` windows with `empty`, the empty prompt's window, which is needed only
    if one is shorter. A prompt of None is `zeros` throughout. `text_embeds` is concatenated over a prompt's
    windows, and any other output comes from its first window.
    """
    padded: list[list[Any]] = [
        [zeros] * length if own is None else [*own, *[empty] * (length - len(own))] for own in prompts
    ]
    batch = {}
    for name, zero in zeros.items():
        if name == TEXT:
            rows, width = zero.shape
            shape, windows = (length * rows, width), [window for prompt in padded for window in prompt]
        else:
            shape, windows = zero.shape, [prompt[0] for prompt in padded]
        batch[name] = Scattered((len(prompts), *shape), [window[name] for window in windows])
    return batch


def assemble_trimmed(prompts: Sequence[Sequence[Window] | None], zeros: Window, rows: int = 0) -> dict[str, Scattered]:
    """Like `assemble`, for a trimmed layout: prompts are padded with zeros, to the longest or to `rows`."""
    texts = [own[0][TEXT] for own in prompts if own]
    lengths = np.array([len(text) for text in texts], np.int32)
    rows, blank = rows or int(lengths.max(initial=1)), zeros[TEXT]
    parts = [part for text in texts for part in (text, blank[: rows - len(text)]) if len(part)]
    others = assemble(prompts, {name: zero for name, zero in zeros.items() if name != TEXT})
    text = Scattered((len(prompts), rows, blank.shape[1]), parts)
    return {TEXT: text, **others, LENGTHS: Scattered(lengths.shape, [lengths])}


def converted(
    tensors: Mapping[str, Tensor], device: torch.device | str | None, dtype: torch.dtype | None
) -> dict[str, Tensor]:
    """A batch on a pipeline's device, with the embeddings in its precision."""
    batch = {
        name: tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)
        for name, tensor in tensors.items()
    }
    if batch[TEXT].itemsize < tensors[TEXT].itemsize and not batch[TEXT].isfinite().all():
        raise InputError(f"These embeddings have values that are too large for {dtype}. Use torch.bfloat16.")
    return batch


@dataclass(frozen=True, eq=False)
class Conditioning:
    """The embeddings of B prompts, all padded to the same number of windows.

    For SDXL, a window has 77 rows of width 2048, and the pooled vector has width 1280.
    `windows` counts each prompt's own windows, and `truncated` says which prompts lost text.
    `identity` names the encoder: at one `max_length`, equal identities give interchangeable embeddings.

    In a family that ignores padding, prompts are padded with zeros to the longest, and `text_lengths` counts each
    prompt's own rows. `token_ids` is for a model that also takes those, as Anima takes T5's. -1 fills them up.
    """

    text_embeds: Tensor  # [B, rows * longest, width]
    pooled_text_embeds: Tensor  # [B, pooled width]; None in a family that has no pooled vector
    windows: Tensor  # [B] int32
    truncated: Tensor  # [B] bool
    identity: str
    negative_text_embeds: Tensor | None = None  # like text_embeds
    negative_pooled_text_embeds: Tensor | None = None  # like pooled_text_embeds
    family: str | None = field(default=None, kw_only=True)  # None for SDXL and its refiner
    max_length: int = field(default=0, kw_only=True)  # 0 in a family that has no such option
    text_lengths: Tensor | None = field(default=None, kw_only=True)  # [B] int32
    negative_text_lengths: Tensor | None = field(default=None, kw_only=True)
    token_ids: Tensor | None = field(default=None, kw_only=True)  # [B, max_length] int32
    negative_token_ids: Tensor | None = field(default=None, kw_only=True)

    def pipeline_kwargs(
        self, refiner: bool = False, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> dict[str, Any]:
        """Keyword arguments for the model's diffusers pipeline: `pipe(**out.pipeline_kwargs())`.

        `device` and `dtype` convert the tensors, which most pipelines leave to their caller. SDXL's refiner reads only
        bigG's channels. Its pipeline, like those of most other families, encodes "" as the default negative
        prompt, so encode with `negative_prompts=""` if that pipeline has no text encoder of its own.
        """
        prompts, negatives = (
            {name: tensor for name in _BATCHED if (tensor := getattr(self, prefix + name)) is not None}
            for prefix in ("", NEGATIVE)
        )
        return family_named(self.family, refiner=refiner).pipeline_kwargs(
            converted(prompts, device, dtype),
            converted(negatives, device, dtype) if TEXT in negatives else None,
            self.max_length,
        )


class Origin(NamedTuple):
    """What a `Conditioning` knows about its encoder."""

    identity: str
    family: str | None
    max_length: int


def as_conditioning(tensors: Mapping[str, Tensor], truncated: Tensor, origin: Origin) -> Conditioning:
    """`tensors` holds `windows` and the outputs, under the names that a server's reply uses."""
    outputs: dict[str, Any] = {
        prefix + name: tensors.get(prefix + name) for prefix in ("", NEGATIVE) for name in _BATCHED
    }
    return Conditioning(windows=tensors["windows"], truncated=truncated, **origin._asdict(), **outputs)


def numbered(each: Sequence[Mapping[str, Scattered]]) -> dict[str, Scattered]:
    """The outputs of several prompts that are not padded to each other, as `text_embeds.0`, `text_embeds.1`, ..."""
    return {f"{name}.{row}": tensor for row, own in enumerate(each) for name, tensor in own.items()}


def as_conditionings(tensors: Mapping[str, Tensor], truncated: Tensor, origin: Origin) -> list[Conditioning]:
    """Like `as_conditioning`, for outputs that are `numbered`."""
    each = [{"windows": windows} for windows in tensors["windows"].split(1)]
    for key, tensor in tensors.items():
        name, _, row = key.partition(".")
        if row:
            each[int(row)][name] = tensor
    return [as_conditioning(own, cut, origin) for own, cut in zip(each, truncated.split(1), strict=True)]
