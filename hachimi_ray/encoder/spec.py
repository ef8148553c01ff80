"""The description of a job's encoder. It is decided once, so that every actor builds the same one."""

from dataclasses import dataclass, field
from typing import Any

from hachimi_ray.checkpoint.checkpoint import ModelSize
from hachimi_ray.checkpoint.fetch.hub import Snapshot
from hachimi_ray.families.family import Family, Layout, length_flag
from hachimi_ray.options import ModelOptions
from hachimi_ray.text.dialects.dialect import Dialect
from hachimi_ray.text.dialects.registry import dialect_named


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
