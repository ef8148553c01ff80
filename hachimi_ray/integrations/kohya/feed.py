"""What kohya's dataset reads its text encoder outputs from, in place of its cache files."""

import random
from typing import Any, NamedTuple

import numpy as np

from hachimi_ray.exports.formats.kohya_arrays import kohya_arrays
from hachimi_ray.store.read.rows import Place
from hachimi_ray.store.read.windows import WindowReader


class Sample(NamedTuple):
    """One image's caption. kohya keeps this where it would keep the path of the image's cache file."""

    variants: list[list[Place]]
    first: int | None  # the variant of epoch 0, if the image comes up once per epoch
    dropout_rate: float
    dropout_every_n_epochs: int


class Feed:
    """Takes the place of kohya's caching strategy, and is pickled with the dataset to spawned workers.

    `epoch` is the shared counter that kohya's training loop sets. The dataset's own `current_epoch` won't do, because
    a worker updates it only after it has loaded its first batch.
    """

    is_partial = False  # tells kohya that it need not tokenize

    def __init__(self, windows: WindowReader, length: int, epoch: Any) -> None:
        self._windows, self._length, self._epoch = windows, length, epoch

    def load_outputs_npz(self, sample: Sample) -> list[np.ndarray]:
        return read_outputs(self._windows, self._draw(sample), self._length)

    def _draw(self, sample: Sample) -> list[Place]:
        """Uses the global generator as kohya does, which seeds it from --seed in each epoch."""
        epoch, period = self._epoch.value, sample.dropout_every_n_epochs
        if random.random() < sample.dropout_rate or (period > 0 and epoch % period == 0):
            return [self._windows.empty]
        if sample.first is None:
            return random.choice(sample.variants)
        return sample.variants[(sample.first + epoch) % len(sample.variants)]


def read_outputs(windows: WindowReader, places: list[Place], length: int) -> list[np.ndarray]:
    """A caption's two hidden states and its pooled vector in fp32, cut or padded to `length` windows."""
    outputs = windows.read(places[:length] + [windows.empty] * (length - len(places)))
    return [array.astype(np.float32) for array in kohya_arrays(outputs, windows.layout).values()]
