"""Estimates the sampling noise in the error of an output that has only one vector per prompt.

Trained encoders concentrate their error in a few channels. Between equally accurate implementations, the error of
one vector therefore varies severalfold, and that of 32 vectors still varies by about 11%.
"""

import math
import random

from torch import Tensor

from hachimi_ray.encoder.quantize.samples import BUILT_IN

_STANDARD_ERRORS = 3


def noise_factor(ours: Tensor, theirs: Tensor, exact: Tensor) -> float:
    """The factor by which chance alone may raise the ratio of our error to theirs. Each input is [N, P].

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
