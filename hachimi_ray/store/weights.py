"""Summarizing the index's column of prompt weights."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa


class WeightRanges(NamedTuple):
    """The rows that have a weight other than 1, with the lowest and highest weight in any of their variants."""

    rows: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray


def weight_ranges(column: pa.ChunkedArray) -> WeightRanges:
    values, bounds = column.combine_chunks(), np.arange(len(column) + 1)
    while pa.types.is_list(values.type):  # down through the variants and windows
        values, bounds = values.values, values.offsets.to_numpy()[bounds]
    rows, weights = np.flatnonzero(np.diff(bounds)), values.to_numpy()[: bounds[-1]]
    return WeightRanges(rows, np.minimum.reduceat(weights, bounds[rows]), np.maximum.reduceat(weights, bounds[rows]))
