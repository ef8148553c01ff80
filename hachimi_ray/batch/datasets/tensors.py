"""A model's outputs as the tensor columns of a Ray Dataset."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from hachimi_ray.conditioning import Window, assemble
from hachimi_ray.families.family import TEXT, Layout
from hachimi_ray.options import MOST_WINDOWS

WINDOWS = "windows"  # the column that counts each prompt's own windows, as in a `Store` batch


@dataclass(frozen=True)
class TensorColumns:
    """The columns of one dataset. Their types never depend on a block's rows, so all of its blocks share a schema."""

    layout: Layout
    length: int | None  # every `text_embeds` is padded to this many windows; None leaves each at its own length

    @classmethod
    def up_to(cls, layout: Layout, max_windows: int, *, pad: bool) -> Self:
        """Padded to `max_windows`, unless that is only the limit of a dialect that keeps all windows."""
        return cls(layout, max_windows if max_windows == 1 or (pad and max_windows < MOST_WINDOWS) else None)

    @property
    def names(self) -> list[str]:
        return [*self.layout.outputs, *[WINDOWS] * (self.length != 1)]

    def shape(self, name: str, windows: float) -> tuple[int, ...]:
        """Of one row's output, if its prompt has this many windows."""
        if name != TEXT:
            return self.layout.outputs[name]
        return round((self.length or windows) * self.layout.rows), self.layout.width

    def row_bytes(self, names: Iterable[str], windows: float = 1) -> int:
        return sum(2 * int(np.prod(self.shape(name, windows))) for name in names if name in self.layout.outputs)

    def type(self, name: str) -> pa.DataType:
        from ray.data.extensions import ArrowVariableShapedTensorType, create_arrow_fixed_shape_tensor_type

        if name == WINDOWS:
            return pa.int32()
        if name == TEXT and self.length is None:
            return ArrowVariableShapedTensorType(pa.float16(), 2)
        return create_arrow_fixed_shape_tensor_type(self.shape(name, 1), pa.float16())

    def column(self, name: str, prompts: Sequence[Sequence[Window]], empty: Window) -> pa.Array:
        """One output, from each prompt's own windows. `empty` is the empty prompt's window, which pads them."""
        from ray.data.extensions import ArrowTensorArray, ArrowVariableShapedTensorArray

        if name == TEXT and self.length is None:
            joined = np.concatenate([window[TEXT] for own in prompts for window in own])
            ends = np.cumsum([len(own) * self.layout.rows for own in prompts])
            return ArrowVariableShapedTensorArray.from_numpy(np.split(joined, ends[:-1]))
        shape, parts = assemble(prompts, {name: empty[name]}, empty, self.length or 1)[name]
        return ArrowTensorArray.from_numpy(np.stack(parts).reshape(shape))
