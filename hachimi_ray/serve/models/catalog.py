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

from hachimi_ray.checkpoint.checkpoint import Checkpoint
from hachimi_ray.encoder.adaptation import Adaptation, Adaptations
from hachimi_ray.encoder.identity import require_same_encoder
from hachimi_ray.encoder.selection import needs_device, resolve_spec
from hachimi_ray.encoder.spec import EncoderSpec
from hachimi_ray.errors import CheckpointError, HachimiError, InputError
from hachimi_ray.families.registry import open_checkpoint
from hachimi_ray.serve.models.files import LoraFolder, LoraPath, Stamp, model_files, stamp_of
from hachimi_ray.serve.models.readers import Readers
from hachimi_ray.serve.options import ServeOptions
from hachimi_ray.serve.refusal import Refusal
from hachimi_ray.text.windows import Windower

logger = logging.getLogger(__name__)

Loras = Sequence[tuple[str, float]]  # names and scales

_REMEMBERED_VARIANTS = 256


@dataclass(eq=False)
class Model:
    """A name, and what its files held when they were opened."""

    name: str
    spec: EncoderSpec
    checkpoint: Checkpoint
    windower: Windower  # for the server's own dialect and LoRAs
    stamps: dict[str, Stamp]
    follows_files: bool = True
    failed_to_load: bool = False  # the only sign that a model in object storage has changed

    @functools.cached_property
    def zeros(self) -> dict[str, np.ndarray]:
        """The outputs for a negative prompt of None, and the padding of trimmed windows."""
        return self.spec.layout.zeros()

    def is_current(self) -> bool:
        return not self.failed_to_load and not (self.follows_files and self.files_changed())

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

    def __init__(self, specs: Mapping[str, EncoderSpec], options: ServeOptions) -> None:
        self.names, self.loras, self._specs = list(specs), LoraFolder(options.lora_dir, options.max_queue), specs
        # A server with only --model keeps the weights that it has loaded, whatever happens to their files.
        self._follows_files = bool(options.checkpoint)
        self._opening: Readers[Model] = Readers(options.max_queue, remembered=0)
        self._variants: Readers[Variant] = Readers(options.max_queue, remembered=_REMEMBERED_VARIANTS)
        self.first = self._open(self.names[0])
        self._models = {self.first.name: self.first}

    async def model(self, name: str | None) -> Model:
        name = self.names[0] if name is None else self._known(name)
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
        return name if self._follows_files else self._specs[name].identity

    def _known(self, name: str) -> str:
        if name in self._specs:
            return name
        if name == self.public_id(self.names[0]):
            return self.names[0]
        close = difflib.get_close_matches(name, self.names, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The models are: {', '.join(self.names)}."
        raise Refusal(404, "model_not_found", f"There is no model {name!r}. {hint}", param="model")

    def _open(self, name: str) -> Model:
        spec = self._specs[name]
        # The stamps come first, so that a change during the reading is noticed afterwards.
        stamps = {path: stamp_of(path) for path in model_files(spec.options)}
        checkpoint = open_checkpoint(spec.options, spec.snapshots, spec.family)
        try:
            require_same_encoder(spec, checkpoint)
        except CheckpointError:
            if not self._follows_files:
                raise
            checkpoint = open_checkpoint(spec.options, spec.snapshots)
            if needs_device(spec.options, checkpoint):  # replicas that each calibrated would not agree
                message = f"The model {name!r} was replaced, and a quantized model is prepared only at start-up."
                raise Refusal(409, "model_changed", f"{message} Restart the server.", param="model") from None
            spec = resolve_spec(spec.options, checkpoint)
            logger.info("The files of the model %s have changed. Its identity is now %s.", name, spec.identity)
        return Model(name, spec, checkpoint, _windower(spec, checkpoint, None, ()), stamps, self._follows_files)


def unavailable(name: str, cause: object) -> Refusal:
    message = f"The model {name!r} can't be loaded: {cause}"
    return Refusal(503, "model_unavailable", message, param="model", headers={"Retry-After": "1"})


@functools.lru_cache(8)  # each remembers the headers of many LoRAs, so there can't be one for every model
def _adaptations_of(model: Model) -> Adaptations:
    return Adaptations(model.spec, model.checkpoint)


def _resolve(model: Model, dialect: str | None, layer: int | None, loras: Loras, files: Sequence[LoraPath]) -> Variant:
    try:
        windower = _windower(model.spec, model.checkpoint, dialect, loras)
    except InputError as error:
        raise Refusal(422, "invalid_request", str(error), param="dialect") from None
    variant = Variant(model, windower, None, model.spec.identity, files)
    try:
        scaled = [(file.path, scale) for file, (_, scale) in zip(files, loras, strict=True)]
        adaptation = _adaptations_of(model).resolve(scaled, layer)
    except (InputError, OSError) as error:
        raise variant.explain(error) from None
    return dataclasses.replace(variant, adaptation=adaptation, identity=adaptation.identity)


def _windower(spec: EncoderSpec, checkpoint: Checkpoint, dialect: str | None, loras: Loras) -> Windower:
    options, scales = spec.options, dict(checkpoint.lora_scales)
    for name, scale in loras:
        scales[name] = scales.get(name, 0) + scale
    windower = spec.family.windower_for(checkpoint, dialect or options.dialect, options.max_windows, scales)
    windower(["warm up!"])  # builds the tokenizers, which would otherwise stall the event loop; "!" needs both
    return windower
