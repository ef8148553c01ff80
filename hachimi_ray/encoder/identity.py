"""The spec of a job's encoder, its identity, and deciding whether two encoders are the same.

The spec is decided once, so that every actor builds the same encoder. An identity is a hash of named parts: the
weights, the adapters and so on. Every comparison goes through `differences`, and callers differ only in how many of the
parts they know at that point.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hachimi_ray.checkpoint.checkpoint import Checkpoint, ModelSize
from hachimi_ray.checkpoint.fetch.hub import Snapshot
from hachimi_ray.errors import CheckpointError
from hachimi_ray.families.family import Family, Layout, length_flag
from hachimi_ray.families.registry import FAMILIES
from hachimi_ray.hashing import digest
from hachimi_ray.options import ModelOptions
from hachimi_ray.text.dialects.dialect import Dialect
from hachimi_ray.text.dialects.registry import dialect_named

Parts = Mapping[str, Any]
_MASKS = dict.fromkeys(name for each in FAMILIES.values() for name in each.mask_options)
# The parts that an identity may have only while they are in use.
_OPTIONAL = ("layer", "lora", "embedding", *_MASKS)


@dataclass(frozen=True)
class EncoderSpec:
    """Everything that a node needs, besides the checkpoint's files, to build the job's encoder."""

    options: ModelOptions
    family: Family = field(repr=False)
    layout: Layout
    size: ModelSize
    identity: str
    parts: dict[str, Any]  # what the identity is a hash of
    backend: str
    method: str | None
    calibration: bytes | None = field(repr=False)
    fidelity: dict[str, Any] | None = field(repr=False)
    random_weights: bool
    snapshots: tuple[Snapshot, ...] = ()

    @property
    def dialect(self) -> Dialect:
        return dialect_named(self.options.dialect)

    @property
    def max_windows(self) -> int:
        return self.dialect.window_limit(self.options.max_windows)

    @property
    def max_tokens(self) -> int:
        """Prompts are truncated to this many tokens."""
        return self.layout.tokens * self.max_windows

    @property
    def length_option(self) -> str:
        """The keyword argument that raises `max_tokens`."""
        return length_flag(self.layout.max_length).removeprefix("--").replace("-", "_")


@dataclass(frozen=True)
class Recorded:
    """What a store saved about the encoder that filled it."""

    parts: dict[str, Any]
    calibration: bytes | None = field(default=None, repr=False)
    fidelity: dict[str, Any] | None = field(default=None, repr=False)


def make_spec(
    options: ModelOptions,
    checkpoint: Checkpoint,
    quantized: Parts | None = None,
    calibration: bytes | None = None,
    fidelity: dict[str, Any] | None = None,
) -> EncoderSpec:
    """`quantized` holds the additional parts of a quantized encoder's identity: method, backend and calibration."""
    parts = {**checkpoint.identity_parts, **(quantized or {})}
    return EncoderSpec(
        options=options,
        family=checkpoint.family,
        layout=checkpoint.layout,
        size=checkpoint.size,
        identity=digest(parts),
        parts=parts,
        backend=parts.get("backend") or ("torch" if options.backend == "auto" else options.backend),
        method=parts.get("method"),
        calibration=calibration,
        fidelity=fidelity,
        random_weights=checkpoint.random_weights,
        snapshots=checkpoint.snapshots,
    )


def differences(parts: Parts, asked: Parts) -> list[str]:
    """The names in `asked` that have another value in `parts`, without those that differ only because another does."""
    differing = [name for name in asked if asked[name] != parts.get(name)]
    differing += [name for name in _OPTIONAL if name in parts and name not in asked]
    if parts.get("family") != asked.get("family"):
        return ["family"]
    differing = [name for name in differing if name not in ("calibration", "padding")] or differing
    if "layer" in differing:  # only the layers in use are hashed, so these differ even for the same files
        differing = [name for name in differing if name not in ("weights", "lora")]
    return differing


def parts_before_calibration(options: ModelOptions, checkpoint: Checkpoint, stored: Parts) -> dict[str, Any]:
    """The parts that can be compared with a store's before any time is spent on reading or calibrating."""
    asked = dict(checkpoint.identity_parts)
    if checkpoint.quantized:
        pass  # it is already calibrated, so its whole identity will be known soon
    elif not options.quantize:
        asked["method"] = None
    elif stored.get("method") not in (options.quantize, "int8"):  # any method may still fall back to int8
        asked["method"] = options.quantize
    elif options.backend != "auto":
        asked["backend"] = options.backend
    return asked


def recorded_spec(options: ModelOptions, checkpoint: Checkpoint, recorded: Recorded | None) -> EncoderSpec | None:
    """The quantized encoder that a store recorded, if it is one that these options ask for."""
    if recorded is None or recorded.calibration is None or recorded.fidelity is None:
        return None
    methods = [recorded.parts.get("method"), recorded.fidelity.get("requested")]  # these differ after a fallback
    if checkpoint.quantized:
        methods.append(None)
    asked = _parts_of_files(checkpoint) | ({} if options.backend == "auto" else {"backend": options.backend})
    if options.quantize not in methods or differences(recorded.parts, asked):
        return None
    quantized = {name: recorded.parts[name] for name in ("method", "backend", "calibration")}
    return make_spec(options, checkpoint, quantized, recorded.calibration, recorded.fidelity)


def require_same_encoder(spec: EncoderSpec, checkpoint: Checkpoint) -> None:
    """Raise unless this node's files hold the encoder that the driver described."""
    if differing := differences(spec.parts, _parts_of_files(checkpoint)):
        raise CheckpointError(
            f"{checkpoint.source} on this node is not the encoder that the job began with: it "
            f"differs in {', '.join(differing)}. Give every node the same files and start again."
        )


def _parts_of_files(checkpoint: Checkpoint) -> dict[str, Any]:
    if not checkpoint.quantized:
        return dict(checkpoint.identity_parts)
    found = checkpoint.quantization
    return checkpoint.identity_parts | {"method": found["method"], "calibration": found["calibration"]}
