"""Calibration: running the unquantized encoders once, and quantizing their layers by what was observed.

A calibration is safetensors named `<block>.<layer>.<statistic>`, after `<kind>.` for a CLIP encoder. Stores keep this
format on disk.
"""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from hachimi_ray.encoder.quantize.fidelity import HeldOutOutputs
from hachimi_ray.errors import CheckpointError
from hachimi_ray.models.loading import Convert, empty_model, linear_names, load_blocks
from hachimi_ray.models.text_model import Encoded, TextModel
from hachimi_ray.quantization.calibration import InputRange, Observer
from hachimi_ray.quantization.linear import Smoothing, column_sizes
from hachimi_ray.quantization.methods import LINEARS
from hachimi_ray.quantization.rotation import RotatedInt8Linear
from hachimi_ray.text.clip_tokenizer import ROWS
from hachimi_ray.text.windows import ABSENT

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.checkpoint import Checkpoint
    from hachimi_ray.checkpoint.stored import StoredEncoder
    from hachimi_ray.encoder.quantize.samples import CalibrationSet

log = logging.getLogger(__name__)

_BATCH_TOKENS = 640
_CALIBRATION_ROWS = 128  # of each window. The rest is mostly padding, and would take four times as long.
_SECONDS_BETWEEN_NOTICES = 10


@dataclass(frozen=True)
class LayerStatistics:
    inputs: InputRange  # of the rows that differ between prompts
    columns: Tensor  # [in], the L2 norm of each weight column
    start: tuple[Tensor, Tensor] | None  # CLIP's start row before and after the layer


@dataclass(frozen=True)
class CalibrationResult:
    layers: dict[str, LayerStatistics]
    reference: HeldOutOutputs

    def calibration(self, method: str) -> bytes:
        tensors: dict[str, Tensor] = {}
        for name, layer in self.layers.items():
            smoothing = LINEARS[method].smoothing(layer.inputs, layer.columns)
            figures = {"shift": smoothing.shift, "scale": smoothing.scale}
            if method == "int8" and layer.start:  # for CTranslate2, which has to compute row 0 with the rest
                figures |= {"peak": layer.inputs.peak, "start_in": layer.start[0], "start_out": layer.start[1]}
            tensors |= {f"{name}.{figure}": value.to("cpu", copy=True) for figure, value in figures.items()}
        return safetensors.torch.save(tensors)


@dataclass
class _Batch:
    """Windows on their way through the blocks."""

    windows: np.ndarray  # their numbers
    x: Tensor
    context: Any


@torch.no_grad()
def run_calibration(checkpoint: Checkpoint, sample: CalibrationSet, device: torch.device) -> CalibrationResult:
    """All windows pass through one fp32 block at a time, so this needs no more memory than the quantized encoders."""
    log.info("Calibrating on %d windows, and holding out %d.", len(sample.calibration), len(sample.held_out))
    layers: dict[str, LayerStatistics] = {}
    hidden, pooled = [], []
    for stored in checkpoint.quantizable:
        i, dropped = checkpoint.family.id_rows.index(stored.slot.kind), stored.slot.template.dropped
        rows = ROWS if stored.slot.is_clip else checkpoint.max_length
        seen = sample.calibration[:, i, : dropped + min(_CALIBRATION_ROWS, rows)]
        exact = _calibrate(stored, seen, sample.held_out[:, i, : dropped + rows], device, layers)
        if exact.hidden is not None:
            hidden.append(exact.hidden[:, 1:] if stored.slot.is_clip else exact.hidden)
        pooled += [] if exact.pooled is None else [exact.pooled]
    outputs = torch.cat(hidden, dim=-1), torch.cat(pooled, dim=-1) if pooled else None
    return CalibrationResult(layers, HeldOutOutputs(torch.tensor(sample.held_out), sample.prompts, *outputs))


