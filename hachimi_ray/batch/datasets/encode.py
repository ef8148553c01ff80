"""`encode_dataset`: the encoders as a stage of the caller's own Ray Data pipeline."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from hachimi_ray.actor import EncoderActor
from hachimi_ray.batch.context import Session
from hachimi_ray.batch.datasets.tensors import WINDOWS, TensorColumns
from hachimi_ray.batch.steps.encode import load_actor
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.cluster.connect import adopt_environment
from hachimi_ray.cluster.encoder_setup import resolve_on_cluster
from hachimi_ray.cluster.shared_paths import SharedPath, model_paths, with_absolute_paths
from hachimi_ray.cluster.sizing import Pool, cluster_nodes, reserved_cpus, shard_windows, window_cost
from hachimi_ray.conditioning import Window
from hachimi_ray.encoder.identity import EncoderSpec
from hachimi_ray.encoder.request import plan_request
from hachimi_ray.encoder.selection import needs_device, resolve_spec
from hachimi_ray.errors import InputError
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions, fill
from hachimi_ray.prompts.formats.arrow import choose_columns
from hachimi_ray.text.windows import truncation_notice

if TYPE_CHECKING:
    from ray.data import Dataset

logger = logging.getLogger(__name__)

_SOURCE = "The dataset"


def encode_dataset(
    dataset: Dataset,
    *,
    column: str | None = None,
    column_2: str | None = None,
    pad: bool = True,
    actors: int | str | None = None,
    gpus_per_actor: float | None = None,
    peek: bool = True,
    **options: Any,
) -> Dataset:
    """A lazy Dataset with the same rows and columns, and the embeddings of `column` as tensor columns.

    For SDXL those are "text_embeds" [77 * max_windows, 2048] and "pooled_text_embeds" [1280]. If a prompt may have
    several windows, "windows" counts its own, and the empty prompt's window fills the rest. With `pad=False`, or
    without a limit on the windows, each row keeps its own length. In a family that ignores padding,
    "text_lengths" counts each prompt's own rows, and zeros fill the rest up to `max_length` unless `pad=False`.

    `options` are the model options of `hachimi extract`, such as `model=...` or `max_windows=3`. The model and
    the columns are checked now. If Ray does not know the dataset's schema yet, that computes its first block;
    `peek=False` leaves the check of such columns to the actors.
    """
    if "ray.data" not in sys.modules or not isinstance(dataset, sys.modules["ray.data"].Dataset):
        raise InputError(
            f"encode_dataset takes a Ray Dataset, not {type(dataset).__name__!r}. "
            "Make one with ray.data.read_parquet or ray.data.from_items."
        )
    (model,) = fill(options, ModelOptions)
    reading, run = fill(
        {"column": column, "column_2": column_2, "actors": actors, "gpus_per_actor": gpus_per_actor},
        InputOptions,
        RunOptions,
    )
    stage = _prepare(model, reading, run, pad)
    if schema := dataset.schema(fetch_if_missing=peek):
        # A pandas column of Python objects has no type until its values are read.
        types = [type if isinstance(type, pa.DataType) else pa.null() for type in schema.types]
        stage.prompt_columns(pa.schema(zip(schema.names, types, strict=True)))
    return _add_stage(dataset, stage, can_limit=actors is None)


@dataclass(frozen=True)
class Stage:
    """The settings that every actor of the stage receives."""

    spec: EncoderSpec
    reading: InputOptions
    tensors: TensorColumns
    pool: Pool
    shared: list[SharedPath]
    environment: dict[str, str]
    make_actor: Callable[..., EncoderActor] = EncoderActor

    def prompt_columns(self, schema: pa.Schema) -> list[str]:
        """The name of the prompts' column, and of the second prompts' if there is one."""
        columns = choose_columns(schema, self.reading, _SOURCE)
        fields = [schema.field(position) for position in (columns.prompt, columns.prompt_2) if position is not None]
        if listed := next((field.name for field in fields if pa.types.is_nested(field.type)), None):
            raise InputError(
                f"The column {listed!r} holds lists, and encode_dataset takes one prompt per row. "
                "Give each caption its own row with flat_map, or use extract(), which stores them as variants."
            )
        if taken := [name for name in self.tensors.names if name in schema.names]:
            raise InputError(
                f"The dataset already has a column {taken[0]!r}, and encode_dataset adds its own. "
                "Use rename_columns or drop_columns first."
            )
        return [field.name for field in fields]


def _prepare(model: ModelOptions, reading: InputOptions, run: RunOptions, pad: bool) -> Stage:
    checkpoint = open_checkpoint(model)
    model = with_absolute_paths(model)
    with contextlib.ExitStack() as stack:
        session = Session(run, model_paths(model), stack)
        if needs_device(model, checkpoint):
            # The built-in prompts calibrate it. A sample of the dataset would run the stages before this one.
            gpus = session.pool(checkpoint.size).gpus
            spec = resolve_on_cluster(model, checkpoint.snapshots, gpus, session.environment)
        else:
            spec = resolve_spec(model, checkpoint)
        pool = session.pool(spec.size, spec.backend, spec.method)
    tensors = TensorColumns.up_to(spec.layout, spec.max_windows, pad=pad)
    if pad and tensors.length is None:
        logger.warning(
            f"The {spec.dialect.name} dialect keeps all of a prompt's windows, so there is no length to pad to, and "
            "iter_torch_batches can't batch long prompts with short ones. Pass max_windows=N to pad every row to N "
            "windows, or pad=False to keep each row's own length."
        )
    return Stage(spec, reading, tensors, pool, session.shared, session.environment)


def _add_stage(dataset: Dataset, stage: Stage, *, can_limit: bool) -> Dataset:
    """`can_limit` says that the pool's maximum was not chosen by the user."""
    import ray
    import ray.data

    pool, rows = stage.pool, _block_rows(stage, dataset.context.target_max_block_size)
    cpus = reserved_cpus(pool, *cluster_nodes())
    maximum, placement = pool.maximum, None
    if not pool.gpus and not cpus:
        # Ray sees room for any number of actors that reserve nothing, even on a head that is meant to stay idle.
        maximum = pool.initial if can_limit else maximum
        if idle := [node["NodeID"] for node in ray.nodes() if node["Alive"] and not node["Resources"].get("CPU")]:
            placement = {"ray.io/node-id": f"!in({','.join(idle)})"}
    # The pool starts at its minimum. Ray Data then grows it only within what the other stages leave.
    actors = ray.data.ActorPoolStrategy(
        min_size=pool.minimum,
        max_size=None if maximum == math.inf else int(maximum),
        max_concurrent_calls_per_actor=4 if pool.gpus else 2,  # one encodes while the others tokenize and copy
        enable_true_multi_threading=True,
    )
    # One block of captions can hold a million rows. Unsplit, it would keep one actor busy and the others idle.
    return dataset.repartition(target_num_rows_per_block=rows).map_batches(
        EncodePrompts,
        fn_constructor_args=(stage,),
        batch_size=rows,
        batch_format="pyarrow",
        compute=actors,
        num_cpus=cpus,
        num_gpus=pool.gpus,
        memory=pool.memory or None,
        label_selector=placement,
        udf_modifying_row_count=False,
    )


