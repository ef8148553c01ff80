"""Compares the error and speed of our encoder with diffusers', for one checkpoint on this machine."""

from __future__ import annotations

import logging
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from rich.filesize import decimal
from torch import Tensor

from hachimi_ray.checkpoint.checkpoint import Checkpoint
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder.backends.load import DTYPES
from hachimi_ray.encoder.check.reference import Embeddings, Reference, reference_bytes, require_chat_template
from hachimi_ray.encoder.engine import Engine
from hachimi_ray.encoder.quantize.fidelity import text_regions
from hachimi_ray.encoder.quantize.samples import BUILT_IN, choose_sample
from hachimi_ray.encoder.selection import resolve_spec
from hachimi_ray.encoder.sizing import explaining_out_of_memory
from hachimi_ray.errors import HachimiError, InputError
from hachimi_ray.families.family import TOKEN_IDS
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.hardware.probe import available_memory
from hachimi_ray.location import redact
from hachimi_ray.options import ModelOptions

log = logging.getLogger(__name__)

FP32_LIMIT = 2e-3  # the largest relative error of any row
HALF_ALLOWANCE = 1.1  # times diffusers' own error at that precision
HALF_LIMIT = 2e-2  # used if diffusers overflows; bf16's error on trained weights is about 1.2e-2
_EXTRA_PROMPTS = 224  # added when the built-in prompts are inconclusive
_LANGUAGE_STEP = 3  # a language model gets every third of them
_TIMING_SECONDS = 2.0

Encode = Callable[[Sequence[str]], Embeddings]
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class PartError:
    """The error of one part of the output, measured against diffusers in fp32."""

    part: str
    ours: float
    theirs: float
    limit: float | None
    in_doubt: bool = False  # above the allowance, but too close to the limit to decide on few prompts

    @property
    def too_large(self) -> bool:
        return self.limit is not None and not self.ours <= self.limit


@dataclass(frozen=True)
class Comparison:
    family: str
    hardware: str
    random_weights: bool
    precision: str
    method: str | None
    prompts: int
    measure: str
    errors: list[PartError]
    batch_size: int
    their_batch_size: int
    our_rate: float  # prompts per second, including tokenizing and the copy to host memory
    their_rate: float


def compare(options: ModelOptions) -> Comparison:
    """Compare on the built-in prompts, and again on many more if the result could be due to chance."""
    checkpoint = open_checkpoint(options)
    if checkpoint.quantized:
        raise InputError(
            f"{redact(options.model)} is already quantized, and diffusers can't read it. "
            "Pass the original checkpoint as --model, and the method as --quantize."
        )
    require_chat_template(checkpoint)
    _require_room(checkpoint)
    if options.dialect not in (None, "plain"):
        log.info("diffusers reads prompts as plain text, so the plain dialect is compared.")
    if (options.max_windows or 1) > 1:
        log.info("diffusers reads only a prompt's first window, so that is what is compared.")
    if checkpoint.encoders[0].loras:
        log.info("Both encoders use hachimi's merged LoRA weights, so the merge itself is not compared.")
    options = replace(options, dialect=None, max_windows=1)
    result = _compare_on(options, checkpoint, [])
    if any(e.in_doubt for e in result.errors) and all(e.in_doubt or not e.too_large for e in result.errors):
        log.info("The pooled vector's error is above the allowance, perhaps by chance. Comparing more prompts.")
        result = _compare_on(options, checkpoint, extra_prompts(_EXTRA_PROMPTS))
    return result


