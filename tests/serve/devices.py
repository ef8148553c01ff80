"""A batcher over stand-in models, whose batches and loads a test can watch and hold."""

import asyncio
import functools
import threading
import weakref
from types import SimpleNamespace

import numpy as np

from hachimi_ray.checkpoint.checkpoint import ModelSize
from hachimi_ray.families.registry import read_family_record
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.options import ModelOptions
from hachimi_ray.serve.batching.batcher import Batcher
from hachimi_ray.serve.metrics import Metrics
from hachimi_ray.serve.models.catalog import Model, Variant
from hachimi_ray.serve.models.loaded import LoadedModels
from hachimi_ray.serve.options import MIB, ServeOptions

WINDOW_BYTES = 77 * 2048 * 2 + 1280 * 2


def windows(*numbers):
    return np.tile(np.array(numbers, np.int32)[:, None, None], (1, 2, 77))


WINDOWER = SimpleNamespace(empty=windows(0)[0])


@functools.cache
def model(name):
    """It takes 1 MiB. The one named "large" needs a hundred times the operations of the others."""
    options, size = ModelOptions(precision="fp32"), ModelSize(MIB // 4, 100 if name == "large" else 1)
    spec = SimpleNamespace(
        identity=name,
        options=options,
        size=size,
        method=None,
        backend="torch",
        layout=read_family_record(None, [768, 1280], 1280)[1],
    )
    return Model(name, spec, None, WINDOWER, {})


def variant(name):
    """A name such as "a+ink" is an adaptation of the model "a"."""
    return Variant(model(name.partition("+")[0]), WINDOWER, name, name)


class _Actor:
    nbytes = MIB

    def __init__(self, device, name):
        self._device, self._name, self._is_warm = device, name, False
        self.profile = detect_hardware_profile(gpu_share=0)
        self.engine = SimpleNamespace(device=device.kind, batch_size=device.batch_size, windower=WINDOWER)

    def encode(self, ids, adaptation=None):
        if self._is_warm:
            return self._device.encode(ids, adaptation)
        if self._name in self._device.unloadable:
            raise RuntimeError("NaN")
        self._is_warm = True


class Device:
    """Encodes window n as n everywhere. It holds each batch until `open` is set, and each load until `disk` is."""

    def __init__(self, batch_size=4, kind="cpu", held=False, unloadable=(), **options):
        self.batch_size, self.kind, self.unloadable = batch_size, SimpleNamespace(type=kind), set(unloadable)
        self.batches, self.variants, self.poison, self.broken = [], [], None, False
        self.loads, self.alive, self.most_alive = [], weakref.WeakSet(), 0
        self.open, self.disk = threading.Event(), threading.Event()
        self.disk.set()
        if not held:
            self.open.set()
        self.metrics, options = Metrics(), ServeOptions(**options)
        self.batcher = Batcher(LoadedModels(model("a"), self.load, options, self.metrics), options, self.metrics)

    def load(self, spec, adaptation_bytes):
        self.alive.add(actor := _Actor(self, spec.identity))
        self.most_alive = max(self.most_alive, len(self.alive))
        self.loads.append(spec.identity)
        assert self.disk.wait(60)
        return actor

    def encode(self, ids, adaptation):
        numbers = ids[:, 0, 0]
        self.batches.append(numbers.tolist())
        self.variants.append(adaptation)
        assert self.open.wait(60)
        if self.broken or self.poison in numbers:
            raise RuntimeError("CUDA error" if self.broken else "NaN")
        values = numbers.astype(np.float16)
        return {"text": np.tile(values[:, None, None], (1, 77, 2048)), "pooled": np.tile(values[:, None], (1, 1280))}

    async def ask(self, *numbers):
        """The numbers may follow a variant's name."""
        name, *numbers = numbers if isinstance(numbers[0], str) else ("a", *numbers)
        answer = await self.batcher.encode(variant(name), windows(*numbers))
        return [int(window["pooled"][0]) for window in answer.windows]

    async def start(self, *requests):
        tasks = [asyncio.create_task(self.ask(*numbers)) for numbers in requests]
        await asyncio.sleep(0)
        return tasks

    async def finish(self, tasks):
        self.open.set()
        self.disk.set()
        async with asyncio.timeout(60):
            return await asyncio.gather(*tasks, return_exceptions=True)

    def value(self, name):
        return self.metrics.registry.get_sample_value(f"hachimi_{name}")
