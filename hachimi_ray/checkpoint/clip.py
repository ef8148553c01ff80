"""Opening a checkpoint of SDXL's CLIP encoders, with its tokenizers and adapters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hachimi_ray.checkpoint.adapters.inversion import add_tokens, open_inversions
from hachimi_ray.checkpoint.adapters.lora import open_loras
from hachimi_ray.checkpoint.checkpoint import Checkpoint, ModelSize
from hachimi_ray.checkpoint.config import RANDOM_MARK, TITLES, TowerConfig
from hachimi_ray.checkpoint.fetch.hub import HubUnavailableError, Snapshot
from hachimi_ray.checkpoint.fetch.locate import Fetched, fetch_model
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
from hachimi_ray.checkpoint.tokenizer import fingerprint, read_tokenizer, write_tokenizer
from hachimi_ray.checkpoint.weights import TowerWeights
from hachimi_ray.errors import CheckpointError
from hachimi_ray.options import DEFAULT_MODEL, ModelOptions
from hachimi_ray.text.clip import ROWS, TokenizerData

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class ClipCheckpoint(Checkpoint):
    """CLIP-L and bigG, or for the refiner bigG alone. A tower is one of these encoders."""

    towers: tuple[TowerConfig, ...]
    layer: int
    tokenizers: tuple[TokenizerData, ...]
    tokenizer_source: Path
    variant: str | None = None  # of a folder's weight files, such as "fp16"
    lora_files: tuple[tuple[Path, float], ...] = ()
    embedding_files: tuple[Path, ...] = ()  # each file's stem is its token
    _weights: tuple[TowerWeights, ...] = field(default=(), repr=False)

    def depth(self, tower: int) -> int:
        """The number of blocks that run before the tower's hidden state is taken."""
        return _depth(self.towers[tower], self.layer)

    def weights(self, tower: int) -> Mapping[str, "Tensor"]:
        if self.quantized:
            raise CheckpointError(f"{self.quantized} is quantized, and this needs the checkpoint it was made from.")
        return self._weights[tower]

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


def _open_plain(model: Fetched, options: ModelOptions, snapshots: Sequence[Snapshot]) -> ClipCheckpoint:
    stored = _stored_towers(model)
    towers = [tower.config for tower in stored]
    depths = [_depth(tower, options.layer) for tower in towers]
    if min(depths) < 1:
        shortest = min(towers, key=lambda tower: tower.layers)
        raise CheckpointError(
            f"--layer {options.layer} is out of range: this model's {TITLES[shortest.name]} encoder has "
            f"{shortest.layers} layers, so the lowest is -{shortest.layers}."
        )
    for tower, depth in zip(stored, depths, strict=True):
        tower.check(depth)
    inversions = open_inversions(options.embedding, towers)
    loras = open_loras(options.lora, towers, depths)
    tokenizer = _tokenizer_source(model, options, snapshots)
    plain = _read_tokenizers(tokenizer, towers)
    # A folder put together from plain CLIP tokenizers loads without error, but changes bigG's padding rows.
    if options.tokenizer and not plain[-1].foreign and (pad := plain[-1].pad.text) != "!":
        warn_once(
            f"tokenizer_2 in {tokenizer.name} pads with {pad!r} and SDXL's with '!', so the embeddings will differ "
            "from SDXL's. Copy SDXL's own tokenizer_2/, with its tokenizer_config.json and special_tokens_map.json."
        )
    files = [file for tower in stored for file in tower.files.values()]
    tokenizers = tuple(add_tokens(data, tower, inversions) for data, tower in zip(plain, towers, strict=True))
    towers = [replace(t, vocab=max(t.vocab, data.size)) for t, data in zip(towers, tokenizers, strict=True)]
    return ClipCheckpoint(
        towers=tuple(towers),
        size=clip_size(towers),
        layer=options.layer,
        tokenizers=tokenizers,
        tokenizer_fingerprint=fingerprint(tokenizers),
        identity_parts={
            "weights": digest([tower.fingerprint(depth) for tower, depth in zip(stored, depths, strict=True)]),
            "layer": options.layer,
            "lora": [lora.identity for lora in loras],
            "embedding": [inversion.fingerprint for inversion in inversions],
        },
        random_weights=any(RANDOM_MARK in file.metadata for file in files),
        source=model.path,
        tokenizer_source=tokenizer.path,
        variant=variant_of(files[-1].path.name) if model.path.is_dir() else None,
        lora_files=tuple((lora.file.path, lora.scale) for lora in loras),
        embedding_files=tuple(inversion.file.path for inversion in inversions),
        snapshots=_snapshots(model, tokenizer),
        _weights=tuple(TowerWeights(t, depth, loras, inversions) for t, depth in zip(stored, depths, strict=True)),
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
    fixed = {
        "--lora": options.lora,
        "--embedding": options.embedding,
        "--tokenizer": options.tokenizer,
        "--layer": options.layer not in (ModelOptions.layer, layer),
    }
    for flag, given in fixed.items():
        if given:
            raise CheckpointError(
                f"{model.name} is quantized, so {flag} can no longer change it. Give {flag} to `hachimi quantize`."
            )
    tokenizers = _read_tokenizers(model, towers)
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
    )


