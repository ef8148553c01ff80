"""Seeded random checkpoints for tests, benchmarks and the demo. Their metadata marks them as random."""

import json
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Literal

import torch
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

from hachimi_ray.checkpoint.configs import RANDOM_MARK, TowerConfig
from hachimi_ray.checkpoint.formats.folder_layout import MODEL_INDEX
from hachimi_ray.checkpoint.keys import KeyTable
from hachimi_ray.checkpoint.tokenizer_files import END, START, read_tokenizer, write_tokenizer
from hachimi_ray.families.registry import family_named
from hachimi_ray.text.clip_tokenizer import Token, TokenizerData

SIZES = {
    "tiny": (
        TowerConfig("clip_l", 64, 1, 256, 3, "quick_gelu", 1e-5, 0, None),
        TowerConfig("clip_g", 128, 2, 512, 4, "gelu", 1e-5, 0, 128),
    ),
    "full": (
        TowerConfig("clip_l", 768, 12, 3072, 12, "quick_gelu", 1e-5, 0, None),
        TowerConfig("clip_g", 1280, 20, 5120, 32, "gelu", 1e-5, 0, 1280),
    ),
}
METADATA = {"format": "pt", RANDOM_MARK: "true"}
_IN_FOLDER = KeyTable("clip", "text_model.")
_CLASSES = {"clip_l": "CLIPTextModel", "clip_g": "CLIPTextModelWithProjection"}
_WORDS = """
a an the of in on at by to and with from is are its over under near next behind through photo
painting portrait drawing illustration oil watercolor style detailed close up view background light
lighting red blue green yellow white black brown golden orange pink dark bright small large old
young tall wooden man woman girl boy people person cat dog fox bird horse car boat train house city
street room table chair tree forest mountain lake river sea beach field flower sky sun moon night
sunset morning snow rain water hair eyes smile dress hat sitting standing walking wearing holding
looking two three one
"""


def generate_checkpoint(
    out: Path,
    *,
    size: Literal["tiny", "full"] = "tiny",
    seed: int = 0,
    tokenizer: Path | None = None,
    layout: Literal["folder", "single"] = "folder",
    refiner: bool = False,
) -> Path:
    """Write fp16 encoders and their tokenizers into `out`, and return what `--model` takes.

    That is `out`, or for a single file `out/model.safetensors`, with `out` as its `--tokenizer`.
    One seed gives the same weights in both layouts. `tokenizer` is a folder with `tokenizer/` and
    `tokenizer_2/` in it.
    """
    out = Path(out)
    tokenizers = list(small_tokenizers())
    if tokenizer is not None:
        folders = [Path(tokenizer) / name for name in ("tokenizer", "tokenizer_2")]
        tokenizers = [read_tokenizer(folder, str(folder)) for folder in folders]
    single: dict[str, torch.Tensor] = {}
    for slot in family_named("sdxl", refiner=refiner).slots:
        index = slot.number - 1
        write_tokenizer(tokenizers[index], out / slot.folder("tokenizer"))
        config, own_seed = replace(SIZES[size][index], vocab=tokenizers[index].size), 2 * seed + index
        if layout == "folder":
            write_encoder(out / slot.folder(), config, random_tensors(config, own_seed))
        elif slot.kind == "clip_l":
            single |= random_tensors(config, own_seed, KeyTable("clip", f"{slot.prefix}text_model."))
        else:
            single |= random_tensors(config, own_seed, KeyTable("open_clip", str(slot.prefix)))
    if layout == "single":
        save_file(single, out / "model.safetensors", METADATA)
        return out / "model.safetensors"
    _write_index(out, refiner)
    return out


def random_tensors(config: TowerConfig, seed: int, table: KeyTable = _IN_FOLDER) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    tensors: dict[str, torch.Tensor] = {}
    for name, shape in config.tensor_shapes().items():
        values = torch.randn(shape, generator=generator)
        if name.endswith(".bias"):
            values *= 0.02
        elif "norm" in name:
            values = 1 + 0.1 * values
        elif "embedding" in name:
            values *= 0.2 if name.startswith("token") else 0.1
        elif name.endswith(("out.weight", "fc2.weight")):
            # Keeps the residual stream near unit size at any depth.
            values *= (2 * config.layers * shape[1]) ** -0.5
        else:
            values *= shape[1] ** -0.5
        keys = table.keys(name)
        parts = (values.T if table.is_transposed(name) else values).chunk(len(keys))
        tensors |= {key: part.half().contiguous() for key, part in zip(keys, parts, strict=True)}
    return tensors


def write_encoder(folder: Path, config: TowerConfig, tensors: dict[str, torch.Tensor]) -> None:
    values = {
        "architectures": [_CLASSES["clip_g" if config.projection else "clip_l"]],
        "model_type": "clip_text_model",
        **config.as_transformers(),
        RANDOM_MARK: True,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(values, indent=2))
    save_file(tensors, folder / "model.safetensors", METADATA)


def _write_index(out: Path, refiner: bool) -> None:
    absent = [None, None]
    index = {
        "_class_name": f"StableDiffusionXL{'Img2Img' if refiner else ''}Pipeline",
        "force_zeros_for_empty_prompt": not refiner,
        "text_encoder": absent if refiner else ["transformers", _CLASSES["clip_l"]],
        "text_encoder_2": ["transformers", _CLASSES["clip_g"]],
        "tokenizer": absent if refiner else ["transformers", "CLIPTokenizer"],
        "tokenizer_2": ["transformers", "CLIPTokenizer"],
        "scheduler": ["diffusers", "EulerDiscreteScheduler"],
        "unet": absent,
        "vae": absent,
        **({"requires_aesthetics_score": True} if refiner else {}),
    }
    (out / MODEL_INDEX).write_text(json.dumps(index, indent=2))
    (out / "scheduler").mkdir(exist_ok=True)
    scheduler = {"_class_name": "EulerDiscreteScheduler"}
    (out / "scheduler" / "scheduler_config.json").write_text(json.dumps(scheduler))


def small_tokenizers() -> tuple[TokenizerData, TokenizerData]:
    """Byte-level BPE that knows some common words. Like SDXL's, the second pads with "!"."""
    merges: dict[tuple[str, str], int] = {}
    for word in _WORDS.split():
        pieces = [*word[:-1], word[-1] + "</w>"]
        while len(pieces) > 1:
            pairs = list(pairwise(pieces))
            pair = min(pairs, key=lambda pair: merges.get(pair, len(merges)))
            merges.setdefault(pair, len(merges))
            index = pairs.index(pair)
            pieces[index : index + 2] = ["".join(pair)]
    alphabet = sorted(ByteLevel.alphabet())
    texts = [*alphabet, *(c + "</w>" for c in alphabet), *map("".join, merges), START, END]
    vocab = {text: id_ for id_, text in enumerate(dict.fromkeys(texts))}
    start, end = Token(START, (vocab[START],)), Token(END, (vocab[END],))
    bang = Token("!", (vocab["!"],), normalized=False)
    model = json.dumps(vocab), "\n".join(map(" ".join, merges))
    return (
        TokenizerData(*model, (start, end), start, end, end, end, len(vocab)),
        TokenizerData(*model, (bang, start, end), start, end, end, bang, len(vocab)),
    )
