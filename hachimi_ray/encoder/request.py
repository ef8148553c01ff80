"""The layout of one call: which windows it needs, and how their embeddings make its answer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from hachimi_ray.conditioning import Conditioning
from hachimi_ray.errors import InputError

if TYPE_CHECKING:
    from hachimi_ray.text.windows import Windower, Windows

_ZEROS = -1  # the place of a null negative prompt


@dataclass(frozen=True, eq=False)
class Request:
    ids: np.ndarray  # [N, towers, 77]: the distinct windows to encode
    places: np.ndarray  # [B, longest]: rows of `ids`
    negative_places: np.ndarray | None  # [B, longest]
    windows: np.ndarray  # [B] int32
    truncated: np.ndarray  # [B] bool
    negatives_truncated: int


def plan_request(
    windower: Windower,
    prompts: str | Iterable[str],
    prompts_2: str | Iterable[str | None] | None = None,
    negative_prompts: str | Iterable[str | None] | None = None,
) -> Request:
    """Tokenize a call and pad all its prompts to the longest with the empty prompt's window."""
    firsts = _texts("prompts", prompts, nullable=False)
    if not firsts:
        raise InputError("prompts is empty: give at least one prompt.")
    seconds = None
    if prompts_2 is not None:
        seconds = _one_or_each("prompts_2", prompts_2, len(firsts))
        seconds *= len(firsts) // len(seconds)
    positive = windower(firsts, seconds)

    negatives, negative = [], None
    if negative_prompts is not None:
        negatives = _one_or_each("negative_prompts", negative_prompts, len(firsts))
        negative = windower([text or "" for text in negatives])
    longest = max(int(part.counts.max()) for part in (positive, negative) if part is not None)

    seen: dict[bytes, int] = {}

    def place(window: np.ndarray) -> int:
        return seen.setdefault(window.astype(np.int32, copy=False).tobytes(), len(seen))

    def lay_out(texts: list[Any], windows: Windows) -> np.ndarray:
        places = np.full((len(texts), longest), _ZEROS)
        for row, own in enumerate(np.split(windows.ids, np.cumsum(windows.counts)[:-1])):
            if texts[row] is not None:
                padding = [windower.empty] * (longest - len(own))
                places[row] = [place(window) for window in (*own, *padding)]
        return np.tile(places, (len(firsts) // len(texts), 1))

    places = lay_out(firsts, positive)
    negative_places = None if negative is None else lay_out(negatives, negative)
    ids = np.frombuffer(bytearray().join(seen), np.int32).reshape(-1, *windower.empty.shape)
    cut_negatives = 0 if negative is None else int(negative.truncated.sum())
    return Request(ids, places, negative_places, positive.counts, positive.truncated, cut_negatives)


def assemble(request: Request, text: Tensor, pooled: Tensor, identity: str) -> Conditioning:
    """Build the answer from the embeddings of `request.ids`: text [N, 77, D] and pooled [N, P].

    The answer shares no memory with them, nor its tensors with each other.
    """

    def gather(places: np.ndarray) -> tuple[Tensor, Tensor]:
        index = torch.from_numpy(places.clip(min=0))
        rows = text.index_select(0, index.flatten()).view(len(places), -1, text.shape[-1])
        first = pooled.index_select(0, index[:, 0])  # a long prompt pools its first window
        for null in np.flatnonzero(places[:, 0] == _ZEROS):
            rows[null], first[null] = 0, 0
        return rows, first

    negative = () if request.negative_places is None else gather(request.negative_places)
    windows, truncated = torch.tensor(request.windows), torch.tensor(request.truncated)
    return Conditioning(*gather(request.places), windows, truncated, identity, *negative)


def _one_or_each(name: str, given: object, prompts: int) -> list[Any]:
    texts = _texts(name, given, nullable=True)
    if len(texts) not in (1, prompts):
        raise InputError(f"{name} has {len(texts)} items for {prompts} prompts: give one for all, or one each.")
    return texts


def _texts(name: str, given: object, *, nullable: bool) -> list[Any]:
    if isinstance(given, str):
        given = [given]
    if not isinstance(given, Iterable) or isinstance(given, bytes | Mapping | Set):
        raise InputError(f"{name} must be a string or a list of strings, not {type(given).__name__}.")
    texts = list(given)
    for n, text in enumerate(texts):
        if text is None and nullable:
            continue
        if not isinstance(text, str):
            raise InputError(f"{name}[{n}] must be a string, not {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{name}[{n}] holds half of a surrogate pair at character {error.start}: remove it."
            ) from None
    return texts
