"""What the benchmarks run on by default. Generated checkpoints are made once, and kept in the cache folder."""

import tempfile
from pathlib import Path

from hachimi_ray.cache import cache_dir
from hachimi_ray.options import ModelOptions
from testbed.prompts import DATA

CAPTIONS = DATA / "prompts" / "coco.tsv"


def model_of(model: str | None, size: str) -> str:
    return model or str(generated_model(size))


def cache_folder() -> Path:
    (folder := cache_dir() / "benchmarks").mkdir(exist_ok=True)
    return folder


def model_digest(model: str) -> str:
    """A digest of the weights and tokenizers, which keys the benchmarks' cached files."""
    from hachimi_ray.checkpoint.opening import open_checkpoint
    from hachimi_ray.hashing import digest

    return digest(open_checkpoint(ModelOptions(model=model)).identity_parts)


def generated_model(size: str, layout: str = "folder", *, small_tokenizer: bool = False) -> Path:
    """A seeded random checkpoint, made once and cached, with SDXL's tokenizers if they are available."""
    tokenizer = DATA / "sdxl-config" if (DATA / "sdxl-config").is_dir() and not small_tokenizer else None
    name = f"{size}-{layout}-{'clip' if tokenizer else 'small'}-vocabulary"
    path = cache_folder() / name
    if not path.exists():
        from hachimi_ray.checkpoint.generate import generate_checkpoint

        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            generate_checkpoint(Path(scratch) / name, size=size, tokenizer=tokenizer, layout=layout)
            (Path(scratch) / name).rename(path)
    return path / "model.safetensors" if layout == "single" else path
