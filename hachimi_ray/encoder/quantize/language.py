"""Calibrates and quantizes a language model. The CLIP encoders beside it are small, and are left as they are."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from hachimi_ray.encoder.parts import START, text_parts
from hachimi_ray.encoder.quantize.fidelity import Compared, fidelity_report
from hachimi_ray.errors import CheckpointError
from hachimi_ray.models.language import LanguageModel
from hachimi_ray.models.loading import Convert, empty_language_model, linear_names, load_blocks
from hachimi_ray.quantization.calibration import Observer
from hachimi_ray.quantization.int8 import has_onednn
from hachimi_ray.quantization.linear import Smoothing, column_sizes
from hachimi_ray.quantization.methods import LINEARS
from hachimi_ray.quantization.rotation import RotatedInt8Linear
from hachimi_ray.text.windows import ABSENT

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.encoders.encoder_set import EncoderSet
    from hachimi_ray.encoder.quantize.samples import Sample
    from hachimi_ray.families.family import Backend, Layout

log = logging.getLogger(__name__)

_BATCH_TOKENS = 512
_CALIBRATION_ROWS = 128  # of each window. The rest is mostly padding, and would take four times as long.
_SECONDS_BETWEEN_NOTICES = 10


@dataclass
class _Batch:
    """Windows on their way through the blocks."""

    windows: np.ndarray  # their numbers
    real: Tensor  # bool [B, rows of x]
    x: Tensor
    context: Any


@torch.no_grad()
def calibrate_language_model(
    checkpoint: EncoderSet, method: str, sample: Sample, device: torch.device
) -> tuple[bytes, Tensor]:
    """The calibration, and the model's exact outputs [N, max_length, width] for the held-out windows.

    All windows pass through one fp32 block at a time, so this needs less memory than the quantized model. The
    calibration is safetensors named `<block>.<layer>.<statistic>`. Stores keep this format on disk.
    """
    dropped = checkpoint.blueprint.template.dropped
    seen = sample.calibration[:, -1, : dropped + min(_CALIBRATION_ROWS, checkpoint.max_length)]
    held_out = sample.held_out[:, -1, : dropped + checkpoint.max_length]
    log.info("Calibrating on %d windows, and holding out %d.", len(seen), len(held_out))
    model, last_notice = empty_language_model(checkpoint), time.monotonic()
    figures: dict[str, Tensor] = {}
    for n, block in load_blocks(model, checkpoint, device):
        if n == 0:
            watched, judged = _batches(model, seen, device), _batches(model, held_out, device)
            model.embedding.to("meta")
        block.float()
        for batch in judged:
            batch.x = model.step(block, batch.x, batch.context)
        observers = _observe(model, block, watched)
        if not all(batch.x.isfinite().all() for batch in (*watched, *judged)):
            raise CheckpointError(f"Layer {n} of the language model gives NaN or infinity: its weights are damaged.")
        for name, observer in observers.items():
            inputs = observer.range()
            assert inputs is not None
            smoothing = LINEARS[method].smoothing(inputs, column_sizes(block.get_parameter(f"{name}.weight")))
            figures |= {f"{n}.{name}.shift": smoothing.shift.cpu(), f"{n}.{name}.scale": smoothing.scale.cpu()}
        block.to("meta")
        if time.monotonic() - last_notice > _SECONDS_BETWEEN_NOTICES:
            log.info("Calibrating: layer %d of %d.", n + 1, len(model.blocks))
            last_notice = time.monotonic()
    exact = torch.zeros(len(held_out), checkpoint.max_length, model.config.width)
    for batch in judged:
        rows = model.end(batch.x).cpu()
        exact[batch.windows, : rows.shape[1]] = rows
    return safetensors.torch.save(figures), exact


def _batches(model: LanguageModel, ids: np.ndarray, device: torch.device) -> list[_Batch]:
    lengths, batches = (ids != ABSENT).sum(1), []
    left = np.argsort(-lengths, kind="stable")
    while len(left):
        windows, left = np.split(left, [max(1, _BATCH_TOKENS // lengths[left[0]])])
        own = torch.tensor(ids[windows, : lengths[windows[0]]], device=device)
        x, context = model.begin(own)
        batches.append(_Batch(windows, own[:, -x.shape[1] :] != ABSENT, x, context))
    return batches


def _observe(model: LanguageModel, block: nn.Module, batches: list[_Batch]) -> dict[str, Observer]:
    observers = {name: Observer() for name in linear_names(block)}
    for batch in batches:
        hooks = [
            block.get_submodule(name).register_forward_pre_hook(
                lambda _, inputs, observer=observer, real=batch.real: observer.add(inputs[0][real])
            )
            for name, observer in observers.items()
        ]
        batch.x = model.step(block, batch.x, batch.context)
        for hook in hooks:
            hook.remove()
    return observers


@torch.no_grad()
def measure_language_model(
    backend: Backend, checkpoint: EncoderSet, layout: Layout, sample: Sample, exact: Tensor, device: torch.device
) -> dict[str, Any]:
    """The fidelity report, for the language model's rows of the output. `exact` is from `calibrate_language_model`."""
    got, first = torch.zeros_like(exact), layout.rows - layout.max_length
    for n, (ids, rows) in enumerate(zip(sample.held_out, layout.rows_in(sample.held_out), strict=True)):
        text, *_ = backend(torch.tensor(ids[None, :, : layout.ids_for(rows)], device=device))
        got[n, : rows - first] = text[0, first:].cpu()
    parts = {}
    for name, part in text_parts(checkpoint, layout, sample.held_out).items():
        if name != START and (rows := torch.tensor(part.rows[:, first:])).any():
            parts[name] = Compared(got[rows], exact[rows], rows.nonzero()[:, 0])
    return fidelity_report(parts, sample.prompts)


def quantizing(method: str, calibration: bytes) -> Convert:
    figures = safetensors.torch.load(calibration)

    def convert(name: str, linear: nn.Linear, dtype: torch.dtype) -> nn.Module:
        smoothing = Smoothing(figures[f"{name}.shift"], figures[f"{name}.scale"])
        if method != "int8":
            return LINEARS[method].from_float(linear.weight, linear.bias, smoothing)
        quantized = RotatedInt8Linear(linear.weight, linear.bias, smoothing)
        if linear.weight.device.type == "cpu" and has_onednn():
            quantized.int8.pack()
        return quantized

    return convert
