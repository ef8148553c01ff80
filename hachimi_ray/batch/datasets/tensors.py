"""A model's outputs as the tensor columns of a Ray Dataset."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from hachimi_ray.conditioning import Window, assemble, assemble_trimmed
from hachimi_ray.families.family import LENGTHS, TEXT, Layout
from hachimi_ray.options import MOST_WINDOWS

WINDOWS = "windows"  # the column that counts each prompt's own windows, as in a `Store` batch
TYPICAL_ROWS = 64  # a guess at a trimmed window's length, for sizing blocks


@dataclass(frozen=True)
class TensorColumns:
    """The columns of one dataset. Their types never depend on a block's rows, so all of its blocks share a schema."""

    layout: Layout
    length: int | None  # every `text_embeds` is padded to this many windows; None leaves each at its own length
    rows: int  # of a window. Trimmed windows are padded to this many, or if they are not padded, it is a guess

    @classmethod
    def up_to(cls, layout: Layout, max_windows: int, *, pad: bool) -> Self:
        """Padded to `max_windows`, unless that is only the limit of a dialect that keeps all windows."""
        if layout.trimmed:
            return cls(layout, 1, layout.rows) if pad else cls(layout, None, min(layout.rows, TYPICAL_ROWS))
        return cls(
            layout, max_windows if max_windows == 1 or (pad and max_windows < MOST_WINDOWS) else None, layout.rows
        )

    @property
    def names(self) -> list[str]:
        return [*self.layout.outputs, *([LENGTHS] if self.layout.trimmed else [WINDOWS] * (self.length != 1))]

    def shape(self, name: str, windows: float) -> tuple[int, ...]:
        """Of one row's output, if its prompt has this many windows."""
        if name != TEXT:
            return self.layout.outputs[name]
        return round((self.length or windows) * self.rows), self.layout.width

    def row_bytes(self, names: Iterable[str], windows: float = 1) -> int:
        sizes = {name: np.dtype(self.layout.dtype_of(name)).itemsize for name in names if name in self.layout.outputs}
        return sum(size * int(np.prod(self.shape(name, windows))) for name, size in sizes.items())

    def type(self, name: str) -> pa.DataType:
        from ray.data.extensions import ArrowVariableShapedTensorType, create_arrow_fixed_shape_tensor_type

        if name in (WINDOWS, LENGTHS):
            return pa.int32()
        values = pa.from_numpy_dtype(np.dtype(self.layout.dtype_of(name)))
        if name == TEXT and self.length is None:
            return ArrowVariableShapedTensorType(values, 2)
        return create_arrow_fixed_shape_tensor_type(self.shape(name, 1), values)

    def column(self, name: str, prompts: Sequence[Sequence[Window]], empty: Window) -> pa.Array:
        """One output, from each prompt's own windows. `empty` is the empty prompt's window, which pads them."""
        from ray.data.extensions import ArrowTensorArray, ArrowVariableShapedTensorArray

        if name == LENGTHS:
            return pa.array([len(own[0][TEXT]) for own in prompts], pa.int32())
        if name == TEXT and self.length is None:
            joined = np.concatenate([window[TEXT] for own in prompts for window in own])
            ends = np.cumsum([sum(len(window[TEXT]) for window in own) for own in prompts])
            return ArrowVariableShapedTensorArray.from_numpy(np.split(joined, ends[:-1]))
        if self.layout.trimmed and name == TEXT:
            shape, parts = assemble_trimmed(prompts, self.layout.zeros(), self.rows)[name]
        else:
            shape, parts = assemble(prompts, {name: empty[name]}, empty, self.length or 1)[name]
        return ArrowTensorArray.from_numpy(np.concatenate(parts).reshape(shape))
