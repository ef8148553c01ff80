"""Finding the tokenizers of a CLIP checkpoint, and checking that they fit its encoders."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from hachimi_ray.checkpoint.blueprint import TITLES
from hachimi_ray.checkpoint.configs import TowerConfig
from hachimi_ray.checkpoint.fetch.hub import HubUnavailableError, Snapshot
from hachimi_ray.checkpoint.fetch.locate import Fetched, fetch_model
from hachimi_ray.checkpoint.formats.folder_layout import TOKENIZER_FOLDERS
from hachimi_ray.checkpoint.formats.loose_files import holds_loose_files
from hachimi_ray.checkpoint.notices import warn_once
from hachimi_ray.checkpoint.clip_tokenizer import read_tokenizer
from hachimi_ray.errors import CheckpointError
from hachimi_ray.options import DEFAULT_MODEL, ModelOptions
from hachimi_ray.text.clip import TokenizerData


def tokenizer_source(model: Fetched, options: ModelOptions, snapshots: Sequence[Snapshot]) -> Fetched:
    if options.tokenizer:
        return fetch_model(options.tokenizer, "--tokenizer", snapshots, tokenizers_only=True)
    if model.path.is_dir() and (not holds_loose_files(model.path) or (model.path / TOKENIZER_FOLDERS[-1]).exists()):
        return model
    try:
        return fetch_model(DEFAULT_MODEL, "--tokenizer", snapshots, tokenizers_only=True)
    except HubUnavailableError as error:
        raise HubUnavailableError(
            f"{model.name} contains no tokenizers, and SDXL's can't be fetched. Give "
            f"--tokenizer a folder with tokenizer/ and tokenizer_2/ in it. The cause: {error}"
        ) from error


def read_tokenizers(source: Fetched, towers: Sequence[TowerConfig]) -> tuple[TokenizerData, ...]:
    folders = TOKENIZER_FOLDERS[-len(towers) :]
    if len(towers) == 1 and (source.path / "tokenizer").exists() and not (source.path / "tokenizer_2").exists():
        folders = ("tokenizer",)  # some refiner folders keep their only tokenizer under the first one's name
    if source.path.name in TOKENIZER_FOLDERS and not (source.path / folders[-1]).exists():
        raise CheckpointError(f"{source.name} is one tokenizer. Give --tokenizer the folder that holds both.")
    tokenizers: list[TokenizerData] = []
    for folder, tower in zip(folders, towers, strict=True):
        data = read_tower_tokenizer(Fetched(source.path / folder, f"{source.name.rstrip('/')}/{folder}"), tower)
        # If the tokenizers share one string object, it is pickled only once.
        for part in ("vocab", "merges"):
            if tokenizers and getattr(data, part) == (shared := getattr(tokenizers[0], part)):
                data = replace(data, **{part: shared})
        tokenizers.append(data)
    return tuple(tokenizers)


def read_tower_tokenizer(folder: Fetched, tower: TowerConfig) -> TokenizerData:
    data = read_tokenizer(folder.path, folder.name)
    if data.size > tower.vocab:
        raise CheckpointError(
            f"{folder.name} has {data.size:,} tokens, but the model's {TITLES[tower.name]} encoder knows only "
            f"{tower.vocab:,}. Give --tokenizer the tokenizers that belong to this model."
        )
    return data


def tokenizer_objections(
    model: Fetched, source: Fetched, tower: TowerConfig, data: TokenizerData, *, is_chosen: bool
) -> Iterator[str]:
    """The mistakes that load without an error but change the embeddings. `is_chosen` says if --tokenizer was given."""
    is_own = source.path.is_relative_to(model.path)
    if tower.name == "clip_g" and not is_own and not data.foreign and (pad := data.pad.text) != "!":
        yield (
            f"bigG's tokenizer in {source.name} pads with {pad!r} and not with '!', which would change every "
            "embedding. Copy the model's own tokenizer_2/, with its tokenizer_config.json and special_tokens_map.json."
        )
    if tower.vocab > data.size:
        unused = (
            f"The {TITLES[tower.name]} encoder of {model.name} has vectors for {tower.vocab:,} tokens, but its "
            f"tokenizer has only {data.size:,}, so no prompt can use the last {tower.vocab - data.size:,}. If "
            "those were trained, give --tokenizer the tokenizers that the trainer saved."
        )
        if is_own or is_chosen:
            warn_once(unused)
        else:
            yield f"{unused} If not, name the usual ones: --tokenizer {DEFAULT_MODEL}"
