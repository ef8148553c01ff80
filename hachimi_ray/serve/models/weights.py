"""What a client that has a checkpoint or a tokenizer of its own can ask about a served model's files."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hachimi_ray.checkpoint.formats.files import TORCH_DTYPES
from hachimi_ray.checkpoint.formats.quantized import checked_pieces, quantized_form
from hachimi_ray.checkpoint.keys import KeyTable, key_tables
from hachimi_ray.checkpoint.stored import StoredEncoder
from hachimi_ray.errors import CheckpointError
from hachimi_ray.serve.models.catalog import Model
from hachimi_ray.serve.refusal import Refusal

Result = TypeVar("Result")

MOST_VALUES = 64
_PRECISIONS = (torch.float8_e5m2, torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.float32)
_QUANTIZED_ERROR = 0.3  # relative L2: twice what 4 bits lose, and a fifth of what unrelated weights differ by

_READS: WeakKeyDictionary[Model, dict[Any, asyncio.Future[Any]]] = WeakKeyDictionary()


class TensorStart(Protocol):
    shape: list[int]
    values: list[float]
    quantized: bool


class _Tensor(NamedTuple):
    starts: list[Tensor]  # of each part that a file may keep as a tensor of its own
    column: Tensor  # the start of the first column, for a file that has the transpose
    quantized: bool


async def difference(model: Model, theirs: Mapping[str, TensorStart]) -> str | None:
    """How the encoders among these tensors differ from the model's by more than rounding, if they do."""
    if model.checkpoint.quantized:
        return "it is a quantized folder, which lacks the weights to compare (unlike a checkpoint with --quantize)"
    keys: Any = theirs
    tables, unmatched = list(key_tables(keys)), list(model.checkpoint.encoders)
    if not tables:
        return "no text encoder was recognized among those tensors"
    # A merged checkpoint may hold stray encoders beside those that its family uses.
    prefixes = tuple(slot.prefix for slot in model.spec.family.slots if slot.prefix)
    for table in [each for each in tables if each.prefix.startswith(prefixes)] or tables:
        name = "token_embedding.weight" if table.architecture == "clip" else "embedding.weight"
        width = theirs[table.keys(name)[0]].shape[-1] if table.has(name) else None
        alike = [each for each in unmatched if each.table.architecture == table.architecture]
        if not (own := next((each for each in alike if width in (None, each.config.width)), None)):
            return f"it has no encoder like the one under {table.prefix.rstrip('.')}"
        unmatched = [each for each in unmatched if each is not own]  # which also bounds a request's work
        if key := await asyncio.to_thread(_differing, table, theirs, await _read(model, _starts, own)):
            return f"{key} differs by more than rounding"
    return None


def embedding_ids(model: Model) -> dict[str, dict[str, tuple[int, ...]]]:
    """For the word of each textual inversion, in lower case, the ids of its vectors in each CLIP encoder."""
    found: dict[str, dict[str, tuple[int, ...]]] = {}
    for tower in model.checkpoint.towers:
        for token in tower.tokenizer.added:
            if token.ids[0] > tower.tokenizer.end.ids[0]:
                found.setdefault(token.text.lower(), {})[tower.slot.kind] = token.ids
    return found


async def sentencepiece(model: Model) -> bytes:
    language = model.checkpoint.language
    if not language or not (content := await _read(model, StoredEncoder.sentencepiece, language)):
        message = (
            f"The files of the model {model.name!r} have no SentencePiece model. For Wan, start the server with "
            "ComfyUI's umT5 file, which has one, or put spiece.model in the tokenizer's folder."
        )
        raise Refusal(404, "no_sentencepiece", message, param="model")
    return content


async def _read(model: Model, reader: Callable[[StoredEncoder], Result], encoder: StoredEncoder) -> Result:
    """Once for all requests, and off the event loop."""
    reads, key = _READS.setdefault(model, {}), (reader, encoder.slot.kind)
    if key not in reads:
        reads[key] = asyncio.ensure_future(asyncio.to_thread(reader, encoder))
    try:
        return await asyncio.shield(reads[key])
    except (CheckpointError, OSError) as error:
        reads.pop(key, None)
        message = f"The model's files can no longer be read as they were. Restart the server. The cause: {error}"
        raise Refusal(409, "model_changed", message, param="model") from None


def _starts(encoder: StoredEncoder) -> dict[str, _Tensor]:
    own = {}
    for name in encoder.shapes:
        tensor = encoder.read_bare(name) if encoder.slot.is_clip else _beginning(encoder.table, name)
        starts = [part.flatten()[:MOST_VALUES].float().clone() for part in tensor.chunk(3 if ".qkv." in name else 1)]
        column = tensor.reshape(len(tensor), -1)[:MOST_VALUES, 0].float().clone()
        own[name] = _Tensor(starts, column, encoder.is_quantized(name))
    return own


def _beginning(table: KeyTable, name: str) -> Tensor:
    """A language model's tensor has up to gigabytes, but is never fused or transposed, so its first values will do."""
    (key,) = table.keys(name)
    if form := quantized_form(table.files, key):
        return next(checked_pieces(form, key))
    if not (stored := table.files[key].dtype(key)):
        return table.files[key].read(key)
    dtype = getattr(torch, TORCH_DTYPES[stored])
    return torch.frombuffer(table.files[key].content(key, 0, MOST_VALUES * dtype.itemsize), dtype=dtype)


def _differing(table: KeyTable, theirs: Mapping[str, TensorStart], own: Mapping[str, _Tensor]) -> str | None:
    for name, ours in own.items():
        for key, start in zip(table.keys(name), ours.starts, strict=False):
            if sample := theirs.get(key):
                values = ours.column if table.is_transposed(name) else start
                if not _is_rounded(values, torch.tensor(sample.values), ours.quantized or sample.quantized):
                    return key
    return None


def _is_rounded(ours: Tensor, theirs: Tensor, quantized: bool) -> bool:
    """A file's dtype does not tell how coarse its values are, since they may have been widened or rounded twice."""
    ours, theirs = ours[: len(theirs)], theirs[: len(ours)]
    error, size = (ours - theirs).abs(), torch.maximum(ours.abs(), theirs.abs())
    if quantized:
        return bool(error.norm() <= _QUANTIZED_ERROR * size.norm())

    def rounding(dtype: torch.dtype) -> Tensor:
        return torch.finfo(dtype).eps / 2 * size.clamp_min(torch.finfo(dtype).smallest_normal)

    def most_rounding(values: Tensor) -> Tensor:
        """No dtype is the coarsest everywhere: near zero, e4m3 is coarser than e5m2."""
        possible = [dtype for dtype in _PRECISIONS if torch.equal(values.to(dtype).float(), values)]
        return torch.stack([*map(rounding, possible)]).amax(0)

    return bool((error <= most_rounding(ours) + most_rounding(theirs) + rounding(torch.float16)).all())
