"""Opening a checkpoint of CLIP encoders, with its tokenizers and adapters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hachimi_ray.checkpoint.adapters.inversion import Inversion, add_tokens, open_inversions, unloaded_bundles
from hachimi_ray.checkpoint.adapters.lora import Lora, in_merge_order, open_local_lora, place_lora
from hachimi_ray.checkpoint.adapters.lora_file import LoraFile, open_lora_option
from hachimi_ray.checkpoint.blueprint import TITLES
from hachimi_ray.checkpoint.checkpoint import Checkpoint, ModelSize
from hachimi_ray.checkpoint.clip_tokenizers import read_tokenizers, tokenizer_objections, tokenizer_source
from hachimi_ray.checkpoint.configs import RANDOM_MARK, TowerConfig
from hachimi_ray.checkpoint.fetch.hub import Snapshot
from hachimi_ray.checkpoint.fetch.locate import Fetched
from hachimi_ray.checkpoint.formats.files import TensorFile, read_json
from hachimi_ray.checkpoint.formats.folder import read_folder
from hachimi_ray.checkpoint.formats.folder_layout import (
    QUANTIZED_FORMAT,
    QUANTIZED_INDEX,
    TOKENIZER_FOLDERS,
    variant_of,
)
from hachimi_ray.checkpoint.formats.single_file import read_single_file
from hachimi_ray.checkpoint.formats.stored_tower import StoredTower
from hachimi_ray.checkpoint.memo import digest
from hachimi_ray.checkpoint.notices import warn_once
from hachimi_ray.checkpoint.clip_tokenizer import fingerprint, write_tokenizer
from hachimi_ray.checkpoint.weights import TowerWeights
from hachimi_ray.errors import CheckpointError
from hachimi_ray.options import ModelOptions
from hachimi_ray.text.clip import ROWS, TokenizerData

if TYPE_CHECKING:
    from torch import Tensor

SDXL_LAYER = -2


@dataclass(frozen=True, kw_only=True)
class ClipCheckpoint(Checkpoint):
    """CLIP-L, bigG or both. A tower is one of these encoders."""

    towers: tuple[TowerConfig, ...]
    layer: int
    tokenizers: tuple[TokenizerData, ...]
    tokenizer_source: Path
    variant: str | None = None  # of a folder's weight files, such as "fp16"
    lora_files: tuple[tuple[Path, float], ...] = ()
    inversions: tuple[Inversion, ...] = field(default=(), repr=False)
    added_loras: tuple[Lora, ...] = field(default=(), repr=False)  # by `adapted`
    _weights: tuple[TowerWeights, ...] = field(default=(), repr=False)
    _loras: tuple[tuple[LoraFile, float], ...] = field(default=(), repr=False)  # as given, even if unused at this layer

    def depth(self, tower: int) -> int:
        """The number of blocks that run before the tower's hidden state is taken."""
        return _depth(self.towers[tower], self.layer)

    def weights(self, tower: int) -> Mapping[str, "Tensor"]:
        if self.quantized:
            raise CheckpointError(f"{self.quantized} is quantized, and this needs the checkpoint it was made from.")
        return self._weights[tower]

    def adapted(self, loras: Sequence[tuple[Path, float]], layer: int | None) -> "ClipCheckpoint":
        layer, parts = layer or self.layer, dict(self.identity_parts)
        stored = [weights.stored for weights in self._weights]
        towers, depths = [tower.config for tower in stored], _depths(stored, layer, "layer")
        if layer != self.layer:
            parts |= _weight_parts(stored, layer)
        added = [open_local_lora(path, scale, towers, depths) for path, scale in loras]
        # A request can't add tokens. Without them it gets what ComfyUI and diffusers make of such a LoRA.
        for message in unloaded_bundles([lora.file for lora in added], self.inversions):
            warn_once(message)
        merged = in_merge_order([*(place_lora(*each, towers, depths) for each in self._loras), *added])
        return replace(
            self,
            layer=layer,
            identity_parts=parts | {"lora": [lora.identity for lora in merged]},
            lora_files=tuple((lora.file.path, lora.scale) for lora in merged),
            added_loras=tuple(in_merge_order(added)),
            _weights=tuple(TowerWeights(t, n, merged, self.inversions) for t, n in zip(stored, depths, strict=True)),
        )

    def save_tokenizers(self, folder: Path) -> None:
        for name, data in zip(TOKENIZER_FOLDERS[-len(self.towers) :], self.tokenizers, strict=True):
            write_tokenizer(data, Path(folder) / name)


