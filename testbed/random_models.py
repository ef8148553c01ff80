"""Seeded random checkpoints of the families other than SDXL, as diffusers folders, for tests and benchmarks."""

import json
import re
import shutil
import string
import tarfile
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import save_file

from hachimi_ray.checkpoint.configs import RANDOM_MARK, LanguageConfig, is_t5
from hachimi_ray.checkpoint.generate import METADATA, SIZES, random_tensors, small_tokenizers, write_encoder
from hachimi_ray.checkpoint.keys import KeyTable
from hachimi_ray.checkpoint.tokenizer_files import read_tokenizer, write_tokenizer
from hachimi_ray.encoder.quantize.samples import BUILT_IN
from hachimi_ray.families.family import KINDS, Slot
from hachimi_ray.families.registry import FAMILIES
from testbed.prompts import CAPTION_PARTS

# Width, heads, key heads, head width, feed-forward width, layers and vocabulary. A tiny one's is its tokenizer's.
LANGUAGE_SIZES = {
    "tiny": {
        "t5": (192, 2, 2, 16, 128, 2, 0),
        "umt5": (32, 2, 2, 16, 96, 2, 0),
        "qwen3": (48, 4, 2, 16, 96, 3, 0),
        "qwen3_vl": (32, 2, 1, 16, 64, 3, 0),
        "qwen2_5_vl": (256, 2, 1, 128, 96, 2, 0),
    },
    "full": {
        "t5": (4096, 64, 64, 64, 10240, 24, 32128),
        "umt5": (4096, 64, 64, 64, 10240, 24, 256384),
        "qwen3": (2560, 32, 8, 128, 9728, 36, 151936),
        "qwen3_vl": (2560, 32, 8, 128, 9728, 36, 151936),
        "qwen2_5_vl": (3584, 28, 4, 128, 18944, 28, 152064),
    },
}
_OTHER_WIDTHS = {1024: (1024, 16, 8, 128, 3072, 28, 151936)}  # of Qwen3
_PREFIXES = {"qwen3_vl": "model.language_model."}
_SAME_TOKENIZERS = {
    "flux2-klein/tokenizer": "z-image/tokenizer",
    "krea2/tokenizer": "z-image/tokenizer",
    "anima/tokenizer": "z-image/tokenizer",
    "anima/t5_tokenizer": "flux1/tokenizer_2",
    "chroma/tokenizer": "flux1/tokenizer_2",
}
_MOST_DRAWN = 1_000_003  # a prime, so that rows don't repeat
_CHAT = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant{{ '\\n' }}{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
)


def generate_family(
    out: Path,
    family: str,
    *,
    tokenizers: Path | None = None,
    size: Literal["tiny", "full"] = "tiny",
    layers: int | None = None,
    seed: int = 0,
) -> Path:
    """`tokenizers` is a folder of this family with its real ones. `layers` shortens the language model.

    It keeps one layer beyond those that a family takes by their numbers, since transformers norms the last one's state.
    """
    index: dict[str, Any] = {"_class_name": FAMILIES[family].pipeline}
    for position, slot in enumerate(FAMILIES[family].slots):
        kind, encoder, tokenizer = slot.kind, out / slot.folder(), out / slot.folder("tokenizer")
        if tokenizers:
            shutil.copytree(tokenizers / tokenizer.name, tokenizer, copy_function=shutil.copyfile)
        if slot.is_clip:
            if not tokenizers:
                write_tokenizer(small_tokenizers()[position], tokenizer)
            tower = SIZES[size][position]
            projection = tower.width if slot.pooled == "projected" else None
            tower = replace(tower, vocab=read_tokenizer(tokenizer, "").size, projection=projection)
            write_encoder(encoder, tower, random_tensors(tower, 3 * seed + position))
        else:
            config = language_config(slot, size)
            vocab = config.vocab or LANGUAGE_SIZES["full"][kind][-1]
            depth = max(layers or config.layers, max(slot.layers, default=0) + 1)
            config = replace(config, layers=depth, vocab=vocab if tokenizers else _small(kind, tokenizer))
            _write_language_model(encoder, config, 3 * seed + 2)
        index |= {folder.name: ["transformers", "AutoModel"] for folder in (encoder, tokenizer)}
    if for_ids := FAMILIES[family].id_tokenizer:
        kind, name = for_ids
        if tokenizers:
            shutil.copytree(tokenizers / name, out / name, copy_function=shutil.copyfile)
        else:
            _small(kind, out / name)
    (out / f"{'modular_' * ('Modular' in index['_class_name'])}model_index.json").write_text(json.dumps(index))
    return out


