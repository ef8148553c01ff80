"""Computes statistics of a store's captions from its index."""

import heapq
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from hachimi_ray.store.read.rows import RowReader
from hachimi_ray.store.tables import WEIGHTS, hash_texts, weight_ranges

MAX_TRUNCATED = 200  # keeps the page small, however large the store is
MAX_REPEATED = 20
MAX_WEIGHTED = 50
MAX_BARS = 60


class Truncated(NamedTuple):
    id: str
    tokens: int
    kept: str
    lost: str
    second: str | None  # prompt_2, if only it was truncated


class Weighted(NamedTuple):
    id: str
    lowest: float
    highest: float
    caption: str


class Bar(NamedTuple):
    low: int
    high: int | None  # inclusive; None for all longer ones
    rows: int


@dataclass(frozen=True)
class CaptionStatistics:
    lengths: np.ndarray  # how many rows have each number of tokens
    truncated: list[Truncated]  # the longest first
    repeated: list[tuple[str, int]]  # the most frequent first
    distinct: int

    def quantile(self, share: float) -> int:
        return int(self.lengths.cumsum().searchsorted(share * self.lengths.sum()))

    def bars(self, limit: int, window: int) -> list[Bar]:
        """The histogram of lengths. No bar straddles a window boundary, and rare long captions share the last bar."""
        longest = len(self.lengths) - 1
        reach = max(window, min(longest, max(self.quantile(0.995), limit)))
        steps = (step for step in range(3, window) if window % step == 0 and reach <= step * MAX_BARS)
        step = next(steps, window * -(-reach // (window * MAX_BARS)))
        bars = []
        for high in range(step, reach + step, step):
            low = 0 if high == step else high - step + 1
            bars.append(Bar(low, high, int(self.lengths[low : high + 1].sum())))
        return [*bars, Bar(high + 1, None, int(self.lengths[high + 1 :].sum()))] if longest > high else bars


def caption_statistics(rows: RowReader) -> CaptionStatistics:
    """Lengths and repeats count the original captions. A row counts as truncated if any of its variants is."""
    lengths, hashes = np.zeros(1, np.int64), [np.empty(0, np.uint64)]
    truncated: list[Truncated] = []
    for table in rows.tables(["id", "prompts", "prompts_2", "tokens", "cut", "truncated"]):
        counts = np.bincount(pc.list_element(table["tokens"], 0).to_numpy(), minlength=len(lengths))
        counts[: len(lengths)] += lengths
        lengths = counts
        hashes.append(hash_texts(pc.list_element(table["prompts"], 0).combine_chunks()))
        cut = table.filter(table["truncated"])
        longest = np.argsort([-max(tokens) for tokens in cut["tokens"].to_pylist()], kind="stable")[:MAX_TRUNCATED]
        found = map(_truncated, cut.take(longest).to_pylist())
        truncated = heapq.nlargest(MAX_TRUNCATED, [*truncated, *found], key=lambda entry: entry.tokens)
    _, first, repeats = np.unique(np.concatenate(hashes), return_index=True, return_counts=True)
    top = np.lexsort((first, -repeats))[:MAX_REPEATED]
    repeated = [(rows[int(first[at])].prompts[0], int(repeats[at])) for at in top if repeats[at] > 1]
    return CaptionStatistics(lengths, truncated, repeated, len(first))


def strongest_weights(rows: RowReader) -> list[Weighted]:
    """The rows whose weights are furthest from 1. Brackets that were meant as text, as in (16:9), come first."""
    found: list[tuple[float, Weighted]] = []
    for table in rows.tables(["id", "prompts", WEIGHTS.name]):
        numbers, lowest, highest = weight_ranges(table[WEIGHTS.name])
        distances = np.maximum(1 - lowest, highest - 1)
        for at in np.argsort(-distances, kind="stable")[:MAX_WEIGHTED]:
            id, prompts = (table[name][numbers[at]].as_py() for name in ("id", "prompts"))
            caption = next((prompt for prompt in prompts if "(" in prompt or "[" in prompt), prompts[0])
            found.append((distances[at], Weighted(id, float(lowest[at]), float(highest[at]), caption)))
        found = heapq.nlargest(MAX_WEIGHTED, found, key=lambda entry: entry[0])
    return [entry for _, entry in found]


def _truncated(row: dict[str, Any]) -> Truncated:
    cut_variants = (number for number, cut in enumerate(row["cut"]) if cut >= 0)
    variant = max(cut_variants, key=row["tokens"].__getitem__)
    prompt, cut = row["prompts"][variant], row["cut"][variant]
    second = row["prompts_2"][variant] if row["prompts_2"] and cut >= len(prompt) else None
    return Truncated(row["id"], row["tokens"][variant], prompt[:cut], prompt[cut:], second)
