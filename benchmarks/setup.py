"""Shared by all benchmarks: the model, the captions, and the descriptions of the hardware and weights."""

import argparse
import itertools
import platform
import random
import re
import tempfile
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from hachimi_ray.cache import cache_dir
from hachimi_ray.errors import InputError
from hachimi_ray.options import InputOptions, ModelOptions

ROOT = Path(__file__).parent.parent
DATA = ROOT.parent / "shared" / "data"
# Short enough to fit one window even at a token per character.
CAPTION_PARTS = (
    ("a red fox", "two sailors", "an old robot", "a tall giraffe", "a young baker", "three geese", "a grey horse"),
    ("waits", "sleeps", "dances", "eats lunch", "looks up", "takes shelter", "plays chess", "paints"),
    ("in the snow", "on a pier", "by a barn", "under a bridge", "in a kitchen", "at a station", "on the moon"),
    ("at dawn", "in the rain", "as an etching", "on 35mm film", "in soft light"),
)


def make_parser(description: str | None, *, with_model: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if with_model:
        parser.add_argument("--model", help="A checkpoint. By default, a generated one with random weights.")
    parser.add_argument("--size", choices=("tiny", "full"), default="full", help="The generated checkpoint's size.")
    parser.add_argument(
        "--prompts",
        type=Path,
        default=DATA / "prompts" / "coco.tsv",
        metavar="FILE",
        help="Captions, in any format that `hachimi extract` reads.",
    )
    return parser


def model_of(arguments: argparse.Namespace) -> str:
    return arguments.model or str(generated_model(arguments.size))


def cache_folder() -> Path:
    (folder := cache_dir() / "benchmarks").mkdir(exist_ok=True)
    return folder


def model_digest(model: str) -> str:
    """A digest of the weights and tokenizers, which keys the benchmarks' cached files."""
    from hachimi_ray.checkpoint.memo import digest
    from hachimi_ray.families.registry import open_checkpoint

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


def read_prompts(file: Path) -> list[str]:
    from hachimi_ray.prompts.read import read_source
    from hachimi_ray.prompts.sources import find_sources

    if not file.exists():
        raise InputError(f"There is no {file}. Name a file of captions with --prompts FILE.")
    options = InputOptions()
    batches = (batch for source in find_sources([file], options) for batch in read_source(source, options))
    return [variants[0] for batch in batches for variants in batch["prompts"].to_pylist()]


def _generated_captions() -> list[str]:
    made = [" ".join(parts) for parts in itertools.product(*CAPTION_PARTS)]
    return random.Random(0).sample(made, len(made))


def captions(file: Path | None, count: int) -> list[str]:
    """`count` one-line captions that differ even after tokenizing, so that deduplication gains nothing.

    Without a file, they are generated.
    """
    lines = (" ".join(prompt.split()) for prompt in (read_prompts(file) if file else _generated_captions()))
    distinct = {re.sub(r"\s", "", line.lower()): line for line in lines if line}.values()
    if not distinct:
        raise InputError(f"{file} holds no captions. Name another file with --prompts FILE.")
    rounds = (f"{line} #{n}" if n else line for n in itertools.count() for line in distinct)
    return list(itertools.islice(rounds, count))


def hardware_line() -> str:
    from hachimi_ray.hardware import detect_hardware_profile
    from hachimi_ray.hardware.probe import CPUINFO, native_bf16

    info = CPUINFO.read_text() if CPUINFO.exists() else ""
    name = match[1] if (match := re.search(r"model name\s*: (.+)", info)) else platform.machine()
    vectors = next((f", {label}" for label in ("AVX512F", "AVX2") if label.lower() in info.split()), "")
    profile = detect_hardware_profile()
    packages = [package for package in ("torch", "diffusers", "ray", "openvino") if find_spec(package)]
    return (
        f"{profile.cpu_logical} cores of {name}{vectors}, {'native' if native_bf16() else 'no native'} bf16; "
        f"{profile.gpu_name or 'no GPU'}; " + ", ".join(f"{package} {version(package)}" for package in packages)
    )


def weights_line(model: str, tokenizer: str | None = None) -> str:
    from hachimi_ray.families.registry import open_checkpoint

    checkpoint = open_checkpoint(ModelOptions(model=model, tokenizer=tokenizer))
    shapes = " and ".join(f"{tower.layers} x {tower.width}" for tower in checkpoint.towers)
    return f"{'random weights' if checkpoint.random_weights else model}, layers {shapes}"


def print_heading(model: str, tokenizer: str | None = None) -> None:
    print(f"Hardware: {hardware_line()}.\nModel: {weights_line(model, tokenizer)}.\n", flush=True)


def shown_rate(rate: float) -> str:
    return f"{rate:,.2f}" if rate < 100 else f"{rate:,.0f}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
