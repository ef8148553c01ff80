"""From a request's `model`, `dialect`, `layer` and `loras` to the windower and the encoder that it asks for.

This reads files, but loads no model, so that a cached reply never waits for one. What was read is remembered together
with the stamps of its files, and every request compares those stamps again.
"""

import dataclasses
import difflib
import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hachimi_ray.checkpoint.checkpoint import Checkpoint, model_size
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.checkpoint.stored import StoredEncoder
from hachimi_ray.encoder.adaptation import Adaptation, Adaptations
from hachimi_ray.encoder.identity import EncoderSpec, require_same_encoder
from hachimi_ray.encoder.selection import needs_device, resolve_spec
from hachimi_ray.errors import CheckpointError, HachimiError, InputError
from hachimi_ray.families.family import POOLED, TEXT
from hachimi_ray.location import redact
from hachimi_ray.options import ModelOptions
from hachimi_ray.serve.models.files import (
    FileReads,
    LoraFolder,
    LoraPath,
    Stamp,
    last_change,
    model_files,
    require_settled,
    stamp_of,
    wait_until_settled,
)
from hachimi_ray.serve.options import ServeOptions
from hachimi_ray.serve.refusal import Refusal
from hachimi_ray.text.windows import ABSENT, Windower

logger = logging.getLogger(__name__)

Loras = Sequence[tuple[str, float]]  # names and scales

_REMEMBERED_VARIANTS = 256


def key_of(spec: EncoderSpec) -> str:
    """Models with the same key can share a loaded copy and cached windows. The identity alone leaves these out."""
    return f"{spec.identity} {spec.layout.max_length} {spec.backend} {spec.options.precision} {spec.options.batch_size}"


@dataclass(eq=False)
class Model:
    """A name, and what its files held when they were opened."""

    name: str
    spec: EncoderSpec
    checkpoint: Checkpoint
    windower: Windower  # for the server's own dialect and LoRAs
    stamps: dict[str, Stamp]
    follows_files: bool = True
    projected: Sequence[str] = ()  # the encoders whose pooled vector goes through a projection other than the identity
    is_in_doubt: bool = False  # it did not load, or another replica has another: in object storage, the only signs

    @functools.cached_property
    def key(self) -> str:
        return key_of(self.spec)

    @functools.cached_property
    def zeros(self) -> dict[str, np.ndarray]:
        """The outputs for a negative prompt of None, and the padding of trimmed windows."""
        return self.spec.layout.zeros()

    @functools.cached_property
    def _clip_work(self) -> float:
        return model_size([tower.config for tower in self.checkpoint.towers]).window_flops / self.spec.size.window_flops

    def work(self, window: np.ndarray) -> float:
        """The time that a window takes, where a usual one is 1. Without ids, a language model does not run."""
        if self.spec.layout.pooled_width and window[-1, 0] == ABSENT:
            return self._clip_work
        return max(1, self.spec.layout.batch_share(window))  # even the shortest take some time

    def encoded_bytes(self, ids: np.ndarray, *, pooled_only: bool = False) -> int:
        """The size of what `Batcher.encode` gives for these windows [N, encoders, length]."""
        layout = self.spec.layout
        if pooled_only and layout.max_length:
            return len(ids) * self.zeros[POOLED].nbytes
        absent_rows = len(ids) * layout.rows - int(layout.rows_in(ids).sum())
        return len(ids) * sum(each.nbytes for each in self.zeros.values()) - absent_rows * self.zeros[TEXT][0].nbytes

    def require_unchanged(self) -> None:
        """After a load, which checks the files and only then reads the weights."""
        if self.files_changed():
            require_same_encoder(self.spec, open_checkpoint(self.spec.options, self.spec.snapshots, self.spec.family))

    def is_current(self) -> bool:
        return not self.is_in_doubt and not (self.follows_files and self.files_changed())

    def files_changed(self) -> bool:
        return any(stamp_of(path) != stamp for path, stamp in self.stamps.items())


