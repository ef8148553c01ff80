"""Times the chosen encoders in turns, each in its own process, and compares the first with the others.

Contenders:
  ours                                  what a user gets without flags
  baseline                              the same from the source in --baseline
  ours-PRECISION, ours-METHOD           with --precision fp32|bf16|fp16, or --quantize int8|int4|fp8
  ours-int8-torch, ours-int8-ctranslate2, ours-fp32-ctranslate2      the same with --backend
  diffusers-PRECISION                   transformers' two models, called as `encode_prompt` calls them
  compiled-PRECISION                    the same under torch.compile
  script-PRECISION                      `encode_prompt`, then one file per prompt
  openvino-fp32, openvino-bf16
  openvino-w8, openvino-w8a8            NNCF's int8: dynamic activations, or static ones with SmoothQuant

A peer's settings are swept once per machine and model, and the best are saved in the cache folder.
To fix some, add them to its name: openvino-bf16:batch=8,streams=2,shape=static or ours:batch=16.
"""

import json
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from benchmarks.cache import CAPTIONS, cache_folder, model_digest, model_of
from benchmarks.contenders import Compiled, Contender, Diffusers, Ours, Script, Setting
from benchmarks.openvino_peer import OpenVino
from benchmarks.processes import Worker
from benchmarks.report import hardware_line, print_heading, print_table, shown_rate
from hachimi_ray.encoder.backends.load import DTYPES
from hachimi_ray.encoder.sizing import resolve_precision
from hachimi_ray.errors import InputError
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.hardware.probe import native_bf16
from hachimi_ray.hashing import digest
from testbed.prompts import captions

PROMPTS = 1536  # a multiple of every batch size that is swept
_OUR_VARIANTS = ("", *DTYPES, "int8", "int4", "fp8", "int8-torch", "int8-ctranslate2", "fp32-ctranslate2")
# Each kind's class, its variants, and the settings that can be fixed.
_KINDS: dict[str, tuple[type[Contender], Sequence[str], Sequence[str]]] = {
    "ours": (Ours, _OUR_VARIANTS, ("batch",)),
    "baseline": (Ours, _OUR_VARIANTS, ("batch",)),
    "diffusers": (Diffusers, tuple(DTYPES), ("batch",)),
    "compiled": (Compiled, tuple(DTYPES), ("batch",)),
    "script": (Script, tuple(DTYPES), ("batch",)),
    "openvino": (OpenVino, ("fp32", "bf16", "w8", "w8a8"), ("batch", "streams", "shape", "precision", "group")),
}


@dataclass
class Result:
    name: str
    skipped: str = ""  # the reason
    worker: Worker | None = None  # alive until the race's block ends
    setting: Setting = field(default_factory=dict)
    errors: tuple[float, ...] = ()  # of the text without row 0, and of the pooled vector
    rates: list[float] = field(default_factory=list)  # one per round
    host_bytes: int | None = None
    device_bytes: int | None = None

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    def ratios(self, other: "Result") -> list[float]:
        return [mine / theirs for mine, theirs in zip(self.rates, other.rates, strict=True)]

    def lead(self, other: "Result") -> float:
        """The median ratio of this rate to the other's. Each ratio pairs timings from one round, to cancel drift."""
        return statistics.median(self.ratios(other))


