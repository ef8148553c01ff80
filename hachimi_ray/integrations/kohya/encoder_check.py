"""Checks that the store holds what kohya itself would compute.

The tokens of every caption are compared. For SDXL, so are the embeddings of a few. For a family with a T5, which is
too large to load for that, the encoders' settings and the hashes of their weights are compared instead.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hachimi_ray.checkpoint.fetch.locate import Fetched
from hachimi_ray.checkpoint.fingerprints import weights_hash, weights_part
from hachimi_ray.checkpoint.scan import scan
from hachimi_ray.errors import InputError
from hachimi_ray.families.registry import FAMILIES
from hachimi_ray.integrations.kohya.feed import TRAINERS, Outputs
from hachimi_ray.integrations.kohya.matching import Match, StoredCaptions
from hachimi_ray.store.tables import read_table
from hachimi_ray.text.display import shortened
from hachimi_ray.text.windows import ABSENT, MASKED, window_keys

_TOLERANCE = 0.02  # relative L2: several times the error of fp16 arithmetic and int8 storage together
_BF16_TOLERANCE = 0.06
_FILE_ARGUMENTS = {"clip_l": "clip_l", "clip_g": "clip_g", "t5": "t5xxl"}  # kohya's, for each kind of encoder
_SKIP = "If the difference is intended, as with --lora, put --skip-encoder-check before the store."


def check_settings(captions: StoredCaptions, args: Mapping[str, Any], t5_length: int) -> None:
    """For a family that has a T5."""
    family, encoder = FAMILIES[captions.family], captions.manifest.encoder
    for option in () if encoder.layout.trimmed else family.mask_options:  # Chroma always masks its padding
        if (is_on := bool(args.get(option))) != (option in encoder.parts):
            flag = f"--{option.replace('_', '-')}"
            raise InputError(
                f"kohya trains {'with' if is_on else 'without'} --{option}, which changes every embedding. Extract "
                f"another store {'with' if is_on else 'without'} {flag}."
            )
    if (stored := encoder.layout.max_length) != t5_length:
        raise InputError(
            f"The store has {stored} rows of T5 for each caption, and kohya trains on {t5_length}. Run "
            f"`{captions.update_command('--max-length', str(t5_length))}`."
        )


def check_weights(captions: StoredCaptions, args: Mapping[str, Any]) -> None:
    """For a family that has a T5. The hashes are remembered, so the files are read at most once on a machine."""
    family, parts = FAMILIES[captions.family], captions.manifest.encoder.parts
    encoders, files = [], []
    for slot in family.slots:
        # Only for SD3 does kohya look in the checkpoint. What it finds there comes first, except for CLIP-L.
        argument = _FILE_ARGUMENTS[slot.kind]
        paths = [args.get("pretrained_model_name_or_path") if "clip_g" in family.encoders else None, args.get(argument)]
        found = [
            (path, each)
            for path in filter(None, paths[::-1] if slot.kind == "clip_l" else paths)
            for each in scan(Fetched(Path(path), str(path))).encoders
            if each.kind == slot.kind
        ]
        if not found:
            raise InputError(f"The launcher found no {slot.title} to compare the store with. Name it as --{argument}.")
        files.append(str(found[0][0]))
        encoders.append(found[0][1].open(slot).at_layer(None, "--layer"))
    weights = weights_part(family, encoders, [weights_hash(encoder) for encoder in encoders])
    if weights != parts["weights"] or parts.get("lora"):
        raise InputError(
            f"The store was made with {captions.manifest.encoder.model}, and its text encoders are not those in "
            f"{' and '.join(dict.fromkeys(files))}. Extract another with each of those as --encoder-file. {_SKIP}"
        )


def check_tokens(
    captions: StoredCaptions, matches: Sequence[Match], tokenize: Callable[[str], Sequence[torch.Tensor]], length: int
) -> None:
    """A store in another dialect will do only if that makes no difference. `tokenize` is kohya's."""
    if (dialect := captions.manifest.dialect) == "kohya":
        return
    windows = captions.windows
    variants = {text: places for match in matches for text, places in zip(match.texts, match.variants, strict=True)}
    for text, places in variants.items():
        stored = (places + [windows.empty] * length)[:length]
        if b"".join(map(windows.key, stored)) != window_keys(_ids(captions, tokenize(text))).tobytes():
            raise InputError(
                f"kohya makes other tokens of {shortened(text)!r} than the store's {dialect} dialect does. Run "
                f"`{captions.update_command('--dialect', 'kohya')}`, which encodes only the captions that differ."
            )


def _ids(captions: StoredCaptions, tokens: Sequence[torch.Tensor]) -> np.ndarray:
    """The windows [windows, encoders, length] for kohya's tensors: each encoder's ids, and then any masks."""
    layout, count = captions.windows.layout, TRAINERS[captions.family].encoders
    if not layout.max_length:
        return np.stack([ids[0] for ids in tokens], axis=1)
    slots, parts = FAMILIES[captions.family].slots, captions.manifest.encoder.parts
    window = np.full((1, *layout.ids), ABSENT, np.int32)
    for row in range(-len(slots), 0):  # from the end, because Chroma has no CLIP and FLUX.1 no mask for it
        ids, slot = tokens[:count][row][0].numpy(), slots[row]
        if layout.trimmed or slot.mask_option in parts:
            mask = tokens[row][0].numpy()
            ids = np.where(mask, ids, MASKED)[: mask.sum() + layout.kept_padding if layout.trimmed else None]
        window[0, row, : len(ids)] = ids
    return window


def check_encoder(
    captions: StoredCaptions,
    matches: Sequence[Match],
    encode: Callable[[str], Sequence[torch.Tensor]],
    outputs: Outputs,
    *,
    in_bf16: bool,
) -> None:
    """`encode` runs kohya's encoders. Pooled vectors are not compared: its single-file loader computes another one."""
    limit = _limit(captions, in_bf16=in_bf16)
    for match in (matches[0], max(matches, key=lambda match: len(match.texts[0]))):
        stored = outputs.read(match.variants[0])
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
                + _SKIP
            )


def _limit(captions: StoredCaptions, *, in_bf16: bool) -> float:
    shards = read_table(captions.root, captions.manifest.shards, ["precision", "used"]).to_pylist()
    in_bf16 = in_bf16 or any(shard["used"] and shard["precision"] == "bf16" for shard in shards)
    quantization = (captions.manifest.encoder.fidelity or {}).get("error", 0)  # an average, so allow twice that
    return (_BF16_TOLERANCE if in_bf16 else _TOLERANCE) + 2 * quantization