def clip_encoders(model: Fetched) -> tuple[str, ...]:
    """The names of the CLIP encoders in the model's files. If there are none, `open_clip` raises the reason."""
    try:
        if (model.path / QUANTIZED_INDEX).exists():
            return tuple(tower["name"] for tower in read_json(model.path / QUANTIZED_INDEX)["towers"])
        return tuple(tower.config.name for tower in _stored_towers(model))
    except (CheckpointError, KeyError, TypeError):
        return ()


def open_clip(model: Fetched, options: ModelOptions, snapshots: Sequence[Snapshot]) -> ClipCheckpoint:
    if (model.path / QUANTIZED_INDEX).exists():
        return _open_quantized(model, options)
    return _open_plain(model, options, snapshots)


def _stored_towers(model: Fetched) -> list[StoredTower]:
    if model.path.is_dir():
        return read_folder(model.path, model.name)
    return read_single_file(TensorFile(model.path, model.name))


def bare_clip(
    stored: Sequence[StoredTower], layer: int, tokenizers: Sequence[TokenizerData], source: Path
) -> ClipCheckpoint:
    """The CLIP encoders within another family's checkpoint, which takes no adapters."""
    towers, depths = tuple(tower.config for tower in stored), _depths(stored, layer, "--layer")
    return ClipCheckpoint(
        towers=towers,
        size=clip_size(towers),
        layer=layer,
        tokenizers=tuple(tokenizers),
        tokenizer_fingerprint=fingerprint(tuple(tokenizers)),
        identity_parts=_weight_parts(stored, layer),
        source=source,
        tokenizer_source=source,
        _weights=tuple(TowerWeights(tower, depth, (), ()) for tower, depth in zip(stored, depths, strict=True)),
    )


def clip_depths(towers: Sequence[TowerConfig], layer: int, option: str) -> list[int]:
    """The number of each tower's blocks that run before this layer's hidden state is taken."""
    depths = [_depth(tower, layer) for tower in towers]
    if min(depths) < 1:
        shortest = min(towers, key=lambda tower: tower.layers)
        raise CheckpointError(
            f"{option} {layer} is out of range: this model's {TITLES[shortest.name]} encoder has "
            f"{shortest.layers} layers, so the lowest is -{shortest.layers}."
        )
    return depths


def _depths(stored: Sequence[StoredTower], layer: int, option: str) -> list[int]:
    """Each tower's depth at this layer, after checking that the files have the tensors for it."""
    depths = clip_depths([tower.config for tower in stored], layer, option)
    for tower, depth in zip(stored, depths, strict=True):
        tower.check(depth)
    return depths


def _weight_parts(stored: Sequence[StoredTower], layer: int) -> dict[str, object]:
    return {"weights": digest([tower.fingerprint(_depth(tower.config, layer)) for tower in stored]), "layer": layer}


