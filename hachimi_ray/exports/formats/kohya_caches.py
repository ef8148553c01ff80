"""What differs between the families in kohya's cache: its name, its arrays and the settings that go with it."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from hachimi_ray.errors import InputError
from hachimi_ray.exports.formats.kohya_arrays import kohya_arrays
from hachimi_ray.exports.view import StoreView
from hachimi_ray.families.family import POOLED, TEXT, Layout
from hachimi_ray.text.clip_tokenizer import ROWS, WINDOW_TOKENS

Arrays = Mapping[str, np.ndarray]


class Cache(NamedTuple):
    suffix: str
    latents_suffix: str
    check: Callable[[StoreView], None]  # raises if kohya would encode in another way than the store's encoder did
    arrays: Callable[[Arrays, Layout, int], Arrays]  # from a caption's outputs and its token count
    length_flag: str  # kohya's
    length_of: Callable[[Arrays], int]  # the value of that flag that a file is for
    settings: Callable[[int], list[str]]  # the lines to print, for that value
    default_length: int  # of a store and an export for which none was asked


def _require_t5(stored: StoreView) -> None:
    if len(stored.layout.widths) < 3:
        raise InputError(
            "This store was made without T5, but kohya always trains SD3 with it and would not notice the zeros in "
            "its place. Extract another store, and name T5's file with --encoder-file."
        )


def _sdxl_settings(length: int) -> list[str]:
    flag = "Leave --max_token_length unset" if length == WINDOW_TOKENS else f"--max_token_length {length}"
    return [
        "  --network_train_unet_only (for a LoRA)",
        f"  {flag}: kohya does not check a cache's length.",
        "To shuffle and drop captions, train through the launcher instead: see docs/kohya.md.",
    ]


def _t5_settings(length: int, *, defaults: str, masks: str) -> list[str]:
    return [
        f"  --t5xxl_max_token_length {length}: kohya does not check a cache's length. Its default is {defaults}.",
        f"Leave out {masks}, because these embeddings are unmasked.",
    ]


def _t5_arrays(t5_out: np.ndarray, tokens: int) -> Arrays:
    """kohya saves the tokenizer's mask, which covers the end token too, even if it does not apply it."""
    mask = (np.arange(len(t5_out)) <= tokens).astype(np.int64)
    return {"t5_out": t5_out, "t5_attn_mask": mask, "apply_t5_attn_mask": np.array(False)}


def _flux_arrays(outputs: Arrays, layout: Layout, tokens: int) -> Arrays:
    text_ids = np.zeros((layout.rows, 3), np.float32)
    return {"l_pooled": outputs[POOLED], "txt_ids": text_ids, **_t5_arrays(outputs[TEXT], tokens)}


def _sd3_arrays(outputs: Arrays, layout: Layout, tokens: int) -> Arrays:
    """kohya requires CLIP's masks but never reads their values. A store lacks CLIP's token counts, so they are ones."""
    text, unmasked = outputs[TEXT], np.ones(ROWS, np.int64)
    return {
        "lg_out": text[:ROWS, : sum(layout.widths[:2])],
        "lg_pooled": outputs[POOLED],
        "clip_l_attn_mask": unmasked,
        "clip_g_attn_mask": unmasked,
        "apply_lg_attn_mask": np.array(False),
        **_t5_arrays(text[ROWS:], tokens),
    }


CACHES = {
    "sdxl": Cache(
        "_te_outputs.npz",
        "_sdxl.npz",
        lambda stored: stored.require_default_layer("kohya"),
        lambda outputs, layout, _: kohya_arrays(outputs, layout),
        "--max_token_length",
        lambda arrays: len(arrays["hidden_state1"]) - 2,
        _sdxl_settings,
        WINDOW_TOKENS,
    ),
    "flux1": Cache(
        "_flux_te.npz",
        "_flux.npz",
        lambda _: None,
        _flux_arrays,
        "--t5xxl_max_token_length",
        lambda arrays: len(arrays["t5_out"]),
        functools.partial(_t5_settings, defaults="512, or 256 for schnell", masks="--apply_t5_attn_mask"),
        512,
    ),
    "sd3": Cache(
        "_sd3_te.npz",
        "_sd3.npz",
        _require_t5,
        _sd3_arrays,
        "--t5xxl_max_token_length",
        lambda arrays: len(arrays["t5_out"]),
        functools.partial(_t5_settings, defaults="256", masks="--apply_t5_attn_mask and --apply_lg_attn_mask"),
        256,
    ),
}
