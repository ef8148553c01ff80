"""What the rest of the package needs to know about a model family."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from hachimi_ray.errors import InputError
from hachimi_ray.text.dialects.dialect import Dialect, Loras
from hachimi_ray.text.dialects.plain import PLAIN
from hachimi_ray.text.dialects.registry import dialect_named
from hachimi_ray.text.windows import ABSENT

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from hachimi_ray.checkpoint.checkpoint import Checkpoint
    from hachimi_ray.checkpoint.fetch.hub import Snapshot
    from hachimi_ray.checkpoint.fetch.locate import Fetched
    from hachimi_ray.options import ModelOptions
    from hachimi_ray.text.windows import Windower

# An output has the same name in every family. Shards, `Store` items, replies and `Conditioning` all use these names.
TEXT = "text_embeds"
POOLED = "pooled_text_embeds"
OUTPUT_NAMES = (TEXT, POOLED)
LENGTHS = "text_lengths"  # in a padded batch of a trimmed layout, the number of each prompt's own rows

# Encodes a batch of windows: ids [B, encoders, length] to one [B, ...] tensor per output, in the layout's order.
Backend = Callable[["Tensor"], tuple["Tensor", ...]]
Tensors = Mapping[str, "Tensor"]
Outputs = dict[str, tuple[int, ...]]  # the shape of each output of one window
# The arguments of a diffusers pipeline, from a batch of prompts, one of negative prompts, and `Layout.max_length`.
PipelineKwargs = Callable[[Tensors, Tensors | None, int], dict[str, Any]]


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
    dtype: str = "float16"  # of the outputs as a store or a server gives them

    def __post_init__(self) -> None:
        if list(self.outputs)[:1] != [TEXT] or not self.outputs.keys() <= set(OUTPUT_NAMES):
            raise ValueError(f"Outputs must start with {TEXT} and be among {OUTPUT_NAMES}, not {list(self.outputs)}.")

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

    def only_clip_cuts(self, tokens: int) -> bool:
        """In a family with a language model, whether a truncated prompt of this many tokens was cut for CLIP alone."""
        lacks_language = len(self.widths) < self.ids[0]
        return bool(self.max_length) and (lacks_language or tokens <= self.tokens)

    def rows_for(self, tokens: np.ndarray) -> np.ndarray:
        """In a trimmed layout, the rows of prompts with these numbers of tokens."""
        return np.minimum(tokens + self.rows - self.tokens, self.rows)

    def rows_in(self, ids: np.ndarray) -> np.ndarray:
        """The rows of the windows with these ids [..., encoders, length]."""
        return self.rows - self.trimmed * (ids[..., -1, :] == ABSENT).sum(-1)

    def ids_for(self, rows: int) -> int:
        """The length to which a window's ids can be cut if it has this many rows."""
        return self.ids[1] - self.rows + rows

    def zeros(self) -> dict[str, np.ndarray]:
        """The outputs of a window of full length, as zeros."""
        return {name: np.zeros(shape, self.dtype) for name, shape in self.outputs.items()}


def length_flag(max_length: int) -> str:
    """The option that keeps more of a long prompt, in a layout with this `max_length`."""
    return "--max-length" if max_length else "--max-windows"


@dataclass(frozen=True)
class Family:
    """A recipe for turning text into one kind of model's conditioning.

    A family is pickled to workers as part of the encoder's spec, so its functions must be picklable.
    Those that take a checkpoint get the one that `open` returned, which may be of a subclass.
    """

    name: str  # recorded in stores and identities, so it must never change
    encoders: tuple[str, ...]  # their names, in the order of a window's ids
    recognizes: Callable[[Fetched], bool]
    open: Callable[[Fetched, ModelOptions, Sequence[Snapshot]], Checkpoint]  # checks the files, but loads no model
    layout: Callable[[Any], Layout]
    windower: Callable[[Any, int], Windower]  # for the plain dialect: (checkpoint, max_windows)
    pipeline_kwargs: PipelineKwargs
    load: Callable[[Any, torch.dtype, torch.device], Backend] | None = None  # a blueprint's encoders need none
    # Raises for files that `open` could read but that are another model's. It takes the model and --encoder-file.
    vet: Callable[[Fetched, Sequence[str]], None] | None = None
    default_negative: str | None = ""  # what its pipeline uses when given no negative prompt; None means zeros
    needs_negative: bool = True  # False if its pipeline uses a negative prompt only when it is given one
    options: tuple[str, ...] = ()  # which of FAMILY_OPTIONS it supports
    adaptable: bool = False  # whether a request to a server can choose the layer and LoRAs
    dialects: tuple[str, ...] = (PLAIN.name,)  # the names of those that it has
    # For those other than plain: (checkpoint, dialect, max_windows, loras)
    dialect_windower: Callable[[Any, Dialect, int, Loras], Windower] | None = None

    def check_dialect(self, name: str | None) -> None:
        if dialect_named(name).name not in self.dialects:
            own = " or ".join(self.dialects)
            raise InputError(f"The {name} dialect does not apply to a {self.name} model. Pass --dialect {own}.")

    def windower_for(
        self, checkpoint: Checkpoint, dialect: str | None, max_windows: int | None, loras: Loras | None = None
    ) -> Windower:
        """None stands for the plain dialect, the dialect's own limit on windows, and the checkpoint's own LoRAs."""
        self.check_dialect(dialect)
        chosen = dialect_named(dialect)
        limit = chosen.window_limit(max_windows)
        if chosen is PLAIN or not self.dialect_windower:
            return self.windower(checkpoint, limit)
        return self.dialect_windower(checkpoint, chosen, limit, checkpoint.lora_scales if loras is None else loras)


# The model options that only some families support.
FAMILY_OPTIONS = (
    "tokenizer",
    "layer",
    "lora",
    "embedding",
    "quantize",
    "backend",
    "max_windows",
    "max_length",
    "encoder_file",
)
