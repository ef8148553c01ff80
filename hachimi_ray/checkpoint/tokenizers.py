"""Finding each encoder's tokenizer, and reading that of a language model."""

import json
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hachimi_ray.checkpoint.blueprint import DEFAULT_TOKENIZERS, TITLES, Blueprint
from hachimi_ray.checkpoint.encoders.config import T5_KINDS, LanguageConfig
from hachimi_ray.checkpoint.fetch.hub import HubUnavailableError, Snapshot
from hachimi_ray.checkpoint.fetch.locate import Fetched, fetch_model
from hachimi_ray.checkpoint.formats.files import read_json
from hachimi_ray.checkpoint.formats.folder_layout import TOKENIZER_FILES, WAN_TOKENIZER
from hachimi_ray.checkpoint.memo import digest, remembered
from hachimi_ray.errors import CheckpointError
from hachimi_ray.text.language import LanguageTokenizer

# transformers 5 gives every T5 tokenizer's unknown characters this id. In umT5's vocabulary it is <s>, and <unk> is 3.
_TRANSFORMERS_UNKNOWN = 2


def tokenizer_folder(
    blueprint: Blueprint, kind: str, model: Fetched, option: str | None, snapshots: Sequence[Snapshot]
) -> Fetched:
    """From `option`, which is --tokenizer, or else from the model, or else from the hub."""
    name = blueprint.folder(kind, "tokenizer")
    source = fetch_model(option, "--tokenizer", snapshots, tokenizers_only=True) if option else model
    others = [WAN_TOKENIZER] * (kind == "umt5") + [""] * bool(option and len(blueprint.encoders) == 1)
    for folder in (name, *others):
        if (source.path / folder).is_dir():
            return _within(source, folder)
    if option:
        raise CheckpointError(
            f"--tokenizer {source.name} has no {name}/, which should hold the tokenizer of {TITLES[kind]}. "
            f"Give a folder or hub id in the layout of a diffusers {blueprint.title} model."
        )
    repo, folder = DEFAULT_TOKENIZERS[kind]
    try:
        return _within(fetch_model(repo, "--tokenizer", snapshots, tokenizers_only=True), folder)
    except HubUnavailableError as error:
        raise HubUnavailableError(
            f"{model.name} contains no tokenizer for {TITLES[kind]}, and the usual one can't be fetched. Give "
            f"--tokenizer a folder that has it as {name}/. The cause: {error}"
        ) from error


def _within(source: Fetched, folder: str) -> Fetched:
    return Fetched(source.path / folder, f"{source.name.rstrip('/')}/{folder}".rstrip("/"), source.snapshot)


def read_language_tokenizer(folder: Fetched, config: LanguageConfig) -> LanguageTokenizer:
    """What transformers makes of the folder, which differs from its tokenizer.json. It is cached, as that is slow."""
    is_t5, title = config.kind in T5_KINDS, TITLES[config.kind]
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
