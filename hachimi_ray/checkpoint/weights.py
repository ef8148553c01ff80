"""A CLIP encoder's tensors under our model's parameter names, with LoRAs and textual inversions merged in."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from hachimi_ray.checkpoint.adapters.inversion import Inversion
from hachimi_ray.checkpoint.adapters.lora import Lora
from hachimi_ray.checkpoint.configs import tensor_shapes
from hachimi_ray.checkpoint.formats.stored_tower import StoredTower

if TYPE_CHECKING:
    from torch import Tensor


class TowerWeights(Mapping[str, "Tensor"]):
    """Reads a tensor from its file on each access and caches nothing, which keeps memory use low."""

    def __init__(self, stored: StoredTower, depth: int, loras: Sequence[Lora], inversions: Sequence[Inversion]) -> None:
        self.stored = stored
        self._shapes = tensor_shapes(stored.config, depth)
        self._loras = loras
        self._inversions = inversions

    def __getitem__(self, name: str) -> "Tensor":
        import torch

        if name not in self._shapes:
            raise KeyError(name)
        config = self.stored.config
        tensor = self.stored.read(name)
        if name == "token_embedding.weight" and self._inversions:
            parts = [tensor, *(each.read(config.name) for each in self._inversions)]
            same = all(part.dtype == tensor.dtype for part in parts)
            tensor = torch.cat(parts if same else [part.float() for part in parts])
        for lora in self._loras:
            tensor = lora.merge(config.name, name, tensor)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)
