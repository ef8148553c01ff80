"""Calibrating a quantized encoder on this node's device, and measuring its error on each possible back end."""

import base64
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hachimi_ray.checkpoint.checkpoint import Checkpoint
from hachimi_ray.encoder.backends.load import DTYPES, build_model, load_backend
from hachimi_ray.encoder.identity import EncoderSpec, Recorded, make_spec, recorded_spec
from hachimi_ray.encoder.quantize import folder
from hachimi_ray.encoder.quantize.calibration import run_calibration
from hachimi_ray.encoder.quantize.fidelity import HeldOutOutputs, check_fidelity, measure
from hachimi_ray.encoder.quantize.kept import kept_calibration
from hachimi_ray.encoder.quantize.samples import CalibrationSet, choose_sample
from hachimi_ray.encoder.sizing import CT2_PRECISIONS, explaining_out_of_memory, has_ctranslate2, precision_of
from hachimi_ray.errors import HachimiError, InputError
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.hardware.probe import native_bf16
from hachimi_ray.location import redact
from hachimi_ray.options import ModelOptions
from hachimi_ray.quantization.int8 import has_onednn
from hachimi_ray.quantization.methods import runnable_method

log = logging.getLogger(__name__)

_NO_ROOM = "The GPU has too little free memory to quantize the encoders. Stop other programs that use it."
_RUINED_ABOVE = 0.5  # far beyond the 0.1 to 0.3 of int4, the coarsest method
_CLEARLY_FASTER = 1.03
_HELD_OUT = {"cpu": 8, "cuda": 32}


class Trial(NamedTuple):
    spec: EncoderSpec  # with its fidelity report
    seconds: float  # to encode the held-out windows


def quantized_spec(
    options: ModelOptions, checkpoint: Checkpoint, prompts: Sequence[str], recorded: Recorded | None
) -> EncoderSpec:
    """Reuses the `recorded` calibration if it fits the method that this device falls back to."""
    device, threads = _this_machine()
    if checkpoint.quantized:
        specs = _from_folder(options, checkpoint, device)
        if checkpoint.language:  # measuring it again would take the minutes that the folder is there to save
            return dataclasses.replace(specs[0], fidelity=checkpoint.quantization["fidelity"])
        return _chosen(_trials(specs, folder.read_reference(checkpoint), checkpoint, device, threads))
    assert options.quantize is not None
    method = runnable_method(options.quantize, device)
    if kept := recorded_spec(dataclasses.replace(options, quantize=method), checkpoint, recorded):
        return kept
    sample = _sample(options, checkpoint, prompts, device)

    def calibrate() -> list[Trial]:
        return _trials(*_calibrated(options, checkpoint, method, sample, device), checkpoint, device, threads)

    # Nothing that comes from the user's prompts goes in the cache folder. A store keeps such a calibration itself.
    return _chosen(calibrate() if prompts else _kept(calibrate, options, checkpoint, method, sample, device))


def _kept(
    calibrate: Callable[[], list[Trial]],
    options: ModelOptions,
    checkpoint: Checkpoint,
    method: str,
    sample: CalibrationSet,
    device: torch.device,
) -> list[Trial]:
    """The trials are kept before one is chosen, so that another --max-error needs no new calibration."""

    def as_json() -> dict[str, Any]:
        trials = calibrate()
        return {
            "calibration": base64.b64encode(trials[0].spec.calibration or b"").decode(),
            "trials": [(trial.spec.fidelity, trial.seconds) for trial in trials],
        }

    hardware = detect_hardware_profile().gpu_name or [torch.backends.cpu.get_cpu_capability(), native_bf16()]
    question = [
        "trials 1",  # raise it when a release calibrates or measures differently
        [checkpoint.identity_parts, sample.calibration.tolist(), sample.held_out.tolist(), sample.prompts],
        [options.quantize, method, options.precision, candidate_backends(options, method, device)],
        [hardware, torch.__version__],  # the measured error depends on the kernels
    ]
    kept = kept_calibration(question, as_json)
    specs = _candidates(options, checkpoint, method, sample.digest, base64.b64decode(kept["calibration"]), device)
    return [
        Trial(dataclasses.replace(spec, fidelity=fidelity), seconds)
        for spec, (fidelity, seconds) in zip(specs, kept["trials"], strict=True)
    ]


def quantize_to_folder(options: ModelOptions, checkpoint: Checkpoint, prompts: Sequence[str], out: Path) -> EncoderSpec:
    """Calibrate, report, and write the folder unless the error is above `options.max_error`."""
    if checkpoint.quantized:
        raise InputError(f"{redact(options.model)} is quantized already. Give the original checkpoint as --model.")
    assert options.quantize is not None
    device, threads = _this_machine()
    method = runnable_method(options.quantize, device)
    specs, reference = _calibrated(options, checkpoint, method, _sample(options, checkpoint, prompts, device), device)
    spec = _chosen(_trials(specs, reference, checkpoint, device, threads))
    check_fidelity(spec.fidelity or {}, options.max_error)
    if prompts and not checkpoint.language:  # a folder gets shared, so its windows are built-in ones, not the user's
        _, reference = _calibrated(options, checkpoint, method, _sample(options, checkpoint, (), device), device)
    build = partial(build_model, spec, checkpoint, dtype=torch.float32, device=device)
    folder.write_folder(out, spec, checkpoint, build, None if checkpoint.language else reference)
    return spec


