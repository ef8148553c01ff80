"""What the steps of a run share: the locked store, the checkpoint, the scratch files and the Ray session."""

import contextlib
import dataclasses
import functools
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from hachimi_ray.batch.scratch import Scratch, open_scratch
from hachimi_ray.checkpoint.checkpoint import Checkpoint, ModelSize
from hachimi_ray.cluster.connect import chosen_gpus, connect, forwarded_environment, uses_existing_cluster
from hachimi_ray.cluster.encoder_setup import would_idle_gpus
from hachimi_ray.cluster.shared_paths import (
    SharedPath,
    model_paths,
    refuse_output_in_job_folder,
    require_everywhere,
    require_here,
    with_absolute_paths,
)
from hachimi_ray.cluster.sizing import Nodes, Pool, cluster_nodes, cpu_actor_bytes, size_pool
from hachimi_ray.cluster.tasks import Mapper, in_process, on_ray
from hachimi_ray.errors import HachimiError, InputError, StoreError
from hachimi_ray.families.family import Layout
from hachimi_ray.hardware.probe import available_cpus, available_memory
from hachimi_ray.hardware.profile import WORKER_RANGE, overridden, recommend_tokenize_workers
from hachimi_ray.location import Location
from hachimi_ray.options import DEFAULT_MODEL, InputOptions, ModelOptions, RunOptions
from hachimi_ray.store.manifest import Manifest
from hachimi_ray.store.shard import suits_int8
from hachimi_ray.store.write.encoder_record import open_for_store
from hachimi_ray.store.write.lineage import BaseVersion, read_base_version
from hachimi_ray.store.write.lock import writer_lock
from hachimi_ray.text.windows import Windower

logger = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

# Up to these sizes, a step finishes in the driver in less time than Ray takes to start.
SMALL_BYTES = 64 << 20
SMALL_PROMPTS = 300_000
SMALL_SHARDS = 4096


class Session:
    """A run's connection to Ray, which is opened only when a step needs it."""

    def __init__(
        self, options: RunOptions, shared: Sequence[SharedPath], stack: contextlib.ExitStack, in_process: bool = False
    ) -> None:
        """`in_process` allows an encoder in this process."""
        self.options = options
        self.embedded = not uses_existing_cluster(options.address)
        self.shared = list(shared)
        self._stack = stack
        self._started = False
        self._in_process = in_process

    @property
    def environment(self) -> dict[str, str]:
        return forwarded_environment(cpu_only=self.options.gpus_per_actor == 0)

    @property
    def may_encode_here(self) -> bool:
        """Whether an encoder in this process would do, since Ray is neither running nor asked for."""
        options = self.options
        is_asked_for = options.address or options.actors or options.gpus_per_actor is not None
        if not self._in_process or not self.embedded or self._started or is_asked_for:
            return False
        return 0 in (chosen_gpus() or [0])  # only a new process can be given another GPU as its first

    def start(self) -> None:
        if not self._started:
            self._stack.enter_context(connect(self.options.address))
            self._started = True
            require_everywhere(self.shared, self.environment)

    def stop(self) -> None:
        self._stack.close()
        self._started = False

    def mapper(self, *, prompts: int = 0, size: int = 0, shards: int = 0, reads: Sequence[SharedPath] = ()) -> Mapper:
        """Choose where a step of this size runs: in Ray tasks if it is large, and otherwise in this process."""
        large = prompts > SMALL_PROMPTS or size > SMALL_BYTES or shards > SMALL_SHARDS
        return functools.partial(self._map, [*self.shared, *reads]) if large else in_process

    def _map(self, paths: list[SharedPath], step: Callable[[T], R], items: Sequence[T]) -> list[R]:
        if len(items) < 2:
            return in_process(step, items)
        self.start()
        present, possible = cluster_nodes()
        if not any(nodes.cpus >= 1 and nodes.count for nodes in (*present, *(possible or ()))):
            return in_process(step, items)
        workers = sum(
            overridden("HACHIMIMT_TOKENIZE_WORKERS", recommend_tokenize_workers(int(nodes.cpus)), *WORKER_RANGE)
            for nodes in present
        )
        checked = functools.partial(_with_paths_checked, [] if self.embedded else paths, step)
        return on_ray(checked, items, workers=workers, environment=self.environment)

    def pool(self, size: ModelSize, backend: str = "torch", method: str | None = None) -> Pool:
        """Size the pool of encoder actors. If the back end can't use the GPUs, the session switches to CPUs."""
        self.start()
        pool = self._size_pool(*cluster_nodes(), size, method)
        if would_idle_gpus(backend, pool.gpus, self.environment):
            self.options = dataclasses.replace(self.options, gpus_per_actor=0)
            return self.pool(size, method=method)
        return pool

    def pool_here(self, size: ModelSize, backend: str, method: str | None) -> Pool:
        """The pool that an embedded Ray would have, without starting it. CTranslate2 seldom can use a GPU."""
        gpus = len(chosen_gpus()) if backend == "torch" else 0
        return self._size_pool([Nodes(available_cpus(), gpus, available_memory())], [], size, method)

    def _size_pool(
        self, present: list[Nodes], possible: list[Nodes] | None, size: ModelSize, method: str | None
    ) -> Pool:
        return size_pool(
            present,
            possible,
            actors=self.options.actor_range(),
            gpus_per_actor=self.options.gpus_per_actor,
            threads=overridden("HACHIMIMT_THREADS", WORKER_RANGE[1], *WORKER_RANGE),
            actor_bytes=cpu_actor_bytes(size, method),
            embedded=self.embedded,
        )


