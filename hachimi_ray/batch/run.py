"""One run, from inputs to a committed version: read, plan, encode what is missing, plan again, commit."""

import contextlib
import dataclasses
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

from rich.filesize import decimal

from hachimi_ray.batch.context import Session
from hachimi_ray.batch.last_run import as_arguments, note_input_options, note_model_options
from hachimi_ray.batch.scratch import Scratch, open_scratch
from hachimi_ray.batch.stage.pool import OnProgress, Work, encode_on_ray
from hachimi_ray.batch.stage.tracker import Progress
from hachimi_ray.batch.steps import choose_encoder as choice
from hachimi_ray.batch.steps.append import append_inputs
from hachimi_ray.batch.steps.buckets import bucket_count
from hachimi_ray.batch.steps.catalog import Catalog, discard_corrupt, survey
from hachimi_ray.batch.steps.commit import commit
from hachimi_ray.batch.steps.inputs import Input, collect_inputs
from hachimi_ray.batch.steps.plan import Plan, Tally, make_plan
from hachimi_ray.batch.steps.read import Reading, Staged, in_order, stage_inputs
from hachimi_ray.batch.steps.token_check import fingerprint, other_tokenizer, refuse_other_ids
from hachimi_ray.batch.summary import Summary, forecast
from hachimi_ray.checkpoint.open import Checkpoint, open_checkpoint
from hachimi_ray.cluster.connect import uses_existing_cluster
from hachimi_ray.cluster.encoder_setup import with_absolute_paths
from hachimi_ray.cluster.shared_paths import needed_paths, refuse_output_in_job_folder
from hachimi_ray.cluster.tasks import Mapper
from hachimi_ray.errors import HachimiError, InputError, StoreError
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions
from hachimi_ray.store.manifest import Manifest
from hachimi_ray.store.shard import window_bytes
from hachimi_ray.store.unfinished import begin_run, end_run
from hachimi_ray.store.write.base_version import Head, read_head
from hachimi_ray.store.write.encoder_record import record_encoder
from hachimi_ray.store.write.lock import writer_lock
from hachimi_ray.text.windows import Windower

logger = logging.getLogger(__name__)

# Up to these sizes a step takes less time than starting Ray.
SMALL_BYTES = 64 << 20
SMALL_PROMPTS = 300_000
SMALL_SHARDS = 4096

Encode = Callable[[Work, Session], Progress]
Look = Callable[[], tuple[Catalog, Tally]]


def run_extract(
    inputs: Sequence[Any],
    out: str | os.PathLike[str],
    model: ModelOptions,
    reading: InputOptions,
    options: RunOptions,
    on_progress: OnProgress = lambda done, total: None,
    encode: Encode | None = None,
) -> Summary:
    started = time.monotonic()
    root = _output(os.fspath(out))
    found = collect_inputs(inputs, reading, root)
    with contextlib.ExitStack() as stack:
        if options.dry_run and not uses_existing_cluster(options.address):
            scratch = stack.enter_context(open_scratch(Location(stack.enter_context(tempfile.TemporaryDirectory()))))
            check_lock: Callable[[], None] = lambda: None  # noqa: E731
        else:
            check_lock = stack.enter_context(writer_lock(root))
            scratch = stack.enter_context(open_scratch(root))
        # A damaged manifest's rows are unknown, so there is nothing to append to.
        head = read_head(root, repair=(options.verify or options.overwrite) and not options.append)
        if head.manifest:
            note_input_options(head.manifest, found, reading)
            if not options.overwrite:
                note_model_options(root, head.manifest, model, options)
        checkpoint = open_checkpoint(model)
        model = with_absolute_paths(model)
        # Ray stops before the scratch files and the lock go, so that no actor outlives them.
        session = Session(options, needed_paths(root, scratch, model), stack)
        run = _Run(root, head, scratch, session, checkpoint, model, options, started)
        arguments = as_arguments(inputs, model, reading, options)
        try:
            return run.execute(run.read(found), arguments, on_progress, encode or encode_on_ray, check_lock)
        except OSError as error:
            raise HachimiError(f"{error}. Once that is put right, run again: finished shards are kept.") from error


def _output(out: str) -> Location:
    if not out:
        raise InputError("--out is empty. Name a folder or a URI for the store.")
    refuse_output_in_job_folder(out)
    root = Location(out)
    if root.is_local and os.path.isfile(root.path):
        raise StoreError(f"Can't write to {root}: it is a file, and a store is a folder. Choose another --out.")
    return root


