"""The options, each declared once for the command line, the Python API, the jobs and Serve's `args`."""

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
DIALECTS = ("plain", "kohya", "comfyui", "a1111", "a1111-no-norm")
FAMILY_NAMES = (
    "sdxl",
    "sd15",
    "sd3",
    "flux1",
    "wan",
    "z-image",
    "qwen-image",
    "flux2-klein",
    "krea2",
    "anima",
    "chroma",
)
MOST_WINDOWS = 1024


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
    """A group of options. Creating one checks each field against its type annotation and its allowed values."""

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
    """Build one instance of each option class from keyword arguments. An unknown name is an error."""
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
    """The options that choose the encoder and how it runs."""

    model: str = option(
        DEFAULT_MODEL,
        "The checkpoint: a Hugging Face Hub id, a diffusers folder, a .safetensors, .gguf, .ckpt or .pth file, a "
        "folder of encoder files, or the output of `hachimi quantize`.",
        metavar="MODEL",
    )
    tokenizer: str | None = option(
        None,
        "A folder or Hub id that contains tokenizer/, tokenizer_2/ and so on, or kohya's tokenizer cache. Without "
        "this option, a checkpoint that has no tokenizers gets its family's from the Hub.",
        metavar="DIR",
    )
    precision: str = option(
        "auto",
        "The precision to compute in. On a GPU, auto means fp16, or bf16 for a model with T5 or Qwen. On a CPU it "
        "means bf16 if that has native support, and otherwise fp32. With CTranslate2, or int8 on a CPU, it means fp32.",
        choices=("auto", "fp32", "fp16", "bf16"),
    )
    batch_size: int | None = option(
        None,
        "The number of windows (encoder inputs) per batch. The default depends on the model and the hardware: see "
        "`hachimi hardware`.",
        least=1,
    )
    layer: int | None = option(
        None,
        "CLIP's hidden layer to take the embeddings from. The default is -2 for SDXL and SD3 and -1 for SD 1.5, and "
        "diffusers' clip_skip=k is k less than that. ComfyUI's clip skip node has the same values as this option. "
        "A1111 uses -2 for SDXL, whatever its Clip skip setting.",
        most=-1,  # a family may narrow this
    )
    dialect: str | None = option(
        None,
        "Read prompts as this tool does. comfyui and a1111 apply weights such as (red:1.3), and a1111-no-norm is "
        "A1111's emphasis mode of that name. kohya cleans up text as kohya's trainers do. "
        "The default is plain, which takes every character as text, as diffusers does.",
        choices=DIALECTS,
    )
    max_windows: int | None = option(
        None,
        "Split a long prompt into up to this many windows of 75 tokens, and truncate the rest. Use 3 for 225 tokens. "
        "The default is 1, except that the comfyui and a1111 dialects keep all windows.",
        least=1,
        most=MOST_WINDOWS,
    )
    quantize: str | None = option(
        None,
        "Quantize the encoders, which saves memory and can be faster, but adds some error.",
        choices=("int8", "int4", "fp8"),
    )
    max_error: float | None = option(
        None, "Stop if quantization adds more than this relative error, such as 0.08 for 8%.", least=0
    )
    backend: str = option(
        "auto",
        "The library that runs the encoders. auto never quantizes unless you ask for it.",
        choices=("auto", "torch", "ctranslate2"),
    )
    lora: tuple[str, ...] = option(
        (),
        "Merge a LoRA, LoHa, LoKr or DoRA into the text encoders. You can repeat this option.",
        metavar="FILE[:SCALE]",
    )
    embedding: tuple[str, ...] = option(
        (),
        "Add a textual inversion, or those that are bundled in a LoRA. TOKEN is the trigger word in your prompts, "
        "such as '<s0><s1>'. It defaults to the one in the file, or else the file's name. You can repeat this option.",
        metavar="FILE[:TOKEN]",
    )
    family: str | None = option(
        None,
        "The kind of model. It is needed only where the checkpoint does not show it, as in a folder of encoder files.",
        choices=FAMILY_NAMES,
    )
    max_length: int | None = option(
        None,
        "The most tokens that T5 or Qwen gives embeddings for, like diffusers' max_sequence_length. The default is "
        "the pipeline's: 256 for SD3, and otherwise 512. A single file of FLUX.1 schnell has 256.",
        least=16,
        most=2048,
    )
    encoder_file: tuple[str, ...] = option(
        (),
        "Take an encoder from this file, in place of any that --model has. You can repeat this option.",
        metavar="FILE",
    )
    apply_t5_attn_mask: bool = option(
        False, "Hide the padding from T5 in FLUX.1 or SD3, as kohya's option of this name does. diffusers never does."
    )
    apply_lg_attn_mask: bool = option(
        False, "Hide the padding from SD3's two CLIP encoders, as kohya's option of this name does."
    )


