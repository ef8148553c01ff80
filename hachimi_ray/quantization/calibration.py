"""Collects per-channel statistics of a linear layer's inputs."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class InputRange:
    """Each input channel's mean, standard deviation and largest distance from the mean."""

    mean: Tensor  # [in]
    deviation: Tensor  # [in]
    peak: Tensor  # [in]


class Observer:
    """Accumulates statistics of its inputs in constant memory."""

    def __init__(self) -> None:
        self._rows = 0
        self._sums: list[Tensor] = []
        self._bounds: list[Tensor] = []

    def add(self, inputs: Tensor) -> None:
        rows = inputs.detach().flatten(0, -2).float() if inputs.ndim > 1 else inputs.detach().float()[None]
        if len(rows):
            wide = rows.double()  # the variance is a difference of large sums
            self._take(len(rows), [wide.sum(0), wide.square().sum(0)], [rows.amin(0), rows.amax(0)])

    def merge(self, other: "Observer") -> None:
        if other._rows:
            self._take(other._rows, other._sums, other._bounds)

    def _take(self, rows: int, sums: list[Tensor], bounds: list[Tensor]) -> None:
        if self._rows:
            sums = [mine + theirs for mine, theirs in zip(self._sums, sums, strict=True)]
            bounds = [torch.minimum(self._bounds[0], bounds[0]), torch.maximum(self._bounds[1], bounds[1])]
        self._rows, self._sums, self._bounds = self._rows + rows, sums, bounds

    def range(self) -> InputRange | None:
        """The statistics so far, or None if there were no inputs."""
        if not self._rows:
            return None
        mean, square = (total / self._rows for total in self._sums)
        deviation = (square - mean.square()).clamp_min(0).sqrt()
        low, high = self._bounds
        return InputRange(mean.float(), deviation.float(), torch.maximum(high - mean, mean - low).float())


class LayerWatch:
    """A forward hook that observes a layer, and detects whether row 0 is the same in every sequence.

    That is the case in a causal model with a start token, where row 0 is often a hundred times larger than the
    other rows. Such a row is excluded from the statistics, and its exact output is stored.
    """

    def __init__(self) -> None:
        self._others, self._first_rows = Observer(), Observer()
        self._row0: tuple[Tensor, Tensor] | None = None
        self._varies = False

    def __call__(self, layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        if not arguments:
            return
        inputs = arguments[0]
        if inputs.ndim != 3 or inputs.shape[1] < 2:
            self._varies = True
            self._others.add(inputs)
            return
        first = inputs[:, 0].float()
        self._others.add(inputs[:, 1:])
        self._first_rows.add(first)
        self._row0 = self._row0 or (first[0].clone(), output[0, 0].float().clone())
        self._varies = self._varies or not bool(same_row(first, self._row0[0], inputs.element_size() < 4).all())

    @property
    def row0(self) -> tuple[Tensor, Tensor] | None:
        """The constant row's input and output, if there is such a row."""
        return None if self._varies else self._row0

    def range(self) -> InputRange | None:
        seen = Observer()
        seen.merge(self._others)
        if self._varies:
            seen.merge(self._first_rows)
        return seen.range()


def same_row(rows: Tensor, row: Tensor, half: bool = True) -> Tensor:
    """A mask [B, 1] of the `rows` [B, in] that equal `row` [in], up to 16-bit (`half`) or 32-bit rounding."""
    return (rows - row).norm(dim=-1, keepdim=True) <= (0.02 if half else 1e-4) * row.norm()


def watch_layers(
    model: nn.Module, layers: Mapping[str, nn.Linear], data: Tensor, batches: int
) -> dict[str, LayerWatch]:
    """Run `data` through the model for inference, in `batches` parts, and leave the model as it was."""
    watches = {name: LayerWatch() for name in layers}
    hooks = [layers[name].register_forward_hook(watch) for name, watch in watches.items()]
    modes = {module: module.training for module in model.modules()}
    first = next(model.parameters())
    try:
        model.eval()
        with torch.no_grad():
            for batch in data.tensor_split(min(batches, len(data))):
                model(batch.to(first.device, first.dtype if batch.is_floating_point() else batch.dtype))
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
    return watches
