"""Runs one benchmark. `python -m benchmarks NAME --help` shows its sections and options."""

import argparse
import importlib
import inspect
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

if missing := [package for package in ("psutil", "torch", "typer") if not find_spec(package)]:
    sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Run `make setup` first, or set PYTHON= to another one.")

from benchmarks.targets import print_targets
from hachimi_ray.cli.console import run_guarded

# Each is a module with a function `run`, whose parameters are its options, and which may yield targets.
BENCHMARKS = {
    "machine": "the GPU tests and the main measurements, within ten minutes and offline (`make bench`)",
    "race": "any encoders, ours or their peers, timed in turns",
    "speed": "SDXL's encoder against its peers and the hardware's limits",
    "prefixes": "prompts that start with the same tags, against the same prompts without them",
    "quantization": "the speed, memory and error of each method and back end",
    "quantized-files": "the memory and time of loading T5 from GGUF, against its fp16 file",
    "families": "the families that have T5 or Qwen, against diffusers, transformers and OpenVINO",
    "accuracy": "errors against diffusers in fp32, on random and on trained weights",
    "adapters": "a change of LoRA or layer, against loading the model",
    "jobs": "`hachimi extract` and `encode_dataset` against the encoder alone; start-up and memory",
    "scale": "planning, the pool and appends, up to 10 million rows",
    "inputs": "the time and memory of reading each kind of input",
    "exports": "`hachimi update` after one edit, and an export's memory",
    "trainers": "`hachimi cache` against the caching scripts of kohya and musubi-tuner",
    "reading": "reading a store, against one file per caption",
    "serving": "`hachimi serve` under load, against a plain FastAPI app",
    "serving-models": "several models and per-request LoRAs in one server",
}


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


# The defaults are those of each `run`.
OPTIONS: dict[str, dict[str, Any]] = {
    "--only": {"nargs": "+", "metavar": "SECTION", "help": "Some of: %(choices)s."},
    "--model": {"help": "A checkpoint. By default, a generated one with random weights."},
    "--tokenizer": {"help": "A folder of tokenizers, as for a single file given as --model."},
    "--size": {"choices": ("tiny", "full"), "help": "Of what is generated. tiny is only for trying a benchmark out."},
    "--layers": {"type": positive, "help": "Of the language model. By default, as many as fit."},
    "--prompts": {"type": Path, "metavar": "FILE", "help": "Captions, in any format that `hachimi extract` reads."},
    "--count": {"type": positive, "help": "The number of prompts."},
    "--rows": {"type": positive, "help": "Rows in the largest case."},
    "--rounds": {"type": positive, "help": "How many times everything is timed."},
    "--seconds": {"type": float, "help": "The minimum duration of one timing."},
    "--scratch": {"type": Path, "help": "A folder on the disk to write to. By default, the temporary one."},
    # machine
    "--families": {"action": "store_true", "help": "Measure the families that have T5 or Qwen in place of SDXL."},
    "--minutes": {"type": float, "help": "The time for all steps together."},
    "--out": {"type": Path, "help": "Each run adds a folder here."},
    "--step": {"help": argparse.SUPPRESS},
    # race
    "contenders": {"nargs": "+", "metavar": "CONTENDER"},
    "--sweep-again": {"action": "store_true", "help": "Ignore the peers' saved settings."},
    # adapters
    "--rank": {"type": positive, "help": "The rank of the LoRAs."},
    "--changes": {"type": positive, "help": "How many changes the memory is watched over."},
    # exports
    "--formats": {"nargs": "+", "choices": ("parquet", "webdataset", "files", "simpletuner"), "help": "To export."},
    "--address": {"help": "Export on this Ray cluster, or with `local` on one that is started for it."},
    # race, serving-models
    "--baseline": {"type": Path, "metavar": "CHECKOUT", "help": "Another version's source, to time as well."},
}


def _parser(command: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        f"python -m {command}", description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def parse(arguments: Sequence[str]) -> tuple[ModuleType, dict[str, Any]]:
    """The chosen benchmark and its options. No other is imported, so a missing package stops only those that use it."""
    listing = "\n".join(f"  {name:<17}{summary}" for name, summary in BENCHMARKS.items())
    parser = _parser("benchmarks", f"{__doc__}\n\n{listing}")
    parser.add_argument("name", choices=BENCHMARKS, metavar="NAME", help="One of the above, followed by its options.")
    name = parser.parse_args(arguments[:1]).name

    benchmark = importlib.import_module(f"benchmarks.{name.replace('-', '_')}")
    parser = _parser(f"benchmarks {name}", benchmark.__doc__)
    for parameter in inspect.signature(benchmark.run).parameters.values():
        flag = parameter.name if parameter.name in OPTIONS else "--" + parameter.name.replace("_", "-")
        settings = OPTIONS[flag] | ({"choices": benchmark.SECTIONS} if flag == "--only" else {})
        default = None if parameter.default is parameter.empty else parameter.default
        if default and not isinstance(default, tuple):
            settings["help"] += " Default: %(default)s."
        parser.add_argument(flag, default=default, **settings)
    return benchmark, vars(parser.parse_args(arguments[1:]))


def main() -> None:
    began, (benchmark, options) = time.monotonic(), parse(sys.argv[1:])
    with ExitStack() as stack:
        if "scratch" in options:
            options["scratch"] = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options["scratch"])))
        targets = list(benchmark.run(**options) or ())
    if targets:
        print_targets(targets)
    print(f"This took {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    run_guarded(main)
