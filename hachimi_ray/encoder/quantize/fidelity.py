"""Measures the error of a quantized encoder against the unquantized one, on prompts held out from calibration."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from hachimi_ray.errors import HachimiError
from hachimi_ray.text.display import escaped, shortened

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from hachimi_ray.checkpoint.configs import TowerConfig
    from hachimi_ray.families.family import Backend

log = logging.getLogger(__name__)

WARN_ABOVE = 0.1
_WORST_NAMED = 3
_BATCH = 8


@dataclass(frozen=True)
class HeldOutOutputs:
    """The unquantized encoder's outputs, on the CPU. Row 0 is left out, since its size would hide errors."""

    ids: Tensor  # [N, towers, 77]
    prompts: list[str]
    hidden: Tensor  # [N, 76, sum of widths]
    pooled: Tensor  # [N, projection]


class Compared(NamedTuple):
    """Some rows of the quantized encoder's output, beside the exact ones."""

    got: Tensor  # [rows, width]
    wanted: Tensor  # [rows, width]
    windows: Tensor  # [rows], the number of each row's window


def measure(
    backend: Backend, reference: HeldOutOutputs, towers: Sequence[TowerConfig], device: torch.device
) -> dict[str, Any]:
    """The fidelity report of SDXL's encoders."""
    import torch

    with torch.no_grad():
        batches = [[part.float().cpu() for part in backend(ids.to(device))] for ids in reference.ids.split(_BATCH)]
    hidden, pooled = (torch.cat(parts) for parts in zip(*batches, strict=True))
    _require_finite(hidden[:, 0])  # which no part has
    widths = [tower.width for tower in towers]
    names = [*(tower.name for tower in towers), "pooled"]
    ours = [*hidden[:, 1:].split(widths, dim=-1), pooled[:, None]]
    exact = [*reference.hidden.float().split(widths, dim=-1), reference.pooled.float()[:, None]]
    parts = {
        name: Compared(got.flatten(0, 1), wanted.flatten(0, 1), torch.arange(len(got)).repeat_interleave(got.shape[1]))
        for name, got, wanted in zip(names, ours, exact, strict=True)
    }
    return fidelity_report(parts, reference.prompts)


def fidelity_report(parts: Mapping[str, Compared], prompts: Sequence[str]) -> dict[str, Any]:
    """The report's values, ready for JSON. `error` is the largest relative L2 of any part."""
    import torch

    outputs, by_window = {}, torch.zeros(len(prompts))
    for name, (got, wanted, windows) in parts.items():
        _require_finite(got)
        misses, sizes = (
            torch.zeros(len(prompts)).index_add_(0, windows, x.square().sum(1)) for x in (got - wanted, wanted)
        )
        by_window = by_window.maximum((misses / sizes.clamp_min_(1e-30)).sqrt())
        # A few large channels that never change would make a plain cosine look perfect.
        centre = wanted.mean(0)
        outputs[name] = {
            "relative_l2": round(float((misses.sum() / sizes.sum()).sqrt()), 6),
            "centred_cosine": round(float(torch.cosine_similarity(got - centre, wanted - centre, dim=-1).mean()), 6),
        }
    worst: dict[str, float] = {}
    for n in by_window.argsort(descending=True, stable=True).tolist():
        worst.setdefault(prompts[n], round(float(by_window[n]), 6))
    return {
        "windows": len(prompts),
        "error": max(figures["relative_l2"] for figures in outputs.values()),
        "outputs": outputs,
        "worst": [{"prompt": prompt, "relative_l2": error} for prompt, error in worst.items()][:_WORST_NAMED],
    }


def _require_finite(output: Tensor) -> None:
    if not output.isfinite().all():
        raise HachimiError("The quantized encoder gave NaN or infinity. Try --precision fp32, or another --quantize.")


def describe(report: dict[str, Any]) -> str:
    lines = [
        f"Fidelity of {report['method']} on {report['backend']}, against fp32, "
        f"on {report['windows']} windows that calibration did not see (constant rows left out):",
        f"  {'':12}{'relative L2':>12}{'centred cosine':>16}",
        *(
            f"  {name:12}{figures['relative_l2']:12.4f}{figures['centred_cosine']:16.4f}"
            for name, figures in report["outputs"].items()
        ),
        "  Worst prompts:",
        *(f'  {item["relative_l2"]:8.4f}  "{escaped(shortened(item["prompt"]))}"' for item in report["worst"]),
    ]
    return "\n".join(lines)


def check_fidelity(report: dict[str, Any], max_error: float | None) -> None:
    """Log the report. Warn if the error is above `WARN_ABOVE`, and raise if it is above `max_error`."""
    log.info("%s", describe(report))
    cost = f"{report['method']} gives a relative error of {report['error']:.4f}"
    gentler = "run unquantized" if report["method"] == "int8" else "use int8"
    if max_error is not None and report["error"] > max_error:
        raise HachimiError(f"{cost}, which is above --max-error {max_error:g}. Raise the limit, or {gentler}.")
    if report["error"] > WARN_ABOVE:
        log.warning(
            "%s, which is above %g. Compare some images before you rely on it, or %s.", cost, WARN_ABOVE, gentler
        )