def clip_size(towers: Sequence[TowerConfig]) -> ModelSize:
    linear = sum(tower.layers * tower.width * (4 * tower.width + 2 * tower.mlp_width) for tower in towers)
    return ModelSize(linear + sum(tower.vocab * tower.width for tower in towers), 2 * ROWS * linear)


def _snapshots(*fetched: Fetched) -> tuple[Snapshot, ...]:
    return tuple(dict.fromkeys(each.snapshot for each in fetched if each.snapshot))


def _depth(tower: TowerConfig, layer: int) -> int:
    return tower.layers + 1 + layer


def _tokenizer_source(model: Fetched, options: ModelOptions, snapshots: Sequence[Snapshot]) -> Fetched:
    if options.tokenizer:
        return fetch_model(options.tokenizer, "--tokenizer", snapshots, tokenizers_only=True)
    if model.path.is_dir():
        return model
    try:
        return fetch_model(DEFAULT_MODEL, "--tokenizer", snapshots, tokenizers_only=True)
    except HubUnavailableError as error:
        raise HubUnavailableError(
            f"{model.name} is a single file, which contains no tokenizers, and SDXL's can't be fetched. Give "
            f"--tokenizer a folder with tokenizer/ and tokenizer_2/ in it. The cause: {error}"
        ) from error


def _read_tokenizers(source: Fetched, towers: Sequence[TowerConfig]) -> tuple[TokenizerData, ...]:
    folders = TOKENIZER_FOLDERS[-len(towers) :]
    if len(towers) == 1 and (source.path / "tokenizer").exists() and not (source.path / "tokenizer_2").exists():
        folders = ("tokenizer",)  # some refiner folders keep their only tokenizer under the first one's name
    if source.path.name in TOKENIZER_FOLDERS and not (source.path / folders[-1]).exists():
        raise CheckpointError(f"{source.name} is one tokenizer. Give --tokenizer the folder that holds both.")
    tokenizers: list[TokenizerData] = []
    for folder, tower in zip(folders, towers, strict=True):
        name = f"{source.name.rstrip('/')}/{folder}"
        data = read_tokenizer(source.path / folder, name)
        if data.size > tower.vocab:
            raise CheckpointError(
                f"{name} has {data.size:,} tokens, but the model's {TITLES[tower.name]} encoder knows only "
                f"{tower.vocab:,}. Give --tokenizer the tokenizers that belong to this model."
            )
        # If the tokenizers share one string object, it is pickled only once.
        for part in ("vocab", "merges"):
            if tokenizers and getattr(data, part) == (shared := getattr(tokenizers[0], part)):
                data = replace(data, **{part: shared})
        tokenizers.append(data)
    return tuple(tokenizers)