@contextmanager
def race(
    names: Sequence[str],
    model: str,
    prompts: list[str],
    *,
    rounds: int = 5,
    seconds: float = 3,
    compared: int | None = None,
    sweep_again: bool = False,
    sweep_seconds: float = math.inf,
    baseline: Path | None = None,
) -> Iterator[dict[str, Result]]:
    """Load the contenders, measure their errors on `compared` prompts, and time them in turns.

    A peer's sweep is cut short after `sweep_seconds`.
    """
    entries = {name: parse(name) for name in names}
    results = {name: Result(name, skipped=obstacle(name)) for name in entries}
    running = [result for result in results.values() if not result.skipped]
    compared = compared or (96 if detect_hardware_profile().has_cuda else 8)
    exact = _exact_embeddings(model, prompts[:compared]) if running else []
    with ExitStack() as workers:
        for result in running:
            say(f"loading {result.name}")
            kind, variant, fixed = entries[result.name]
            with _importing_from(baseline if kind == "baseline" else None):
                worker = result.worker = workers.enter_context(
                    closing(Worker(_KINDS[kind][0], model, prompts, variant))
                )
            complete = _configure_best(worker, kind, variant, fixed, model, seconds, sweep_again, sweep_seconds)
            result.setting, result.errors = worker.describe(), errors(worker.embeddings(compared), exact)
            if not complete:  # the peer may not be at its best, and the reader of its row must know
                result.setting |= {"sweep": "unfinished"}
        for number in range(rounds):
            for result in running[:: -1 if number % 2 else 1]:  # so that a steady drift favours nobody
                result.rates.append(result.worker.rate(seconds))
            say(f"round {number + 1}: " + ", ".join(f"{each.name} {shown_rate(each.rates[-1])}" for each in running))
        for result in running:
            result.host_bytes, result.device_bytes = result.worker.peak_bytes()
        yield results


@contextmanager
def _importing_from(checkout: Path | None) -> Iterator[None]:
    """A worker inherits the search path, so one that starts here runs the checkout's package and its contenders."""
    own = list(sys.path)
    if checkout:
        sys.path.insert(0, str(checkout.resolve()))
    try:
        yield
    finally:
        sys.path[:] = own


def default_precision() -> str:
    return resolve_precision("auto", torch.device("cuda" if detect_hardware_profile().has_cuda else "cpu"))


def parse(name: str) -> tuple[str, str, Setting]:
    """A contender's kind, variant and fixed settings."""
    head, _, tail = name.partition(":")
    kind, _, variant = head.partition("-")
    if kind not in _KINDS or variant not in _KINDS[kind][1]:
        raise InputError(f"There is no contender {head}. `python -m benchmarks race --help` lists them.")
    fixed = {key: value for key, _, value in (pair.partition("=") for pair in tail.split(",") if pair)}
    words = {"shape": ("static", "dynamic"), "precision": ("fp32", "bf16")}
    for key, value in fixed.items():
        if key not in _KINDS[kind][2]:
            raise InputError(f"{head} has no setting {key}. It has {', '.join(_KINDS[kind][2])}.")
        if value not in words.get(key, map(str, range(1, PROMPTS + 1))):
            wanted = " or ".join(words[key]) if key in words else f"a number from 1 to {PROMPTS}"
            raise InputError(f"In {name}, {key} must be {wanted}.")
    return kind, variant, fixed


def obstacle(name: str) -> str:
    """Why the contender can't run on this machine, or "" if it can."""
    kind, variant, _ = parse(name)
    needed = {
        "ours": ["ctranslate2"] * ("ctranslate2" in variant),
        "baseline": ["ctranslate2"] * ("ctranslate2" in variant),
        "openvino": ["openvino"] + ["nncf"] * ("8" in variant),
    }
    if missing := [package for package in needed.get(kind, ["diffusers"]) if not find_spec(package)]:
        return f"{missing[0]} is not installed"
    if kind == "openvino" and detect_hardware_profile().has_cuda:
        return "OpenVINO does not run on NVIDIA GPUs"
    if kind == "openvino" and variant == "bf16" and not native_bf16():
        return "this CPU has no native bf16"
    return ""


def _configure_best(
    worker: Worker, kind: str, variant: str, fixed: Setting, model: str, seconds: float, again: bool, limit: float
) -> bool:
    """Apply the fixed settings, and the best that a sweep finds for the others. False if the sweep ran out of time."""
    choices = worker.choices() | {key: (value,) for key, value in fixed.items()}
    best, complete = {key: values[0] for key, values in choices.items()}, True
    key = [hardware_line(), detect_hardware_profile().ct2_threads, model_digest(model)]
    name = f"{'diffusers' if kind == 'compiled' else kind}-{variant}"  # compiling borrows the plain model's batch size
    file = cache_folder() / f"setting-{name}-{digest({'machine and model': key})}.json"
    if file.exists() and (kind == "compiled" or not again):
        best |= json.loads(file.read_text()) | fixed
    elif any(len(values) > 1 for values in choices.values()):

        def measure(setting: Setting) -> float:
            worker.configure(setting)
            say(f"  {shown_setting(setting)}: {shown_rate(rate := worker.rate(seconds))}")
            return rate

        best, complete = sweep(choices, measure, limit)
        if complete and not fixed:
            file.write_text(json.dumps(best))
    worker.configure(best)
    return complete


