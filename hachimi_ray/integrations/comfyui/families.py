"""How ComfyUI itself encodes each family's prompts, which is not always as diffusers does."""

from __future__ import annotations

from typing import Any, NamedTuple

# The server's names for the encoders, and the keys of their tokens in ComfyUI.
KEYS = {"clip_l": "l", "clip_g": "g", "t5": "t5xxl", "umt5": "umt5xxl", "qwen3": "qwen3_4b", "qwen2_5_vl": "qwen25_7b"}
CLIPS = ("clip_l", "clip_g")


class Recipe(NamedTuple):
    tokenizer: str  # ComfyUI's class, which decides the lengths and the padding, and reads the weights
    layer: int = -1  # the one that ComfyUI takes without clip skip
    skips: bool = False  # whether clip skip can choose another. In ComfyUI it would also move a language model's.
    pooled_only: bool = False  # whether CLIP gives no rows
    unprojected: str | None = None  # the encoder whose pooled vector ComfyUI does not project
    sentencepiece: bool = False  # whether ComfyUI finds the tokenizer in the encoder's file, and so lacks it
    zeroed: bool = False  # whether everything after the end token is masked, and gives zeros
    empty: tuple[int, ...] = (1,)  # padded with 0, the ids of the language model's prompt that weights are relative to
    gives_mask: bool = False
    dropped: int = 0  # the template's rows


RECIPES = {
    "sdxl": Recipe("sdxl_clip.SDXLTokenizer", -2, skips=True),
    "sdxl-refiner": Recipe("sdxl_clip.SDXLTokenizer", -2, skips=True),
    "sd15": Recipe("sd1_clip.SD1Tokenizer", skips=True, unprojected="clip_l"),
    "sd3": Recipe("text_encoders.sd3_clip.SD3Tokenizer", -2, unprojected="clip_l"),
    "flux1": Recipe("text_encoders.flux.FluxTokenizer", pooled_only=True, unprojected="clip_l"),
    "chroma": Recipe("text_encoders.pixart_t5.PixArtTokenizer", empty=()),
    "wan": Recipe("text_encoders.wan.WanT5Tokenizer", sentencepiece=True, zeroed=True),
    "z-image": Recipe("text_encoders.z_image.ZImageTokenizer", -2, gives_mask=True),
    "qwen-image": Recipe("text_encoders.qwen_image.QwenImageTokenizer", dropped=34),
}


class Served(NamedTuple):
    """A model on the server."""

    name: str
    recipe: Recipe
    encoders: tuple[str, ...]  # as a request's `input_ids` lists them
    widths: dict[str, int]  # of those that are there, since SD3 may lack its T5
    layer: int | None  # None if a request can't choose it

    @classmethod
    def of(cls, entry: dict[str, Any]) -> Served:
        recipe, encoders = RECIPES[entry["family"]], tuple(entry["encoders"])
        return cls(entry["name"], recipe, encoders, entry["widths"], entry["layer"])

    @property
    def clips(self) -> list[str]:
        return [kind for kind in self.widths if kind in CLIPS]

    @property
    def language(self) -> str | None:
        return next((kind for kind in self.widths if kind not in CLIPS), None)