def _calibrate(
    stored: StoredEncoder,
    seen: np.ndarray,
    held_out: np.ndarray,
    device: torch.device,
    layers: dict[str, LayerStatistics],
) -> Encoded:
    """Add the statistics of the windows `seen` to `layers`, and return the exact outputs for those `held_out`."""
    model, last_notice = empty_model(stored), time.monotonic()
    for n, block in load_blocks(model, stored, device):
        if n == 0:
            watched, judged = _batches(model, seen, device), _batches(model, held_out, device)
            model.get_submodule(model.table).to("meta")
        block.float()
        for batch in judged:
            batch.x = model.step(block, batch.x, batch.context)
        observers = _observe(model, block, watched)
        if not all(batch.x.isfinite().all() for batch in (*watched, *judged)):
            raise CheckpointError(
                f"Layer {n} of {stored.slot.title} gives NaN or infinity in fp32: its weights or a LoRA are damaged."
            )
        for name, observer in observers.items():
            inputs, columns = observer.range(), column_sizes(block.get_parameter(f"{name}.weight"))
            assert inputs is not None
            start = block.start_trace[name] if stored.slot.is_clip else None
            layers[f"{_prefix(stored)}{n}.{name}"] = LayerStatistics(inputs, columns, start)
        block.to("meta")
        if time.monotonic() - last_notice > _SECONDS_BETWEEN_NOTICES:
            log.info("Calibrating: layer %d of %d of %s.", n + 1, len(model.blocks), stored.slot.title)
            last_notice = time.monotonic()
    rows = held_out.shape[1] - stored.slot.template.dropped
    order = np.argsort(np.concatenate([batch.windows for batch in judged]))
    hidden, pooled = zip(*(model.end(batch.x, batch.context) for batch in judged), strict=True)
    return Encoded(
        torch.cat([pad(each.cpu(), (0, 0, 0, rows - each.shape[1])) for each in hidden])[order]
        if stored.slot.layer
        else None,
        torch.cat(pooled).cpu()[order] if stored.slot.pooled else None,
    )


def _batches(model: TextModel, ids: np.ndarray, device: torch.device) -> list[_Batch]:
    lengths, batches = (ids != ABSENT).sum(1), []
    left = np.argsort(-lengths, kind="stable")
    while len(left):
        windows, left = np.split(left, [max(1, _BATCH_TOKENS // max(1, lengths[left[0]]))])
        own = torch.tensor(ids[windows, : max(1, lengths[windows[0]])], device=device)
        batches.append(_Batch(windows, *model.begin(own)))
    return batches


def _observe(model: TextModel, block: nn.Module, batches: list[_Batch]) -> dict[str, Observer]:
    observers = {name: Observer() for name in linear_names(block)}
    for batch in batches:
        hooks = [
            block.get_submodule(name).register_forward_pre_hook(
                lambda _, inputs, add=observer.add, context=batch.context: add(model.observed(inputs[0], context))
            )
            for name, observer in observers.items()
        ]
        batch.x = model.step(block, batch.x, batch.context)
        for hook in hooks:
            hook.remove()
    return observers


def _prefix(stored: StoredEncoder) -> str:
    return f"{stored.slot.kind}." if stored.slot.is_clip else ""


def quantizing(stored: StoredEncoder, method: str, calibration: bytes) -> Convert:
    """How this encoder's layers are quantized. That decides its values, so it must never change."""
    figures, is_clip = safetensors.torch.load(calibration), stored.slot.is_clip

    def convert(name: str, linear: nn.Linear, dtype: torch.dtype) -> nn.Module:
        smoothing = Smoothing(*(figures[f"{_prefix(stored)}{name}.{figure}"] for figure in ("shift", "scale")))
        if method == "int8" and not is_clip:
            return RotatedInt8Linear.from_float(linear.weight, linear.bias, smoothing)
        # CLIP's fp8 gains nothing from per-channel scales, and cuBLAS applies a per-tensor scale at no cost.
        per_channel = not (is_clip and method == "fp8")
        return LINEARS[method].from_float(linear.weight, linear.bias, smoothing, per_channel=per_channel)

    return convert
