"""The tokenize step: each part's prompts become windows, and each window gets a key that is a hash of its ids."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.batch.context import SMALL_PROMPTS, Run
from hachimi_ray.batch.scratch import (
    LENGTHS,
    PART_ROWS,
    WANTED_KEYS,
    WINDOW_WEIGHTS,
    WINDOWS,
    Piece,
    Scratch,
    bucket_count,
    fixed_width,
    shuffle,
    to_buckets,
)
from hachimi_ray.batch.steps.read import Part, Rows, write_part
from hachimi_ray.cluster.tasks import Mapper
from hachimi_ray.encoder.identity import EncoderSpec
from hachimi_ray.errors import InputError, PromptError
from hachimi_ray.families.family import Layout
from hachimi_ray.prompts.checks import refusal, runs
from hachimi_ray.store.tables import GROUP_KEYS, INDEX
from hachimi_ray.text.windows import Windower, Windows, window_keys

logger = logging.getLogger(__name__)

_PROMPTS_PER_CALL = 8192
KEYS_PER_PROMPT = 16  # reading this many stored keys takes no longer than tokenizing one prompt


@dataclass(frozen=True)
class Tokens:
    rows: Rows
    parts: list[Part]  # those of the rows, and then the empty prompt, which every store holds
    wanted: list[list[Piece]]  # of WANTED_KEYS, by bucket
    truncated: int  # rows
    clip_truncated: int  # those of them that only a CLIP encoder beside a language model cut
    mapper: Mapper  # runs this step's tasks, and the later ones per part or bucket


class _PartResult(NamedTuple):
    keys: Sequence[Piece] = ()
    truncated: int = 0  # rows
    clip_truncated: int = 0
    notice: str | None = None  # about syntax that the dialect takes as text
    triggered: frozenset[str] = frozenset()  # the textual inversions' words that some window holds
    refused: tuple[int, str | None, PromptError] | None = None  # the first bad prompt's source row, id and error


def tokenize(run: Run, rows: Rows, spec: EncoderSpec) -> Tokens:
    """The buckets are sized for the input or for the stored keys that the run will read, whichever is more."""
    previous = run.previous_with(spec.identity)
    stored = sum(table.rows for table in previous.keys) if previous else 0
    if rows.extended:
        stored = min(stored, rows.prompts * GROUP_KEYS)
    buckets = bucket_count(max(rows.prompts * min(spec.max_windows, 2), stored))
    mapper = run.session.mapper(prompts=max(rows.prompts, stored // KEYS_PER_PROMPT))
    if rows.prompts > SMALL_PROMPTS:
        logger.info(f"Planning {rows.prompts:,} prompts on Ray.")
    empty = write_part(run.scratch, "empty", pa.Table.from_pylist([{"prompts": [""]}], INDEX))
    parts = [*rows.parts, empty]
    task = functools.partial(_tokenize_part, run.scratch, run.windower, run.checkpoint.triggers, buckets)
    results = mapper(task, list(enumerate(parts)))
    for part, result in zip(parts, results, strict=True):
        if result.refused:
            source = rows.sources[part.source]
            can_skip = not part.earlier_index and source.options["on_error"] != "skip"
            advice = " To leave such records out, add --on-error skip." if can_skip else ""
            raise InputError(refusal(source.name, source.kind, *result.refused) + advice)
    if notice := next((result.notice for result in results if result.notice), None):
        logger.warning(notice)
    unused = set(run.checkpoint.triggers).difference(*(result.triggered for result in results))
    if unused and not rows.extended:  # rows that are not tokenized again may use them
        logger.warning(_unused_notice(sorted(unused), spec))
    wanted = shuffle(mapper, run.scratch, WANTED_KEYS, [piece for result in results for piece in result.keys], buckets)
    truncated = rows.earlier_count("truncated") + sum(result.truncated for result in results)
    clip_truncated = rows.earlier_count("clip_truncated") + sum(result.clip_truncated for result in results)
    return Tokens(rows, parts, wanted, truncated, clip_truncated, mapper)


def counts_clip_cuts(layout: Layout) -> bool:
    """Whether a CLIP encoder beside a language model may cut a prompt, so that a manifest has `clip_truncated`."""
    return bool(layout.max_length) and layout.ids[0] > 1


def _unused_notice(words: list[str], spec: EncoderSpec) -> str:
    advice = "If your prompts use another word, pass --embedding FILE:TOKEN."
    if (syntax := spec.dialect.syntax) and not syntax.bare_embeddings:
        advice += f" In the {spec.dialect.name} dialect, a prompt must say embedding:{words[0]}."
    return (
        f"No prompt uses the trigger word {' or '.join(map(repr, words))}, apart from any truncated text, so those "
        f"trained vectors have no effect. {advice}"
    )


def _tokenize_part(
    scratch: Scratch, windower: Windower, triggers: dict[str, tuple[int, ...]], buckets: int, item: tuple[int, Part]
) -> _PartResult:
    number, part = item
    rows = scratch.get(PART_ROWS, part.name)
    prompts = pc.list_flatten(rows["prompts"])
    row_of_prompt = pc.list_parent_indices(rows["prompts"]).to_numpy()
    has_second = rows["prompts_2"].null_count < len(rows)
    seconds = pc.list_flatten(pc.coalesce(rows["prompts_2"], rows["prompts"])) if has_second else None
    window_tables, length_tables, weight_tables, clip_alone, notice = [], [], [], [], None
    unseen = {word: np.array(ids, np.int32)[:, None] for word, ids in triggers.items()}  # [encoders, 1]
    sizes = np.sum([pc.binary_length(column) for column in (prompts, seconds) if column is not None], axis=0)
    for chunk in list(runs(sizes, _PROMPTS_PER_CALL)) or [slice(0, 0)]:
        texts = prompts[chunk].to_pylist()
        texts_2 = None if seconds is None else seconds[chunk].to_pylist()
        try:
            windows = windower(texts, texts_2)
        except PromptError as error:
            position = (texts if error.prompt in texts else texts_2 or []).index(error.prompt)
            (row,) = rows.slice(row_of_prompt[chunk][position], 1).to_pylist()
            return _PartResult(refused=(row["source_row"], row["id"], error))
        window_tables.append(pa.table({"key": fixed_width(window_keys(windows.ids)), "ids": fixed_width(windows.ids)}))
        length_tables.append(pa.table({"windows": windows.counts, "tokens": windows.tokens, "cut": windows.cut}))
        clip_alone.append(windows.clip_truncated)
        if windower.weighting:
            weight_tables.append(_weight_table(windows))
        unseen = {word: ids for word, ids in unseen.items() if not (windows.ids == ids).any()}
        notice = notice or windower.dialect.notice(texts)
    table, lengths = pa.concat_tables(window_tables), pa.concat_tables(length_tables)
    keys = pa.table({"key": table["key"], "part": np.full(len(table), number), "position": np.arange(len(table))})
    scratch.put(WINDOWS, part.name, [table])
    scratch.put(LENGTHS, part.name, [lengths])
    pieces = scratch.put(WANTED_KEYS, part.name, [to_buckets(keys, buckets)])
    if weight_tables:
        scratch.put(WINDOW_WEIGHTS, part.name, [pa.concat_tables(weight_tables)])
    is_cut = lengths["cut"].to_numpy() >= 0
    truncated, others = (len(np.unique(row_of_prompt[cut])) for cut in (is_cut, is_cut & ~np.concatenate(clip_alone)))
    return _PartResult(pieces, truncated, truncated - others, notice, frozenset(triggers.keys() - unseen.keys()))


def _weight_table(windows: Windows) -> pa.Table:
    values, sizes = np.empty(0, np.float32), np.zeros(len(windows.ids) + 1, np.int32)
    if windows.weights is not None:
        weighted = (windows.weights != 1).any(axis=(1, 2))
        values, sizes[1:] = windows.weights[weighted].ravel(), weighted * windows.weights[0].size
    return pa.table({"weights": pa.ListArray.from_arrays(sizes.cumsum(dtype=np.int32), values)})
