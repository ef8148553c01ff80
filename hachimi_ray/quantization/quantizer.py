"""Quantizes the linear layers of any nn.Module, in place."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor, nn

from hachimi_ray.errors import InputError
from hachimi_ray.quantization.calibration import LayerWatch, watch_layers
from hachimi_ray.quantization.linear import QuantizedLinear, column_sizes
from hachimi_ray.quantization.methods import LINEARS, runnable_method

log = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)

_SKIPPED = ("lm_head", "embed_tokens")


@dataclass
class QuantizationConfig:
    """The settings of a `Quantizer`.

    `method` is int8, int4 or fp8. `granularity` selects per_channel or per_tensor scales for the weights.
    Calibration runs the first `calibration_samples` samples in `calibration_batches` forward passes. A layer is not
    quantized if an entry of `skip_layers` matches whole components of its dotted name.
    """

    method: str = "int8"
    granularity: str = "per_channel"
    calibration_samples: int = 128
    calibration_batches: int = 4
    skip_layers: Sequence[str] | None = field(default_factory=lambda: list(_SKIPPED))

    def __post_init__(self) -> None:
        for name, choices in (("method", tuple(LINEARS)), ("granularity", ("per_channel", "per_tensor"))):
            if getattr(self, name) not in choices:
                raise InputError(f"Unknown {name} {getattr(self, name)!r}. Use one of {', '.join(choices)}.")
        for name in ("calibration_samples", "calibration_batches"):
            if not isinstance(getattr(self, name), int) or getattr(self, name) < 1:
                raise InputError(f"{name} must be a whole number of at least 1, not {getattr(self, name)!r}.")
        if isinstance(self.skip_layers, str):
            raise InputError(f"skip_layers takes a list of names: write [{self.skip_layers!r}].")
        self.skip_layers = list(_SKIPPED if self.skip_layers is None else self.skip_layers)


class Quantizer:
    """Turns a model's nn.Linear layers into quantized ones, for inference."""

    def __init__(self, config: QuantizationConfig | None = None) -> None:
        self.config = QuantizationConfig() if config is None else config

    def quantize(self, model: Model, calibration_data: Tensor | None = None) -> Model:
        """Quantize `model` in place, on the device where it is, and return it.

        `calibration_data` holds sample inputs along its first dimension. With it, outliers are
        smoothed, and a first row that is the same in every sequence stays exact.
        """
        self.config.__post_init__()  # validate again, since its fields may have changed
        layers = self._layers(model)
        if not layers:
            log.warning("%s has no nn.Linear layer left to quantize, and is unchanged.", type(model).__name__)
            return model
        method = runnable_method(self.config.method, next(iter(layers.values())).weight.device)
        watches = {} if calibration_data is None else self._calibrate(model, layers, calibration_data)
        for name, layer in layers.items():
            _become(layer, self._quantized(layer, LINEARS[method], watches.get(name, LayerWatch())))
        return model

    def estimate_memory_savings(self, model: nn.Module) -> dict[str, float]:
        """The size of all parameters in each format, in MiB, and the share saved against fp16."""
        count = sum(parameter.numel() for parameter in model.parameters())
        quantized = [module for module in model.modules() if isinstance(module, QuantizedLinear)]
        mebi = (count + sum((layer.in_features + 1) * layer.out_features for layer in quantized)) / 2**20
        return {
            "fp16_mb": 2 * mebi,
            "int8_mb": mebi,
            "int4_mb": mebi / 2,
            "fp8_mb": mebi,
            "int8_savings_pct": 50.0 if mebi else 0.0,
            "int4_savings_pct": 75.0 if mebi else 0.0,
        }

    def _layers(self, model: nn.Module) -> dict[str, nn.Linear]:
        # A shared layer has several names, and is skipped if any of them matches.
        skipped = {
            module
            for name, module in model.named_modules(remove_duplicate=False)
            if any(f".{part}." in f".{name}." for part in self.config.skip_layers or () if part)
        }
        # Subclasses with their own forward, and layers with computed weights, would lose behaviour if replaced.
        return {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear)
            and type(module).forward is nn.Linear.forward
            and isinstance(module.weight, nn.Parameter)
            and module.weight.numel()
            and module not in skipped
        }

    def _calibrate(self, model: nn.Module, layers: dict[str, nn.Linear], data: Tensor) -> dict[str, LayerWatch]:
        if not isinstance(data, Tensor) or not data.ndim or not len(data):
            raise InputError("calibration_data must be a tensor with at least one sample along its first dimension.")
        samples = data[: self.config.calibration_samples]
        watches = watch_layers(model, layers, samples, self.config.calibration_batches)
        for name, watch in watches.items():
            if (seen := watch.range()) and not torch.isfinite(seen.peak).all():
                raise InputError(f"calibration_data gives the layer {name!r} inputs that are NaN or infinite.")
        return watches

    def _quantized(self, layer: nn.Linear, kind: type[QuantizedLinear], watch: LayerWatch) -> QuantizedLinear:
        seen, weight = watch.range(), layer.weight.detach()
        smoothing = kind.smoothing(seen, column_sizes(weight)) if seen else None
        quantized = kind.from_float(weight, layer.bias, smoothing, per_channel=self.config.granularity == "per_channel")
        if watch.row0:
            quantized.row0_input, quantized.row0_output = watch.row0
        return quantized


def _become(layer: nn.Linear, quantized: QuantizedLinear) -> None:
    """Convert the layer object in place, which preserves hooks and references, and works if it is the whole model."""
    kept = {name: value for name, value in vars(layer).items() if "hook" in name or name == "training"}
    layer.__class__ = type(quantized)  # type: ignore[assignment]
    layer.__dict__ = vars(quantized) | kept
