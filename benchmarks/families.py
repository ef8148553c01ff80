"""The families that have a language model: speed beside diffusers, the store's size, and the memory of int8.

The weights are random and have the real widths. By default there are as many layers as let both contenders stay in
memory, so that they can be timed in turns. diffusers runs in our precision, at its fastest batch size.
"""

import itertools
import statistics
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import targets
from benchmarks.checkpoints import LANGUAGE_SIZES, generate_family
from benchmarks.processes import Worker, in_fresh_process, peak_host_bytes
from benchmarks.setup import DATA, captions, hardware_line, make_parser, print_table
from hachimi_ray.actor import EncoderActor
from hachimi_ray.checkpoint.encoders.config import LanguageConfig
from hachimi_ray.cli.console import run_guarded
from hachimi_ray.encoder.precision import DTYPES
from hachimi_ray.encoder.selection import resolve_spec
from hachimi_ray.families.registry import FAMILIES, open_checkpoint
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.hardware.probe import available_memory, native_bf16
from hachimi_ray.location import Location
from hachimi_ray.options import ModelOptions
from hachimi_ray.text.windows import window_keys

TIMED = ("wan", "z-image", "flux1")
_ROUNDS = 3
_SPARE_BYTES = 1.5e9  # for each contender, beside its weights
_PEER_BATCHES = {False: (1, 2, 4), True: (8, 16, 32)}  # by whether there is a GPU


class Speed(NamedTuple):
    ours: float  # prompts per second
    theirs: float
    lead: float  # the median of the rounds' ratios
    stored_share: float  # a shard's size, over that of fp16 rows padded to --max-length
    setting: str


def _actor(model: str, **options: str) -> EncoderActor:
    chosen = ModelOptions(model=model, **options)
    return EncoderActor(resolve_spec(chosen, open_checkpoint(chosen)), shared=False)


def _rate(encode: Callable[[list[str]], object], prompts: Iterator[str], count: int, seconds: float) -> float:
    start, done = time.perf_counter(), 0
    while not done or time.perf_counter() - start < seconds:
        encode(list(itertools.islice(prompts, count)))
        done += count
    return done / (time.perf_counter() - start)


class Ours:
    """From text to host memory, a few batches at a time, as in a shard."""

    def __init__(self, model: str, prompts: list[str]) -> None:
        self._actor, self._prompts = _actor(model), itertools.cycle(prompts)
        self._count = 2 * self._actor.engine.batch_size

    def rate(self, seconds: float) -> float:
        windower = self._actor.engine.windower
        return _rate(lambda texts: self._actor.encode(windower(texts).ids), self._prompts, self._count, seconds)

    def facts(self) -> tuple[str, float, float]:
        """The precision, the mean rows of a prompt, and the stored share. This also warms the encoder up."""
        engine, layout = self._actor.engine, self._actor.spec.layout
        ids = engine.windower(list(itertools.islice(self._prompts, self._count))).ids
        with tempfile.TemporaryDirectory() as folder:
            size = self._actor.write_shard(Location(folder), "fp16", window_keys(ids), ids)
        return engine.precision, float(np.mean(layout.rows_in(ids))), size / (2 * len(ids) * layout.rows * layout.width)


class Diffusers:
    """`encode_prompt`. Its results are copied to host memory too."""

    def __init__(self, model: str, prompts: list[str], precision: str) -> None:
        from hachimi_ray.encoder.check.family_reference import FamilyReference

        profile = detect_hardware_profile()
        torch.set_num_threads(profile.ct2_threads)
        checkpoint, device = open_checkpoint(ModelOptions(model=model)), "cuda" if profile.has_cuda else "cpu"
        self._reference, self._prompts = (
            FamilyReference(checkpoint, DTYPES[precision], device),
            itertools.cycle(prompts),
        )
        self._reference.encode(prompts[:1])

    def rate(self, batch: int, seconds: float) -> float:
        return _rate(self._reference.encode, self._prompts, batch, seconds)