def _block_rows(stage: Stage, block_bytes: int | None) -> int:
    """Seconds of work for an actor, and no more than fills one block with embeddings."""
    spec, tensors = stage.spec, stage.tensors
    most = sys.maxsize if block_bytes is None else max(1, block_bytes // tensors.row_bytes(tensors.names))
    cost = window_cost(spec, tensors.rows)
    return min(most, shard_windows(stage.pool, cost, 8 * stage.pool.initial * most, spec.options.batch_size))


class EncodePrompts:
    """Ray Data runs this in each actor of the pool, from several threads."""

    def __init__(self, stage: Stage) -> None:
        adopt_environment(stage.environment)
        self._stage = stage
        self._loading = threading.Lock()
        self._warned: set[str] = set()  # the kinds of warning that this actor has given

    def __call__(self, batch: pa.Table) -> pa.Table:
        first, *second = self._stage.prompt_columns(batch.schema)
        if batch[first].null_count:
            raise InputError(
                f"The column {first!r} holds a null where a prompt should be. Leave such rows out first, "
                f"with dataset.filter(expr=ray.data.expressions.col({first!r}).is_not_null())."
            )
        texts = [_texts(batch, name) for name in (first, *second)]
        with self._loading:
            actor, empty = self._loaded
        windower, tensors = actor.engine.windower, self._stage.tensors
        request = plan_request(windower, *texts)
        spec, cut = actor.spec, int(request.truncated.sum())
        if notice := truncation_notice(cut, request.clip_truncated, spec.max_tokens, spec.length_option):
            self._warn("cut", f"In one batch, {notice}")
        if notice := windower.dialect.notice(texts[0]):
            self._warn("syntax", notice)
        is_new = (request.ids != windower.empty).any(axis=(1, 2))
        new = iter(_encode(actor, request.ids[is_new]))
        prompts: Any = request.weighted([next(new) if each else empty for each in is_new])[""]
        for name in tensors.names:
            values = pa.array(request.windows) if name == WINDOWS else tensors.column(name, prompts, empty)
            batch = batch.append_column(name, values)
        return batch

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            logger.warning(message)

    @functools.cached_property
    def _loaded(self) -> tuple[EncoderActor, Window]:
        """The encoder and the empty prompt's window. Ray would hide an error from the constructor behind restarts."""
        stage = self._stage
        actor = load_actor(stage.make_actor, stage.spec, stage.pool, stage.shared)
        return actor, _encode(actor, actor.engine.windower.empty[None])[0]


def _texts(batch: pa.Table, name: str) -> list[Any]:
    try:
        return batch[name].cast(pa.large_string()).to_pylist()
    except pa.ArrowInvalid:
        raise InputError(f"The column {name!r} holds bytes that are not UTF-8. Decode them first.") from None


def _encode(actor: EncoderActor, ids: np.ndarray) -> list[Window]:
    outputs = actor.encode(ids)
    return [dict(zip(outputs, window, strict=True)) for window in zip(*outputs.values(), strict=True)]
