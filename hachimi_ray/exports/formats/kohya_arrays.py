"""The text encoder outputs of one caption, as kohya's sd-scripts arranges them. The launcher shares this module."""

from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

import numpy as np

from hachimi_ray.families.family import POOLED, TEXT, TOKEN_IDS, Layout
from hachimi_ray.text.clip_tokenizer import ROWS

Arrays = Mapping[str, np.ndarray]
T5_MASK, CLIP_MASK = "apply_t5_attn_mask", "apply_lg_attn_mask"  # kohya's options, and ours


class Extras(NamedTuple):
    """What kohya keeps of a caption beside its embeddings."""

    tokens: int = 0  # the language model's count, before truncation
    masks: Container[str] = ()  # the mask options that the encoders ran with
    clip_ids: tuple[int, ...] = (ROWS, ROWS)  # how many of each CLIP encoder's ids are not padding
    dropout_rate: float = 0.0


def _sdxl(outputs: Arrays, layout: Layout, extras: Extras) -> Arrays:
    """kohya keeps only the first start row and the last end row of a caption's windows, and splits the encoders."""
    text, split = outputs[TEXT], layout.widths[0]
    inner = text.reshape(-1, layout.rows, layout.width)[:, 1:-1].reshape(-1, layout.width)  # [75n, D]
    joined = np.concatenate([text[:1], inner, text[-1:]])  # [75n + 2, D]
    return {"hidden_state1": joined[:, :split], "hidden_state2": joined[:, split:], "pool2": outputs[POOLED]}


def _mask(ones: int, length: int) -> np.ndarray:
    return (np.arange(length) < ones).astype(np.int64)


def _padded(text: np.ndarray, layout: Layout) -> np.ndarray:
    return np.pad(text, ((0, layout.rows - len(text)), (0, 0)))


def _t5(t5_out: np.ndarray, extras: Extras) -> Arrays:
    """kohya saves the tokenizer's mask, which covers the end token too, even if it does not apply it."""
    mask = _mask(extras.tokens + 1, len(t5_out))
    return {"t5_out": t5_out, "t5_attn_mask": mask, T5_MASK: np.array(T5_MASK in extras.masks)}


def _flux(outputs: Arrays, layout: Layout, extras: Extras) -> Arrays:
    text_ids = np.zeros((layout.rows, 3), np.float32)
    return {"l_pooled": outputs[POOLED], "txt_ids": text_ids, **_t5(outputs[TEXT], extras)}


def _chroma(outputs: Arrays, layout: Layout, extras: Extras) -> Arrays:
    """FLUX.1's file. Zeros stand for the padding that Chroma does not read, and kohya's own for the CLIP it lacks."""
    as_flux = {TEXT: _padded(outputs[TEXT], layout), POOLED: np.zeros((ROWS, 1), np.float32)}
    return _flux(as_flux, layout, extras._replace(masks=[T5_MASK]))


def _sd3(outputs: Arrays, layout: Layout, extras: Extras) -> Arrays:
    text = outputs[TEXT]
    return {
        "lg_out": text[:ROWS, : sum(layout.widths[:2])],
        "lg_pooled": outputs[POOLED],
        "clip_l_attn_mask": _mask(extras.clip_ids[0], ROWS),
        "clip_g_attn_mask": _mask(extras.clip_ids[1], ROWS),
        CLIP_MASK: np.array(CLIP_MASK in extras.masks),
        **_t5(text[ROWS:], extras),
    }


def _anima(outputs: Arrays, layout: Layout, extras: Extras) -> Arrays:
    text, ids = outputs[TEXT], outputs[TOKEN_IDS]
    return {
        "prompt_embeds": _padded(text, layout),
        "attn_mask": _mask(len(text), layout.rows),
        "t5_input_ids": np.maximum(ids, 0),  # T5 pads with 0
        "t5_attn_mask": (ids >= 0).astype(np.int32),
        "caption_dropout_rate": np.array(extras.dropout_rate, np.float32),
    }


ARRAYS: dict[str, Callable[[Arrays, Layout, Extras], Arrays]] = {
    "sdxl": _sdxl,
    "flux1": _flux,
    "sd3": _sd3,
    "chroma": _chroma,
    "anima": _anima,
}