@dataclass(frozen=True, eq=False)
class Variant:
    """A model as one request wants it."""

    model: Model
    windower: Windower
    adaptation: Adaptation | None  # another layer, or LoRAs
    identity: str  # covers the weights, the layer and the content of the LoRAs
    files: Sequence[LoraPath] = ()

    def explain(self, error: Exception) -> Refusal:
        """Why the adaptation could not be read: a file has just been replaced, or the request is at fault."""
        if not self.model.is_current() or not all(file.is_current() for file in self.files):
            message = f"A file that this request needs has just changed. Retry. The cause: {error}"
            return Refusal(503, "file_changed", message, headers={"Retry-After": "1"})
        if self.model.files_changed():
            message = (
                "The model's files have changed since the server started, and a layer or a LoRA may need them. Restart "
                f"the server, or serve the model with --checkpoint, which follows such changes. The cause: {error}"
            )
            return Refusal(409, "model_changed", message, param="model")
        field = "loras" if self.files and not str(error).startswith("layer") else "layer"
        return Refusal(422, "invalid_request", str(error), param=field)


class Catalog:
    """For use from one event loop. The first of `specs` is the default model, which the constructor opens."""

    def __init__(self, specs: Mapping[str, EncoderSpec], options: ServeOptions, deployed: float) -> None:
        self._deployed, self._settle_seconds = deployed, options.settle_seconds
        self.names, self.loras, self._specs = list(specs), LoraFolder(options.lora_dir, options.max_queue), specs
        # A server with only --model keeps the weights that it has loaded, until a new replica finds others.
        self._follows_files = bool(options.checkpoint)
        self._opening: FileReads[Model] = FileReads(options.max_queue)
        self._variants: FileReads[Variant] = FileReads(options.max_queue, remembered=_REMEMBERED_VARIANTS)
        self._models: dict[str, Model] = {}
        self.first = self._models[self.names[0]] = self._open_when_settled(self.names[0])

    async def model(self, name: str | None) -> Model:
        name = self.known(name)
        if (model := self._models.get(name)) and model.is_current():
            return model
        try:
            model = self._models[name] = await self._opening.fresh(name, lambda: self._open(name))
        except (HachimiError, OSError) as error:
            raise unavailable(name, error) from None
        return model

    async def spec(self, name: str) -> EncoderSpec:
        """Like `model`, but it never downloads one."""
        if name in self._models or model_files(self._specs[name].options):
            return (await self.model(name)).spec
        return self._specs[name]

    async def variant(self, model: Model, dialect: str | None, layer: int | None, loras: Loras) -> Variant:
        if dialect is None and layer is None and not loras:
            return Variant(model, model.windower, None, model.spec.identity)
        files = tuple([await self.loras.find(name) for name, _ in loras])
        key = model, dialect, layer, tuple(loras), files
        return await self._variants.get(key, lambda: _resolve(model, dialect, layer, loras, files))

    def public_id(self, name: str) -> str:
        """What OpenAI's routes call a model. A server with only --model has always given its identity."""
        return name if self._follows_files else self._models[name].spec.identity

    def known(self, name: str | None) -> str:
        """The name of the model that a request means."""
        if name is None or name == self.public_id(self.names[0]):
            return self.names[0]
        if name in self._specs:
            return name
        close = difflib.get_close_matches(name, self.names, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The models are: {', '.join(self.names)}."
        raise Refusal(404, "model_not_found", f"There is no model {redact(name)!r}. {hint}", param="model")

    def agree_with(self, identity: str) -> None:
        """Another replica has started with this default model, so read the files again. Any thread may call this."""
        if (model := self._models[self.names[0]]).spec.identity != identity:
            model.is_in_doubt = True

    def _open_when_settled(self, name: str) -> Model:
        while True:
            try:
                return self._open(name)
            except (HachimiError, OSError):
                if not wait_until_settled(self._specs[name].options, self._settle_seconds):
                    raise

    def _open(self, name: str) -> Model:
        earlier = self._models.get(name)
        spec = earlier.spec if earlier else self._specs[name]
        options = spec.options
        # The stamps come first, so that a change during the reading is noticed afterwards.
        stamps = _stamps(options)
        try:
            checkpoint = open_checkpoint(options, spec.snapshots, spec.family)
            require_same_encoder(spec, checkpoint)
            is_same = not earlier or checkpoint.tokenizer_fingerprint == earlier.checkpoint.tokenizer_fingerprint
        except CheckpointError:
            if not earlier and last_change(options) < self._deployed:  # not replaced: this node has other files
                raise
            is_same = False
        if not is_same:
            require_settled(options, self._settle_seconds)
            checkpoint = open_checkpoint(options, spec.snapshots)
            if needs_device(options, checkpoint):  # replicas that each calibrated would not agree
                message = f"The model {name!r} was replaced, and a quantized model is prepared only at start-up."
                raise Refusal(409, "model_changed", f"{message} Restart the server.", param="model")
            spec = resolve_spec(options, checkpoint)
            if _stamps(options) != stamps:
                raise CheckpointError("Its files changed while they were read.")
            logger.info("The files of the model %s have changed. Its identity is now %s.", name, spec.identity)
        windower, projected = _windower(spec, checkpoint, None, ()), _projected(checkpoint)
        return Model(name, spec, checkpoint, windower, stamps, self._follows_files, projected)


def _projected(checkpoint: Checkpoint) -> list[str]:
    def is_eye(tower: StoredEncoder) -> bool:
        weight = tower.read("projection.weight").float().numpy()
        return np.array_equal(weight, np.eye(len(weight)))

    towers = [each for each in checkpoint.towers if "projection.weight" in each.shapes]
    return [each.slot.kind for each in towers if checkpoint.quantized or not is_eye(each)]


def _stamps(options: ModelOptions) -> dict[str, Stamp]:
    return {path: stamp_of(path) for path in model_files(options)}


def unavailable(name: str, cause: object) -> Refusal:
    message = f"The model {name!r} can't be loaded: {cause}"
    return Refusal(503, "model_unavailable", message, param="model", headers={"Retry-After": "1"})


@functools.lru_cache(8)  # each remembers the headers of many LoRAs, so there can't be one for every model
def _adaptations_of(model: Model, settings: frozenset[Stamp]) -> Adaptations:
    """`settings` is only part of the key, because an `Adaptations` does not notice that they have changed."""
    return Adaptations(model.spec, model.checkpoint)


def _resolve(model: Model, dialect: str | None, layer: int | None, loras: Loras, files: Sequence[LoraPath]) -> Variant:
    try:
        windower = _windower(model.spec, model.checkpoint, dialect, loras)
    except InputError as error:
        raise Refusal(422, "invalid_request", str(error), param="dialect") from None
    variant = Variant(model, windower, None, model.spec.identity, files)
    try:
        scaled = [(file.path, scale) for file, (_, scale) in zip(files, loras, strict=True)]
        settings = frozenset(file.settings for file in files if file.settings)
        adaptation = _adaptations_of(model, settings).resolve(scaled, layer)
    except (InputError, OSError) as error:
        raise variant.explain(error) from None
    return dataclasses.replace(variant, adaptation=adaptation, identity=adaptation.identity)


def _windower(spec: EncoderSpec, checkpoint: Checkpoint, dialect: str | None, loras: Loras) -> Windower:
    options, scales = spec.options, dict(checkpoint.lora_scales)
    for name, scale in loras:
        scales[name] = scales.get(name, 0) + scale
    windower = checkpoint.windower(dialect or options.dialect, options.max_windows, scales)
    windower(["warm up!"])  # builds the tokenizers, which would otherwise stall the event loop; "!" needs both
    return windower
