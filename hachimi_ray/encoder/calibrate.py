"""Calibrating a quantized CLIP encoder on this node's device, and measuring its error on each possible back end."""

import dataclasses
import logging
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from hachimi_ray.checkpoint.checkpoint import Checkpoint
from hachimi_ray.checkpoint.clip import ClipCheckpoint
from hachimi_ray.encoder.backends.choose import Trial, candidate_backends, choose_backend
from hachimi_ray.encoder.backends.load import build_tower, load_backend
from hachimi_ray.encoder.identity import make_spec, recorded_spec
from hachimi_ray.encoder.memory import explaining_out_of_memory
from hachimi_ray.encoder.precision import DTYPES, precision_of
from hachimi_ray.encoder.quantize import folder
from hachimi_ray.encoder.quantize.calibration import run_calibration
from hachimi_ray.encoder.quantize.fidelity import HeldOutOutputs, check_fidelity, measure
from hachimi_ray.encoder.quantize.samples import choose_sample
from hachimi_ray.encoder.spec import EncoderSpec, Recorded
from hachimi_ray.errors import HachimiError, InputError
from hachimi_ray.families.registry import family_named
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.options import ModelOptions
from hachimi_ray.quantization.methods import runnable_method

log = logging.getLogger(__name__)

_NO_ROOM = "The GPU has too little free memory to quantize the encoders. Stop other programs that use it."
_HELD_OUT = {"cpu": 8, "cuda": 32}


def quantized_spec(
    options: ModelOptions, checkpoint: Checkpoint, prompts: Sequence[str], recorded: Recorded | None
) -> EncoderSpec:
    """Reuses the `recorded` calibration if it fits the method that this device falls back to."""
    assert isinstance(checkpoint, ClipCheckpoint)
    device, threads = _this_machine()
    if checkpoint.quantized:
        return _measured(*_from_folder(options, checkpoint, device), checkpoint, device, threads)
    assert options.quantize is not None
    method = runnable_method(options.quantize, device)
    kept = recorded_spec(dataclasses.replace(options, quantize=method), checkpoint, recorded)
    return kept or _measured(*_calibrated(options, checkpoint, method, prompts, device), checkpoint, device, threads)


def quantize_to_folder(options: ModelOptions, checkpoint: Checkpoint, prompts: Sequence[str], out: Path) -> EncoderSpec:
    """Calibrate, report, and write the folder unless the error is above `options.max_error`."""
    if checkpoint.quantized:
        raise InputError(f"{options.model} is quantized already. Give the original checkpoint as --model.")
    assert options.quantize is not None and isinstance(checkpoint, ClipCheckpoint)
    device, threads = _this_machine()
    specs, reference = _calibrated(options, checkpoint, runnable_method(options.quantize, device), prompts, device)
    spec = _measured(specs, reference, checkpoint, device, threads)
    check_fidelity(spec.fidelity or {}, options.max_error)
    towers = (build_tower(spec, checkpoint, i, device) for i in range(len(checkpoint.towers)))
    folder.write_folder(out, spec, checkpoint, towers, reference)
    return spec


def _this_machine() -> tuple[torch.device, int]:
    profile = detect_hardware_profile()
    torch.set_num_threads(profile.ct2_threads)  # Ray limits a task to one thread
    device = torch.device("cuda", torch.cuda.current_device()) if profile.has_cuda else torch.device("cpu")
    return device, profile.ct2_threads


def _calibrated(
    options: ModelOptions, checkpoint: ClipCheckpoint, method: str, prompts: Sequence[str], device: torch.device
) -> tuple[list[EncoderSpec], HeldOutOutputs]:
    # In the plain dialect, since the sample is part of the encoder's identity and the dialect is not.
    windower = family_named(checkpoint.family).windower_for(checkpoint, None, options.max_windows)
    sample = choose_sample(windower, prompts, _HELD_OUT[device.type])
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
            f"{options.model} holds {method} weights, which can't become {options.quantize}. "
            "Leave --quantize out, or give the original checkpoint as --model."
        )
    if options.backend == "ctranslate2" and method != "int8":
        raise InputError(f"{options.model} holds {method} weights, which CTranslate2 can't run. Use --backend torch.")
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


def _measured(
    specs: list[EncoderSpec], reference: HeldOutOutputs, checkpoint: ClipCheckpoint, device: torch.device, threads: int
) -> EncoderSpec:
    """The best of `specs` with its fidelity report, measured on the same back end that the actors will load."""

    def trial(spec: EncoderSpec) -> Trial:
        log.info("Comparing %s on %s with the unquantized encoder.", spec.method, spec.backend)
        dtype = DTYPES[precision_of(spec, device)]
        backend = load_backend(spec, checkpoint, device, dtype, threads)
        if len(specs) > 1:  # the first call prepares the weights, which must not be timed
            backend(reference.ids[:1].to(device))
        started = time.perf_counter()
        figures = measure(backend, reference, checkpoint.towers, device)
        ran = {"method": spec.method, "requested": spec.options.quantize or spec.method, "backend": spec.backend}
        return Trial(dataclasses.replace(spec, fidelity=ran | figures), time.perf_counter() - started)

    with explaining_out_of_memory(HachimiError(_NO_ROOM)):
        trials = [trial(spec) for spec in specs]
    torch.cuda.empty_cache()
    return choose_backend(trials, specs[0].options.max_error)
