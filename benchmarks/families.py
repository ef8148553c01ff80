"""The families that have a language model: speed beside diffusers, the store's size, and the memory of int8.

The weights are random and have the real widths. By default there are as many layers as let both contenders stay in
memory, so that they can be timed in turns. diffusers runs in our precision, at its fastest batch size.

Each family is a section, and qwen-image runs only if it is named. int8 is the peak memory of FLUX.1's encoders.
"""

import itertools
import random
import statistics
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import targets
from benchmarks.cache import CAPTIONS
from benchmarks.processes import Worker, in_fresh_process, peak_host_bytes
from benchmarks.report import print_hardware, print_table
from hachimi_ray.actor import EncoderActor
from hachimi_ray.checkpoint.configs import LanguageConfig
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder.backends.load import DTYPES
from hachimi_ray.encoder.selection import resolve_spec
from hachimi_ray.families.family import TEXT
from hachimi_ray.families.registry import FAMILIES
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.hardware.probe import available_memory, native_bf16
from hachimi_ray.location import Location
from hachimi_ray.options import ModelOptions
from hachimi_ray.text.windows import window_keys
from testbed.prompts import DATA, captions
from testbed.random_models import LANGUAGE_SIZES, generate_family

SECTIONS = ("wan", "z-image", "flux1", "qwen-image", "int8")
_ROUNDS = 3
_MOST_JOINED = 24  # captions in one long prompt, which then has about 400 tokens
_SPARE_BYTES = 1.5e9  # for each contender, beside its weights
_PEER_BATCHES = {False: (1, 2, 4), True: (8, 16, 32)}  # by whether there is a GPU
_THREADS = {False: 2, True: 4}  # likewise. A job's actor has as many, each with a shard.


class Speed(NamedTuple):
    ours: float  # prompts per second
    theirs: float
    lead: float  # the median of the rounds' ratios
    stored_share: float  # a shard's size, over that of fp16 rows padded to --max-length
    setting: str


class Shapes(NamedTuple):
    new: float  # prompts per second, on shards that the encoder has not seen
    repeated: float  # on the same shards again, each from the same thread
    setting: str


def _actor(model: str, **options: str) -> EncoderActor:
    chosen = ModelOptions(model=model, **options)
    return EncoderActor(resolve_spec(chosen, open_checkpoint(chosen)))


def _for(seconds: float, make: Callable[[], list[str]]) -> Iterator[list[str]]:
    """Lists of prompts, until `seconds` have passed since the first was taken."""
    deadline = time.perf_counter() + seconds
    yield make()
    while time.perf_counter() < deadline:
        yield make()


class Ours:
    """From text to host memory, as in a job: several threads bring shards of a few batches, in changing sizes."""

    def __init__(self, model: str, prompts: list[str]) -> None:
        self._actor, self._prompts = _actor(model), itertools.cycle(prompts)
        self._count, self._random = 2 * self._actor.engine.batch_size, random.Random(0)
        self._threads = [ThreadPoolExecutor(1) for _ in range(_THREADS[self._actor.profile.has_cuda])]

    def rate(self, seconds: float) -> float:
        return self._job([_for(seconds, self._shard) for _ in self._threads])

    def shapes(self, seconds: float) -> Shapes:
        """Prompts of every length give nearly every batch a new shape, which must not cost more than a known one."""
        self._job([[self._shard()] for _ in self._threads])  # a thread's first call sets up its libraries
        sides = [itertools.tee(_for(seconds, self._long_shard)) for _ in self._threads]
        new, repeated = (self._job(shards) for shards in zip(*sides, strict=True))
        return Shapes(new, repeated, f"{self._actor.engine.precision}, {len(self._threads)} threads")

    def _shard(self) -> list[str]:
        return list(itertools.islice(self._prompts, self._random.randint(self._count // 2, 3 * self._count // 2)))

    def _long_shard(self) -> list[str]:
        """As many words, in fewer and longer prompts."""
        captions, prompts = self._shard(), []
        while captions:
            length = self._random.randint(1, _MOST_JOINED)
            prompts.append(", ".join(captions[:length]))
            del captions[:length]
        return prompts

    def _job(self, shards: Sequence[Iterable[list[str]]]) -> float:
        """Prompts per second, while each thread encodes its own shards."""

        def encode(own: Iterable[list[str]]) -> int:
            windower = self._actor.engine.windower
            return sum(len(self._actor.encode(windower(texts).ids)[TEXT]) for texts in own)

        start = time.perf_counter()
        running = [thread.submit(encode, own) for thread, own in zip(self._threads, shards, strict=True)]
        return sum(each.result() for each in running) / (time.perf_counter() - start)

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
        from hachimi_ray.encoder.check.reference import Reference

        profile = detect_hardware_profile()
        torch.set_num_threads(profile.ct2_threads)
        checkpoint, device = open_checkpoint(ModelOptions(model=model)), "cuda" if profile.has_cuda else "cpu"
        self._reference, self._prompts = (
            Reference(checkpoint, DTYPES[precision], device),
            itertools.cycle(prompts),
        )
        self._reference.encode(prompts[:1])

    def rate(self, batch: int, seconds: float) -> float:
        start, done = time.perf_counter(), 0
        for prompts in _for(seconds, lambda: list(itertools.islice(self._prompts, batch))):
            self._reference.encode(prompts)
            done += batch
        return done / (time.perf_counter() - start)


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


def changing_shapes(family: str, size: str, layers: int, prompts: list[str], seconds: float) -> Shapes:
    """With a small tokenizer, since the real one's embedding table would take longer to write than the timing."""
    with tempfile.TemporaryDirectory() as folder:
        return Ours(str(generate_family(Path(folder), family, size=size, layers=layers)), prompts).shapes(seconds)


def int8_peak_bytes(size: str, layers: int | None, prompts: list[str]) -> int:
    """The most memory that FLUX.1's encoders take in int8, while they are calibrated, loaded and run."""
    with generated("flux1", size, layers) as model:
        return in_fresh_process(_int8_peak_bytes, model, prompts)


def _int8_peak_bytes(model: str, prompts: list[str]) -> int:
    actor = _actor(model, quantize="int8")
    actor.encode(actor.engine.windower(prompts[: 2 * actor.engine.batch_size]).ids)
    return torch.cuda.max_memory_reserved() if actor.profile.has_cuda else peak_host_bytes()


def run(
    only: Sequence[str] = ("wan", "z-image", "flux1", "int8"),
    size: str = "full",
    layers: int | None = None,
    prompts: Path = CAPTIONS,
    seconds: float = 5,
) -> Iterator[targets.Target]:
    texts, results = captions(prompts, 5000), {}
    print_hardware("Model: random weights")
    for family in (name for name in only if name != "int8"):
        results[family] = speed(family, size, layers or layers_that_fit(family, size), texts, seconds)
    print_table(
        ["family", "ours, prompts/s", "diffusers", "lead", "stored share", "setting"],
        [(name, *(f"{figure:.4g}" for figure in each[:-1]), each.setting) for name, each in results.items()],
    )
    peak = int8_peak_bytes(size, layers, texts) / 1e9 if "int8" in only else None
    leads, share = {name: each.lead for name, each in results.items()}, "wan" in results and results["wan"].stored_share
    return targets.families(leads, share or None, peak)
