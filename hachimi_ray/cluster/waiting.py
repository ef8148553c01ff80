"""Says what a job is waiting for when the cluster has no room for its work. Ray itself would wait in silence."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hachimi_ray.cluster.sizing import AUTOSCALER_LOG_HINT, possible_nodes

logger = logging.getLogger(__name__)

Resources = Mapping[str, float]  # by Ray's names

_POLL_SECONDS = 1
_RELEASE_SECONDS = 3  # Ray counts the resources of a finished task as held for a moment
_REPEAT_SECONDS = 300


class Need(NamedTuple):
    """What each task or actor must have on one node."""

    cpus: float = 0
    gpus: float = 0
    memory: float = 0

    @property
    def resources(self) -> Resources:
        amounts = {"GPU": self.gpus, "CPU": self.cpus, "memory": self.memory}
        return {name: amount for name, amount in amounts.items() if amount}

    def fits(self, node: Resources) -> bool:
        return all(node.get(name, 0) >= amount for name, amount in self.resources.items())


def explanation(purpose: str, need: Need, nodes: Sequence[Resources], free: Resources, can_grow: bool) -> str:
    """`purpose` completes "Waiting for a node ...", and `nodes` holds each node's whole resources."""
    needs = []
    for name, amount in need.resources.items():
        unit, scale = {"GPU": ("GPU", 1), "CPU": ("CPU core(s)", 1), "memory": ("GB of memory", 1e9)}[name]
        wanted, left, total = (
            f"{round(value / scale, 2):g}"
            for value in (amount, free.get(name, 0), sum(node.get(name, 0) for node in nodes))
        )
        needs.append(f"{wanted} {unit} ({left} of the cluster's {total} free)")
    sentences = [f"Waiting for a node with {' and '.join(needs)} {purpose}."]
    if any(map(need.fits, nodes)):
        sentences.append("`ray status` shows what other jobs and Serve applications hold.")
    else:
        sentences.append("The work continues when one joins.")
    if can_grow:
        sentences.append(AUTOSCALER_LOG_HINT)
    return " ".join(sentences)


@contextlib.contextmanager
def waits_reported(purpose: str, need: Need, is_stalled: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Report if there is no room for the work that the block submits, and later while no node could hold it.

    Once the work runs, a lack of free resources means nothing, as its own tasks may hold them. `is_stalled` can tell.
    """
    import ray

    quiet_until = 0.0

    def nodes() -> list[Resources]:
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def report() -> float:
        logger.info(explanation(purpose, need, nodes(), ray.available_resources(), possible_nodes() != []))
        return time.monotonic() + _REPEAT_SECONDS

    def watch() -> None:
        nonlocal quiet_until
        if any(map(need.fits, nodes())) and not is_stalled():
            quiet_until = 0
        elif time.monotonic() > quiet_until:
            quiet_until = report()

    deadline = time.monotonic() + _RELEASE_SECONDS
    while not (has_room := need.fits(ray.available_resources())) and time.monotonic() < deadline:
        time.sleep(0.1)
    if not has_room:
        quiet_until = report()
    with polling(watch):
        yield


@contextlib.contextmanager
def polling(ask: Callable[[], object]) -> Iterator[None]:
    """Ask the cluster something every second in another thread, while this one waits for work that runs on it."""
    import ray

    def repeat() -> None:
        with contextlib.suppress(ray.exceptions.RayError):  # the work reports whatever broke
            while not stop.wait(_POLL_SECONDS):
                ask()

    stop, thread = threading.Event(), threading.Thread(target=repeat, name="polling", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(5)
