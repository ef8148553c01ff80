"""What kohya's dataset reads its text encoder outputs from, in place of its cache files."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hachimi_ray.exports.formats.kohya_arrays import ARRAYS, Extras
from hachimi_ray.store.read.rows import Place
from hachimi_ray.store.read.windows import WindowReader


class Trainer(NamedTuple):
    """How kohya trains one family."""

    strategy: str  # the name of its TextEncodingStrategy
    scripts: str
    arrays: tuple[str, ...]  # of its cache file, in the order of a batch. The tokenizers' masks follow them there.
    encoders: int  # how many tensors of ids come before those masks in what it tokenizes


_FLUX = Trainer(
    "FluxTextEncodingStrategy", "flux_train_network.py or flux_train.py", ("l_pooled", "t5_out", "txt_ids"), 2
)
TRAINERS = {
    "sdxl": Trainer(
        "SdxlTextEncodingStrategy",
        "sdxl_train_network.py, sdxl_train.py, sdxl_train_control_net.py or sdxl_train_control_net_lllite.py",
        ("hidden_state1", "hidden_state2", "pool2"),
        2,
    ),
    "flux1": _FLUX,
    "chroma": _FLUX._replace(scripts="flux_train_network.py and --model_type chroma"),
    "sd3": Trainer(
        "Sd3TextEncodingStrategy", "sd3_train_network.py or sd3_train.py", ("lg_out", "t5_out", "lg_pooled"), 3
    ),
}


class Outputs(NamedTuple):
    """A store's embeddings, as kohya would have cached them."""

    windows: WindowReader
    family: str
    length: int  # the number of windows that kohya trains on

    def read(self, places: list[Place]) -> list[np.ndarray]:
        windows = self.windows
        outputs = windows.read(places[: self.length] + [windows.empty] * (self.length - len(places)))
        arrays = ARRAYS[self.family](outputs, windows.layout, Extras())
        return [arrays[name].astype(np.float32) for name in TRAINERS[self.family].arrays]


class Sample(NamedTuple):
    """One image's caption. kohya keeps this where it would keep the path of the image's cache file."""

    texts: list[str]  # of the variants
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

    def __init__(self, outputs: Outputs, tokenize: Callable[[str], Any], epoch: Any) -> None:
        self._outputs, self._tokenize, self._epoch = outputs, tokenize, epoch

    def load_outputs_npz(self, sample: Sample) -> list[np.ndarray]:
        outputs, drawn = self._outputs, self._draw(sample)
        text, places = ("", [outputs.windows.empty]) if drawn is None else (sample.texts[drawn], sample.variants[drawn])
        masks = self._tokenize(text)[TRAINERS[outputs.family].encoders :] if outputs.windows.layout.max_length else []
        return [*outputs.read(places), *(mask[0].float().numpy() for mask in masks)]

    def _draw(self, sample: Sample) -> int | None:
        """A variant, or None for no caption. Uses the global generator, which kohya seeds from --seed in each epoch."""
        epoch, period = self._epoch.value, sample.dropout_every_n_epochs
        if random.random() < sample.dropout_rate or (period > 0 and epoch % period == 0):
            return None
        count = len(sample.variants)
        return random.randrange(count) if sample.first is None else (sample.first + epoch) % count