def _open_plain(model: Fetched, options: ModelOptions, snapshots: Sequence[Snapshot]) -> ClipCheckpoint:
    stored, layer = _stored_towers(model), options.layer or SDXL_LAYER
    towers, depths = [tower.config for tower in stored], _depths(stored, layer, "--layer")
    inversions = open_inversions(options.embedding, towers)
    given = tuple(open_lora_option(spec, towers) for spec in options.lora)
    loras = in_merge_order([place_lora(*each, towers, depths) for each in given])
    objections = list(unloaded_bundles([opened.file for opened, scale in given if scale], inversions))
    tokenizer = tokenizer_source(model, options, snapshots)
    plain = read_tokenizers(tokenizer, towers)
    for tower, data in zip(towers, plain, strict=True):
        objections += tokenizer_objections(model, tokenizer, tower, data, is_chosen=bool(options.tokenizer))
    files = [file for tower in stored for file in tower.files.values()]
    tokenizers = tuple(add_tokens(data, tower, inversions) for data, tower in zip(plain, towers, strict=True))
    towers = [replace(t, vocab=max(t.vocab, data.size)) for t, data in zip(towers, tokenizers, strict=True)]
    return ClipCheckpoint(
        towers=tuple(towers),
        size=clip_size(towers),
        layer=layer,
        tokenizers=tokenizers,
        tokenizer_fingerprint=fingerprint(tokenizers),
        identity_parts={
            **_weight_parts(stored, layer),
            "lora": [lora.identity for lora in loras],
            "embedding": [inversion.fingerprint for inversion in inversions],
        },
        random_weights=any(RANDOM_MARK in file.metadata for file in files),
        source=model.path,
        tokenizer_source=tokenizer.path,
        variant=variant_of(files[-1].path.name) if model.path.is_dir() else None,
        lora_files=tuple((lora.file.path, lora.scale) for lora in loras),
        inversions=tuple(inversions),
        triggers=_triggers(inversions, tokenizers),
        snapshots=_snapshots(model, tokenizer),
        objections=tuple(objections),
        _weights=tuple(TowerWeights(t, depth, loras, inversions) for t, depth in zip(stored, depths, strict=True)),
        _loras=given,
    )


def _open_quantized(model: Fetched, options: ModelOptions) -> ClipCheckpoint:
    index = read_json(model.path / QUANTIZED_INDEX)
    try:
        if index["format_version"] > QUANTIZED_FORMAT:
            raise CheckpointError(f"{model.name} was quantized by a later version. Upgrade hachimi-ray.")
        towers = tuple(TowerConfig(**tower) for tower in index["towers"])
        layer, parts, random_weights = index["layer"], index["identity_parts"], index["random_weights"]
    except (KeyError, TypeError) as error:
        raise CheckpointError(f"{model.name}/{QUANTIZED_INDEX} is damaged. Run `hachimi quantize` again.") from error

    def fixed(flag: str) -> str:
        return f"{model.name} is quantized, so {flag} can no longer change it. Give {flag} to `hachimi quantize`."

    for name in ("lora", "embedding", "tokenizer"):
        if getattr(options, name):
            raise CheckpointError(fixed(f"--{name}"))
    if options.layer not in (None, SDXL_LAYER, layer):
        raise CheckpointError(fixed("--layer"))
    tokenizers = read_tokenizers(model, towers)
    return ClipCheckpoint(
        towers=towers,
        size=clip_size(towers),
        layer=layer,
        tokenizers=tokenizers,
        tokenizer_fingerprint=fingerprint(tokenizers),
        identity_parts=parts,
        random_weights=random_weights,
        source=model.path,
        tokenizer_source=model.path,
        quantized=model.path,
        snapshots=_snapshots(model),
        objections=() if options.layer in (None, layer) else (fixed("--layer"),),  # a store may record the default, -2
    )


def clip_size(towers: Sequence[TowerConfig]) -> ModelSize:
    linear = sum(tower.layers * tower.width * (4 * tower.width + 2 * tower.mlp_width) for tower in towers)
    return ModelSize(linear + sum(tower.vocab * tower.width for tower in towers), 2 * ROWS * linear)


def _snapshots(*fetched: Fetched) -> tuple[Snapshot, ...]:
    return tuple(dict.fromkeys(each.snapshot for each in fetched if each.snapshot))


def _triggers(inversions: Sequence[Inversion], tokenizers: Sequence[TokenizerData]) -> dict[str, tuple[int, ...]]:
    ids = [{token.text: token.ids[0] for token in data.added} for data in tokenizers]
    return {token: tuple(each[token] for each in ids) for inversion in inversions for token in inversion.tokens}


def _depth(tower: TowerConfig, layer: int) -> int:
    return tower.layers + 1 + layer
