"""Maps a function over items, in this process or as Ray tasks, and brings their errors and logs back to the driver."""

import contextlib
import logging
import pickle
import warnings
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import pyarrow as pa

from hachimi_ray.cluster.connect import adopt_environment
from hachimi_ray.cluster.waiting import Need, waits_reported
from hachimi_ray.errors import HachimiError
from hachimi_ray.workers import bounded_map

T = TypeVar("T")
R = TypeVar("R")

_RETRIES = 20  # of a task whose worker died; spot nodes are often lost together


class Mapper(Protocol):
    def __call__(self, step: Callable[[T], R], items: Sequence[T], /) -> list[R]: ...


def in_process(step: Callable[[T], R], items: Sequence[T]) -> list[R]:
    return [step(item) for item in items]


@dataclass
class TaskResult:
    """A task's value, error and log messages. The error is returned, because Ray would wrap and log a raised one."""

    value: Any = None
    error: Exception | None = None
    notices: list[tuple[int, str]] = field(default_factory=list)

    def pack(self) -> pa.Table:
        return pa.table({"result": pa.array([pickle.dumps(self)], pa.large_binary())})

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
def captured() -> Iterator[TaskResult]:
    """On a worker, collect the block's log messages, and its error if that is meant for the user."""
    result = TaskResult()
    logger, handler = logging.getLogger("hachimi_ray"), _Collector(result.notices)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield result
    except (HachimiError, OSError) as error:
        result.error = error
    finally:
        logger.removeHandler(handler)


@contextlib.contextmanager
def quiet_datasets() -> Iterator[Any]:
    """A quiet Ray Data context for this package's datasets. The caller's settings and logging are restored after."""
    import ray.data

    context = ray.data.DataContext.get_current().copy()
    context.enable_progress_bars = context.print_on_execution_start = context.enable_auto_log_stats = False
    context.execution_no_progress_timeout_s = -1  # waiting for spot GPUs is not a failure
    consoles = [handler for handler in logging.getLogger("ray.data").handlers if handler.name == "console"]
    levels = [handler.level for handler in consoles]
    try:
        with ray.data.DataContext.current(context), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"ray\.")
            for handler in consoles:
                handler.setLevel(logging.CRITICAL)
            yield context
    finally:
        for handler, level in zip(consoles, levels, strict=True):
            handler.setLevel(level)


@contextlib.contextmanager
def ray_errors() -> Iterator[None]:
    """Turn a failure inside Ray into a one-line error."""
    import ray

    try:
        yield
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        line = repr(cause) if cause else str(error).strip().splitlines()[-1]
        raise HachimiError(f"A Ray worker failed: {line}. Its log is in Ray's session folder on its node.") from error


def task_results(dataset: Any) -> Generator[TaskResult, None, None]:
    """Run a dataset whose rows are packed results. Closing the iterator stops its tasks and frees its GPUs."""
    batches = iter(dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0))
    with ray_errors(), contextlib.closing(batches):
        for batch in batches:
            yield from map(pickle.loads, batch["result"].to_pylist())


def on_ray(step: Callable[[T], R], items: Sequence[T], *, workers: int, environment: dict[str, str]) -> list[R]:
    """A `Mapper` that runs up to `workers` tasks at a time."""

    def run(item: tuple[int, T]) -> R:
        return step(item[1])

    results = as_tasks(run, enumerate(items), "to read and plan the prompts on", environment, lambda: workers)
    values = {number: value for (number, _), value in results}
    return [values[number] for number in range(len(items))]


def as_tasks(
    step: Callable[[T], R], items: Iterable[T], purpose: str, environment: dict[str, str], limit: Callable[[], float]
) -> Iterator[tuple[T, R]]:
    """Runs a Ray task per item, and yields the items with their results as they finish.

    Steps write whole files under fixed names, so a task can safely run twice. Ray Data is not used, because it can't
    take its input from a generator in the driver.
    """
    import ray

    def finish(running: Collection[Any]) -> tuple[Any, R]:
        (done,), _ = ray.wait(list(running))
        return done, pickle.loads(ray.get(done)).unwrap()

    with ray_errors(), waits_reported(purpose, Need(cpus=1)):
        task = ray.remote(_run_task).options(num_cpus=1, max_retries=_RETRIES, scheduling_strategy="SPREAD")
        context = ray.put((step, environment))  # a step may hold a manifest or a tokenizer, so it is sent only once
        yield from bounded_map(
            items, start=lambda item: task.remote(context, item), finish=finish, cancel=ray.cancel, limit=limit
        )


def _run_task(context: tuple[Callable[[T], R], dict[str, str]], item: T) -> bytes:
    step, environment = context
    adopt_environment(environment | {"TOKENIZERS_PARALLELISM": "false"})  # a task has one core
    with captured() as result:
        result.value = step(item)
    return pickle.dumps(result)  # Ray's own copy of an array would be read-only, and would occupy its object store