@dataclass(frozen=True)
class InputOptions(Options):
    """The options that control how prompts are read from the inputs."""

    column: str | None = option(
        None, "The column that holds the prompts. The default is the one named prompt, caption or text.", metavar="NAME"
    )
    column_2: str | None = option(
        None, "The column that holds prompt_2, the text for the second encoder.", metavar="NAME"
    )
    id_column: str | None = option(None, "The column that holds each row's id.", metavar="NAME")
    encoding: str = option("utf-8-sig", "The character encoding of text files. It is never guessed.", metavar="NAME")
    on_error: str = option(
        "stop", "Whether to stop at a bad record, or to skip it and list it in the store.", choices=("stop", "skip")
    )
    prefix: str = option("", "Text to add before every caption, such as a trigger word.")
    suffix: str = option("", "Text to add after every caption.")
    caption_lines: str | None = option(
        None,
        "How to read a caption file of several lines, which needs this option: only its first line, every line as a "
        "variant, all lines joined with spaces, or the whole text with its line breaks.",
        choices=("first", "variants", "join", "whole"),
    )
    variants: int | None = option(
        None,
        "Store this many variants of each caption, made by --shuffle-tags and --tag-dropout. The first "
        "variant is the unchanged caption. The default is 1, or 8 for a kohya dataset config that shuffles or drops "
        "tags or has wildcards.",
        least=1,
        most=1024,
    )
    shuffle_tags: bool = option(False, "Shuffle the comma-separated tags in each variant.")
    keep_tags: int = option(
        0, "Keep this many tags at the start of each variant, without shuffling or dropping them.", least=0
    )
    tag_dropout: float = option(0.0, "Drop each tag from a variant with this probability.", least=0, most=1)
    seed: int = option(0, "The random seed for making variants.")
    keep_column: tuple[str, ...] = option(
        (), "Keep this column, such as a URL or a score, with each row. You can repeat this option.", metavar="NAME"
    )
    no_header: bool = option(
        False, "Read the first line of a CSV, TSV or text file as data. Columns are then named by position, from 1."
    )
    base_dir: str | None = option(
        None,
        "The folder that relative paths in a trainer's config start from. The default is the current folder, as in "
        "the trainer, or the config's folder if the paths exist only there.",
        metavar="DIR",
    )
    caption_extension: str | None = option(
        None,
        "The extension of the caption files in a folder of images or videos. The default is .txt, or else .caption.",
        metavar="EXT",
    )

    @property
    def tag_variants(self) -> int:
        """How many variants of each caption --shuffle-tags and --tag-dropout make."""
        return (self.variants or 1) if self.shuffle_tags or self.tag_dropout > 0 else 1

    def __post_init__(self) -> None:
        for name in ("column", "column_2", "id_column"):
            if self.no_header is True and type(getattr(self, name)) is int:
                object.__setattr__(self, name, str(getattr(self, name)))
        super().__post_init__()
        extension = self.caption_extension
        if extension is not None and not re.fullmatch(r"(?i)\.?([\w-]+\.)*(?!json$)[\w-]+", extension):
            raise InputError(
                f"--caption-extension takes the extension of plain text files, such as .txt, not {extension!r}. JSON "
                "files are read without it."
            )
        if (self.variants or 1) == 1 and (self.shuffle_tags or self.tag_dropout > 0 or self.keep_tags):
            raise InputError(
                "--shuffle-tags, --keep-tags and --tag-dropout apply only to variants. Add --variants N, with N of 2 "
                "or more."
            )


@dataclass(frozen=True)
class RunOptions(Options):
    """The options that control what a run does to the store, and where it runs."""

    append: bool = option(False, "Keep the rows that are already in the store, and add the rows of new inputs.")
    overwrite: bool = option(False, "Rebuild the store even if it was made with a different encoder.")
    dry_run: bool = option(False, "Show how much would be encoded and the disk space needed, without writing anything.")
    verify: bool = option(False, "Check the store's files against their checksums, and repair those that are damaged.")
    no_exports: bool = option(False, "Leave the store's exports as they are. By default, a run refreshes them.")
    without: tuple[str, ...] = option(
        (),
        "Do without an option that the store's last run had, as in --without prefix. You can repeat this option.",
        metavar="OPTION",
    )
    storage: str | None = option(
        None,
        "How to store the embeddings. int8 takes about half the disk space. The default is what the store "
        "last used, or fp16 for a new store.",
        choices=("fp16", "int8"),
    )
    actors: str | None = option(
        None,
        "The number of Ray actors (worker processes) that encode, or a range to autoscale within. The default "
        "is one per GPU.",
        metavar="N|MIN:MAX",
    )
    gpus_per_actor: float | None = option(
        None,
        "The fraction of a GPU that each actor uses, or 0 to run on CPUs. The default is 1 if there are GPUs.",
        least=0,
        most=1,
    )
    address: str | None = option(
        None,
        "The address of an existing Ray cluster, `auto` to find the one on this machine, or `local` to start one. "
        "By default, hachimi starts Ray only for a job that gains from it.",
        metavar="ADDRESS",
    )

    def __post_init__(self) -> None:
        if type(self.actors) is int:
            object.__setattr__(self, "actors", str(self.actors))
        super().__post_init__()
        if self.append and self.overwrite:
            raise InputError("--append keeps the store's rows and --overwrite replaces them: choose one.")
        self.actor_range()
        object.__setattr__(self, "without", tuple(name.lstrip("-").replace("-", "_") for name in self.without))
        if unknown := [name for name in self.without if name not in DEFAULTS]:
            raise InputError(f"--without takes the name of an option, such as prefix, not {unknown[0]!r}.")

    def actor_range(self) -> tuple[int, int] | None:
        if self.actors is None:
            return None
        match = re.fullmatch(r"([0-9]+)(?::([0-9]+))?", self.actors)
        if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
            raise InputError(
                f"--actors takes N or MIN:MAX with 1 <= MIN <= MAX, such as 4 or 1:8, not {self.actors!r}."
            )
        return int(match[1]), int(match[2] or match[1])


DEFAULTS = {
    field.name: field.default for kind in (ModelOptions, InputOptions, RunOptions) for field in dataclasses.fields(kind)
}


def non_default(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a run's options that differ from their defaults. A list, as JSON has it, becomes a tuple."""
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
    return {name: value for name, value in values.items() if value != DEFAULTS.get(name)}


def as_flags(values: Mapping[str, Any]) -> list[str]:
    """The arguments that give a run these options."""
    return [
        flag_name(name) + ("" if each is True else f"={each}")
        for name, value in non_default(values).items()
        for each in (value if isinstance(value, tuple) else [value])
    ]