def _with_paths_checked(paths: list[SharedPath], step: Callable[[T], R], item: T) -> R:
    require_here(paths)
    return step(item)


@dataclass(frozen=True)
class Run:
    """It stays in the driver. A task is sent only the fields that it needs."""

    root: Location
    base: BaseVersion
    check_lock: Callable[[], None]  # raises if this run no longer holds the store's lock
    model: ModelOptions
    reading: InputOptions
    options: RunOptions
    checkpoint: Checkpoint
    scratch: Scratch
    session: Session
    started: float

    @property
    def previous(self) -> Manifest | None:
        """The version that this run builds on, or None in a new store."""
        return self.base.manifest

    @property
    def appending_to(self) -> Manifest | None:
        """The version whose rows `--append` keeps."""
        return self.previous if self.options.append else None

    @property
    def layout(self) -> Layout:
        return self.checkpoint.layout

    @functools.cached_property
    def windower(self) -> Windower:
        return self.checkpoint.windower(self.model.dialect, self.model.max_windows)

    @property
    def storage(self) -> str:
        return self.options.storage or (self.previous.storage if self.previous else "fp16")

    def previous_with(self, identity: str) -> Manifest | None:
        """The previous version, if this encoder wrote it."""
        return self.previous if self.previous and self.previous.encoder.identity == identity else None

    def seconds(self) -> float:
        return time.monotonic() - self.started


def store_location(out: str | os.PathLike[str]) -> Location:
    if not (out := os.fspath(out)):
        raise InputError("--out is empty. Name a folder or a URI for the store.")
    refuse_output_in_job_folder(out)
    root = Location(out)
    if root.is_local and os.path.isfile(root.path):
        raise StoreError(f"Can't write to {root}: it is a file, and a store is a folder. Choose another --out.")
    return root


def _read_config_as_plain(previous: Manifest | None) -> bool:
    """Earlier releases did so for most families, and a store keeps what it has recorded."""
    return bool(previous and previous.dialect == "plain" and any(each.kind == "kohya" for each in previous.sources))


@contextlib.contextmanager
def open_run(
    root: Location,
    model: ModelOptions,
    reading: InputOptions,
    options: RunOptions,
    started: float,
    in_process: bool,
    dialect: str | None = None,
) -> Iterator[Run]:
    """Lock the store and open the checkpoint.

    `dialect` is the default that the inputs ask for. It applies if the model has that dialect.
    """
    with contextlib.ExitStack() as stack:
        if options.dry_run and not uses_existing_cluster(options.address):
            scratch = stack.enter_context(open_scratch(Location(stack.enter_context(tempfile.TemporaryDirectory()))))
            check_lock: Callable[[], None] = lambda: None  # noqa: E731
        else:
            check_lock = stack.enter_context(writer_lock(root))
            scratch = stack.enter_context(open_scratch(root))
        # The rows of a damaged manifest are unknown, so --append can't repair it.
        base = read_base_version(root, repair=(options.verify or options.overwrite) and not options.append)
        continued = None if options.overwrite else base.manifest
        # Point out a forgotten --model before the default one is downloaded.
        if continued and model.model == DEFAULT_MODEL and not (made := continued.encoder.model).endswith(DEFAULT_MODEL):
            logger.info(f"{root} was made from {made}. Without --model, this run uses {DEFAULT_MODEL}.")
        checkpoint = open_for_store(model, continued)
        model, family = with_absolute_paths(model), checkpoint.family
        if family.has_dialect(dialect) and ("dialect" in options.without or not _read_config_as_plain(base.manifest)):
            model = dataclasses.replace(model, dialect=model.dialect or dialect)
        # The session is last on the stack, so Ray stops before the scratch files and the lock are released.
        shared = [(scratch.marker, f"the output folder {root}"), *model_paths(model)]
        session = Session(options, shared, stack.enter_context(contextlib.ExitStack()), in_process)
        run = Run(root, base, check_lock, model, reading, options, checkpoint, scratch, session, started)
        if run.storage == "int8" and not suits_int8(run.layout):
            raise InputError(
                f"--storage int8 does not apply to a {family.name} model. Leave it out, or pass --storage fp16."
            )
        try:
            yield run
        except OSError as error:
            raise HachimiError(f"{error}. Once that is fixed, run again: finished shards are kept.") from error
