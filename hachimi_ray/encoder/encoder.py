"""A model's text encoders as a Python object, without Ray."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.conditioning import Conditioning, Origin, as_conditioning, as_conditionings, numbered
from hachimi_ray.encoder.engine import Engine
from hachimi_ray.encoder.request import Request, plan_request
from hachimi_ray.encoder.selection import resolve_spec
from hachimi_ray.families.registry import recorded_name
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.options import DEFAULT_MODEL, ModelOptions, fill
from hachimi_ray.text.windows import truncation_notice

log = logging.getLogger(__name__)


@contextlib.contextmanager
def _in_default_modes() -> Iterator[None]:
    """A training loop's autocast would otherwise lower the precision of the embeddings without notice.

    Tensors that are made in the caller's inference mode could not be filled by the encoder's other threads.
    """
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


class Encoder:
    """Turns prompts into a model's text conditioning on this machine. Threads may share one."""

    def __init__(self, engine: Engine) -> None:
        """Use `Encoder.load`."""
        self._engine = engine

    @classmethod
    @_in_default_modes()
    def load(cls, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> Encoder:
        """Load the encoders of a hub id, a diffusers folder, a single file or a quantized folder.

        `options` are the command line's model options, such as `precision="fp32"` or
        `dialect="comfyui"`. Loading sets torch's thread count from the hardware profile.
        """
        (model_options,) = fill({"model": model, **options}, ModelOptions)
        spec = resolve_spec(model_options, open_checkpoint(model_options))
        return cls(Engine(spec, detect_hardware_profile()))

    @property
    def identity(self) -> str:
        """A hash of the weights and of everything else that changes the embeddings of given token ids."""
        return self._engine.spec.identity

    @property
    def precision(self) -> str:
        """The precision of the computation: "fp32", "fp16" or "bf16"."""
        return self._engine.precision

    def encode(
        self,
        prompts: str | Iterable[str],
        prompts_2: str | Iterable[str | None] | None = None,
        negative_prompts: str | Iterable[str | None] | None = None,
    ) -> Conditioning:
        """Encode prompts into CPU tensors: fp32 if `precision="fp32"` was asked for or the family needs it, else fp16.

        `prompts_2` go to the second encoder in place of the prompts, except where they are None or "". For SDXL, a
        negative prompt of None gives zeros and "" is encoded, except that the comfyui dialect encodes both and a1111
        gives zeros for both. Other families encode both. In either list, a single item applies to all prompts.
        """
        request = plan_request(self._engine.windower, prompts, prompts_2, negative_prompts)
        return as_conditioning(*self._encode(request, padded=True))

    def encode_each(
        self,
        prompts: str | Iterable[str],
        prompts_2: str | Iterable[str | None] | None = None,
        negative_prompts: str | Iterable[str | None] | None = None,
    ) -> list[Conditioning]:
        """For each prompt, what `encode` gives for it alone. `encode` pads to the longest, which changes an image."""
        request = plan_request(self._engine.windower, prompts, prompts_2, negative_prompts)
        return as_conditionings(*self._encode(request, padded=False))

    @_in_default_modes()
    def _encode(self, request: Request, padded: bool) -> tuple[dict[str, torch.Tensor], torch.Tensor, Origin]:
        engine, spec = self._engine, self._engine.spec
        cut = int(request.truncated.sum()) + request.negatives_truncated
        if notice := truncation_notice(cut, request.clip_truncated, spec.max_tokens, spec.length_option):
            log.warning(notice)
        dtype = "float32" if spec.options.precision == "fp32" else spec.layout.dtype
        outputs = engine.encode(request.ids, dtype)
        encoded = [dict(zip(outputs, window, strict=True)) for window in zip(*outputs.values(), strict=True)]
        zeros = spec.layout.zeros(dtype)
        answer = request.answer(encoded, zeros) if padded else numbered(request.answer_each(encoded, zeros))
        # Concatenating copies, so the returned tensors share no memory with each other.
        tensors = {
            name: torch.cat([*map(torch.from_numpy, parts)]).view(shape) for name, (shape, parts) in answer.items()
        }
        tensors["windows"] = torch.tensor(request.windows)
        return (
            tensors,
            torch.tensor(request.truncated),
            Origin(spec.identity, recorded_name(spec.family), spec.layout.max_length),
        )
