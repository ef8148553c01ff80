"""The encoders that `race` times. Each is built inside a `Worker`."""

import itertools
import math
import statistics
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.ceilings import calls_per_second
from benchmarks.processes import in_fresh_process, peak_host_bytes
from hachimi_ray import Encoder
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder.backends.load import DTYPES
from hachimi_ray.encoder.check.reference import Reference
from hachimi_ray.encoder.engine import Engine
from hachimi_ray.encoder.identity import EncoderSpec
from hachimi_ray.encoder.selection import resolve_spec
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.options import ModelOptions
from hachimi_ray.text.clip_windows import ClipWindower

Setting = dict[str, str]
CPU_BATCHES = ("8", "4", "6", "12", "16")  # multiples of 3 fill oneDNN's tiles best
_GPU_BATCHES = ("256", "96", "512")


class Contender(ABC):
    prompts: list[str]
    setting: Setting

    def choices(self) -> dict[str, Sequence[str]]:
        """The values that a sweep tries for each setting, with the most promising first."""
        return {}

    @abstractmethod
    def configure(self, setting: Setting) -> None:
        """Apply a setting, and do any set-up that timings must exclude. Called before anything is encoded."""

    def describe(self) -> Setting:
        return self.setting

    @abstractmethod
    def embeddings(self, count: int) -> list[np.ndarray]:
        """Text and pooled embeddings of the first `count` prompts."""

    @abstractmethod
    def rate(self, seconds: float) -> float:
        """Prompts per second, over at least `seconds`."""

    def peak_bytes(self) -> tuple[int, int | None]:
        """The peak host memory, and the peak GPU memory that torch reserved."""
        return peak_host_bytes(), torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else None

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Lets a benchmark take a measurement of its own in the contender's process."""
        return function(self, *arguments)


class Ours(Contender):
    """Our encoder with the options in `variant` and defaults for the rest. Its settings are never swept."""

    def __init__(self, model: str, prompts: list[str], variant: str = "") -> None:
        self.prompts, self.options, self.last_rate = prompts, {"model": model}, 0.0
        self.timed = 0  # prompts. Each timing goes on to new ones, whose beginnings the encoder can't have kept.
        for word in filter(None, variant.split("-")):
            option = "precision" if word in DTYPES else "backend" if word in ("torch", "ctranslate2") else "quantize"
            self.options[option] = word

    def configure(self, setting: Setting) -> None:
        batch_size = int(setting["batch"]) if "batch" in setting else None
        if "quantize" in self.options:  # as in a job, calibration does not count towards the encoder's memory
            spec = in_fresh_process(_calibrated, ModelOptions(**self.options))
            spec = replace(spec, options=replace(spec.options, batch_size=batch_size))
            self.encoder = Encoder(Engine(spec, detect_hardware_profile()))
        else:
            self.encoder = Encoder.load(**self.options, batch_size=batch_size)
        self.engine = self.encoder._engine
        self.ids = self.engine.windower(self.prompts).ids
        self.rate(0)

    def describe(self) -> Setting:
        engine = self.engine
        method = {"method": engine.spec.method} if engine.spec.method else {}
        return method | {"backend": engine.spec.backend, "precision": engine.precision, "batch": str(engine.batch_size)}

    def embeddings(self, count: int) -> list[np.ndarray]:
        """The embeddings after rounding to fp16, as a store keeps them."""
        return [output.float().numpy() for output in self.engine.encode_windows(self.ids[:count])]

    def rate(self, seconds: float) -> float:
        """Timed from token ids to checked embeddings in host memory. As in a job, a call has several batches."""
        size, most = self.engine.batch_size, len(self.ids) // self.engine.batch_size
        if self.engine.device.type == "cpu":  # about as many as take `seconds`
            most = min(most, max(1, math.ceil(seconds * self.last_rate / size)))
        calls = batches(np.roll(self.ids, -self.timed, axis=0), size := size * most)
        least = seconds / 2 if self.engine.device.type == "cpu" else seconds
        self.last_rate = size * calls_per_second(lambda: self.engine.encode_windows(next(calls)), least)
        self.timed += max(size, math.ceil(least * self.last_rate))
        return self.last_rate

    def latency(self, seconds: float) -> float:
        return _latency(self.encoder.encode, self.prompts, seconds)


def _calibrated(options: ModelOptions) -> EncoderSpec:
    return resolve_spec(options, open_checkpoint(options))


