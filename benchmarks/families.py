"""The families that have a language model: speed beside their peers, the store's size, and the memory of int8.

The weights are random and have the real widths. By default there are as many layers as let all contenders stay in
memory, so that they can be timed in turns. The peers run in our precision, each at its fastest batch size.

Each family is a section, and qwen-image runs only if it is named. int8 is the peak memory of FLUX.1's encoders.
"""

import itertools
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks import targets
from benchmarks.cache import CAPTIONS
from benchmarks.ceilings import LanguageMatmuls
from benchmarks.language_peers import DIFFUSERS, OPENVINO, TRANSFORMERS, Peers
from benchmarks.processes import Worker, in_fresh_process, peak_host_bytes
from benchmarks.report import print_hardware, print_table
from hachimi_ray.actor import EncoderActor
from hachimi_ray.checkpoint.configs import LanguageConfig
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder.selection import resolve_spec
from hachimi_ray.errors import HachimiError
from hachimi_ray.families.family import TEXT
from hachimi_ray.families.registry import FAMILIES
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.hardware.probe import available_memory, native_bf16
from hachimi_ray.location import Location
from hachimi_ray.options import ModelOptions
from hachimi_ray.text.windows import window_keys
from testbed.prompts import DATA, captions
from testbed.random_models import generate_family, language_config, unpack_tokenizers

SECTIONS = ("wan", "z-image", "flux1", "flux2-klein", "krea2", "anima", "chroma", "qwen-image", "int8")
_WITH_LONG_CAPTIONS = ("wan", "z-image")  # the others have the same encoders, and are timed on short ones
_REAL = dict(FAMILIES)
_MOST_JOINED = 24  # captions in one prompt, which then has about 400 tokens
_LONG = (6, 18)  # the fewest and the most captions in a long one
_SPARE_BYTES = 1.5e9  # for each contender, beside its weights
_THREADS = {False: 2, True: 4}  # by whether there is a GPU. A job's actor has as many, each with a shard.
_SHARD_BATCHES = {False: 1, True: 2}  # likewise
_MOST_ERROR = 0.05  # of a peer against us. Rounding gives far less, and a wrong layer or mask far more.
_PARTS = {"matmul": ("linear", "aten::mm", "aten::addmm"), "attention": ("attention",)}  # words in operations' names


class Speed(NamedTuple):
    family: str
    captions: str  # short or long
    ours: float  # prompts per second
    peers: dict[str, float]
    leads: dict[str, float]  # for each peer, the median of the rounds' ratios
    ceilings: dict[str, float]  # each library's best FLOP/s in a matrix multiplication
    of_ceilings: dict[str, float]  # our share of that, counting the linear layers' work for each row of output
    parts: dict[str, float]  # the shares of our time
    stored_share: float  # a shard's size, over that of fp16 rows padded to --max-length
    setting: str

    @property
    def of_ceiling(self) -> float:
        """The targets are set against oneDNN, where that runs."""
        return self.of_ceilings.get("oneDNN", self.of_ceilings["torch"])


class Shapes(NamedTuple):
    new: float  # rows per second, on shards that the encoder has not seen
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


def _joined(captions: list[str], fewest: int, most: int, draw: random.Random) -> list[str]:
    """As many words, in fewer and longer prompts."""
    left = iter(captions)
    return list(iter(lambda: ", ".join(itertools.islice(left, draw.randint(fewest, most))), ""))


