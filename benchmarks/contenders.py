"""The encoders that `speed` times. Each is built inside a `Worker`."""

import itertools
import statistics
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.ceilings import calls_a_second
from benchmarks.processes import peak_host_bytes
from hachimi_ray import Encoder
from hachimi_ray.checkpoint.open import open_checkpoint
from hachimi_ray.encoder.engine import DTYPES
from hachimi_ray.encoder.reference import Reference
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.options import ModelOptions
from hachimi_ray.text.windows import Windower


class Contender(ABC):
    prompts: list[str]

    @abstractmethod
    def encode_one(self, prompt: str) -> object: ...

    def latency(self, seconds: float) -> float:
        """The median time from one new prompt's text to its embedding in host memory."""
        self.encode_one(self.prompts[0])
        times: list[float] = []
        for prompt in self.prompts[1:]:
            start = time.perf_counter()
            self.encode_one(prompt)
            times.append(time.perf_counter() - start)
            if len(times) >= 3 and sum(times) > seconds:
                break
        return statistics.median(times)

    def peak_bytes(self) -> tuple[int, int | None]:
        """In host memory, and reserved by torch on the GPU."""
        return peak_host_bytes(), torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else None

    def free_device_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0]


class Ours(Contender):
    def __init__(self, model: str, prompts: list[str], batch_size: int | None = None) -> None:
        self.prompts = prompts
        self.encoder = Encoder.load(model, batch_size=batch_size)
        self.engine = self.encoder._engine
        self.ids = self.engine.windower(prompts).ids

    def setting(self) -> tuple[str, int]:
        return self.engine.precision, self.engine.batch_size

    def embeddings(self, count: int) -> list[np.ndarray]:
        """As they are stored, in fp16."""
        outputs = self.engine.encode_windows(self.ids[: max(count, self.engine.batch_size)])
        return [output[:count].float().numpy() for output in outputs]

    def rate(self, seconds: float) -> float:
        """From token ids to checked embeddings in host memory. On a GPU a call holds about a shard."""
        size = self.engine.batch_size
        if self.engine.device.type == "cuda":
            size *= len(self.ids) // size
            self.engine.encode_windows(self.ids[:size])
        batches = _batches(self.ids, size)
        return size * calls_a_second(lambda: self.engine.encode_windows(next(batches)), seconds)

    def encode_one(self, prompt: str) -> object:
        return self.encoder.encode(prompt)


class Diffusers(Contender):
    def __init__(self, model: str, prompts: list[str], precision: str, compiled: bool = False) -> None:
        profile, options = detect_hardware_profile(), ModelOptions(model=model)
        torch.set_num_threads(profile.ct2_threads)
        self.prompts = prompts
        self.reference = Reference(options, DTYPES[precision], "cuda" if profile.has_cuda else "cpu")
        ids = Windower(open_checkpoint(options).tokenizers)(prompts).ids
        self.ids = torch.from_numpy(ids).long().to(self.reference.device)
        self.forward: Callable[[Tensor], tuple[Tensor, Tensor]] = self._forward
        if compiled and profile.has_cuda:
            self.forward = torch.compile(self._forward, dynamic=False)
        elif compiled:  # a CPU has no launch cost to save, and takes minutes to compile the whole model
            for encoder in self.reference.encoders:
                for layer in getattr(encoder, "text_model", encoder).encoder.layers:
                    layer.forward = torch.compile(layer.forward, dynamic=False)

    def _forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """What `encode_prompt` does after tokenizing. The result stays on the device."""
        outputs = [encoder(ids[:, i], output_hidden_states=True) for i, encoder in enumerate(self.reference.encoders)]
        return torch.cat([output.hidden_states[-2] for output in outputs], dim=-1), outputs[-1][0]

    @torch.inference_mode()
    def embeddings(self, count: int, batch_size: int) -> list[np.ndarray]:
        batches = [self.forward(self.ids[n : n + batch_size]) for n in range(0, count, batch_size)]
        return [torch.cat(parts)[:count].float().cpu().numpy() for parts in zip(*batches, strict=True)]

    @torch.inference_mode()
    def rate(self, seconds: float, batch_size: int) -> float:
        batches = _batches(self.ids, batch_size)
        return self._timed(lambda: self.forward(next(batches)), batch_size, seconds)

    def script_rate(self, seconds: float, batch_size: int, folder: Path) -> float:
        """The plain script: `encode_prompt`, then one file a prompt."""
        batches, numbers = _batches(self.prompts, batch_size), itertools.count()
        with tempfile.TemporaryDirectory(dir=folder) as out:

            def step() -> None:
                for text, pooled in zip(*self.reference.encode(next(batches)), strict=True):
                    tensors = {"text_embeds": text[None].half(), "pooled_text_embeds": pooled[None].half()}
                    save_file(tensors, f"{out}/{next(numbers):05d}.safetensors")

            return self._timed(step, batch_size, seconds)

    def _timed(self, step: Callable[[], object], batch_size: int, seconds: float) -> float:
        try:
            if self.reference.device.type == "cuda":
                step()
            return batch_size * calls_a_second(step, seconds)
        except torch.OutOfMemoryError:
            return 0.0

    def encode_one(self, prompt: str) -> object:
        return self.reference.encode([prompt])


def _batches(items, size):
    return itertools.cycle([items[n : n + size] for n in range(0, len(items) - size + 1, size)])
