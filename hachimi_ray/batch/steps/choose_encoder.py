"""Which encoder a run uses, given what the store remembers."""

import dataclasses
import itertools

from hachimi_ray.batch.context import Session
from hachimi_ray.batch.scratch import Scratch
from hachimi_ray.batch.steps.read import Reading, sample_prompts
from hachimi_ray.checkpoint.open import Checkpoint
from hachimi_ray.cluster.encoder_setup import resolve_on_cluster
from hachimi_ray.encoder.spec import EncoderSpec, Recorded, needs_device, resolve_spec
from hachimi_ray.errors import DamageError
from hachimi_ray.hardware.probe import cuda_device_count
from hachimi_ray.location import Location
from hachimi_ray.options import ModelOptions
from hachimi_ray.store.manifest import EncoderRecord, Manifest
from hachimi_ray.store.write.encoder_record import quantized_encoders, recall, refuse_other_encoder

_SAMPLE = 512


def refuse_early(root: Location, stored: EncoderRecord, model: ModelOptions, checkpoint: Checkpoint) -> None:
    """Refuse what is plainly another encoder before any time is spent on reading or calibrating."""
    asked = dict(checkpoint.identity_parts)
    if checkpoint.quantized:
        pass  # it is calibrated already, so its whole identity is soon known
    elif not model.quantize:
        asked["method"] = None
    elif model.quantize != stored.method and stored.method != "int8":  # any method may yet fall back to int8
        asked["method"] = model.quantize
    elif model.backend != "auto":
        asked["backend"] = model.backend
    refuse_other_encoder(root, stored, asked)


def choose_encoder(
    root: Location,
    previous: Manifest | None,
    model: ModelOptions,
    checkpoint: Checkpoint,
    session: Session,
    scratch: Scratch,
    reading: Reading,
) -> EncoderSpec:
    recorded = _remembered(root, previous, model, checkpoint, session.options.overwrite)
    if not needs_device(model, checkpoint, recorded):
        spec = resolve_spec(model, checkpoint, recorded=recorded)
    elif session.options.dry_run and model.quantize:
        # A new calibration has no shards yet, and counting the work does not need it.
        return dataclasses.replace(
            resolve_spec(dataclasses.replace(model, quantize=None, backend="torch"), checkpoint), identity="new"
        )
    else:
        prompts = sample_prompts(scratch, reading.parts, _SAMPLE)
        if session.embedded and not cuda_device_count():  # this process has the actors' hardware, and can show progress
            spec = resolve_spec(model, checkpoint, prompts=prompts, recorded=recorded)
        else:
            gpus = session.pool(checkpoint.towers).gpus
            spec = resolve_on_cluster(model, checkpoint.snapshots, gpus, session.environment, prompts, recorded)
    if previous and not session.options.overwrite:
        asked = dict.fromkeys(previous.encoder.parts) | spec.parts
        refuse_other_encoder(root, previous.encoder, asked)
    return spec


def _remembered(
    root: Location, previous: Manifest | None, model: ModelOptions, checkpoint: Checkpoint, overwrite: bool
) -> Recorded | None:
    """The store's calibration or an unfinished run's, if one fits the options; else the first of these weights."""
    if not needs_device(model, checkpoint):
        return None
    nearest = None
    for record in itertools.chain([previous.encoder] if previous else [], quantized_encoders(root)):
        if overwrite and model.quantize not in (None, record.method):
            continue  # an earlier fallback is not binding on a rebuild
        try:
            recorded = recall(root, record)
        except DamageError:
            if overwrite or not previous:
                continue
            raise
        if not needs_device(model, checkpoint, recorded):
            return recorded
        if not nearest and record.parts == record.parts | checkpoint.identity_parts:
            nearest = recorded  # it may fit after a fallback
    return nearest
