"""Runs the unquantized encoder once, to record each layer's inputs and the outputs for the fidelity report."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

import safetensors.torch
import torch
from torch import Tensor, nn

from hachimi_ray.encoder.quantize.fidelity import HeldOutOutputs
from hachimi_ray.errors import CheckpointError
from hachimi_ray.models.clip import LAYERS, Block, Tower, take_rows
from hachimi_ray.models.clip_loading import empty_tower, load_blocks
from hachimi_ray.quantization.calibration import InputRange, Observer
from hachimi_ray.quantization.linear import column_sizes
from hachimi_ray.quantization.methods import LINEARS

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.clip import ClipCheckpoint
    from hachimi_ray.encoder.quantize.samples import Sample

log = logging.getLogger(__name__)

_BATCH = 8
_SECONDS_BETWEEN_NOTICES = 10


@dataclass(frozen=True)
class LayerStatistics:
    inputs: InputRange  # of rows 1 to 76
    columns: Tensor  # [in], the L2 norm of each weight column
    start_input: Tensor  # [in], row 0
    start_output: Tensor  # [out]


@dataclass(frozen=True)
class CalibrationResult:
    layers: dict[str, LayerStatistics]
    reference: HeldOutOutputs

    def calibration(self, method: str) -> bytes:
        """Serialize as safetensors named `<tower>.<block>.<layer>.<statistic>`. Stores keep this format on disk."""
        tensors: dict[str, Tensor] = {}
        for name, layer in self.layers.items():
            smoothing = LINEARS[method].smoothing(layer.inputs, layer.columns)
            figures = {"shift": smoothing.shift, "scale": smoothing.scale}
            if method == "int8":  # for CTranslate2, which has to compute row 0 with the rest
                figures |= {"peak": layer.inputs.peak, "start_in": layer.start_input, "start_out": layer.start_output}
            tensors |= {f"{name}.{figure}": value.to("cpu", copy=True) for figure, value in figures.items()}
        return safetensors.torch.save(tensors)


@torch.no_grad()
def run_calibration(checkpoint: ClipCheckpoint, sample: Sample, device: torch.device) -> CalibrationResult:
    """Run all windows through one fp32 block at a time, so this needs no more memory than the quantized encoder."""
    log.info("Calibrating on %d windows, and holding out %d.", len(sample.calibration), len(sample.held_out))
    calibration, held_out = torch.tensor(sample.calibration).to(device), torch.tensor(sample.held_out).to(device)
    layers: dict[str, LayerStatistics] = {}
    hidden, last_notice = [], time.monotonic()
    for i, config in enumerate(checkpoint.towers):
        tower = empty_tower(checkpoint, i)
        starts = _watch_start_rows(tower)
        for n, block in load_blocks(tower, checkpoint, i, device):
            if n == 0:
                seen, unseen = tower.embed(calibration[:, i]), tower.embed(held_out[:, i])
                state = unseen
            unseen = _run(block, unseen)
            seen, ranges = _observe(block, seen)
            if not (seen.isfinite().all() and unseen.isfinite().all()):
                raise CheckpointError(
                    f"Layer {n} of {config.name} gives NaN or infinity in fp32: the weights or an adapter are damaged."
                )
            for name, found in ranges.items():
                linear = getattr(block, name)
                layers[f"{config.name}.{n}.{name}"] = LayerStatistics(
                    found, column_sizes(linear.weight), *starts[linear]
                )
            if n < tower.depth:
                state = unseen
            block.to("meta")
            if time.monotonic() - last_notice > _SECONDS_BETWEEN_NOTICES:
                log.info("Calibrating: layer %d of %d of %s.", n + 1, len(tower.blocks), config.name)
                last_notice = time.monotonic()
        hidden.append(state)
    end = (held_out[:, -1, 1:] == tower.end_id).int().argmax(dim=1)
    pooled = tower.projection(tower.final_norm(take_rows(unseen, end)))
    return CalibrationResult(
        layers, HeldOutOutputs(held_out.cpu(), sample.prompts, torch.cat(hidden, dim=-1).cpu(), pooled.cpu())
    )


def _watch_start_rows(tower: Tower) -> dict[nn.Module, tuple[Tensor, Tensor]]:
    """Return a dict that hooks fill with each layer's input and output for row 0, which loading runs as a vector."""
    starts: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def keep(linear: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if output.ndim == 1:
            starts[linear] = inputs[0], output

    for block in tower.layers():
        for name in LAYERS:
            getattr(block, name).register_forward_hook(keep)
    return starts


def _run(block: Block, x: Tensor) -> Tensor:
    return torch.cat([block(batch) for batch in x.split(_BATCH)])


def _observe(block: Block, x: Tensor) -> tuple[Tensor, dict[str, InputRange]]:
    observers = {name: Observer() for name in LAYERS}
    for name, observer in observers.items():
        getattr(block, name).register_forward_pre_hook(lambda _, inputs, observer=observer: observer.add(inputs[0]))
    x = _run(block, x)
    return x, {name: found for name, observer in observers.items() if (found := observer.range())}
