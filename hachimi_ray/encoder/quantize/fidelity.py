"""Measures the error of a quantized encoder against the unquantized one, on prompts held out from calibration.

The regions of `text_embeds` are measured separately, so that large ones don't hide others.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hachimi_ray.checkpoint.checkpoint import Checkpoint
from hachimi_ray.errors import HachimiError
from hachimi_ray.text.display import escaped, shortened

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from hachimi_ray.families.family import Backend

log = logging.getLogger(__name__)

START = "start row"
WARN_ABOVE = 0.1
_WORST_NAMED = 3
_BATCH = 8


class Region(NamedTuple):
    rows: np.ndarray  # bool [windows, layout.rows]
    channels: slice = slice(None)


def text_regions(checkpoint: Checkpoint, ids: np.ndarray) -> dict[str, Region]:
    """For windows with these ids. START has the rows that are the same for every prompt."""
    layout, regions = checkpoint.layout, {}
    position = np.broadcast_to(np.arange(layout.rows), (len(ids), layout.rows))
    if first := layout.rows - layout.max_length:  # the rows before this are CLIP's
        regions[START], start = Region(position == 0), 0
        for tower in checkpoint.towers:
            channels = slice(start, start := start + tower.config.width)
            regions[tower.slot.title] = Region((position > 0) & (position < first), channels)
    if language := checkpoint.language:
        title, template = language.slot.title, language.slot.template
        own = ids[:, -1, template.dropped : template.dropped + layout.max_length]
        is_real = own != language.tokenizer.pad if template.attends_to_padding else own >= 0
        constant = len(language.tokenizer.prefix(template)) - template.dropped
        real = first + is_real.sum(1, keepdims=True)
        if not first:
            regions[START] = Region(position < constant)
        regions[title] = Region((position >= first + max(constant, 0)) & (position < real))
        regions["padding"] = Region((position >= real) & (position < layout.rows_in(ids)[:, None]))
    return {name: region for name, region in regions.items() if region.rows.any()}


@dataclass(frozen=True)
class HeldOutOutputs:
    """What the encoders that get quantized give before that, on the CPU."""

    ids: Tensor  # [N, encoders, length]
    prompts: list[str]
    hidden: Tensor  # [N, rows, width], the last rows of `text_embeds`. CLIP's start row is not among them.
    pooled: Tensor | None = None  # [N, pooled width]


class Compared(NamedTuple):
    """Some rows of the quantized encoder's output, beside the exact ones."""

    got: Tensor  # [rows, width]
    wanted: Tensor  # [rows, width]
    windows: Tensor  # [rows], the number of each row's window


def measure(backend: Backend, exact: HeldOutOutputs, checkpoint: Checkpoint, device: torch.device) -> dict[str, Any]:
    """The fidelity report of a back end."""
    import torch

    layout, pooled = checkpoint.layout, []
    hidden, first = torch.zeros_like(exact.hidden, dtype=torch.float32), layout.rows - exact.hidden.shape[1]
    step = 1 if layout.max_length else _BATCH
    for ids, into in zip(exact.ids.split(step), hidden.split(step), strict=True):
        rows = int(layout.rows_in(ids.numpy()).max())
        with torch.no_grad():
            text, *others = (each.float().cpu() for each in backend(ids[..., : layout.ids_for(rows)].to(device)))
        _require_finite(text)
        into[:, : rows - first] = text[:, first:]
        pooled += others
    # Stored reports name a CLIP encoder by its kind, and a language model by its title.
    kinds, parts = {tower.slot.title: tower.slot.kind for tower in checkpoint.towers}, {}
    for name, region in text_regions(checkpoint, exact.ids.numpy()).items():
        if name != START and (held := torch.tensor(region.rows[:, first:])).any():
            got, wanted = (each[held][:, region.channels].float() for each in (hidden, exact.hidden))
            parts[kinds.get(name, name)] = Compared(got, wanted, held.nonzero()[:, 0])
    if exact.pooled is not None:
        parts["pooled"] = Compared(torch.cat(pooled), exact.pooled.float(), torch.arange(len(hidden)))
    return fidelity_report(parts, exact.prompts)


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
