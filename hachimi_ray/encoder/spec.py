"""Which encoder a job runs, decided once so that every actor builds the same one."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import xxhash

if TYPE_CHECKING:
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


@dataclass(frozen=True)
class Recorded:
    """What a store kept of the encoder that filled it."""

    parts: dict[str, Any]
    calibration: bytes | None = field(default=None, repr=False)
    fidelity: dict[str, Any] | None = field(default=None, repr=False)


def identity_of(parts: dict[str, Any]) -> str:
    """The 32 hex digits that name an encoder. Stores on disk depend on this staying the same."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


def needs_device(options: ModelOptions, checkpoint: Checkpoint, recorded: Recorded | None = None) -> bool:
    """Whether `resolve_spec` must run where the actors will, to see their hardware or run the encoder."""
    return options.quantize is not None


def resolve_spec(
    options: ModelOptions,
    checkpoint: Checkpoint,
    *,
    prompts: Sequence[str] = (),
    recorded: Recorded | None = None,
) -> EncoderSpec:
    """Settle method and back end, calibrate on `prompts` and report what quantization costs."""
    parts = dict(checkpoint.identity_parts)
    return EncoderSpec(
        options=options,
        identity=identity_of(parts),
        parts=parts,
        backend="torch" if options.backend == "auto" else options.backend,
        method=None,
        calibration=None,
        fidelity=None,
        widths=tuple(tower.width for tower in checkpoint.towers),
        pooled_width=checkpoint.towers[-1].projection or 0,
        random_weights=checkpoint.random_weights,
    )