class Ours:
    """From text to host memory, as in a job: several threads bring shards in changing sizes. Rates are in rows."""

    def __init__(self, model: str) -> None:
        self._actor, self._random = _actor(model), random.Random(0)
        self._threads = [ThreadPoolExecutor(1) for _ in range(_THREADS[self._actor.profile.has_cuda])]

    def use(self, prompts: list[str]) -> tuple[str, float, float]:
        """Returns the precision, the mean rows of a prompt, and the stored share. This also warms the encoder up."""
        engine, layout = self._actor.engine, self._actor.spec.layout
        ids, batches = engine.windower(prompts).ids, _SHARD_BATCHES[self._actor.profile.has_cuda]
        self._prompts, rows = itertools.cycle(prompts), float(np.mean(layout.rows_in(ids)))
        self._count = max(1, int(batches * engine.batch_size * layout.nominal_rows // rows))
        ids = ids[: self._count]
        with tempfile.TemporaryDirectory() as folder:
            size = self._actor.write_shard(Location(folder), "fp16", window_keys(ids), ids)
        return engine.precision, rows, size / (2 * len(ids) * layout.rows * layout.width)

    def rate(self, seconds: float) -> float:
        return self._job([_for(seconds, self._shard) for _ in self._threads])

    def embeddings(self, prompts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The language model's ids, and all real rows."""
        ids = self._actor.engine.windower(prompts).ids
        return ids[:, -1], np.concatenate(self._actor.encode(ids)[TEXT], dtype=np.float32)

    def parts(self) -> dict[str, float]:
        """The shares of the time in torch's operations, over one shard. On a GPU, that is the time of their kernels."""
        on_gpu, times = self._actor.profile.has_cuda, Counter(dict.fromkeys((*_PARTS, "other"), 0))
        everywhere = torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
        with torch.profiler.profile(experimental_config=everywhere) as profile:
            self._job([[self._shard()], *[[]] * (len(self._threads) - 1)])
        for event in profile.events():
            if event.device_type == torch.autograd.DeviceType.CPU and not event.cpu_parent and "::" in event.name:
                part = next((name for name, words in _PARTS.items() if any(w in event.name for w in words)), "other")
                times[part] += event.device_time_total if on_gpu else event.cpu_time_total
        return {name: value / times.total() for name, value in times.items()}

    def shapes(self, seconds: float) -> Shapes:
        """Prompts of every length give nearly every batch a new shape, which must not cost more than a known one."""
        self._job([[self._shard()] for _ in self._threads])  # a thread's first call sets up its libraries
        sides = [itertools.tee(_for(seconds, self._mixed_shard)) for _ in self._threads]
        new, repeated = (self._job(shards) for shards in zip(*sides, strict=True))
        return Shapes(new, repeated, f"{self._actor.engine.precision}, {len(self._threads)} threads")

    def _shard(self) -> list[str]:
        return list(itertools.islice(self._prompts, max(1, round(self._count * self._random.uniform(0.8, 1.2)))))

    def _mixed_shard(self) -> list[str]:
        return _joined(self._shard(), 1, _MOST_JOINED, self._random)

    def _job(self, shards: Sequence[Iterable[list[str]]]) -> float:
        """Rows per second, while each thread encodes its own shards."""

        def encode(own: Iterable[list[str]]) -> int:
            windower = self._actor.engine.windower
            return sum(len(text) for texts in own for text in self._actor.encode(windower(texts).ids)[TEXT])

        start = time.perf_counter()
        running = [thread.submit(encode, own) for thread, own in zip(self._threads, shards, strict=True)]
        return sum(each.result() for each in running) / (time.perf_counter() - start)


class Depth(NamedTuple):
    """The layers of a shortened language model."""

    used: int  # by the family
    taken: tuple[int, ...]  # in place of the slot's `layers`
    whole: int  # that diffusers runs


def _config(family: str, size: str) -> LanguageConfig:
    return language_config(_REAL[family].slots[-1], size)


def depth_for(family: str, layers: int) -> Depth:
    """At most `layers` are used, and as many more are unused as keep the real model's proportion.

    FLUX.2 klein uses three quarters of its layers, so it gets a multiple of three, and diffusers a third more.
    """
    slot, real = _REAL[family].slots[-1], _config(family, "full").layers
    real_used = max(slot.layers, default=real + 1 + (slot.layer or -1))
    step = real_used // np.gcd(real, real_used) if real - real_used > 1 else 1
    used = int(np.clip(layers - layers % step, step, real_used))
    taken = tuple(sorted({max(1, round(n * used / real_used)) for n in slot.layers}))
    return Depth(used, taken, round(used * real / real_used))


def _shorten(family: str, depth: Depth) -> None:
    """Make this process take a family's hidden states from the shortened model."""
    *others, slot = _REAL[family].slots
    FAMILIES[family] = replace(_REAL[family], slots=(*others, replace(slot, layers=depth.taken)))


def _shortened(family: str, depth: Depth, kind: type, *arguments: Any) -> Any:
    _shorten(family, depth)
    return kind(*arguments)


def layers_that_fit(family: str, size: str) -> int:
    """On a CPU, OpenVINO holds up to two more copies of the blocks."""
    config, profile = _config(family, size), detect_hardware_profile()
    free = profile.vram_gb * 2**30 if profile.vram_gb else available_memory()
    parameters = (free / 2 - _SPARE_BYTES) / (2 if profile.has_cuda or native_bf16() else 4)
    copies = 1.25 if profile.has_cuda else 3
    return max(1, int((parameters - config.vocab * config.width) // (copies * config.block_parameters)))


@contextmanager
def generated(family: str, size: str, depth: Depth | None) -> Iterator[str]:
    """With the real tokenizers, if they are available. It is not cached, since it takes up to 12 GB."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, archive, layers = Path(scratch), DATA / "families.tar.xz", None
        tokenizers = unpack_tokenizers(archive, folder) / family if archive.exists() else None
        if depth:
            _shorten(family, depth)
            layers = max(depth.whole, depth.used - 1 - (_REAL[family].slots[-1].layer or -1))
        yield str(generate_family(folder / "model", family, tokenizers=tokenizers, size=size, layers=layers))


def speeds(family: str, size: str, layers: int, prompts: list[str], seconds: float, rounds: int = 3) -> Iterator[Speed]:
    """For short captions, and for some families then for long ones."""
    config, depth, sets = _config(family, size), depth_for(family, layers), {"short": prompts}
    flops = 2 * depth.used * config.block_parameters  # for each row
    if family in _WITH_LONG_CAPTIONS:
        sets["long"] = _joined(prompts, *_LONG, random.Random(0))
    with generated(family, size, depth) as model, closing(Worker(_shortened, family, depth, Ours, model)) as ours:
        facts = ours.use(prompts)
        with (
            closing(Worker(_shortened, family, depth, Peers, model, facts[0], depth.whole)) as peers,
            closing(Worker(LanguageMatmuls, config, facts[0])) as matmuls,
        ):
            for name, texts in sets.items():
                precision, rows, stored_share = facts if texts is prompts else ours.use(texts)
                peers.use(texts)
                for peer in peers.names()[1:] if texts is prompts else ():
                    _require_agreement(ours, peers, peer, texts[:4])
                settings = {peer: peers.fastest(peer, seconds / 2) for peer in peers.names()}
                own, best, theirs = [], [], {peer: [] for peer in settings}
                for _ in range(rounds):
                    best.append(matmuls.rates(seconds / 4))
                    own.append(ours.rate(seconds))
                    for peer, setting in settings.items():
                        theirs[peer].append(peers.rate(peer, setting, seconds))
                ceilings = {library: [each[library] for each in best] for library in best[0]}
                used = ", ".join(f"{peer} {batch} x {streams}" for peer, (batch, streams) in settings.items())
                yield Speed(
                    family,
                    name,
                    statistics.median(own) / rows,
                    {peer: statistics.median(rates) / rows for peer, rates in theirs.items()},
                    {peer: float(np.median(np.divide(own, rates))) for peer, rates in theirs.items()},
                    {library: statistics.median(rates) for library, rates in ceilings.items()},
                    {library: flops * float(np.median(np.divide(own, rates))) for library, rates in ceilings.items()},
                    ours.parts(),
                    stored_share,
                    f"{depth.used} layers (diffusers {depth.whole}), {precision}, {rows:.1f} rows; batches: {used}",
                )


def _require_agreement(ours: Worker, peers: Worker, peer: str, prompts: list[str]) -> None:
    ids, wanted = ours.embeddings(prompts)
    if not (error := np.linalg.norm(peers.embeddings(peer, ids) - wanted) / np.linalg.norm(wanted)) < _MOST_ERROR:
        raise HachimiError(f"{peer} differs from our encoder by {error:.2g}, so they don't do the same work.")


def changing_shapes(family: str, size: str, layers: int, prompts: list[str], seconds: float) -> Shapes:
    """With a small tokenizer, since the real one's embedding table would take longer to write than the timing."""
    with tempfile.TemporaryDirectory() as folder:
        ours = Ours(str(generate_family(Path(folder), family, size=size, layers=layers)))
        ours.use(prompts)
        return ours.shapes(seconds)


def int8_peak_bytes(size: str, layers: int | None, prompts: list[str]) -> int:
    """The most memory that FLUX.1's encoders take in int8, while they are calibrated, loaded and run."""
    with generated("flux1", size, depth_for("flux1", layers) if layers else None) as model:
        return in_fresh_process(_int8_peak_bytes, model, prompts)


def _int8_peak_bytes(model: str, prompts: list[str]) -> int:
    actor = _actor(model, quantize="int8")
    actor.encode(actor.engine.windower(prompts[: 2 * actor.engine.batch_size]).ids)
    return torch.cuda.max_memory_reserved() if actor.profile.has_cuda else peak_host_bytes()


def _row(speed: Speed) -> list[str]:
    peers = (
        f"{speed.peers[peer]:.4g} ({speed.leads[peer]:.3g})" if peer in speed.peers else ""
        for peer in (DIFFUSERS, TRANSFORMERS, OPENVINO)
    )
    parts = ", ".join(f"{name} {share:.1%}" for name, share in speed.parts.items())
    ceiling = ", ".join(
        f"{speed.of_ceilings[library]:.1%} of {library}'s {rate / 1e9:,.0f} GFLOP/s"
        for library, rate in speed.ceilings.items()
    )
    name = f"{speed.family}, {speed.captions}"
    return [name, f"{speed.ours:.4g}", *peers, ceiling, parts, f"{speed.stored_share:.3g}", speed.setting]


def run(
    only: Sequence[str] = tuple(name for name in SECTIONS if name != "qwen-image"),
    size: str = "full",
    layers: int | None = None,
    prompts: Path = CAPTIONS,
    seconds: float = 5,
    rounds: int = 3,
) -> Iterator[targets.Target]:
    texts, results = captions(prompts, 5000), []
    print_hardware("Model: random weights. Rates are in prompts/s, with our lead over each peer in brackets")
    for family in (name for name in only if name != "int8"):
        results += speeds(family, size, layers or layers_that_fit(family, size), texts, seconds, rounds)
    header = [
        "",
        "ours",
        DIFFUSERS,
        TRANSFORMERS,
        OPENVINO,
        "of the best matmul",
        "our time",
        "stored share",
        "setting",
    ]
    print_table(header, map(_row, results))
    peak = int8_peak_bytes(size, layers, texts) / 1e9 if "int8" in only else None
    figures = {(each.family, each.captions): (each.leads, each.of_ceiling) for each in results}
    share = next((each.stored_share for each in results if each.family == "wan"), None)
    return targets.families(figures, share, peak, detect_hardware_profile().has_cuda)
