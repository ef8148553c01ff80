"""LoRAs and a layer that are chosen per batch, on top of an encoder's own options. No model is loaded here."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hachimi_ray.checkpoint.checkpoint import Checkpoint
from hachimi_ray.encoder.identity import EncoderSpec
from hachimi_ray.errors import CheckpointError, InputError
from hachimi_ray.hashing import digest, file_state

PREPARED_BYTES = 512 << 20  # the default bound on the adaptations that a loaded model keeps ready
_REMEMBERED = 64
_LARGEST_SCALE = 1e6

LoraFiles = tuple[tuple[Path, float], ...]


@dataclass(frozen=True)
class Adaptation:
    """An encoder with more LoRAs or another layer. Two with the same identity give the same embeddings."""

    identity: str  # that of an encoder which is loaded with these options
    base: str = field(compare=False)  # the identity of the encoder that it adapts
    layer: int | None = field(compare=False)
    loras: LoraFiles = field(default=(), compare=False)
    checkpoint: Checkpoint | None = field(default=None, compare=False, repr=False)  # None if nothing changes


class Adaptations:
    """Resolves the adaptations of one encoder, and remembers the recent ones. Threads may share it."""

    def __init__(self, spec: EncoderSpec, checkpoint: Checkpoint) -> None:
        """`checkpoint` is the one that `spec` describes."""
        self._spec, self._checkpoint = spec, checkpoint
        self._layer = next((tower.slot.layer for tower in checkpoint.towers), None)
        self._unchanged = Adaptation(spec.identity, spec.identity, self._layer)
        self._remembered = functools.lru_cache(_REMEMBERED)(self._open)

    def resolve(
        self, loras: Sequence[tuple[str | os.PathLike[str], float]] = (), layer: int | None = None
    ) -> Adaptation:
        """`loras` are local files with their scales, and are merged after the encoder's own.

        The first use of a file reads all of it. Later calls check only that it has not changed.
        """
        if layer == self._layer:
            layer = None
        if not loras and layer is None:
            return self._unchanged
        if layer is not None:
            self._check_layer(layer)
        files = tuple((Path(path).absolute(), float(scale)) for path, scale in loras)
        return self._remembered(files, layer, tuple(_checked_state(*each) for each in files))

    def _check_layer(self, layer: int) -> None:
        if self._layer is None:
            raise InputError(f"layer does not apply to a {self._spec.family.name} model. Leave layer out.")
        self._require_changeable("layer", {tower.slot.kind for tower in self._checkpoint.towers})
        if layer > -1:
            raise InputError(f"layer counts back from the last hidden layer, so it must be at most -1, not {layer}.")

    def _require_changeable(self, field: str, kinds: set[str]) -> None:
        """Raise if any of these encoders was converted in a way that leaves no room for a change."""
        spec, checkpoint = self._spec, self._checkpoint
        is_whole = checkpoint.quantized or spec.backend != "torch"
        fixed = checkpoint.encoders if is_whole else checkpoint.quantizable if spec.method else ()
        if any(encoder.slot.kind in kinds for encoder in fixed):
            state = f"is quantized to {spec.method}" if spec.method else "runs on CTranslate2"
            raise InputError(
                f"This model {state}, so a request can't choose {field}. Leave {field} out, or serve a model that is "
                "not quantized, with --backend torch."
            )

    def _open(self, loras: LoraFiles, layer: int | None, file_states: object) -> Adaptation:
        """`file_states` is only part of the key under which the result is remembered."""
        checkpoint = self._checkpoint.adapted(loras, layer)
        if not checkpoint.added_loras and layer is None:
            return self._unchanged
        self._require_changeable("loras", {kind for lora in checkpoint.added_loras for kind, _ in lora.updates})
        own = self._checkpoint.identity_parts
        quantization = {name: value for name, value in self._spec.parts.items() if name not in own}
        identity = digest(checkpoint.identity_parts | quantization)
        return Adaptation(identity, self._spec.identity, layer or self._layer, loras, checkpoint)


def _checked_state(path: Path, scale: float) -> object:
    if not abs(scale) <= _LARGEST_SCALE:
        raise InputError(f"The scale of {path.stem} must be a number such as 0.8, not {scale}.")
    try:
        return file_state(path)
    except OSError as error:
        raise CheckpointError(f"Can't read the LoRA {path.name}: {error.strerror}.") from error
