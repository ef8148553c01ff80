"""Telling a larger rounding error from bad luck, when there is only one vector per prompt.

Trained encoders put most of their error into a few channels, so the error of one vector varies severalfold
between equally good implementations, and that of 32 vectors still by about 11%.
"""

import math
import random

from torch import Tensor

from hachimi_ray.encoder.quantize.samples import BUILT_IN

_STANDARD_ERRORS = 3


def noise_factor(ours: Tensor, theirs: Tensor, exact: Tensor) -> float:
    """By what factor chance alone may raise the ratio of our error to theirs, given each side's vectors [N, P].

    The standard error comes from the paired log ratios. A wrong vector widens that by the logarithm
    of its error and raises the error itself in proportion, so it can't hide behind its own spread.
    """
    our_errors, their_errors = ((side.double() - exact).norm(dim=-1) for side in (ours, theirs))
    ratios = (our_errors / their_errors).log()
    ratios = ratios[ratios.isfinite()]
    return math.exp(_STANDARD_ERRORS * float(ratios.std()) / math.sqrt(len(ratios))) if len(ratios) > 1 else 1.0


def extra_prompts(count: int) -> list[str]:
    """Seeded draws from the built-in prompts' words. Prompts with a common start would share rounding errors."""
    words, draw = " ".join(BUILT_IN).split(), random.Random(0)
    return [" ".join(draw.sample(words, draw.randint(3, 20))) for _ in range(count)]
