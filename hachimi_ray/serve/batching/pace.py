"""How fast each model has been encoding, and so how long a request would wait.

Work is counted as in a batch size: a window is 1, and a long one of a trimmed layout is more.
"""

from collections.abc import Callable, Mapping

from hachimi_ray.serve.models.catalog import Model

_LATEST_WEIGHT = 0.25


class Pace:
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
        own = ahead + work - 1 if ahead else 0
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