def sweep(
    choices: dict[str, Sequence[str]], measure: Callable[[Setting], float], limit: float = math.inf
) -> tuple[Setting, bool]:
    """Improve one setting at a time, in two passes. Returns the best, and whether `limit` seconds were enough."""
    best, deadline = {key: values[0] for key, values in choices.items()}, time.monotonic() + limit
    rates: dict[tuple[str, ...], float] = {}
    for key in [*choices, *choices]:
        for setting in [best | {key: value} for value in choices[key]]:
            if tuple(setting.values()) not in rates:
                if time.monotonic() >= deadline:
                    return best, False
                rates[tuple(setting.values())] = measure(setting)
                best = dict(zip(choices, max(rates, key=rates.__getitem__), strict=True))
    return best, True


def _exact_embeddings(model: str, prompts: list[str]) -> list[np.ndarray]:
    """diffusers' fp32 embeddings, computed once and cached. Without diffusers, no error is measured."""
    file = cache_folder() / f"exact-{digest({'model': model_digest(model), 'prompts': prompts})}.npz"
    if not file.exists():
        if not find_spec("diffusers"):
            return []
        say("computing the reference with diffusers in fp32")
        with closing(Worker(Diffusers, model, prompts, "fp32")) as worker:
            worker.configure({"batch": str(min(8, len(prompts)))})
            outputs = worker.embeddings(len(prompts))
        with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
            np.savez(made := Path(scratch) / file.name, *outputs)
            made.rename(file)
    with np.load(file) as arrays:
        return list(arrays.values())


def errors(actual: list[np.ndarray], exact: list[np.ndarray]) -> tuple[float, ...]:
    """Relative L2 of the text and of the pooled vector. Row 0 is left out, since its size would hide errors."""
    pairs = [(actual[0][:, 1:], exact[0][:, 1:]), (actual[1], exact[1])] if exact else []
    return tuple(float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted)) for got, wanted in pairs)


def shown_setting(setting: Setting) -> str:
    return ",".join(f"{key}={value}" for key, value in setting.items())


def shown_errors(values: Sequence[float]) -> str:
    return ", ".join(f"{error:.1e}" for error in values)


def print_results(results: dict[str, Result]) -> None:
    first, rows = next((result for result in results.values() if result.rates), None), []
    for result in results.values():
        if result.skipped:
            rows.append([result.name, f"skipped: {result.skipped}", *[""] * 6])
            continue
        each = " ".join(f"{ratio:.2f}" for ratio in first.ratios(result))
        ratios = ["", ""] if result is first else [f"{first.lead(result):.3f}", each]
        memory = [f"{size / 1e9:.1f}" if size else "" for size in (result.host_bytes, result.device_bytes)]
        setting, error = shown_setting(result.setting), shown_errors(result.errors)
        rows.append([result.name, setting, shown_rate(result.rate), *ratios, *memory, error])
    lead = f"{first.name if first else 'the first'} over it"
    print_table(["", "setting", "prompts/s", lead, "by round", "host GB", "GPU GB", "error: text, pooled"], rows)


def say(step: str) -> None:
    print(f"... {step}", file=sys.stderr, flush=True)


def run(
    contenders: Sequence[str],
    model: str | None = None,
    size: str = "full",
    prompts: Path = CAPTIONS,
    rounds: int = 5,
    seconds: float = 3,
    sweep_again: bool = False,
    baseline: Path | None = None,
) -> None:
    if "baseline" in [parse(name)[0] for name in contenders] and not (baseline and (baseline / "benchmarks").is_dir()):
        raise InputError("The contender baseline needs --baseline, with another checkout of this repository.")
    texts, model = captions(prompts, PROMPTS), model_of(model, size)
    print_heading(model)
    with race(
        contenders, model, texts, rounds=rounds, seconds=seconds, sweep_again=sweep_again, baseline=baseline
    ) as results:
        print_results(results)
