"""What describes a model family: the kinds of encoder, what is taken from each, and the shapes that result."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from hachimi_ray.errors import InputError
from hachimi_ray.options import DEFAULT_MODEL, ModelOptions
from hachimi_ray.text.dialects.dialect import Dialect
from hachimi_ray.text.dialects.registry import dialect_named
from hachimi_ray.text.language import Template
from hachimi_ray.text.windows import ABSENT

if TYPE_CHECKING:
    from torch import Tensor

# An output has the same name in every family. Shards, `Store` items, replies and `Conditioning` all use these names.
TEXT = "text_embeds"
POOLED = "pooled_text_embeds"
TOKEN_IDS = "token_ids"  # int32 [max_length], filled up with ABSENT. No encoder computes it: it is in the window.
OUTPUT_NAMES = (TEXT, POOLED, TOKEN_IDS)
LENGTHS = "text_lengths"  # in a padded batch of a trimmed layout, the number of each prompt's own rows
NOMINAL_ROWS = 16  # in a batch size, a trimmed window of this length counts as one

# Encodes a batch of windows: ids [B, encoders, length] to one [B, ...] tensor for each output but the token ids.
Backend = Callable[["Tensor"], tuple["Tensor", ...]]
Tensors = Mapping[str, "Tensor"]
Outputs = dict[str, tuple[int, ...]]  # the shape of each output of one window
# The arguments of a diffusers pipeline, from a batch of prompts, one of negative prompts, and `Layout.max_length`.
PipelineKwargs = Callable[[Tensors, Tensors | None, int], dict[str, Any]]


class Kind(NamedTuple):
    """A kind of text encoder. T5 and Qwen are the language models."""

    title: str
    architecture: Literal["clip", "t5", "qwen"]
    width: int  # of the usual size. `Slot.widths` names any other.
    tokenizer: tuple[str, str]  # for a checkpoint that has none: a hub id that is not gated, and a folder in it
    head_norms: bool = False  # whether a Qwen norms its queries and keys, as the third generation does
    rope_theta: float = 1e6  # a Qwen's rotary base, for a file that does not state it


KINDS = {
    "clip_l": Kind("CLIP-L", "clip", 768, (DEFAULT_MODEL, "tokenizer")),
    "clip_g": Kind("bigG", "clip", 1280, (DEFAULT_MODEL, "tokenizer_2")),
    "t5": Kind("T5", "t5", 4096, ("google-t5/t5-small", "")),  # every size of T5 has the same tokenizer
    "umt5": Kind("umT5", "t5", 4096, ("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "tokenizer")),
    "qwen3": Kind("Qwen3", "qwen", 2560, ("Tongyi-MAI/Z-Image-Turbo", "tokenizer"), head_norms=True),
    "qwen3_vl": Kind("Qwen3-VL", "qwen", 2560, ("Qwen/Qwen3-VL-4B-Instruct", ""), head_norms=True, rope_theta=5e6),
    "qwen2_5_vl": Kind("Qwen2.5-VL", "qwen", 3584, ("Qwen/Qwen-Image", "tokenizer")),
}


@dataclass(frozen=True)
class Slot:
    """One encoder of a family, and what is taken from it.

    `text_embeds` has the CLIP encoders' hidden states side by side, and below them the language model's, to whose
    width they are filled up with zeros. The pooled vectors are side by side.
    """

    kind: str
    layer: int | None = -1  # the hidden state that is taken, counted back from the last; None for none
    layers: tuple[int, ...] = ()  # in place of `layer`, several side by side: the states after so many blocks
    normed: bool = False  # whether that goes through the final norm
    pooled: Literal["raw", "projected"] | None = None
    template: Template = Template()  # how a language model is given the prompt. For CLIP, only masked padding counts.
    mask_option: str | None = None  # the model option that masks its padding, as kohya can
    widths: tuple[int, ...] = ()  # the sizes that the family comes in, if not its kind's usual one
    optional: bool = False  # without it, its rows are zeros
    reads_prompt_2: bool = False
    number: int = 1  # of its folders in diffusers' layout, such as text_encoder_2/ and tokenizer_2/
    prefix: str | None = None  # what its keys start with in a whole checkpoint, if that tells the family

    @property
    def title(self) -> str:
        return KINDS[self.kind].title

    @property
    def is_clip(self) -> bool:
        return KINDS[self.kind].architecture == "clip"

    @property
    def is_causal(self) -> bool:
        """Whether a row sees only those before it, so that windows which start alike share rows."""
        return KINDS[self.kind].architecture != "t5"

    @property
    def is_masked(self) -> bool:
        """Whether all of its padding has rows, to which nothing attends."""
        return self.template.padding == "masked"

    @property
    def has_plain_padding(self) -> bool:
        """Whether its padding is a token like any other."""
        return not self.is_masked if self.is_clip else self.template.attends_to_padding

    def folder(self, stem: str = "text_encoder") -> str:
        return stem if self.number == 1 else f"{stem}_{self.number}"


@dataclass(frozen=True, kw_only=True)
class Family:
    """How one kind of diffusion model turns text into conditioning. `registry.py` has the table of them."""

    name: str  # recorded in stores and identities, so it must never change
    title: str
    slots: tuple[Slot, ...]  # in the order of a window's ids. A language model is last.
    # If the diffusion model also takes the prompt's token ids: the kind of that tokenizer, and its folder in diffusers
    id_tokenizer: tuple[str, str] | None = None
    max_length: int = 0  # the default number of rows that the language model gives
    longest: int | None = None  # the most that its pipeline can take, if it has a limit
    unguided_length: int = 0  # what a model without a guidance embedder was trained with, such as FLUX.1 schnell
    dtype: str = "float16"  # of the embeddings as a store or a server gives them
    refines: str | None = None  # the family whose refiner it is, and whose name --family takes for both
    is_recorded: bool = True  # whether identities, stores and replies name it. The first formats had no families.

    # What tells it:
    pipelines: str  # a pattern for the classes in diffusers that encode text in this way, without any "Modular"
    mark: str | None = None  # what some keys of its diffusion model start with, and none of an earlier row's
    telling_file: str | None = None  # in its makers' own repository
    owns_encoder: bool = False  # whether its language model alone tells it. Most are used by several models.
    layers_setting: str | None = None  # the entry of model_index.json in which a pipeline may choose other layers
    is_assumed: bool = False  # whether a folder with just its encoders is taken for it, whatever the pipeline

    dialects: tuple[Dialect, ...]  # its own form of each that it takes. The options that apply follow from its slots.

    # In diffusers:
    pipeline: str  # the class that `hachimi check` compares with
    pipeline_kwargs: PipelineKwargs = field(compare=False)  # a `partial` does not equal its copy
    default_negative: str | None = ""  # what the pipeline uses when given no negative prompt; None means zeros
    needs_negative: bool = True  # False if the pipeline uses a negative prompt only when it is given one
    needs_chat_template: bool = False  # whether the pipeline takes the template from the tokenizer

    @property
    def encoders(self) -> tuple[str, ...]:
        return tuple(slot.kind for slot in self.slots)

    @property
    def id_rows(self) -> tuple[str, ...]:
        """The kind of each row of a window's ids."""
        *clip, last = self.encoders
        return (*clip, *(self.id_tokenizer or ())[:1], last)

    @property
    def mask_options(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(slot.mask_option for slot in self.slots if slot.mask_option))

    @property
    def masks(self) -> tuple[str, ...]:
        """The mask options that are on."""
        return tuple(dict.fromkeys(slot.mask_option for slot in self.slots if slot.mask_option and slot.is_masked))

    def with_masks(self, options: ModelOptions) -> Family:
        """The family with the padding masked for those encoders for which the options ask for that."""
        slots = (
            replace(slot, template=replace(slot.template, padding="masked"))
            if slot.mask_option and getattr(options, slot.mask_option) and slot.has_plain_padding
            else slot
            for slot in self.slots
        )
        return replace(self, slots=tuple(slots))

    @property
    def language(self) -> Slot | None:
        return None if self.slots[-1].is_clip else self.slots[-1]

    def has_dialect(self, name: str | None) -> bool:
        return any(dialect.name == name for dialect in self.dialects)

    def dialect(self, name: str | None) -> Dialect:
        """The family's own form of a dialect, where None means plain."""
        for dialect in self.dialects:
            if dialect.name == dialect_named(name).name:
                return dialect
        own = " or ".join(dialect.name for dialect in self.dialects)
        raise InputError(f"The {name} dialect does not apply to a {self.name} model. Pass --dialect {own}.")


