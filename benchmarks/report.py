"""How the benchmarks print: the hardware and weights that were measured, and Markdown tables."""

import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from hachimi_ray.options import ModelOptions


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
    from hachimi_ray.checkpoint.opening import open_checkpoint

    checkpoint = open_checkpoint(ModelOptions(model=model, tokenizer=tokenizer))
    shapes = " and ".join(f"{tower.config.layers} x {tower.config.width}" for tower in checkpoint.towers)
    return f"{'random weights' if checkpoint.random_weights else model}, layers {shapes}"


def print_heading(model: str | Path) -> None:
    print_hardware(f"Model: {weights_line(str(model))}")


def print_hardware(subject: str) -> None:
    print(f"Hardware: {hardware_line()}.\n{subject}.\n", flush=True)


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


def shown_rate(rate: float) -> str:
    return f"{rate:,.2f}" if rate < 100 else f"{rate:,.0f}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
