"""Every option, declared once. The command line, the jobs and Serve's `args` all fill these."""

import dataclasses
import difflib
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args, get_origin

from hachimi_ray.errors import InputError

DEFAULT_MODEL = "stabilityai/stable-diffusion-xl-base-1.0"


def option(
    default: Any,
    help: str,
    *,
    choices: tuple[str, ...] = (),
    least: float | None = None,
    most: float | None = None,
    metavar: str | None = None,
) -> Any:
    """Declare a field of an `Options` dataclass."""
    metadata = {"help": help, "choices": choices, "least": least, "most": most, "metavar": metavar}
    return dataclasses.field(default=default, metadata=metadata)


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


@dataclass(frozen=True)
class Options:
    """Checks each field against its annotation and its declared range on construction."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if get_origin(field.type) is tuple:
                items = value if isinstance(value, list | tuple) else [] if value is None else [value]
                value = tuple(_checked(field, item, (str,)) for item in items)
            else:
                value = _checked(field, value, get_args(field.type) or (field.type,))
            object.__setattr__(self, field.name, value)


def _checked(field: dataclasses.Field[Any], value: Any, types: tuple[Any, ...]) -> Any:
    flag, rules = flag_name(field.name), field.metadata
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if type(value) is int and float in types:
        value = float(value)
    if type(value) not in types:
        kind = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}[types[0]]
        raise InputError(f"{flag} takes {kind}, not {value!r}.")
    if value is None:
        return None
    if rules["choices"] and value not in rules["choices"]:
        raise InputError(f"{flag} takes one of {', '.join(rules['choices'])}, not {value!r}.")
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{flag} takes a finite number, not {value}.")
    if rules["least"] is not None and value < rules["least"]:
        raise InputError(f"{flag} must be at least {rules['least']}, not {value}. {rules['help']}")
    if rules["most"] is not None and value > rules["most"]:
        raise InputError(f"{flag} must be at most {rules['most']}, not {value}. {rules['help']}")
    return value


def fill(values: Mapping[str, Any], *classes: type[Options]) -> list[Any]:
    """Share keyword arguments out among option classes, refusing names that none of them has."""
    names = [[field.name for field in dataclasses.fields(cls)] for cls in classes]
    known = [name for group in names for name in group]
    for name in values:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The options are: {', '.join(known)}."
            raise InputError(f"There is no option {name!r}. {hint}")
    return [cls(**{n: values[n] for n in group if n in values}) for cls, group in zip(classes, names, strict=True)]


@dataclass(frozen=True)
class ModelOptions(Options):
    """Which encoder runs, and how."""

    model: str = option(
        DEFAULT_MODEL,
        "A hub id, a diffusers folder, a .safetensors or .ckpt file, or the output of `hachimi quantize`.",
        metavar="MODEL",
    )
    tokenizer: str | None = option(
        None,
        "A folder or hub id with tokenizer/ and tokenizer_2/ in it. A single file uses the default model's.",
        metavar="DIR",
    )
    precision: str = option(
        "auto",
        "The arithmetic. auto is fp16 on a GPU, bf16 on a CPU that has it natively, and fp32 elsewhere.",
        choices=("auto", "fp32", "fp16", "bf16"),
    )
    batch_size: int | None = option(None, "Windows a batch. By default, from the hardware profile.", least=1)
    layer: int = option(
        -2,
        "The hidden layer taken. diffusers' clip_skip=k is -(k+2); A1111's \"Clip skip\" n is -n.",
        most=-2,
    )
    max_windows: int = option(
        1, "Keep up to this many 75-token windows of a long prompt: 3 for 225 tokens.", least=1, most=1024
    )
    quantize: str | None = option(None, "Run a quantized encoder.", choices=("int8", "int4", "fp8"))
    max_error: float | None = option(None, "Stop if quantizing costs more than this relative error.", least=0)
    backend: str = option(
        "auto", "What runs the encoder. auto is never lossy unasked.", choices=("auto", "torch", "ctranslate2")
    )
    lora: tuple[str, ...] = option((), "Merge a LoRA into the encoders. Repeatable.", metavar="FILE[:SCALE]")
    embedding: tuple[str, ...] = option(
        (), "Add a textual inversion, named by the file's stem. Repeatable.", metavar="FILE"
    )


@dataclass(frozen=True)
class InputOptions(Options):
    """How files become rows of prompts."""

    column: str | None = option(None, "The prompt column. By default: prompt, caption or text.", metavar="NAME")
    column_2: str | None = option(None, "A column for prompt_2, which feeds the second encoder.", metavar="NAME")
    id_column: str | None = option(None, "The column that names each row.", metavar="NAME")
    encoding: str = option("utf-8-sig", "The encoding of text files. It is never guessed.", metavar="NAME")
    on_error: str = option(
        "stop", "Stop at a bad record, or skip it and list it in the store.", choices=("stop", "skip")
    )
    prefix: str = option("", "Text put before every caption, such as a trigger word.")
    suffix: str = option("", "Text put after every caption.")
    caption_lines: str = option(
        "first", "Use a caption file's first line, or each line as a variant.", choices=("first", "variants")
    )
    variants: int = option(1, "Store this many variants of each caption; the first is unchanged.", least=1, most=1024)
    shuffle_tags: bool = option(False, "Shuffle the comma-separated tags in each variant.")
    keep_tags: int = option(0, "Leave this many leading tags in place in each variant.", least=0)
    tag_dropout: float = option(0.0, "Drop each tag from a variant with this probability.", least=0, most=1)
    seed: int = option(0, "The seed of the variants.")

    def __post_init__(self) -> None:
        super().__post_init__()
        varies = self.shuffle_tags or self.tag_dropout > 0
        if self.variants > 1 and not varies:
            raise InputError("--variants needs --shuffle-tags or --tag-dropout, or all variants would be the same.")
        if self.variants == 1 and (varies or self.keep_tags):
            raise InputError("--shuffle-tags, --keep-tags and --tag-dropout shape variants: add --variants N, N > 1.")


@dataclass(frozen=True)
class RunOptions(Options):
    """What a run does to the store, and where it runs."""

    append: bool = option(False, "Keep the store's rows and add those of new sources.")
    overwrite: bool = option(False, "Rebuild a store that another encoder wrote.")
    dry_run: bool = option(False, "Count the work and the disk that it needs; write nothing.")
    verify: bool = option(False, "Check every shard against its checksum and encode damaged ones again.")
    storage: str | None = option(
        None, "int8 takes half the disk. By default fp16, or what the store last used.", choices=("fp16", "int8")
    )
    actors: str | None = option(None, "The size of the actor pool. By default, one a GPU.", metavar="N|MIN:MAX")
    gpus_per_actor: float | None = option(
        None, "An actor's share of a GPU, or 0 for CPU actors. By default 1 where there are GPUs.", least=0, most=1
    )
    address: str | None = option(None, "An existing Ray cluster, or `auto`. By default, an embedded Ray.", metavar="A")

    def __post_init__(self) -> None:
        if type(self.actors) is int:
            object.__setattr__(self, "actors", str(self.actors))
        super().__post_init__()
        if self.append and self.overwrite:
            raise InputError("--append keeps the store's rows and --overwrite replaces them: choose one.")
        self.actor_range()

    def actor_range(self) -> tuple[int, int] | None:
        if self.actors is None:
            return None
        match = re.fullmatch(r"([0-9]+)(?::([0-9]+))?", self.actors)
        if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
            raise InputError(
                f"--actors takes N or MIN:MAX with 1 <= MIN <= MAX, such as 4 or 1:8, not {self.actors!r}."
            )
        return int(match[1]), int(match[2] or match[1])