def language_config(slot: Slot, size: str) -> LanguageConfig:
    own = _OTHER_WIDTHS.get(slot.widths[0]) if slot.widths and size == "full" else None
    return LanguageConfig(slot.kind, *(own or LANGUAGE_SIZES[size][slot.kind]), rope_theta=KINDS[slot.kind].rope_theta)


def unpack_tokenizers(archive: Path, out: Path) -> Path:
    """A folder with the real configs and tokenizers of each family but SDXL. Some take another family's tokenizers."""
    with tarfile.open(archive) as opened:
        opened.extractall(out, filter="data")
    folder = out / "families"
    for name, source in _SAME_TOKENIZERS.items():
        shutil.copytree(folder / source, folder / name, dirs_exist_ok=True)
    return folder


def _small(kind: str, folder: Path) -> int:
    """Write a tokenizer that knows the words of the built-in and generated prompts, and return its size."""
    from transformers import Qwen2Tokenizer, T5Tokenizer

    texts = [*BUILT_IN, *(part for parts in CAPTION_PARTS for part in parts)]
    if is_t5(kind):
        words = sorted({word for prompt in texts for word in prompt.split() if word.isascii() and word.isalpha()})
        pieces = ["▁", *string.ascii_letters, *string.digits, *string.punctuation, *("▁" + word for word in words)]
        special = [(token, 0.0) for token in ("<pad>", "</s>", "<unk>")]
        tokenizer = T5Tokenizer(vocab=special + [(piece, -1.0) for piece in pieces], extra_ids=0)
    else:
        chat = ["<|im_start|>", "<|im_end|>"]
        if kind == "qwen3_vl":  # Krea 2's pipeline counts on each word of its template being one token
            template = FAMILIES["krea2"].slots[0].template
            texts += re.split("|".join(map(re.escape, chat)), template.before + template.after) * 99
        tokenizer = Qwen2Tokenizer().train_new_from_iterator(texts, 1500, new_special_tokens=chat, show_progress=False)
        tokenizer.chat_template = _CHAT
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


def _write_language_model(folder: Path, config: LanguageConfig, seed: int) -> None:
    """In bf16, with a file per layer, so that a full-size model is never in memory."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(_settings(config) | {RANDOM_MARK: True}))
    table = KeyTable("t5") if is_t5(config.kind) else KeyTable("qwen", _PREFIXES.get(config.kind, "model."))
    generator, shapes, count = torch.Generator().manual_seed(seed), config.tensor_shapes(), config.layers + 1
    weight_map = {}
    for n in range(count):
        start, file = (
            f"blocks.{n}." if n < config.layers else ("embedding", "final"),
            f"model-{n + 1:05}-of-{count:05}.safetensors",
        )
        tensors = {
            table.keys(name)[0]: _random(name, shapes[name], config, generator)
            for name in shapes
            if name.startswith(start)
        }
        save_file(tensors, folder / file, METADATA)
        weight_map |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _random(name: str, shape: tuple[int, ...], config: LanguageConfig, generator: torch.Generator) -> torch.Tensor:
    values = torch.empty(shape, dtype=torch.bfloat16)
    if "norm" in name:
        return values.normal_(1, 0.1, generator=generator)
    if len(shape) == 1 or "embedding" in name or "relative_attention_bias" in name:
        return _normal(values, 0.5, generator)
    inputs = shape[1] * (
        config.head_width if name.endswith("SelfAttention.q.weight") else 1
    )  # T5 does not scale scores
    return _normal(values, inputs**-0.5, generator)


def _normal(values: torch.Tensor, deviation: float, generator: torch.Generator) -> torch.Tensor:
    """A large tensor repeats its first values, since drawing billions would take a minute."""
    flat = values.view(-1)
    drawn = flat[:_MOST_DRAWN].normal_(0, deviation, generator=generator)
    for part in flat.split(_MOST_DRAWN)[1:]:
        part.copy_(drawn[: len(part)])
    return values


def _settings(config: LanguageConfig) -> dict[str, Any]:
    settings = config.as_transformers() | {"model_type": config.kind, "tie_word_embeddings": True}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": config.width}
    if config.kind == "qwen2_5_vl":
        return settings | {"rope_scaling": {"type": "default", "mrope_section": [16, 24, 24]}, "vision_config": vision}
    if config.kind == "qwen3_vl":
        third = config.head_width // 6
        sections = [config.head_width // 2 - 2 * third, third, third]
        rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": sections}
        text = settings | {"model_type": "qwen3_vl_text", "rope_scaling": rope}
        return {
            "model_type": config.kind,
            "text_config": text,
            "vision_config": vision | {"deepstack_visual_indexes": []},
        }
    return settings