def _config(family: str, size: str) -> LanguageConfig:
    kind = FAMILIES[family].encoders[-1]
    return LanguageConfig(kind, *LANGUAGE_SIZES[size][kind])


def layers_that_fit(family: str, size: str) -> int:
    config, profile = _config(family, size), detect_hardware_profile()
    free = profile.vram_gb * 2**30 if profile.vram_gb else available_memory()
    parameters = (free / 2 - _SPARE_BYTES) / (2 if profile.has_cuda or native_bf16() else 4)
    return int(np.clip((parameters - config.vocab * config.width) // config.block_parameters, 2, config.layers))


@contextmanager
def generated(family: str, size: str, layers: int | None) -> Iterator[str]:
    """With the real tokenizers, if they are available. It is not cached, since it takes up to 12 GB."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, tokenizers = Path(scratch), None
        if (archive := DATA / "families.tar.xz").exists():
            with tarfile.open(archive) as tar:
                tar.extractall(folder, filter="data")
            tokenizers = folder / "families" / family
        yield str(generate_family(folder / "model", family, tokenizers=tokenizers, size=size, layers=layers))


def speed(family: str, size: str, layers: int, prompts: list[str], seconds: float) -> Speed:
    with generated(family, size, layers) as model, closing(Worker(Ours, model, prompts)) as ours:
        precision, rows, stored_share = ours.facts()
        with closing(Worker(Diffusers, model, prompts, precision)) as theirs:
            batch = max(_PEER_BATCHES[detect_hardware_profile().has_cuda], key=lambda n: theirs.rate(n, seconds))
            rounds = [(ours.rate(seconds), theirs.rate(batch, seconds)) for _ in range(_ROUNDS)]
    setting = (
        f"{layers} of {_config(family, size).layers} layers, {precision}, {rows:.1f} rows; diffusers' batch {batch}"
    )
    medians = (statistics.median(column) for column in zip(*((a, b, a / b) for a, b in rounds), strict=True))
    return Speed(*medians, stored_share, setting)


def int8_peak_bytes(size: str, layers: int | None, prompts: list[str]) -> int:
    """The most memory that FLUX.1's encoders take in int8, while they are calibrated, loaded and run."""
    with generated("flux1", size, layers) as model:
        return in_fresh_process(_int8_peak_bytes, model, prompts)


def _int8_peak_bytes(model: str, prompts: list[str]) -> int:
    actor = _actor(model, quantize="int8")
    actor.encode(actor.engine.windower(prompts[: 2 * actor.engine.batch_size]).ids)
    return torch.cuda.max_memory_reserved() if actor.profile.has_cuda else peak_host_bytes()


def main() -> None:
    parser = make_parser(__doc__, with_model=False)
    parser.add_argument("--only", nargs="+", choices=(*TIMED, "qwen-image", "int8"), default=(*TIMED, "int8"))
    parser.add_argument("--layers", type=int, help="The number of layers of the language model.")
    parser.add_argument("--seconds", type=float, default=5, help="The minimum duration of one timing.")
    arguments = parser.parse_args()
    prompts, size, results = captions(arguments.prompts, 5000), arguments.size, {}
    print(f"Hardware: {hardware_line()}.\nModel: random weights.\n", flush=True)
    for family in (name for name in arguments.only if name != "int8"):
        layers = arguments.layers or layers_that_fit(family, size)
        results[family] = speed(family, size, layers, prompts, arguments.seconds)
    print_table(
        ["family", "ours, prompts/s", "diffusers", "lead", "stored share", "setting"],
        [(name, *(f"{figure:.4g}" for figure in each[:-1]), each.setting) for name, each in results.items()],
    )
    peak = int8_peak_bytes(size, arguments.layers, prompts) / 1e9 if "int8" in arguments.only else None
    leads, share = {name: each.lead for name, each in results.items()}, "wan" in results and results["wan"].stored_share
    targets.print_targets(targets.families(leads, share or None, peak))


if __name__ == "__main__":
    run_guarded(main)
