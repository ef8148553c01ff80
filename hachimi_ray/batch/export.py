"""Runs an export on a Ray cluster. The driver streams the plan, and tasks check the shards and write the files."""

import contextlib
import functools
import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from hachimi_ray.cluster.connect import connect, forwarded_environment
from hachimi_ray.cluster.shared_paths import SharedPath, refuse_output_in_job_folder, require_everywhere, require_here
from hachimi_ray.cluster.sizing import cluster_nodes
from hachimi_ray.cluster.tasks import as_tasks
from hachimi_ray.errors import InputError
from hachimi_ray.exports.export import export
from hachimi_ray.exports.plan import ExportPlan
from hachimi_ray.exports.sync import ExportResult
from hachimi_ray.location import Location
from hachimi_ray.workers import in_threads

T = TypeVar("T")
R = TypeVar("R")

TASK_BYTES = 256 << 20
TASK_ITEMS = 1024


def run_export(
    store: str | Location, format: str, out: str | Location | None, *, address: str | None, **options: Any
) -> tuple[ExportResult, ExportPlan]:
    """`export`, on the cluster at `address`. Without one it runs in this process, and Ray is not even imported."""
    if address is None:
        return export(store, format, out, **options)
    if isinstance(written := out or store, str):
        refuse_output_in_job_folder(written)
    root = Location(store) if isinstance(store, str) else store
    with contextlib.ExitStack() as stack:
        # Ray is joined only once the plan has passed its checks.
        start = functools.cache(lambda: stack.enter_context(connect(address)))
        return export(store, format, out, workers=functools.partial(_on_ray, start, root), address=address, **options)


def _on_ray(
    start: Callable[[], object],
    root: Location,
    step: Callable[[T], R],
    items: Iterable[T],
    *,
    size: Callable[[T], int] | None = None,
    folders: Sequence[Location] = (),
) -> Iterator[tuple[T, R]]:
    batches = _batches(items, size)
    if not (first := next(batches, None)):
        return
    start()
    import ray

    _require_cpus()
    environment = forwarded_environment(cpu_only=True)

    def limit() -> float:
        """Tasks beyond the cluster's CPUs keep it busy, and make an autoscaler add nodes."""
        return float(2 * ray.cluster_resources().get("CPU", 0) + 2)

    with _markers(folders) as markers:
        shared = [(root if root.is_local else root / "manifests", f"the store {root}"), *markers]
        require_everywhere(shared, environment)
        run = functools.partial(_run_batch, step, shared)
        for batch, results in as_tasks(run, itertools.chain([first], batches), "to export on", environment, limit):
            yield from zip(batch, results, strict=True)


def _batches(items: Iterable[T], size: Callable[[T], int] | None) -> Iterator[list[T]]:
    batch, held = [], 0
    for item in items:
        batch.append(item)
        held += size(item) if size else 0
        if held >= TASK_BYTES or len(batch) >= TASK_ITEMS:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


def _require_cpus() -> None:
    """Ray would wait for ever for a CPU that no node can have."""
    present, possible = cluster_nodes()
    if not any(nodes.cpus >= 1 and nodes.count for nodes in (*present, *(possible or ()))):
        raise InputError("The cluster has no node with a CPU for tasks. Add one, or leave out --address.")


@contextlib.contextmanager
def _markers(folders: Sequence[Location]) -> Iterator[list[SharedPath]]:
    """A new file in each folder. A node that can't see it has a folder of its own, in which files would be lost."""
    markers = [(folder / f".hachimi-{uuid.uuid4().hex}.tmp", f"the output folder {folder}") for folder in folders]
    try:
        for marker, _ in markers:
            marker.write(b"", durable=False)
        yield markers
    finally:
        for marker, _ in markers:
            marker.delete()


def _run_batch(step: Callable[[T], R], shared: list[SharedPath], batch: list[T]) -> list[R]:
    require_here(shared)
    return [value for _, value in in_threads(step, batch)]
