"""Running the steps of a plan, in this process or on Ray."""

import contextlib
import logging
import os
import pickle
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import pyarrow as pa

from hachimi_ray.errors import HachimiError

T = TypeVar("T")
R = TypeVar("R")


class Mapper(Protocol):
    def __call__(self, step: Callable[[T], R], items: Sequence[T], /) -> list[R]: ...


def in_process(step: Callable[[T], R], items: Sequence[T]) -> list[R]:
    return [step(item) for item in items]


@dataclass
class Outcome:
    """What a worker has to tell the driver. Errors travel as values, since Ray would wrap and log them."""

    value: Any = None
    error: Exception | None = None
    notices: list[tuple[int, str]] = field(default_factory=list)

    def pack(self) -> pa.Table:
        return pa.table({"outcome": pa.array([pickle.dumps(self)], pa.large_binary())})

    def unwrap(self) -> Any:
        for level, message in self.notices:
            logging.getLogger(__name__).log(level, message)
        if self.error:
            raise self.error
        return self.value


class _Collector(logging.Handler):
    def __init__(self, notices: list[tuple[int, str]]) -> None:
        super().__init__()
        self.notices = notices

    def emit(self, record: logging.LogRecord) -> None:
        self.notices.append((record.levelno, record.getMessage()))


@contextlib.contextmanager
def captured() -> Iterator[Outcome]:
    """On a worker: gather the notices of a block of code, and its error if that is one for the user."""
    outcome = Outcome()
    logger, handler = logging.getLogger("hachimi_ray"), _Collector(outcome.notices)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield outcome
    except (HachimiError, OSError) as error:
        outcome.error = error
    finally:
        logger.removeHandler(handler)


@contextlib.contextmanager
def quiet_datasets() -> Iterator[Any]:
    """A Ray Data context for our own datasets, which leaves a caller's settings and logs as they were."""
    import ray.data

    before = ray.data.DataContext.get_current()
    context = before.copy()
    context.enable_progress_bars = context.print_on_execution_start = context.enable_auto_log_stats = False
    context.execution_no_progress_timeout_s = -1  # waiting for spot GPUs is no failure
    consoles = [handler for handler in logging.getLogger("ray.data").handlers if handler.name == "console"]
    levels = [handler.level for handler in consoles]
    ray.data.DataContext._set_current(context)
    for handler in consoles:
        handler.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"ray\.")
            yield context
    finally:
        ray.data.DataContext._set_current(before)
        for handler, level in zip(consoles, levels, strict=True):
            handler.setLevel(level)


@contextlib.contextmanager
def ray_errors() -> Iterator[None]:
    """Turn a failure inside Ray into one line."""
    import ray

    try:
        yield
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        line = repr(cause) if cause else str(error).strip().splitlines()[-1]
        raise HachimiError(f"A Ray worker failed: {line}. Its log is in Ray's session folder on its node.") from error


def outcomes(dataset: Any) -> Generator[Outcome, None, None]:
    """Run a dataset of packed outcomes. Closing the iterator stops its tasks and actors."""
    import ray

    with ray_errors():
        # The public iterators leave stopping to the garbage collector, and a failed job would keep its GPUs.
        bundles, _, executor = dataset._execute_to_iterator()
        try:
            for bundle in bundles:
                for block in ray.get(list(bundle.block_refs)):
                    yield from map(pickle.loads, block["outcome"].to_pylist())
        finally:
            executor.shutdown(force=True)


def on_ray(step: Callable[[T], R], items: Sequence[T], *, workers: int, environment: dict[str, str]) -> list[R]:
    """A Ray Data task an item. Steps write whole files under fixed names, so one may safely run twice."""
    import ray.data

    def run(batch: pa.Table) -> Iterator[pa.Table]:
        os.environ.update(environment, TOKENIZERS_PARALLELISM="false")  # a task has one core
        for number in batch["item"].to_pylist():
            with captured() as outcome:
                outcome.value = number, step(items[number])
            yield outcome.pack()

    if not items:
        return []
    with quiet_datasets():
        dataset = ray.data.from_items(list(range(len(items))), override_num_blocks=len(items)).map_batches(
            run, batch_format="pyarrow", compute=ray.data.TaskPoolStrategy(size=workers)
        )
        with contextlib.closing(outcomes(dataset)) as finished:
            results = dict(outcome.unwrap() for outcome in finished)
    return [results[number] for number in range(len(items))]
