"""The tokenize step: each part's prompts become windows, and each window gets a key that is a hash of its ids."""

import functools
import logging
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.batch.context import SMALL_PROMPTS, Run
from hachimi_ray.batch.scratch import (
    LENGTHS,
    PART_ROWS,
    WANTED_KEYS,
    WINDOWS,
    Scratch,
    bucket_count,
    fixed_width,
    split_by_bucket,
)
from hachimi_ray.batch.steps.read import Part, Rows, write_part
from hachimi_ray.cluster.tasks import Mapper
from hachimi_ray.encoder.spec import EncoderSpec
from hachimi_ray.prompts.sizes import runs
from hachimi_ray.store.tables import INDEX
from hachimi_ray.text.syntax import weighting_notice
from hachimi_ray.text.windows import Windower, window_keys

logger = logging.getLogger(__name__)

_PROMPTS_PER_CALL = 8192


@dataclass(frozen=True)
class PartFiles:
    """Where a task finds the scratch files of the tokenized parts. It is small enough to send to every task."""

    scratch: Scratch
    parts: list[Part]  # the last one is the empty prompt, which every store holds
    buckets: int


@dataclass(frozen=True)
class Tokens:
    rows: Rows
    files: PartFiles
    truncated: int  # rows
    mapper: Mapper  # runs this step's tasks, and the later ones per part or bucket


def tokenize(run: Run, rows: Rows, spec: EncoderSpec) -> Tokens:
    """The buckets are sized for the input or for the keys that this encoder has stored, whichever is more."""
    previous = run.previous_with(spec.identity)
    stored = sum(table.rows for table in previous.keys) if previous else 0
    buckets = bucket_count(max(rows.prompts * min(run.model.max_windows, 2), stored))
    mapper = run.session.mapper(prompts=max(rows.prompts, stored))
    if rows.prompts > SMALL_PROMPTS:
        logger.info(f"Planning {rows.prompts:,} prompts on Ray.")
    empty = write_part(run.scratch, "empty", pa.Table.from_pylist([{"prompts": [""]}], INDEX))
    files = PartFiles(run.scratch, [*rows.parts, empty], buckets)
    windower = spec.family.windower(run.checkpoint, run.model.max_windows)
    results = mapper(functools.partial(_tokenize_part, run.scratch, windower, buckets), files.parts)
    if notice := next((notice for _, notice in results if notice), None):
        logger.warning(notice)
    return Tokens(rows, files, sum(truncated for truncated, _ in results), mapper)


def _tokenize_part(scratch: Scratch, windower: Windower, buckets: int, part: Part) -> tuple[int, str | None]:
    """Returns the number of truncated rows, and a notice if a prompt seems to use weighting syntax."""
    rows = scratch.get(PART_ROWS, part.name)
    prompts = pc.list_flatten(rows["prompts"])
    row_of_prompt = pc.list_parent_indices(rows["prompts"]).to_numpy()
    has_second = rows["prompts_2"].null_count < len(rows)
    seconds = pc.list_flatten(pc.coalesce(rows["prompts_2"], rows["prompts"])) if has_second else None
    window_tables, length_tables, notice = [], [], None
    sizes = np.sum([pc.binary_length(column) for column in (prompts, seconds) if column is not None], axis=0)
    for chunk in list(runs(sizes, _PROMPTS_PER_CALL)) or [slice(0, 0)]:
        texts = prompts[chunk].to_pylist()
        windows = windower(texts, None if seconds is None else seconds[chunk].to_pylist())
        window_tables.append(pa.table({"key": fixed_width(window_keys(windows.ids)), "ids": fixed_width(windows.ids)}))
        length_tables.append(pa.table({"windows": windows.counts, "tokens": windows.tokens, "cut": windows.cut}))
        notice = notice or weighting_notice(texts)
    table, lengths = pa.concat_tables(window_tables), pa.concat_tables(length_tables)
    keys = pa.table({"key": table["key"], "position": np.arange(len(table), dtype=np.int32)})
    scratch.put(WINDOWS, part.name, [table])
    scratch.put(LENGTHS, part.name, [lengths])
    scratch.put(WANTED_KEYS, part.name, split_by_bucket(keys, buckets))
    return len(np.unique(row_of_prompt[lengths["cut"].to_numpy() >= 0])), notice
