"""Calibrating a quantized encoder on this node's device, and measuring its error on each possible back end."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hachimi_ray.checkpoint.checkpoint import Checkpoint
from hachimi_ray.checkpoint.clip import ClipCheckpoint
from hachimi_ray.checkpoint.encoders.encoder_set import EncoderSet
from hachimi_ray.encoder.backends.choose import Trial, candidate_backends, choose_backend
from hachimi_ray.encoder.backends.load import build_tower, load_backend
from hachimi_ray.encoder.identity import make_spec, recorded_spec
from hachimi_ray.encoder.memory import explaining_out_of_memory
from hachimi_ray.encoder.precision import DTYPES, precision_of
from hachimi_ray.encoder.quantize import folder
from hachimi_ray.encoder.quantize.calibration import run_calibration
from hachimi_ray.encoder.quantize.fidelity import HeldOutOutputs, check_fidelity, measure
from hachimi_ray.encoder.quantize.language import calibrate_language_model, measure_language_model
from hachimi_ray.encoder.quantize.samples import Sample, choose_sample
from hachimi_ray.encoder.spec import EncoderSpec, Recorded
from hachimi_ray.errors import HachimiError, InputError
from hachimi_ray.families.family import Backend
from hachimi_ray.families.registry import family_named
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.location import redact
from hachimi_ray.options import ModelOptions
from hachimi_ray.quantization.methods import runnable_method

log = logging.getLogger(__name__)

_NO_ROOM = "The GPU has too little free memory to quantize the encoders. Stop other programs that use it."
_RUINED_ABOVE = 0.5  # far beyond the 0.1 to 0.3 of int4, the coarsest method
_HELD_OUT = {"cpu": 8, "cuda": 32}

Measure = Callable[[Backend], dict[str, Any]]  # gives the values of the fidelity report


def quantized_spec(
    options: ModelOptions, checkpoint: Checkpoint, prompts: Sequence[str], recorded: Recorded | None
) -> EncoderSpec:
    """Reuses the `recorded` calibration if it fits the method that this device falls back to."""
    device, threads = _this_machine()
    if isinstance(checkpoint, ClipCheckpoint) and checkpoint.quantized:
        return _measured_clip(*_from_folder(options, checkpoint, device), checkpoint, device, threads)
    assert options.quantize is not None
    method = runnable_method(options.quantize, device)
    if kept := recorded_spec(dataclasses.replace(options, quantize=method), checkpoint, recorded):
        return kept
    if isinstance(checkpoint, EncoderSet):
        return _with_language_model(options, checkpoint, method, prompts, device, threads)
    assert isinstance(checkpoint, ClipCheckpoint)
    return _measured_clip(*_calibrated(options, checkpoint, method, prompts, device), checkpoint, device, threads)


def quantize_to_folder(options: ModelOptions, checkpoint: Checkpoint, prompts: Sequence[str], out: Path) -> EncoderSpec:
    """Calibrate, report, and write the folder unless the error is above `options.max_error`."""
    if checkpoint.quantized:
        raise InputError(f"{redact(options.model)} is quantized already. Give the original checkpoint as --model.")
    if not isinstance(checkpoint, ClipCheckpoint):
        raise InputError(
            f"`hachimi quantize` writes only SDXL's encoders, and {redact(options.model)} is a {checkpoint.family} "
            "model. Pass --quantize to `hachimi extract` or `hachimi serve` instead."
        )
    assert options.quantize is not None
    device, threads = _this_machine()
    method = runnable_method(options.quantize, device)
    specs, reference = _calibrated(options, checkpoint, method, prompts, device)
    spec = _measured_clip(specs, reference, checkpoint, device, threads)
    check_fidelity(spec.fidelity or {}, options.max_error)
    if prompts:  # a folder gets shared, so the windows in it are built-in ones and not the user's
        _, reference = _calibrated(options, checkpoint, method, (), device)
    towers = (build_tower(spec, checkpoint, i, device) for i in range(len(checkpoint.towers)))
    folder.write_folder(out, spec, checkpoint, towers, reference)
    return spec


def _this_machine() -> tuple[torch.device, int]:
    profile = detect_hardware_profile()
    torch.set_num_threads(profile.ct2_threads)  # Ray limits a task to one thread
    device = torch.device("cuda", torch.cuda.current_device()) if profile.has_cuda else torch.device("cpu")
    return device, profile.ct2_threads


def _sample(options: ModelOptions, checkpoint: Checkpoint, prompts: Sequence[str], device: torch.device) -> Sample:
    # In the plain dialect, since the sample is part of the encoder's identity and the dialect is not.
    windower = family_named(checkpoint.family).windower_for(checkpoint, None, options.max_windows)
    return choose_sample(windower, prompts, _HELD_OUT[device.type])


def _with_language_model(
    options: ModelOptions,
    checkpoint: EncoderSet,
    method: str,
    prompts: Sequence[str],
    device: torch.device,
    threads: int,
) -> EncoderSpec:
    if not checkpoint.language:
        raise InputError(f"--quantize applies to T5, and {redact(options.model)} has none. Leave --quantize out.")
    sample = _sample(options, checkpoint, prompts, device)
    with explaining_out_of_memory(HachimiError(_NO_ROOM)):
        calibration, exact = calibrate_language_model(checkpoint, method, sample, device)
    spec = make_spec(
        options, checkpoint, {"method": method, "backend": "torch", "calibration": sample.digest}, calibration
    )
    judge = partial(
        measure_language_model, checkpoint=checkpoint, layout=spec.layout, sample=sample, exact=exact, device=device
    )
    return _measured([spec], judge, checkpoint, device, threads)


def _calibrated(
    options: ModelOptions, checkpoint: ClipCheckpoint, method: str, prompts: Sequence[str], device: torch.device
) -> tuple[list[EncoderSpec], HeldOutOutputs]:
    sample = _sample(options, checkpoint, prompts, device)
    with explaining_out_of_memory(HachimiError(_NO_ROOM)):
        observed = run_calibration(checkpoint, sample, device)
    specs = _candidates(options, checkpoint, method, sample.digest, observed.calibration(method), device)
    return specs, observed.reference


def _from_folder(
    options: ModelOptions, checkpoint: ClipCheckpoint, device: torch.device
) -> tuple[list[EncoderSpec], HeldOutOutputs]:
    found = folder.read_description(checkpoint)
    method = found["method"]
    if options.quantize not in (None, method):
        raise InputError(
            f"{redact(options.model)} holds {method} weights, which can't become {options.quantize}. "
            "Leave --quantize out, or give the original checkpoint as --model."
        )
    if options.backend == "ctranslate2" and method != "int8":
        raise InputError(
            f"{redact(options.model)} holds {method} weights, which CTranslate2 can't run. Use --backend torch."
        )
    calibration = folder.read_file(checkpoint, "calibration")
    specs = _candidates(options, checkpoint, method, found["calibration"], calibration, device)
    return specs, folder.read_reference(checkpoint)


def _candidates(
    options: ModelOptions,
    checkpoint: ClipCheckpoint,
    method: str,
    digest: str,
    calibration: bytes,
    device: torch.device,
) -> list[EncoderSpec]:
    return [
        make_spec(options, checkpoint, {"method": method, "backend": backend, "calibration": digest}, calibration)
        for backend in candidate_backends(options, method, device)
    ]


def _measured_clip(
    specs: list[EncoderSpec], reference: HeldOutOutputs, checkpoint: ClipCheckpoint, device: torch.device, threads: int
) -> EncoderSpec:
    judge = partial(measure, reference=reference, towers=checkpoint.towers, device=device)
    return _measured(specs, judge, checkpoint, device, threads, reference.ids[:1])


def _measured(
    specs: list[EncoderSpec],
    judge: Measure,
    checkpoint: Checkpoint,
    device: torch.device,
    threads: int,
    warm_up: torch.Tensor | None = None,
) -> EncoderSpec:
    """The best of `specs` with its fidelity report, measured on the same back end that the actors will load."""

    def trial(spec: EncoderSpec) -> Trial:
        log.info("Comparing %s on %s with the unquantized encoder.", spec.method, spec.backend)
        dtype = DTYPES[precision_of(spec, device)]
        backend = load_backend(spec, checkpoint, device, dtype, threads)
        if len(specs) > 1 and warm_up is not None:  # the first call prepares the weights, which must not be timed
            backend(warm_up.to(device))
        started = time.perf_counter()
        figures = judge(backend)
        ran = {"method": spec.method, "requested": spec.options.quantize or spec.method, "backend": spec.backend}
        return Trial(dataclasses.replace(spec, fidelity=ran | figures), time.perf_counter() - started)

    with explaining_out_of_memory(HachimiError(_NO_ROOM)):
        trials = [trial(spec) for spec in specs]
    torch.cuda.empty_cache()
    max_error = specs[0].options.max_error
    chosen = choose_backend(trials, max_error)
    if max_error is None and (error := (chosen.fidelity or {})["error"]) > _RUINED_ABOVE:
        raise InputError(
            f"{chosen.method} gives a relative error of {error:.2f} with this model, which leaves little of its "
            f"embeddings. Run it unquantized, or pass --max-error {math.floor(10 * error + 1) / 10:g} to accept that."
        )
    return chosen
