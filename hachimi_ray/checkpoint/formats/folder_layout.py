"""Selects the needed files of a diffusers folder, whether it is local or remote."""

import re
from collections.abc import Collection

from hachimi_ray.families.registry import FAMILIES

ENCODER_FOLDERS = ("text_encoder", "text_encoder_2", "text_encoder_3")
WAN_TOKENIZER = "google/umt5-xxl"  # where Wan's original repositories keep it
TELLING_FILES = tuple(family.telling_file for family in FAMILIES.values() if family.telling_file)
WEIGHT_SUFFIXES = (".safetensors", ".sft", ".ckpt", ".bin", ".pt", ".pth", ".pti", ".gguf")
# The folders in which kohya's sd-scripts caches each kind's tokenizer.
KOHYA_TOKENIZERS = {
    "clip_l": "openai_clip-vit-large-patch14",
    "clip_g": "laion_CLIP-ViT-bigG-14-laion2B-39B-b160k",
    "t5": "google_t5-v1_1-xxl",
}
SENTENCEPIECE = "spiece.model"
TOKENIZER_FILES = (
    "vocab.json",
    "merges.txt",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",  # which diffusers needs in `hachimi check`
    "special_tokens_map.json",
    "added_tokens.json",
    SENTENCEPIECE,
)
LOOSE_FILES = {"clip_l": "clip_l.safetensors", "clip_g": "clip_g.safetensors"}
MODEL_INDEX = "model_index.json"
MODEL_INDEXES = (MODEL_INDEX, "modular_model_index.json")  # the first that a folder has counts
TRANSFORMER_CONFIG = "transformer/config.json"
LEFT_OUT = "hachimi_left_out"  # in the metadata of a remote file's copy: the shapes of the tensors that it lacks
QUANTIZED_INDEX = "hachimi.json"
QUANTIZED_FORMAT = 1
QUANTIZED_REMEDY = "Copy the folder again, or recreate it with `hachimi quantize`."

_WEIGHTS = re.compile(
    r"(?:pytorch_)?model(?:\.(?P<variant>\w+))?(?:-\d+-of-(?P<shards>\d+))?"
    r"(?:\.(?P<late_variant>\w+))?\.(?P<format>safetensors|bin)"
)


def weight_sets(names: Collection[str]) -> list[list[str]]:
    """Group a folder's file names into variants of the encoder's weights, with the preferred variant first.

    fp16 is preferred because it is half the download, and because single-file checkpoints hold the same values.
    """
    sets: dict[tuple[bool, int, str, int], list[str]] = {}
    for name in sorted(names):
        if found := _WEIGHTS.fullmatch(name):
            variant = variant_of(name) or ""
            rank = {"fp16": 0, "": 1}.get(variant, 2)
            order = (found["format"] == "bin", rank, variant, int(found["shards"] or 1))
            sets.setdefault(order, []).append(name)
    return [sets[order] for order in sorted(sets)]


def variant_of(name: str) -> str | None:
    found = _WEIGHTS.fullmatch(name)
    return found["variant"] or found["late_variant"] if found else None


def shard_count(name: str) -> int:
    """How many files the set that holds `name` should have."""
    found = _WEIGHTS.fullmatch(name)
    return int(found["shards"] or 1) if found else 1


def _loose_files(paths: Collection[str]) -> list[str]:
    """The CLIP encoders' usual files, if the folder has those and not diffusers' subfolders."""
    if any(path.partition("/")[0] in ENCODER_FOLDERS for path in paths):
        return []
    spelled = {path.lower(): path for path in sorted(paths)}
    return [spelled[name] for name in LOOSE_FILES.values() if name in spelled]


def files_to_fetch(paths: Collection[str], *, tokenizers_only: bool) -> list[str]:
    """The paths worth copying from a remote folder: never the denoiser or the VAE."""
    folders = ("tokenizer", "tokenizer_2", "tokenizer_3", "t5_tokenizer", WAN_TOKENIZER, *KOHYA_TOKENIZERS.values())
    wanted = [f"{folder}/{name}" for folder in folders for name in TOKENIZER_FILES]
    if tokenizers_only:
        return [path for path in (*wanted, *TOKENIZER_FILES) if path in paths]
    if QUANTIZED_INDEX in paths:
        return sorted(paths)
    wanted += [*MODEL_INDEXES, TRANSFORMER_CONFIG, *TELLING_FILES, *_loose_files(paths)]
    for folder in ENCODER_FOLDERS:
        names = [path.removeprefix(f"{folder}/") for path in paths if path.startswith(f"{folder}/")]
        weights = next(iter(weight_sets(names)), [])
        indexes = [name for name in names if re.search(r"\.index\.(\w+\.)?json$", name)]  # `hachimi check` needs one
        wanted += [f"{folder}/{name}" for name in ("config.json", *indexes, *weights)]
    return [path for path in wanted if path in paths]


def loose_files_left_out(paths: Collection[str]) -> tuple[str, ...]:
    """The weight files at the top of a remote folder that are not fetched, and so might hold any encoder."""
    fetched = files_to_fetch(paths, tokenizers_only=False)
    loose = (path for path in sorted(paths) if "/" not in path and path.lower().endswith(WEIGHT_SUFFIXES))
    return tuple(path for path in loose if path not in fetched)
