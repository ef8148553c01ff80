"""Which encoder a job runs, decided once so that every actor builds the same one."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hachimi_ray.checkpoint.memo import digest
from hachimi_ray.encoder.quantize.fidelity import check_fidelity
from hachimi_ray.errors import InputError

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.fetch.hub import Snapshot
    from hachimi_ray.checkpoint.open import Checkpoint
    from hachimi_ray.options import ModelOptions


@dataclass(frozen=True)
class EncoderSpec:
    """All that a node needs, beside the checkpoint, to build the job's encoder."""

    options: ModelOptions
    identity: str
    parts: dict[str, Any]
    backend: str
    method: str | None
    calibration: bytes | None = field(repr=False)
    fidelity: dict[str, Any] | None = field(repr=False)
    widths: tuple[int, ...]
    pooled_width: int
    random_weights: bool
    snapshots: tuple[Snapshot, ...] = ()


@dataclass(frozen=True)
class Recorded:
    """What a store kept of the encoder that filled it."""

    parts: dict[str, Any]
    calibration: bytes | None = field(default=None, repr=False)
    fidelity: dict[str, Any] | None = field(default=None, repr=False)


def needs_device(options: ModelOptions, checkpoint: Checkpoint, recorded: Recorded | None = None) -> bool:
    """Whether `resolve_spec` must run where the actors will, to see their hardware or run the encoder."""
    _check_backend(options)
    return bool(options.quantize or checkpoint.quantized) and recorded_spec(options, checkpoint, recorded) is None


def resolve_spec(
    options: ModelOptions,
    checkpoint: Checkpoint,
    *,
    prompts: Sequence[str] = (),
    recorded: Recorded | None = None,
) -> EncoderSpec:
    """Settle method and back end, calibrate on `prompts` and report what quantization costs."""
    if needs_device(options, checkpoint, recorded):
        from hachimi_ray.encoder.resolve import resolve_quantized

        spec = resolve_quantized(options, checkpoint, prompts, recorded)
    else:
        spec = recorded_spec(options, checkpoint, recorded) or make_spec(options, checkpoint)
    if spec.backend == "ctranslate2" and options.precision not in ("auto", "fp32"):
        raise InputError(
            f"This store's encoder runs on CTranslate2, in fp32. Leave --precision {options.precision} out."
        )
    if spec.fidelity:
        check_fidelity(spec.fidelity, options.max_error)
    return spec


def make_spec(
    options: ModelOptions,
    checkpoint: Checkpoint,
    quantized: dict[str, Any] | None = None,
    calibration: bytes | None = None,
    fidelity: dict[str, Any] | None = None,
) -> EncoderSpec:
    """`quantized` holds the further parts of a quantized encoder's identity: method, backend, calibration."""
    parts = {**checkpoint.identity_parts, **(quantized or {})}
    return EncoderSpec(
        options=options,
        identity=digest(parts),
        parts=parts,
        backend=parts.get("backend", "torch" if options.backend == "auto" else options.backend),
        method=parts.get("method"),
        calibration=calibration,
        fidelity=fidelity,
        widths=tuple(tower.width for tower in checkpoint.towers),
        pooled_width=checkpoint.towers[-1].projection or 0,
        random_weights=checkpoint.random_weights,
        snapshots=checkpoint.snapshots,
    )


def recorded_spec(options: ModelOptions, checkpoint: Checkpoint, recorded: Recorded | None) -> EncoderSpec | None:
    """The quantized encoder that a store recorded, if it is one that these options ask for."""
    if recorded is None or recorded.calibration is None or recorded.fidelity is None:
        return None
    parts = recorded.parts
    same = dict(checkpoint.identity_parts)
    methods = [parts.get("method"), recorded.fidelity.get("requested")]  # these differ after a fallback
    if checkpoint.quantized:
        from hachimi_ray.encoder.quantize.folder import read_description

        found = read_description(checkpoint)
        same |= {"method": found["method"], "calibration": found["calibration"]}
        methods.append(None)
    if options.backend != "auto":
        same["backend"] = options.backend
    if options.quantize not in methods or any(parts.get(name) != value for name, value in same.items()):
        return None
    quantized = {name: parts[name] for name in ("method", "backend", "calibration")}
    return make_spec(options, checkpoint, quantized, recorded.calibration, recorded.fidelity)


def _check_backend(options: ModelOptions) -> None:
    if options.backend != "ctranslate2":
        return
    if options.quantize not in (None, "int8"):
        raise InputError(f"CTranslate2 runs fp32 or int8, not {options.quantize}. Use --backend torch.")
    if options.precision not in ("auto", "fp32"):
        raise InputError(f"CTranslate2 runs fp32 or int8, not {options.precision}. Use --backend torch.")
    if importlib.util.find_spec("ctranslate2") is None:
        raise InputError("CTranslate2 is not installed. Run `pip install ctranslate2`, or use --backend torch.")