def _compare_on(options: ModelOptions, checkpoint: Checkpoint, further: list[str]) -> Comparison:
    """Run one encoder after the other, so that the device never holds both."""
    log.info("Running hachimi's encoder.")
    spec = resolve_spec(options, checkpoint)
    engine = Engine(spec, detect_hardware_profile())
    prompts = choose_sample(engine.windower, (), len(BUILT_IN)).prompts if spec.method else list(BUILT_IN)
    if spec.layout.max_length:  # diffusers computes hundreds of rows for each, in fp32 on the CPU
        prompts = prompts[::-_LANGUAGE_STEP]
    prompts += [f"a photo of {token.lower()} by a river" for token in checkpoint.triggers] + further
    ours, our_rate = _run(encoder_of(engine), prompts, engine.batch_size)
    profile, precision, device, batch_size = engine.profile, engine.precision, engine.device, engine.batch_size
    # diffusers pads every prompt, so a batch of as many tokens has fewer prompts.
    their_batch = max(1, batch_size * spec.layout.nominal_rows // spec.layout.rows)
    ids = engine.windower(prompts).ids
    del engine
    torch.cuda.empty_cache()

    log.info("Running diffusers.")
    reference = Reference(checkpoint, torch.float32, "cpu")
    exact = None
    if (precision, device.type) != ("fp32", "cpu"):
        exact = in_batches(reference.encode, prompts, their_batch)
    with explaining_out_of_memory(InputError("diffusers ran out of GPU memory. Pass a smaller --batch-size.")):
        if exact:
            reference.to(DTYPES[precision], device)
        theirs, their_rate = _run(reference.encode, prompts, their_batch)
    if ours[0].shape != theirs[0].shape:
        raise HachimiError(
            f"diffusers gives embeddings of shape {list(theirs[0].shape)}, and hachimi {list(ours[0].shape)}. "
            "Check that the tokenizer belongs to this model, and if it does, please report this."
        )

    if TOKEN_IDS in spec.layout.outputs and not torch.equal(ours[-1], theirs[-1]):
        raise HachimiError("diffusers gives other token ids than hachimi. Please report this.")

    by_row = precision == "fp32" and not spec.method
    measure = worst_row_error if by_row else relative_error
    errors = []
    parts = (split_parts(each, checkpoint, ids) for each in (ours, theirs, exact or theirs))
    our_parts, their_parts, exact_parts = parts
    for name, wanted in exact_parts.items():
        limit = FP32_LIMIT if by_row and options.max_error is None else options.max_error
        if limit is None and not spec.method:
            errors.append(half_precision_error(name, our_parts[name], their_parts[name], wanted))
        else:
            errors.append(PartError(name, measure(our_parts[name], wanted), measure(their_parts[name], wanted), limit))
    return Comparison(
        family=spec.family.name,
        hardware=replace(profile, batch_size=batch_size).summary,
        random_weights=spec.random_weights,
        precision=precision,
        method=spec.method,
        prompts=len(prompts),
        measure="relative L2 of the worst row" if by_row else "relative L2",
        errors=errors,
        batch_size=batch_size,
        their_batch_size=their_batch,
        our_rate=our_rate,
        their_rate=their_rate,
    )


def half_precision_error(part: str, ours: Tensor, theirs: Tensor, exact: Tensor) -> PartError:
    """Compare our error with diffusers' own at the same precision.

    A hidden state has 76 rows per prompt, so its sampling noise averages out. The pooled vector has only one, so
    its limit includes a margin for noise.
    """
    our_error, their_error = relative_error(ours, exact), relative_error(theirs, exact)
    if math.isinf(their_error):  # a multiple of it would let any error pass
        return PartError(part, our_error, their_error, HALF_LIMIT)
    allowed = HALF_ALLOWANCE * their_error
    noise = noise_factor(ours, theirs, exact) if part == "pooled" else 1.0
    return PartError(part, our_error, their_error, allowed * noise, in_doubt=allowed < our_error <= allowed * noise**2)


def _require_room(checkpoint: Checkpoint) -> None:
    if (needed := reference_bytes(checkpoint)) > (free := available_memory()):
        raise HachimiError(
            f"The reference runs in fp32 on the CPU, which needs {decimal(needed)} of memory, and {decimal(free)} is "
            "free. Use a larger machine. The fidelity report of a run with --quantize needs no such memory."
        )


def split_parts(embeddings: Embeddings, checkpoint: Checkpoint, ids: np.ndarray) -> dict[str, Tensor]:
    """Split the output into named parts. The start row is separate, since its size would hide errors elsewhere."""
    layout, (text, *others) = checkpoint.layout, embeddings
    rows, held = text.flatten(0, -2), np.arange(layout.rows) < layout.rows_in(ids)[:, None]
    parts = {name: rows[each.rows[held], each.channels] for name, each in text_regions(checkpoint, ids).items()}
    return parts | ({"pooled": others[0]} if layout.pooled_width else {})


def relative_error(actual: Tensor, exact: Tensor) -> float:
    return _or_infinity((actual.double() - exact).norm() / exact.double().norm())


def worst_row_error(actual: Tensor, exact: Tensor) -> float:
    return _or_infinity(((actual.float() - exact).norm(dim=-1) / exact.norm(dim=-1)).max())


def _or_infinity(error: Tensor) -> float:
    return float(error) if error.isfinite() else math.inf


def encoder_of(engine: Engine) -> Encode:
    dtype = "float32" if engine.precision == "fp32" else engine.spec.layout.dtype

    def encode(prompts: Sequence[str]) -> Embeddings:
        outputs = engine.encode(engine.windower(prompts).ids, dtype).values()
        return tuple(torch.from_numpy(np.concatenate(each) if isinstance(each, list) else each) for each in outputs)

    return encode


def in_batches(encode: Encode, prompts: list[str], size: int) -> Embeddings:
    batches = (encode(prompts[n : n + size]) for n in range(0, len(prompts), size))
    return tuple(map(torch.cat, zip(*batches, strict=True)))


def _run(encode: Encode, prompts: list[str], batch_size: int) -> tuple[Embeddings, float]:
    """Return the prompts' embeddings, and the prompts per second on full batches."""
    embeddings = in_batches(encode, prompts, batch_size)
    batch = [prompts[n % len(prompts)] for n in range(batch_size)]
    if batch_size > len(prompts):
        encode(batch)  # a warm-up, since the first batch of each shape is slow
    start, done = time.perf_counter(), 0
    while time.perf_counter() - start < _TIMING_SECONDS or done < 3 * batch_size:
        encode(batch)
        done += batch_size
    return embeddings, done / (time.perf_counter() - start)


def noise_factor(ours: Tensor, theirs: Tensor, exact: Tensor) -> float:
    """The factor by which chance alone may raise the ratio of our error to theirs. Each input is [N, P].

    Trained encoders concentrate their error in a few channels. Between equally accurate implementations, the error of
    one vector therefore varies severalfold, and that of 32 vectors still varies by about 11%.

    The standard error comes from the paired log ratios. A wrong vector widens it only by the logarithm of its
    error, but raises the total error in proportion, so the wider margin can't hide it.
    """
    our_errors, their_errors = ((side.double() - exact).norm(dim=-1) for side in (ours, theirs))
    ratios = (our_errors / their_errors).log()
    ratios = ratios[ratios.isfinite()]
    return math.exp(_STANDARD_ERRORS * float(ratios.std()) / math.sqrt(len(ratios))) if len(ratios) > 1 else 1.0


def extra_prompts(count: int) -> list[str]:
    """Seeded random samples of the built-in prompts' words. A common prefix would correlate their errors."""
    words, draw = " ".join(BUILT_IN).split(), random.Random(0)
    return [" ".join(draw.sample(words, draw.randint(3, 20))) for _ in range(count)]
