"""Validates, reads and fingerprints one tower's tensors in a checkpoint's files."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from hachimi_ray.checkpoint.blueprint import TITLES
from hachimi_ray.checkpoint.configs import TowerConfig, tensor_shapes
from hachimi_ray.checkpoint.formats.files import TensorFile
from hachimi_ray.checkpoint.keys import Naming
from hachimi_ray.checkpoint.memo import digest, remembered
from hachimi_ray.errors import CheckpointError

if TYPE_CHECKING:
    from torch import Tensor

# Quantized files store a scale beside each weight, and the weights are wrong without it.
_SCALES = (".scale_weight", ".weight_scale", ".SCB", ".absmax")
_LONG_CLIP_ROWS = 248
_HASH_STEP = 1 << 15  # values; few enough to stay in the CPU's cache


def tensor_digest(tensor: "Tensor", what: str) -> str:
    """A hash of the values that does not depend on their dtype. Stores record it, so it must never change."""
    if not tensor.is_floating_point():
        raise CheckpointError(f"{what} holds {tensor.dtype} values. Use an unquantized file.")
    hashed = xxhash.xxh3_128()
    for part in tensor.flatten().split(_HASH_STEP):
        values = part.float().numpy()
        if not np.isfinite(values).all():
            raise CheckpointError(
                f"{what} holds NaN or infinite values, so the file is damaged or badly merged. Use another copy of it."
            )
        hashed.update(values.data)
    return hashed.hexdigest()


@dataclass(frozen=True)
class StoredTower:
    config: TowerConfig
    naming: Naming
    files: dict[str, TensorFile]  # by the file's own key
    origin: str

    def check(self, depth: int) -> None:
        """Raise an error unless every needed tensor is present and has the right shape."""
        for key in self.files:
            if key.startswith(self.naming.prefix) and key.endswith(_SCALES):
                raise CheckpointError(f"{self.origin} holds scaled, quantized weights ({key}). Use the fp16 file.")
        for name, (rows, *rest) in tensor_shapes(self.config, depth).items():
            if self._is_identity(name):
                continue
            keys = self.naming.file_keys(name)
            shape = [rows // len(keys), *rest]
            if self.naming.is_transposed(name):
                shape.reverse()
            for key in keys:
                if key not in self.files:
                    raise missing_tensor(self.origin, key, self.config.name)
                found = list(self.files[key].shapes[key])
                if name == "position_embedding.weight" and found == [_LONG_CLIP_ROWS, *rest]:
                    raise CheckpointError(
                        f"{self.origin} has a Long-CLIP encoder in the place of {TITLES[self.config.name]}: it takes "
                        f"{_LONG_CLIP_ROWS} tokens instead of {rows}, which is not supported. Use a checkpoint with "
                        "the standard encoder, and --max-windows for long prompts."
                    )
                if found != shape:
                    raise CheckpointError(
                        f"{self.origin}: the tensor {key} has shape {found}, where the "
                        f"{TITLES[self.config.name]} encoder of this size has {shape}."
                    )

    def read(self, name: str) -> "Tensor":
        import torch

        if self._is_identity(name):
            return torch.eye(self.config.width)
        parts = [without_fp8(self.files[key].read(key)) for key in self.naming.file_keys(name)]
        tensor = parts[0] if len(parts) == 1 else torch.cat(parts)
        return tensor.T.contiguous() if self.naming.is_transposed(name) else tensor

    def fingerprint(self, depth: int) -> str:
        """A hash of the tensors in use and of the settings that affect the output."""
        config = self.config
        names = list(tensor_shapes(config, depth))

        def compute() -> str:
            tensors = {name: tensor_digest(self.read(name), self._title(name)) for name in names}
            return digest([config.width, config.heads, config.activation, config.eps, tensors])

        return remembered_digest(["tower", asdict(config), names, asdict(self.naming)], self.files, compute)

    def _is_identity(self, name: str) -> bool:
        return name == "projection.weight" and not self.naming.projection

    def _title(self, name: str) -> str:
        return f"{self.origin}: the tensor {' or '.join(self.naming.file_keys(name))}"


def without_fp8(tensor: "Tensor") -> "Tensor":
    """torch supports few operations in fp8, and bf16 represents every fp8 value exactly."""
    return tensor.bfloat16() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def remembered_digest(question: object, files: Mapping[str, TensorFile], compute: Callable[[], str]) -> str:
    distinct = set(files.values())
    found = remembered(question, (file.path for file in distinct), compute)
    for file in distinct:
        file.require_unchanged()  # or the cached hash could be that of the file which replaced it
    return str(found)


def missing_tensor(origin: str, key: str, tower: str) -> CheckpointError:
    return CheckpointError(
        f"{origin} lacks the tensor {key}, which the {TITLES[tower]} encoder needs. "
        "Use a complete copy of the checkpoint."
    )
