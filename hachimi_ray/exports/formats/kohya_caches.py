"""What differs between the families that kohya caches for: the files' names, and the settings that go with them."""

import contextlib
import io
import zipfile
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hachimi_ray.errors import InputError
from hachimi_ray.exports.formats.kohya_arrays import CLIP_MASK, T5_MASK
from hachimi_ray.location import Location
from hachimi_ray.text.clip_tokenizer import WINDOW_TOKENS

_CLIP_LENGTH = "max_token_length"


class Cache(NamedTuple):
    """Settings have kohya's names."""

    name: str  # how the names of its scripts start, and those of its files of latents end
    suffix: str
    text_key: str  # of the array that has a row for each token
    length: str  # the setting for that number of tokens
    default_length: int
    encoders: Mapping[str, str] = {}  # the settings that name an encoder's file, by its kind
    prefers_own: tuple[str, ...] = ()  # the kinds that it takes from the checkpoint even if a setting names a file
    masks: tuple[str, ...] = ()  # those that the user can turn on
    needs: tuple[str, ...] = ()  # the settings that must be on
    partial: bool = False  # whether kohya can train CLIP, and take only T5's outputs from the cache
    holds_dropout: bool = False  # whether kohya can drop a cached caption
    has_launcher: bool = True

    @property
    def length_option(self) -> str:
        """Our model option for the length."""
        return "max_windows" if self.length == _CLIP_LENGTH else "max_length"

    @property
    def length_unit(self) -> int:
        """The tokens that one step of that option stands for."""
        return WINDOW_TOKENS if self.length == _CLIP_LENGTH else 1

    def stated(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The model options that a training config decides."""
        options = {name: settings[name] for name in self.masks if name in settings}
        if tokens := settings.get(self.length):
            options[self.length_option] = tokens // self.length_unit
        # Anima's token ids have a length of their own, and a store has one for both.
        if self.length == "qwen3_max_token_length":
            own, of_ids = (settings.get(name, self.default_length) for name in (self.length, "t5_max_token_length"))
            if own != of_ids:
                raise InputError(
                    f"The config has {own} as {self.length} and {of_ids} as t5_max_token_length. Make them equal."
                )
        return options

    def length_of(self, file: Location) -> int | None:
        """The length that an existing file is for, or None if it is not a cache that kohya could have written."""
        with contextlib.suppress(zipfile.BadZipFile, KeyError, TypeError, ValueError):
            with np.lib.npyio.NpzFile(io.BytesIO(file.read())) as arrays:
                tokens = len(arrays[self.text_key]) - 2 * (self.length == _CLIP_LENGTH)  # CLIP's start and end
            return None if tokens % self.length_unit else tokens
        return None


_T5_LENGTH, _T5 = "t5xxl_max_token_length", {"t5": "t5xxl"}
_FLUX = Cache("flux", "_flux_te.npz", "t5_out", _T5_LENGTH, 512, _T5, partial=True)
CACHES = {
    "sdxl": Cache("sdxl", "_te_outputs.npz", "hidden_state1", _CLIP_LENGTH, WINDOW_TOKENS),
    "flux1": _FLUX._replace(encoders={"clip_l": "clip_l", **_T5}, masks=(T5_MASK,)),
    "sd3": Cache(
        "sd3",
        "_sd3_te.npz",
        "t5_out",
        _T5_LENGTH,
        256,
        {"clip_l": "clip_l", "clip_g": "clip_g", **_T5},
        prefers_own=("clip_g", "t5"),
        masks=(T5_MASK, CLIP_MASK),
        partial=True,
    ),
    "chroma": _FLUX._replace(needs=(T5_MASK,)),
    "anima": Cache(
        "anima",
        "_anima_te.npz",
        "prompt_embeds",
        "qwen3_max_token_length",
        512,
        {"qwen3": "qwen3"},
        holds_dropout=True,
        has_launcher=False,
    ),
}
