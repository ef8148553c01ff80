"""Chooses the run's encoder. A quantized encoder reuses the store's calibration, or is calibrated on the input."""

import dataclasses
import itertools

import numpy as np
import pyarrow.compute as pc

from hachimi_ray.batch.context import Run
from hachimi_ray.batch.scratch import PART_ROWS, Scratch
from hachimi_ray.batch.steps.read import Rows
from hachimi_ray.cluster.encoder_setup import resolve_on_cluster
from hachimi_ray.encoder.identity import EncoderSpec, Recorded, differences
from hachimi_ray.encoder.selection import needs_device, resolve_spec
from hachimi_ray.errors import DamageError, InputError
from hachimi_ray.families.family import TOKEN_IDS
from hachimi_ray.hardware.probe import cuda_device_count
from hachimi_ray.store.write.encoder_record import quantized_encoders, recall, refuse_other_encoder

_CALIBRATION_PROMPTS = 512


def choose_encoder(run: Run, rows: Rows) -> EncoderSpec:
    model, checkpoint, session = run.model, run.checkpoint, run.session
    if TOKEN_IDS in run.layout.outputs and (taken := {TOKEN_IDS, "t5_input_ids"} & {*rows.kept_columns.names}):
        raise InputError(
            f"{checkpoint.family.title} has an output that is named {min(taken)}, so a column of that name can't be "
            "kept. Rename the column, or leave out its --keep-column."
        )
    recorded = _recorded_calibration(run)
    if not needs_device(model, checkpoint, recorded):
        spec = resolve_spec(model, checkpoint, recorded=recorded)
    elif run.options.dry_run and model.quantize:
        # A new calibration has no shards yet, so the work can be counted without calibrating.
        return dataclasses.replace(
            resolve_spec(dataclasses.replace(model, quantize=None, backend="torch"), checkpoint), identity="new"
        )
    else:
        prompts = _sample_prompts(run.scratch, rows, _CALIBRATION_PROMPTS)
        # This process then has the actors' hardware, and can show progress.
        if session.may_encode_here or (session.embedded and not cuda_device_count()):
            spec = resolve_spec(model, checkpoint, prompts=prompts, recorded=recorded)
        else:
            gpus = session.pool(checkpoint.size).gpus
            spec = resolve_on_cluster(model, checkpoint.snapshots, gpus, session.environment, prompts, recorded)
    if run.previous and not run.options.overwrite:
        asked = dict.fromkeys(run.previous.encoder.parts) | spec.parts
        refuse_other_encoder(run.root, run.previous.encoder, asked)
    return spec


def _recorded_calibration(run: Run) -> Recorded | None:
    """A calibration in the store that fits the options, or else the first one that was made for these weights."""
    model, checkpoint, previous, overwrite = run.model, run.checkpoint, run.previous, run.options.overwrite
    if not needs_device(model, checkpoint):
        return None
    nearest = None
    for record in itertools.chain([previous.encoder] if previous else [], quantized_encoders(run.root)):
        if overwrite and model.quantize not in (None, record.method):
            continue  # a rebuild tries the requested method again, even if an earlier run fell back to another
        try:
            recorded = recall(run.root, record)
        except DamageError:
            if overwrite or not previous:
                continue
            raise
        if not needs_device(model, checkpoint, recorded):
            return recorded
        if not nearest and not differences(record.parts, checkpoint.identity_parts):
            nearest = recorded  # it may fit if the requested method falls back to another
    return nearest


def _sample_prompts(scratch: Scratch, rows: Rows, count: int) -> list[str]:
    """Distinct prompts spread evenly over the input. The same input always gives the same sample."""
    prompts: dict[str, None] = {}
    filled = [part for part in rows.parts if part.rows]
    chosen = [filled[number] for number in _spread(len(filled), 32)]
    for part in chosen:
        texts = pc.unique(pc.list_element(scratch.get(PART_ROWS, part.name)["prompts"], 0))
        prompts |= dict.fromkeys(texts.take(_spread(len(texts), count // len(chosen))).to_pylist())
    return list(prompts)


def _spread(size: int, count: int) -> np.ndarray:
    return np.linspace(0, size - 1, min(size, count)).astype(np.int64)
