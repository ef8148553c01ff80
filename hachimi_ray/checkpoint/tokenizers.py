"""Finding each encoder's tokenizer, reading it, and checking that it fits the encoder."""

import functools
import json
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hachimi_ray.checkpoint.configs import LanguageConfig
from hachimi_ray.checkpoint.fetch.hub import HubUnavailableError, Snapshot
from hachimi_ray.checkpoint.fetch.locate import Fetched, fetch_model
from hachimi_ray.checkpoint.formats.files import read_json
from hachimi_ray.checkpoint.formats.folder_layout import TOKENIZER_FILES, WAN_TOKENIZER
from hachimi_ray.checkpoint.stored import StoredEncoder
from hachimi_ray.checkpoint.tokenizer_files import read_tokenizer
from hachimi_ray.errors import CheckpointError, warn_once
from hachimi_ray.families.family import KINDS, Family, Slot
from hachimi_ray.hashing import digest, remembered
from hachimi_ray.text.clip_tokenizer import TokenizerData
from hachimi_ray.text.language import LanguageTokenizer

# transformers 5 gives every T5 tokenizer's unknown characters this id. In umT5's vocabulary it is <s>, and <unk> is 3.
_TRANSFORMERS_UNKNOWN = 2


def tokenizer_folders(
    family: Family, slots: Sequence[Slot], model: Fetched, option: str | None, snapshots: Sequence[Snapshot]
) -> Iterator[Fetched]:
    """For each slot, the folder from `option`, which is --tokenizer, or else from the model, or else from the hub."""
    fetch = functools.cache(lambda text: fetch_model(text, "--tokenizer", snapshots, tokenizers_only=True))
    source = fetch(option) if option else model
    for slot in slots:
        names = [name := slot.folder("tokenizer"), *[WAN_TOKENIZER] * (slot.kind == "umt5")]
        if len(family.slots) == 1:
            names += ["tokenizer", *[""] * bool(option)]
        if found := [each for each in names if (source.path / each).is_dir()]:
            yield source / found[0]
        elif option:
            raise CheckpointError(
                f"--tokenizer {source.name} has no {name}/, which should hold the tokenizer of {slot.title}. "
                f"Give a folder or hub id in the layout of a diffusers {family.title} model."
            )
        else:
            repo, folder = KINDS[slot.kind].tokenizer
            try:
                yield fetch(repo) / folder
            except HubUnavailableError as error:
                raise HubUnavailableError(
                    f"{model.name} contains no tokenizer for {slot.title}, and the usual one can't be fetched. Give "
                    f"--tokenizer a folder that has it as {name}/. The cause: {error}"
                ) from error


def tokenizer_for(encoder: StoredEncoder, folder: Fetched) -> TokenizerData | LanguageTokenizer:
    if isinstance(config := encoder.config, LanguageConfig):
        return read_language_tokenizer(folder, config)
    data = read_tokenizer(folder.path, folder.name)
    if data.size > config.vocab:
        raise CheckpointError(
            f"{folder.name} has {data.size:,} tokens, but the model's {encoder.slot.title} encoder knows only "
            f"{config.vocab:,}. Give --tokenizer the tokenizers that belong to this model."
        )
    return data


def tokenizer_objections(encoder: StoredEncoder, model: Fetched, folder: Fetched, *, is_chosen: bool) -> Iterator[str]:
    """The mistakes that load without an error but change the embeddings. `is_chosen` says if --tokenizer was given."""
    slot, data, vocab = encoder.slot, encoder.tokenizer, encoder.config.vocab
    is_own = folder.path.is_relative_to(model.path)
    if slot.kind == "clip_g" and not is_own and not data.foreign and (pad := data.pad.text) != "!":
        yield (
            f"bigG's tokenizer in {folder.name} pads with {pad!r} and not with '!', which would change every "
            "embedding. Copy the model's own tokenizer_2/, with its tokenizer_config.json and special_tokens_map.json."
        )
    if slot.is_clip and vocab > data.size:
        unused = (
            f"The {slot.title} encoder of {model.name} has vectors for {vocab:,} tokens, but its "
            f"tokenizer has only {data.size:,}, so no prompt can use the last {vocab - data.size:,}. If "
            "those were trained, give --tokenizer the tokenizers that the trainer saved."
        )
        if is_own or is_chosen:
            warn_once(unused)
        else:
            yield f"{unused} If not, name the usual ones: --tokenizer {KINDS[slot.kind].tokenizer[0]}"


def read_language_tokenizer(folder: Fetched, config: LanguageConfig) -> LanguageTokenizer:
    """What transformers makes of the folder, which differs from its tokenizer.json. It is cached, as that is slow."""
    is_t5, title = KINDS[config.kind].architecture == "t5", KINDS[config.kind].title
    files = [folder.path / name for name in TOKENIZER_FILES if (folder.path / name).exists()]
    names = {file.name for file in files}
    if "tokenizer.json" not in names and (is_t5 or not {"vocab.json", "merges.txt"} <= names):
        raise CheckpointError(f"{folder.name} has no tokenizer.json. Give --tokenizer a folder with that of {title}.")
    try:
        question = ["tokenizer 2", is_t5, version("transformers"), version("tokenizers")]
        tokenizer = LanguageTokenizer(**remembered(question, files, lambda: _convert(folder.path, is_t5)))
    except CheckpointError:
        raise
    except Exception as error:  # two libraries raise many types of error here
        raise CheckpointError(
            f"{folder.name} is not the tokenizer of {title}, or is damaged ({error!r}). Download it again."
        ) from error
    # A real model has a few spare rows. One with twice as many as its tokenizer belongs to another tokenizer.
    if not config.vocab / 2 < tokenizer.size <= config.vocab:
        raise CheckpointError(
            f"{folder.name} has {tokenizer.size:,} tokens, but the model's {title} encoder has {config.vocab:,}. "
            "Give --tokenizer the tokenizer that belongs to this model."
        )
    return tokenizer


def _convert(folder: Path, is_t5: bool) -> dict[str, Any]:
    from transformers import Qwen2Tokenizer, T5Tokenizer

    loaded = (T5Tokenizer if is_t5 else Qwen2Tokenizer).from_pretrained(folder, local_files_only=True)
    backend = loaded.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    parts = json.loads(backend.to_str())
    model, added = parts["model"], [(token["id"], token["content"]) for token in parts["added_tokens"]]
    if is_t5:
        model["unk_id"] = read_json(folder / "tokenizer.json")["model"]["unk_id"]

    def fingerprint(unknown: int | None) -> str:
        pieces = [model["vocab"], model.get("merges"), unknown]
        return digest([pieces, added, parts["normalizer"], parts["pre_tokenizer"]])

    return {
        "definition": json.dumps(parts, ensure_ascii=False),
        "fingerprint": fingerprint(model.get("unk_id")),
        "former_fingerprint": fingerprint(_TRANSFORMERS_UNKNOWN if is_t5 else None),
        "size": 1 + max(backend.get_vocab().values()),
        "pad": loaded.pad_token_id or 0,
        "end": loaded.eos_token_id if is_t5 else None,
    }