class _Run:
    def __init__(
        self,
        root: Location,
        head: Head,
        scratch: Scratch,
        session: Session,
        checkpoint: Checkpoint,
        model: ModelOptions,
        options: RunOptions,
        started: float,
    ) -> None:
        self.root, self.scratch, self.session = root, scratch, session
        self.checkpoint, self.model, self.options, self.started = checkpoint, model, options, started
        self.head, self.previous = head, head.manifest
        self.kept = self.previous if options.append else None
        self.tokenizers = fingerprint(checkpoint.tokenizers)
        if self.previous and not options.overwrite:
            choice.refuse_early(root, self.previous.encoder, model, checkpoint)
            self._compare_windows(self.previous)

    def _compare_windows(self, previous: Manifest) -> None:
        """Whether this run turns a prompt into the windows that the last one did."""
        if self.kept and previous.max_windows != self.model.max_windows:
            raise StoreError(
                f"{self.root} was made with --max-windows {previous.max_windows}, and --append keeps its rows as they "
                "are. Pass the same value, or run without --append, naming all inputs."
            )
        if previous.tokenizers not in (None, self.tokenizers):
            if self.kept:
                raise other_tokenizer(self.root)
            logger.warning(
                f"{self.root} was made with another tokenizer, so prompts may now get other ids. For the same ones, "
                "pass the same --tokenizer and the same names of --embedding files."
            )

    def _stage(self, inputs: list[Input]) -> list[Staged]:
        large = sum(found.size for found in inputs) > SMALL_BYTES and all(found.name for found in inputs)
        files = [(found.location, found.name or "") for found in inputs if found.location and found.location.is_local]
        return stage_inputs(self.scratch, inputs, self.session.mapper(large, files), self.head.image_ids)

    def read(self, inputs: list[Input]) -> Reading:
        if self.kept:
            mapper, verify = self.session.mapper(self.kept.counts["rows"] > SMALL_PROMPTS), self.options.verify
            return append_inputs(self.root, self.scratch, self.kept, inputs, self._stage, mapper, verify=verify)
        reading = in_order(self._stage(inputs))
        names = {source.name for source in reading.sources}
        earlier = self.previous.sources if self.previous else []
        if dropped := [source.name for source in earlier if source.name not in names]:
            more = f" and {len(dropped) - 1} more" if dropped[1:] else ""
            logger.warning(
                f"The store will no longer list the rows of {dropped[0]}{more}, since its index describes this "
                "run's inputs. Pass --append to keep them."
            )
        return reading

    def execute(
        self,
        reading: Reading,
        arguments: list[str] | None,
        on_progress: OnProgress,
        encode: Encode,
        check_lock: Callable[[], None],
    ) -> Summary:
        root, previous = self.root, self.previous
        spec = choice.choose_encoder(root, previous, self.model, self.checkpoint, self.session, self.scratch, reading)
        storage = self.options.storage or (previous.storage if previous else "fp16")
        plan, mapper, look = self._plan(reading, spec.identity, storage)
        catalog, tally = look()
        if catalog.lost and not self.options.verify:
            logger.warning(
                f"{len(catalog.lost)} of the store's shards are missing or cut short, such as {catalog.lost[0]}. "
                "Their windows will be encoded again."
            )
        total = int(tally.missing.sum())
        size = window_bytes(sum(spec.widths), spec.pooled_width, storage)
        needed = total * size
        summary = forecast(root, reading, plan, tally, needed)
        _check_room(root, needed, storage, refuse=not self.options.dry_run)
        if self.options.dry_run:
            return summary
        record, progress = record_encoder(root, spec), Progress()
        if total:
            begin_run(root, self.head.version, spec.identity, total, size, arguments)
            work = Work(
                root, spec, tuple(self.checkpoint.towers), storage, plan, tally.missing, on_progress, first=not previous
            )
            progress = encode(work, self.session)
            catalog, tally = look()
            if tally.missing.any():
                raise HachimiError(
                    f"Shards that this run wrote are not in {root}. Check that nothing else removes files there, "
                    "and run again."
                )
        rate = total / (progress.ended - progress.started) if progress.ended > progress.started else None
        seconds = time.monotonic() - self.started
        summary = dataclasses.replace(summary, bytes=progress.written, seconds=seconds, steady_rate=rate)
        facts = {
            "encoder": record,
            "max_windows": self.model.max_windows,
            "storage": storage,
            "image_ids": self.head.image_ids,
            "tokenizers": self.tokenizers,
            "sources": reading.sources,
            "skipped": reading.skipped,
            "counts": summary.counts(),
            "run": summary.figures() | {"hardware": sorted(progress.hardware)},
        }
        manifest = commit(root, plan, catalog, self.head, facts, mapper, check_lock)
        end_run(root)
        return dataclasses.replace(summary, version=manifest.version, committed=manifest is not previous)

    def _plan(self, reading: Reading, identity: str, storage: str) -> tuple[Plan, Mapper, Look]:
        """The plan, where its steps run, and a function that places it against what the store holds when called."""
        listed = self.previous if self.previous and self.previous.encoder.identity == identity else None
        stored = sum(table.rows for table in listed.keys) if listed else 0
        mapper = self.session.mapper(max(reading.prompts, stored) > SMALL_PROMPTS)
        corrupt: set[str] = set()
        if self.options.verify:
            verifier = self.session.mapper(bool(listed and listed.shards.rows > SMALL_SHARDS))
            listed, corrupt = discard_corrupt(self.root, identity, listed, verifier, delete=not self.options.dry_run)
        if reading.prompts > SMALL_PROMPTS:
            logger.info(f"Planning {reading.prompts:,} prompts on Ray.")
        windower = Windower(self.checkpoint.tokenizers, self.model.max_windows)
        buckets = bucket_count(max(reading.prompts * min(self.model.max_windows, 2), stored))
        plan = make_plan(self.scratch, reading.parts, windower, buckets, mapper)
        if self.kept and listed and not listed.tokenizers:
            refuse_other_ids(self.root, listed, plan, mapper)

        def look() -> tuple[Catalog, Tally]:
            catalog = survey(self.root, identity, listed, self.scratch, buckets, mapper, corrupt)
            return catalog, plan.place(catalog.keys, catalog.losses(self.model.precision, storage), mapper)

        return plan, mapper, look


def _check_room(root: Location, needed: int, storage: str, *, refuse: bool) -> None:
    if not root.is_local:
        return
    while not root.exists():
        root = root.parent
    if needed > (free := shutil.disk_usage(root.path).free):
        half = ", pass --storage int8 for half the size" if storage == "fp16" else ""
        message = (
            f"This run needs {decimal(needed)}, and the disk of {root} has {decimal(free)} free. "
            f"Make room{half}, or choose another --out."
        )
        if refuse:
            raise StoreError(message)
        logger.warning(message)
