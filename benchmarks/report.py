"""Shared by all benchmarks: the model, the captions, and the descriptions of the hardware and weights."""

import argparse
import platform
import re
import tempfile
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from hachimi_ray.cache import cache_dir
from hachimi_ray.options import ModelOptions
from testbed.prompts import DATA

ROOT = Path(__file__).parent.parent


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
