"""An opened checkpoint of CLIP encoders, a language model, or both."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from hachimi_ray.checkpoint.blueprint import Blueprint
from hachimi_ray.checkpoint.checkpoint import Checkpoint, ModelSize
from hachimi_ray.checkpoint.clip import ClipCheckpoint, bare_clip, clip_depths
from hachimi_ray.checkpoint.clip_tokenizers import read_tower_tokenizer, tokenizer_objections
from hachimi_ray.checkpoint.configs import RANDOM_MARK
from hachimi_ray.checkpoint.encoders.config import LanguageConfig
from hachimi_ray.checkpoint.matching import find_encoders
from hachimi_ray.checkpoint.stored import StoredLanguageModel
from hachimi_ray.checkpoint.tokenizers import read_language_tokenizer, tokenizer_folder
from hachimi_ray.checkpoint.fetch.hub import Snapshot
from hachimi_ray.checkpoint.fetch.locate import Fetched
from hachimi_ray.checkpoint.formats.stored_tower import StoredTower
from hachimi_ray.checkpoint.memo import digest
from hachimi_ray.errors import InputError
from hachimi_ray.options import ModelOptions
from hachimi_ray.text.language import LanguageTokenizer


@dataclass(frozen=True, kw_only=True)
class EncoderSet(Checkpoint):
    blueprint: Blueprint = field(repr=False)
    clip: ClipCheckpoint | None
    language: StoredLanguageModel | None = field(repr=False)
    tokenizer: LanguageTokenizer | None  # the language model's
    max_length: int  # 0 in a family that has no language model
    # These are by the kind of encoder, for `hachimi check`.
    stored: dict[str, StoredTower | StoredLanguageModel] = field(repr=False)
    tokenizer_folders: dict[str, Path]

    @property
    def widths(self) -> tuple[int, ...]:
        """Of each encoder's hidden state."""
        clip = [tower.width for tower in self.clip.towers] if self.clip else []
        return (*clip, self.language.config.width) if self.language else tuple(clip)

    @property
    def prefix(self) -> tuple[int, ...]:
        """The ids that the language model gets at the start of every window."""
        return self.tokenizer.prefix(self.blueprint.template) if self.tokenizer else ()


def open_encoder_set(
    blueprint: Blueprint, model: Fetched, options: ModelOptions, snapshots: Sequence[Snapshot]
) -> EncoderSet:
    max_length = options.max_length or blueprint.max_length or 0
    if blueprint.longest and max_length > blueprint.longest:
        raise InputError(f"{blueprint.title} takes at most {blueprint.longest} tokens. Lower --max-length.")
    found = find_encoders(blueprint, model, options.encoder_file)
    layer = options.layer or blueprint.clip_layer
    towers = [_as_used(each, blueprint, layer) for each in found.values() if isinstance(each, StoredTower)]
    language = next((each for each in found.values() if isinstance(each, StoredLanguageModel)), None)
    if language:
        language.check(blueprint.penultimate)
    folders = {kind: tokenizer_folder(blueprint, kind, model, options.tokenizer, snapshots) for kind in found}

    clip, tokenizer, size, weights, fingerprints = None, None, ModelSize(0, 0), [], []
    former, objections = None, list[str]()
    if towers:
        tokenizers = [read_tower_tokenizer(folders[tower.config.name], tower.config) for tower in towers]
        for tower, data in zip(towers, tokenizers, strict=True):
            source = folders[tower.config.name]
            objections += tokenizer_objections(model, source, tower.config, data, is_chosen=bool(options.tokenizer))
        clip = bare_clip(towers, -1 if blueprint.clip_normed else layer, tokenizers, model.path)
        size, weights, fingerprints = clip.size, [clip.identity_parts["weights"]], [clip.tokenizer_fingerprint]
    if language:
        tokenizer = read_language_tokenizer(folders[language.config.kind], language.config)
        if (overhead := tokenizer.overhead(blueprint.template)) >= max_length:
            raise InputError(f"--max-length must be above {overhead}, which this model's prompt template takes.")
        size = _with_language(size, language.config, blueprint.penultimate, max_length)
        weights.append(language.fingerprint(blueprint.penultimate))
        former = digest([*fingerprints, tokenizer.former_fingerprint])
        fingerprints.append(tokenizer.fingerprint)
    return EncoderSet(
        source=model.path,
        identity_parts={"weights": digest(weights), **({"layer": layer} if blueprint.clip_normed else {})},
        tokenizer_fingerprint=digest(fingerprints),
        former_tokenizer_fingerprint=former,
        size=size,
        random_weights=any(RANDOM_MARK in file.metadata for each in found.values() for file in each.files.values()),
        snapshots=tuple(dict.fromkeys(each.snapshot for each in (model, *folders.values()) if each.snapshot)),
        objections=tuple(objections),
        blueprint=blueprint,
        clip=clip,
        language=language,
        tokenizer=tokenizer,
        max_length=max_length,
        stored=found | {tower.config.name: tower for tower in towers},
        tokenizer_folders={kind: folder.path for kind, folder in folders.items()},
    )


def _as_used(tower: StoredTower, blueprint: Blueprint, layer: int) -> StoredTower:
    """A tower that ends with the final norm and a projection, which is the identity where the family uses none."""
    config, key = tower.config, tower.naming.projection
    # SD3's single files have no projection for CLIP-L. diffusers and kohya then use the identity as well.
    is_projected = blueprint.clip_projected and (key in tower.files or config.name == "clip_g")
    if not is_projected:
        config, key = replace(config, projection=config.width), ""
    elif config.projection is None:
        shape = tower.files[key].shapes[key]
        config = replace(config, projection=shape[-1 if tower.naming.is_transposed("projection.weight") else 0])
    if blueprint.clip_normed:  # nothing reads the later layers
        config = replace(config, layers=clip_depths([config], layer, "--layer")[0])
    return replace(tower, config=config, naming=replace(tower.naming, projection=key))


def _with_language(clip: ModelSize, config: LanguageConfig, penultimate: bool, rows: int) -> ModelSize:
    linear = (config.layers - penultimate) * config.block_parameters
    unquantized = clip.parameters + config.vocab * config.width
    # In fp32: the feed-forward layer's three intermediate values, copies of the hidden state, and attention's scores.
    token_bytes = 4 * (3 * config.mlp_width + 6 * config.width + 2 * config.heads * rows)
    return ModelSize(linear + unquantized, clip.window_flops + 2 * rows * linear, token_bytes, unquantized)
