"""Opening whatever `--model` names."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hachimi_ray.checkpoint.config import RANDOM_MARK, TowerConfig, tensor_shapes
from hachimi_ray.checkpoint.files import TensorFile
from hachimi_ray.checkpoint.folder import read_folder
from hachimi_ray.checkpoint.layout import TOKENIZER_FOLDERS
from hachimi_ray.checkpoint.memo import digest
from hachimi_ray.checkpoint.single import read_single_file
from hachimi_ray.checkpoint.tokenizer import TokenizerData, read_tokenizer, write_tokenizer
from hachimi_ray.options import ModelOptions


@dataclass(frozen=True)
class Checkpoint:
    towers: tuple[TowerConfig, ...]
    layer: int
    tokenizers: tuple[TokenizerData, ...]
    identity_parts: dict[str, Any]
    random_weights: bool
    quantized: Path | None = None
    _weights: Any = field(default=(), repr=False)

    def depth(self, tower):
        return self.towers[tower].layers + 1 + self.layer

    def weights(self, tower):
        stored = self._weights[tower]
        return {n: stored.read(n) for n in tensor_shapes(stored.config, self.depth(tower))}

    def describe(self):
        return {
            "towers": [asdict(t) for t in self.towers],
            "layer": self.layer,
            "identity_parts": self.identity_parts,
            "random_weights": self.random_weights,
        }

    def save_tokenizers(self, folder):
        for name, data in zip(TOKENIZER_FOLDERS[-len(self.towers) :], self.tokenizers):
            write_tokenizer(data, Path(folder) / name)


def open_checkpoint(options: ModelOptions) -> Checkpoint:
    path = Path(options.model)
    stored = read_folder(path, str(path)) if path.is_dir() else read_single_file(TensorFile(path))
    depths = [t.config.layers + 1 + options.layer for t in stored]
    for t, d in zip(stored, depths):
        t.check(d)
    root = Path(options.tokenizer or path)
    tokenizers = tuple(read_tokenizer(root / n, str(root / n)) for n in TOKENIZER_FOLDERS[-len(stored) :])
    parts = {
        "weights": digest([t.fingerprint(d) for t, d in zip(stored, depths)]),
        "layer": options.layer,
        "lora": [],
        "embedding": [],
    }
    random = any(RANDOM_MARK in f.metadata for t in stored for f in t.files.values())
    return Checkpoint(tuple(t.config for t in stored), options.layer, tokenizers, parts, random, None, stored)
