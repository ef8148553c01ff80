"""Finding each encoder's tokenizer, reading it, and checking that it fits the encoder."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hachimi_ray.checkpoint.built_tokenizers import built_folder, tokenizer_source, write_embedded, write_sentencepiece
from hachimi_ray.checkpoint.configs import LanguageConfig
from hachimi_ray.checkpoint.fetch.hub import HubUnavailableError, Snapshot
from hachimi_ray.checkpoint.fetch.locate import Fetched, fetch_model
from hachimi_ray.checkpoint.formats.files import read_bytes, read_json
from hachimi_ray.checkpoint.formats.folder_layout import KOHYA_TOKENIZERS, SENTENCEPIECE, TOKENIZER_FILES, WAN_TOKENIZER
from hachimi_ray.checkpoint.stored import StoredEncoder
from hachimi_ray.checkpoint.tokenizer_files import read_tokenizer, write_tokenizer
from hachimi_ray.errors import CheckpointError, warn_once
from hachimi_ray.families.family import KINDS, Family
from hachimi_ray.hashing import digest, remembered
from hachimi_ray.text.clip_tokenizer import Token, TokenizerData
from hachimi_ray.text.language import LanguageTokenizer

# transformers 5 gives every T5 tokenizer's unknown characters this id. In umT5's vocabulary it is <s>, and <unk> is 3.
_TRANSFORMERS_UNKNOWN = 2
_BIGG_PAD = "!"


def tokenizer_folders(
    family: Family, encoders: Sequence[StoredEncoder], model: Fetched, option: str | None, snapshots: Sequence[Snapshot]
) -> Iterator[Fetched]:
    """Each encoder's folder: from `option`, which is --tokenizer, or else the model, the encoder's file or the hub."""
    fetch = _fetcher(snapshots)
    source = fetch(option) if option else model
    is_kohyas = bool(option) and is_kohya_cache(source.path)
    for encoder in encoders:
        slot, table, vocab = encoder.slot, encoder.table, encoder.config.vocab
        names = [name := slot.folder("tokenizer"), *[WAN_TOKENIZER] * (slot.kind == "umt5")]
        if len(family.slots) == 1:
            names += ["tokenizer", *[""] * bool(option and not is_kohyas)]
        places = [source / each for each in names]
        if is_kohyas:  # it holds only those that kohya has needed so far
            places = [source / KOHYA_TOKENIZERS.get(slot.kind, name), *places, *(model / each for each in names)]
        if found := next((each for each in places if each.path.is_dir()), None):
            yield _completed(found, slot.kind, vocab)
        elif option and not is_kohyas:
            raise CheckpointError(
                f"--tokenizer {source.name} has no {name}/, which should hold the tokenizer of {slot.title}. Give a "
                f"folder or hub id in the layout of a diffusers {family.title} model, or kohya's tokenizer cache."
            )
        elif file := tokenizer_source(table):
            title, write = f"The tokenizer in {file.name}", functools.partial(write_embedded, table, slot.kind, vocab)
            yield Fetched(built_folder(title, [slot.kind, vocab, table.prefix], [file.path], write), title)
        else:
            yield _usual(slot.kind, name, model, fetch)


def id_tokenizer(
    family: Family, model: Fetched, option: str | None, snapshots: Sequence[Snapshot]
) -> tuple[LanguageTokenizer, Fetched] | None:
    """The tokenizer whose ids are one of the family's outputs, if it has one, and its folder."""
    if not family.id_tokenizer:
        return None
    (kind, name), fetch = family.id_tokenizer, _fetcher(snapshots)
    places = [fetch(option) / each for each in (name, KOHYA_TOKENIZERS[kind])] if option else []
    folder = next((each for each in (*places, model / name) if each.path.is_dir()), None)
    folder = folder or _usual(kind, name, model, fetch)
    return _read_language_folder(folder, kind), folder


def is_kohya_cache(path: Path) -> bool:
    """Whether this is the `tokenizer_cache_dir` of kohya's sd-scripts, with a tokenizer in it."""
    return any((path / name).is_dir() for name in KOHYA_TOKENIZERS.values())


def _fetcher(snapshots: Sequence[Snapshot]) -> Callable[[str], Fetched]:
    return functools.cache(lambda text: fetch_model(text, "--tokenizer", snapshots, tokenizers_only=True))


def _usual(kind: str, name: str, model: Fetched, fetch: Callable[[str], Fetched]) -> Fetched:
    repo, folder = KINDS[kind].tokenizer
    try:
        return fetch(repo) / folder
    except HubUnavailableError as error:
        raise HubUnavailableError(
            f"{model.name} contains no tokenizer for {KINDS[kind].title}, and the usual one can't be fetched. Give "
            f"--tokenizer a folder that has it as {name}/. The cause: {error}"
        ) from error


def _completed(folder: Fetched, kind: str, vocab: int) -> Fetched:
    """The folder itself, or one that is built from it if transformers would not read it as the model's own."""
    files = _files_in(folder)
    if kind == "clip_g" and folder.path.name == KOHYA_TOKENIZERS[kind]:
        # kohya saves LAION's tokenizer as it is, and changes its padding token each time that it loads it.
        def write(out: Path) -> None:
            data, pad = read_tokenizer(folder.path, folder.name), Token(_BIGG_PAD, (0,), False, False)
            write_tokenizer(replace(data, pad=pad, added=(pad, *data.added)), out)

    elif KINDS[kind].architecture == "t5" and SENTENCEPIECE in files and "tokenizer.json" not in files:

        def write(out: Path) -> None:
            write_sentencepiece(read_bytes(files[SENTENCEPIECE]), kind, vocab, out)

    else:
        return folder
    return replace(folder, path=built_folder(folder.name, [kind, vocab], files.values(), write))


def _files_in(folder: Fetched) -> dict[str, Path]:
    return {name: folder.path / name for name in TOKENIZER_FILES if (folder.path / name).exists()}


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
    if slot.kind == "clip_g" and not is_own and not data.foreign and (pad := data.pad.text) != _BIGG_PAD:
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
    tokenizer = _read_language_folder(folder, config.kind)
    # A real model has a few spare rows. One with twice as many as its tokenizer belongs to another tokenizer.
    if not config.vocab / 2 < tokenizer.size <= config.vocab:
        raise CheckpointError(
            f"{folder.name} has {tokenizer.size:,} tokens, but the model's {KINDS[config.kind].title} encoder has "
            f"{config.vocab:,}. Give --tokenizer the tokenizer that belongs to this model."
        )
    return tokenizer


def _read_language_folder(folder: Fetched, kind: str) -> LanguageTokenizer:
    """What transformers makes of the folder, which differs from its tokenizer.json. It is cached, as that is slow."""
    is_t5, title, files = KINDS[kind].architecture == "t5", KINDS[kind].title, _files_in(folder)
    if "tokenizer.json" not in files and (is_t5 or not {"vocab.json", "merges.txt"} <= files.keys()):
        raise CheckpointError(f"{folder.name} has no tokenizer.json. Give --tokenizer a folder with that of {title}.")
    try:
        question = ["tokenizer 2", is_t5, version("transformers"), version("tokenizers")]
        return LanguageTokenizer(**remembered(question, files.values(), lambda: _convert(folder.path, is_t5)))
    except CheckpointError:
        raise
    except Exception as error:  # two libraries raise many types of error here
        raise CheckpointError(
            f"{folder.name} is not the tokenizer of {title}, or is damaged ({error!r}). Download it again."
        ) from error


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