@dataclass(frozen=True)
class Layout:
    """The shapes of one window (the input of one encoder call) and of its outputs.

    The first output is `text_embeds` [rows, width], which is concatenated over the windows of a
    long prompt. Any other output is taken from the prompt's first window.
    """

    ids: tuple[int, ...]  # [encoders, length]
    tokens: int  # how many of a prompt's tokens fit in a window
    widths: tuple[int, ...]  # of each encoder's hidden state
    outputs: Outputs
    max_length: int = 0  # the value of --max-length, in a family that has a language model
    # Whether the model ignores padding, so that a window has only its real rows, and `rows` is the most it can have.
    trimmed: bool = False
    dtype: str = "float16"  # of the embeddings as a store or a server gives them
    kept_padding: int = 0  # in a trimmed layout, the rows that follow a prompt's own where there is room

    def __post_init__(self) -> None:
        if list(self.outputs)[:1] != [TEXT] or not self.outputs.keys() <= set(OUTPUT_NAMES):
            raise ValueError(f"Outputs must start with {TEXT} and be among {OUTPUT_NAMES}, not {list(self.outputs)}.")

    def copied(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """The outputs that no encoder computes, for the windows with these ids [N, encoders, length]."""
        return {TOKEN_IDS: ids[:, -2].astype(np.int32)} if TOKEN_IDS in self.outputs else {}

    def dtype_of(self, name: str, floats: str | None = None) -> str:
        """The dtype of an output. `floats` replaces that of the embeddings."""
        return "int32" if name == TOKEN_IDS else floats or self.dtype

    @property
    def rows(self) -> int:
        return self.outputs[TEXT][0]

    @property
    def width(self) -> int:
        return self.outputs[TEXT][1]

    @property
    def pooled_width(self) -> int:
        """The width of the pooled vector, or 0 if there is none."""
        return self.outputs.get(POOLED, (0,))[0]

    @property
    def bytes_beside_text(self) -> int:
        """Of a window's other outputs."""
        return 2 * self.pooled_width + 4 * self.outputs.get(TOKEN_IDS, (0,))[0]

    @property
    def nominal_rows(self) -> int:
        """The rows of a window that counts as one in a batch size."""
        return NOMINAL_ROWS if self.trimmed else self.rows

    def batch_share(self, ids: np.ndarray) -> float:
        """How much the window with these ids counts towards a batch size."""
        return max(int(self.rows_in(ids)), 1) / NOMINAL_ROWS if self.trimmed else 1

    def only_clip_cuts(self, tokens: int) -> bool:
        """In a family with a language model, whether a truncated prompt of this many tokens was cut for CLIP alone."""
        lacks_language, has_clip = len(self.widths) < self.ids[0], POOLED in self.outputs
        return bool(self.max_length) and has_clip and (lacks_language or tokens <= self.tokens)

    def rows_for(self, tokens: np.ndarray) -> np.ndarray:
        """In a trimmed layout, the rows of prompts with these numbers of tokens."""
        return np.minimum(tokens + self.rows - self.tokens + self.kept_padding, self.rows)

    def rows_in(self, ids: np.ndarray) -> np.ndarray:
        """The rows of the windows with these ids [..., encoders, length]. A trimmed one may have none."""
        return self.rows - self.trimmed * (ids[..., -1, :] == ABSENT).sum(-1)

    def ids_for(self, rows: int) -> int:
        """The length to which a window's ids can be cut if it has this many rows."""
        return max(self.ids[1] - self.rows + rows, 1)

    def zeros(self, floats: str | None = None) -> dict[str, np.ndarray]:
        """The outputs of a window of full length, as zeros."""
        return {name: np.zeros(shape, self.dtype_of(name, floats)) for name, shape in self.outputs.items()}


def length_flag(max_length: int) -> str:
    """The option that keeps more of a long prompt, in a layout with this `max_length`."""
    return "--max-length" if max_length else "--max-windows"
