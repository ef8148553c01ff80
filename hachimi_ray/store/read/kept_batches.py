"""Collating the values of a kept column."""

import math
from typing import Any

import pyarrow as pa
import torch


def collate_kept(values: list[Any], field: pa.Field) -> torch.Tensor | list[Any]:
    """A tensor of the column's own type if all of the store's values fit one, and otherwise a list.

    The column decides, not the batch, so that all batches have the same form.
    """
    if pa.types.is_floating(field.type):
        values = [math.nan if value is None else value for value in values]
    elif field.nullable or None in values or not (pa.types.is_integer(field.type) or pa.types.is_boolean(field.type)):
        return values
    names = {"halffloat": "half"}  # Arrow's other names for numbers are also torch's
    return torch.tensor(values, dtype=getattr(torch, names.get(str(field.type), str(field.type))))