class BothEncoders(torch.nn.Module):
    """What diffusers' `encode_prompt` does after tokenizing."""

    def __init__(self, encoders: Sequence[torch.nn.Module]) -> None:
        super().__init__()
        self.encoders = torch.nn.ModuleList(encoders)

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:  # ids: [batch, encoders, 77]
        outputs = [encoder(ids[:, i], output_hidden_states=True) for i, encoder in enumerate(self.encoders)]
        return torch.cat([output.hidden_states[-2] for output in outputs], dim=-1), outputs[-1][0]


class Diffusers(Contender):
    """diffusers' encoders. Their results stay on the device, which favours them in the comparison."""

    def __init__(self, model: str, prompts: list[str], precision: str) -> None:
        profile = detect_hardware_profile()
        torch.set_num_threads(profile.ct2_threads)
        self.prompts, self.on_gpu = prompts, profile.has_cuda
        self.reference = Reference(
            open_checkpoint(ModelOptions(model=model)), DTYPES[precision], "cuda" if self.on_gpu else "cpu"
        )
        self.ids = torch.from_numpy(token_ids(model, prompts)).to(self.reference.device)
        self.forward: Callable[[Tensor], tuple[Tensor, Tensor]] = BothEncoders(self.reference.encoders)
        with torch.inference_mode():
            self.forward(self.ids[:1])  # the first call reads the weights from disk

    def choices(self) -> dict[str, Sequence[str]]:
        return {"batch": _GPU_BATCHES if self.on_gpu else CPU_BATCHES}

    def configure(self, setting: Setting) -> None:
        self.setting, self.size = setting, int(setting["batch"])
        if self.on_gpu:
            self.rate(0)

    @torch.inference_mode()
    def embeddings(self, count: int) -> list[np.ndarray]:
        outputs = [self.forward(self.ids[n : n + self.size]) for n in range(0, count, self.size)]
        return [torch.cat(parts)[:count].float().cpu().numpy() for parts in zip(*outputs, strict=True)]

    @torch.inference_mode()
    def rate(self, seconds: float) -> float:
        calls = batches(self.ids, self.size)
        try:
            return self.size * calls_per_second(lambda: self.forward(next(calls)), seconds)
        except torch.OutOfMemoryError:  # the sweep then takes a smaller batch
            return 0.0

    def latency(self, seconds: float) -> float:
        return _latency(lambda prompt: self.reference.encode([prompt]), self.prompts, seconds)


class Compiled(Diffusers):
    def __init__(self, model: str, prompts: list[str], precision: str) -> None:
        super().__init__(model, prompts, precision)
        if self.on_gpu:
            self.forward = torch.compile(self.forward, dynamic=False)
        else:  # a CPU has no launch overhead to save, and takes minutes to compile the whole model
            for encoder in self.reference.encoders:
                for layer in getattr(encoder, "text_model", encoder).encoder.layers:
                    layer.forward = torch.compile(layer.forward, dynamic=False)

    def choices(self) -> dict[str, Sequence[str]]:
        return {"batch": super().choices()["batch"][:1]}  # each size needs another compilation

    def configure(self, setting: Setting) -> None:
        super().configure(setting)
        self.rate(0)


class Script(Diffusers):
    """The plain script: `encode_prompt`, then one file per prompt."""

    def choices(self) -> dict[str, Sequence[str]]:
        return {"batch": ("4",)}

    def rate(self, seconds: float) -> float:
        calls, numbers = batches(self.prompts, self.size), itertools.count()
        with tempfile.TemporaryDirectory() as out:

            def step() -> None:
                for text, pooled in zip(*self.reference.encode(next(calls)), strict=True):
                    tensors = {"text_embeds": text[None].half(), "pooled_text_embeds": pooled[None].half()}
                    save_file(tensors, f"{out}/{next(numbers):05d}.safetensors")

            return self.size * calls_per_second(step, seconds)


def token_ids(model: str, prompts: Sequence[str]) -> np.ndarray:  # int64 [prompts, encoders, 77]
    return ClipWindower(open_checkpoint(ModelOptions(model=model)).tokenizers)(list(prompts)).ids.astype(np.int64)


def batches(items: Any, size: int) -> Iterator[Any]:
    return itertools.cycle([items[n : n + size] for n in range(0, len(items) - size + 1, size)])


def _latency(encode: Callable[[str], object], prompts: list[str], seconds: float) -> float:
    """The median time from one new prompt's text to its embedding in host memory."""
    encode(prompts[0])
    times: list[float] = []
    for prompt in prompts[1:]:
        start = time.perf_counter()
        encode(prompt)
        times.append(time.perf_counter() - start)
        if len(times) >= 3 and sum(times) > seconds:
            break
    return statistics.median(times)
