"""The windows that wait for the encoder, whose turn it is, and how long a request would wait.

A batch holds the windows of one variant: one model, layer and set of LoRAs. The models take turns, one batch each, and
so do the variants of a model. A flood of requests for one therefore delays another by a batch, not by its whole queue.
"""

import asyncio
import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from hachimi_ray.serve.models.catalog import Model, Variant
from hachimi_ray.serve.models.loaded import Stay
from hachimi_ray.serve.refusal import Refusal

_LATEST_WEIGHT = 0.25
# One window's outputs by name. Each array owns its memory, so that caching it does not keep its whole batch alive.
Encoded = dict[str, np.ndarray]


@dataclass(eq=False)
class Job:
    """One window to encode, for any number of requests."""

    key: bytes
    ids: np.ndarray  # [encoders, length]
    variant: Variant
    stay: Stay
    done: asyncio.Future[Encoded | Refusal]
    share: float  # how much it counts towards a batch size
    work: float
    queued: float = field(default_factory=time.monotonic)
    started: float = 0.0
    waiters: int = 0


class WindowQueue:
    def __init__(self) -> None:
        self.windows = 0
        self._work: dict[Stay, float] = {}
        self._stays: dict[Stay, OrderedDict[str, OrderedDict[Job, None]]] = {}  # jobs by the variant's identity

    def work(self) -> dict[Model, float]:
        """What waits for each model. One that is being evicted may have a second stay."""
        work: dict[Model, float] = {}
        for stay, each in self._work.items():
            work[stay.model] = work.get(stay.model, 0) + each
        return work

    def add(self, job: Job) -> None:
        self._stays.setdefault(job.stay, OrderedDict()).setdefault(job.variant.identity, OrderedDict())[job] = None
        self.windows += 1
        self._work[job.stay] = self._work.get(job.stay, 0) + job.work

    def remove(self, job: Job) -> bool:
        """Returns whether the job was still waiting."""
        variants = self._stays.get(job.stay)
        if not variants or job not in (jobs := variants.get(job.variant.identity, OrderedDict())):
            return False
        del jobs[job]
        self.windows -= 1
        self._work[job.stay] -= job.work
        if not jobs:
            del variants[job.variant.identity]
        if not variants:
            del self._stays[job.stay], self._work[job.stay]
        return True

    def waiting_for(self, stay: Stay) -> list[Job]:
        return [job for jobs in self._stays.get(stay, {}).values() for job in jobs]

    def next_batch(self) -> list[Job]:
        """Empty if no window waits for a model that is loaded."""
        stay = min((stay for stay in self._stays if stay.actor), key=lambda stay: stay.last_batch, default=None)
        if stay is None or stay.actor is None:
            return []
        identity, jobs = next(iter(self._stays[stay].items()))
        self._stays[stay].move_to_end(identity)
        stay.last_batch = time.monotonic()
        filled, room = itertools.accumulate(job.share for job in jobs), stay.actor.engine.batch_size
        batch = list(itertools.islice(jobs, max(1, sum(1 for _ in itertools.takewhile(lambda n: n <= room, filled)))))
        for job in batch:
            self.remove(job)
        return batch


class Pace:
    """How fast each model has been encoding, in the units of `Model.work`."""

    def __init__(self, batch_size: Callable[[Model], int]) -> None:
        self._batch_size = batch_size
        self._batches: dict[str, tuple[float, float]] = {}  # by a model's key: moving averages of seconds and work
        self._seconds_per_flop = 0.0

    def note_batch(self, model: Model, seconds: float, work: float) -> None:
        usual_seconds, usual_work = self._batches.get(model.key, (seconds, work))
        self._batches[model.key] = (
            usual_seconds + _LATEST_WEIGHT * (seconds - usual_seconds),
            usual_work + _LATEST_WEIGHT * (work - usual_work),
        )
        self._seconds_per_flop = self._seconds(model, 1) / _flops(model)

    def batch_seconds(self, model: Model) -> float:
        return self._batches[model.key][0] if model.key in self._batches else self._seconds(model, 1)

    def wait(self, model: Model, work: float, queued: Mapping[Model, float]) -> float:
        """The seconds until the last of this much new work would start. The models take turns, one batch each.

        A request with nothing of its model ahead of it counts only until its first batch, or it could never get in.
        """
        ahead = sum(each for other, each in queued.items() if other.key == model.key)
        own = max(0, ahead + work - 1) if ahead else 0
        others = {other: each for other, each in queued.items() if other.key != model.key}
        turns = 1 + own // self._batch_size(model) if others else 0
        between = (self._seconds(other, min(each, turns * self._batch_size(other))) for other, each in others.items())
        return self._seconds(model, own) + sum(between)

    def _seconds(self, model: Model, work: float) -> float:
        """A model that has not run yet is taken to compute as fast as the last one did."""
        if model.key not in self._batches:
            return work * _flops(model) * self._seconds_per_flop
        seconds, done = self._batches[model.key]
        return work * seconds / done


def _flops(model: Model) -> float:
    layout = model.spec.layout
    return max(1, model.spec.size.window_flops) * layout.nominal_rows / layout.rows
