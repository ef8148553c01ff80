"""Compares the store with what kohya itself computes: the tokens of every caption, and the embeddings of a few."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from hachimi_ray.errors import InputError
from hachimi_ray.integrations.kohya.feed import read_outputs
from hachimi_ray.integrations.kohya.matching import Match, StoredCaptions
from hachimi_ray.store.tables import read_table
from hachimi_ray.text.display import shortened
from hachimi_ray.text.windows import window_keys

_TOLERANCE = 0.02  # relative L2: several times the error of fp16 arithmetic and int8 storage together
_BF16_TOLERANCE = 0.06


def check_tokens(
    captions: StoredCaptions, matches: Sequence[Match], tokenize: Callable[[str], np.ndarray], length: int
) -> None:
    """A store in another dialect will do only if that makes no difference. `tokenize` gives [length, 2, 77] ids."""
    if (dialect := captions.manifest.dialect) == "kohya":
        return
    windows = captions.windows
    variants = {text: places for match in matches for text, places in zip(match.texts, match.variants, strict=True)}
    for text, places in variants.items():
        stored = (places + [windows.empty] * length)[:length]
        if b"".join(map(windows.key, stored)) != window_keys(tokenize(text)).tobytes():
            raise InputError(
                f"kohya makes other tokens of {shortened(text)!r} than the store's {dialect} dialect does. Run "
                f"`{captions.update_command('--dialect', 'kohya')}`, which encodes only the captions that differ."
            )


def check_encoder(
    captions: StoredCaptions,
    matches: Sequence[Match],
    encode: Callable[[str], Sequence[torch.Tensor]],
    length: int,
    *,
    in_bf16: bool,
) -> None:
    """`encode` runs kohya's encoders. Pooled vectors are not compared: its single-file loader computes another one."""
    limit = _limit(captions, in_bf16=in_bf16)
    for match in (matches[0], max(matches, key=lambda match: len(match.texts[0]))):
        stored = read_outputs(captions.windows, match.variants[0], length)
        with torch.no_grad():
            computed = [output[0].float().cpu().numpy() for output in encode(match.texts[0])[:2]]
        for ours, theirs in zip(stored[:2], computed, strict=True):
            if ours.shape != theirs.shape:
                difference = f"has the shape {list(ours.shape)}, where kohya's has {list(theirs.shape)}"
            # Row 0 is the same for every caption, and so large that it would hide any difference.
            elif not (error := np.linalg.norm(ours[1:] - theirs[1:]) / np.linalg.norm(theirs[1:])) <= limit:
                difference = f"differs by {error:.0%} from the one that kohya computes"
            else:
                continue
            raise InputError(
                f"The store's embedding of {shortened(match.texts[0])!r} {difference}. The store was made with "
                f"{captions.manifest.encoder.model}. Extract another with the checkpoint that you train as --model. "
                "If the difference is intended, as with --lora, put --skip-encoder-check before the store."
            )


def _limit(captions: StoredCaptions, *, in_bf16: bool) -> float:
    shards = read_table(captions.root, captions.manifest.shards, ["precision", "used"]).to_pylist()
    in_bf16 = in_bf16 or any(shard["used"] and shard["precision"] == "bf16" for shard in shards)
    quantization = (captions.manifest.encoder.fidelity or {}).get("error", 0)  # an average, so allow twice that
    return (_BF16_TOLERANCE if in_bf16 else _TOLERANCE) + 2 * quantization