def _this_machine() -> tuple[torch.device, int]:
    profile = detect_hardware_profile()
    torch.set_num_threads(profile.ct2_threads)  # Ray limits a task to one thread
    device = torch.device("cuda", torch.cuda.current_device()) if profile.has_cuda else torch.device("cpu")
    return device, profile.ct2_threads


def _sample(
    options: ModelOptions, checkpoint: Checkpoint, prompts: Sequence[str], device: torch.device
) -> CalibrationSet:
    if not checkpoint.quantizable:
        title = checkpoint.family.slots[-1].title
        raise InputError(f"--quantize applies to {title}, and {redact(options.model)} has none. Leave --quantize out.")
    # In the plain dialect, since the sample is part of the encoder's identity and the dialect is not.
    return choose_sample(checkpoint.windower(None, options.max_windows), prompts, _HELD_OUT[device.type])


def _calibrated(
    options: ModelOptions, checkpoint: Checkpoint, method: str, sample: CalibrationSet, device: torch.device
) -> tuple[list[EncoderSpec], HeldOutOutputs]:
    with explaining_out_of_memory(HachimiError(_NO_ROOM)):
        observed = run_calibration(checkpoint, sample, device)
    specs = _candidates(options, checkpoint, method, sample.digest, observed.calibration(method), device)
    return specs, observed.reference


def _from_folder(options: ModelOptions, checkpoint: Checkpoint, device: torch.device) -> list[EncoderSpec]:
    found = checkpoint.quantization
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
    return _candidates(options, checkpoint, method, found["calibration"], calibration, device)


def _candidates(
    options: ModelOptions,
    checkpoint: Checkpoint,
    method: str,
    digest: str,
    calibration: bytes,
    device: torch.device,
) -> list[EncoderSpec]:
    return [
        make_spec(options, checkpoint, {"method": method, "backend": backend, "calibration": digest}, calibration)
        for backend in candidate_backends(options, method, device)
        if backend == "torch" or not checkpoint.family.language
    ]


def _trials(
    specs: list[EncoderSpec],
    reference: HeldOutOutputs,
    checkpoint: Checkpoint,
    device: torch.device,
    threads: int,
) -> list[Trial]:
    """Each of `specs` with its fidelity report, measured on the same back end that the actors will load."""

    def trial(spec: EncoderSpec) -> Trial:
        log.info("Comparing %s on %s with the unquantized encoder.", spec.method, spec.backend)
        dtype = DTYPES[precision_of(spec, device)]
        backend = load_backend(spec, checkpoint, device, dtype, threads)
        if len(specs) > 1:  # the first call prepares the weights, which must not be timed
            backend(reference.ids[:1].to(device))
        started = time.perf_counter()
        figures = measure(backend, reference, checkpoint, device)
        ran = {"method": spec.method, "requested": spec.options.quantize or spec.method, "backend": spec.backend}
        return Trial(dataclasses.replace(spec, fidelity=ran | figures), time.perf_counter() - started)

    with explaining_out_of_memory(HachimiError(_NO_ROOM)):
        trials = [trial(spec) for spec in specs]
    torch.cuda.empty_cache()
    return trials


def _chosen(trials: list[Trial]) -> EncoderSpec:
    max_error = trials[0].spec.options.max_error
    chosen = choose_backend(trials, max_error)
    if max_error is None and (error := (chosen.fidelity or {})["error"]) > _RUINED_ABOVE:
        raise InputError(
            f"{chosen.method} gives a relative error of {error:.2f} with this model, which leaves little of its "
            f"embeddings. Run it unquantized, or pass --max-error {math.floor(10 * error + 1) / 10:g} to accept that."
        )
    return chosen


def candidate_backends(options: ModelOptions, method: str, device: torch.device) -> list[str]:
    """The back ends worth timing for a quantized encoder, the more accurate one first.

    On x86, torch's int8 is known to be faster, so CTranslate2 is not tried.
    """
    if options.backend != "auto":
        return [options.backend]
    suits = device.type == "cpu" and not has_onednn() and method == "int8" and options.precision in CT2_PRECISIONS
    return ["torch", "ctranslate2"] if suits and has_ctranslate2() else ["torch"]


def choose_backend(trials: Sequence[Trial], max_error: float | None) -> EncoderSpec:
    """The first trial's encoder, unless another is clearly faster and accurate enough."""
    first, *others = trials
    for other in others:
        accurate = max_error is None or (other.spec.fidelity or {})["error"] <= max_error
        if accurate and first.seconds > _CLEARLY_FASTER * other.seconds:
            return other.spec
    return first.spec
