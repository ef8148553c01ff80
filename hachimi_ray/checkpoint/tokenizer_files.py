"""Reading and writing the folder of a CLIP tokenizer."""

import functools
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hachimi_ray.checkpoint.formats.files import read_bytes, read_json, refuse_placeholder
from hachimi_ray.checkpoint.formats.folder_layout import TOKENIZER_FILES
from hachimi_ray.errors import CheckpointError
from hachimi_ray.hashing import digest, remembered
from hachimi_ray.text.clip_tokenizer import ROWS, Token, TokenizerData

START, END = "<|startoftext|>", "<|endoftext|>"
_ROLES = {"bos_token": START, "eos_token": END, "unk_token": END, "pad_token": END}


def read_tokenizer(folder: Path, origin: str) -> TokenizerData:
    """Read a folder that transformers 4 or 5 saved. It is cached, since parsing it is a tenth of a small update."""
    files = [folder / name for name in TOKENIZER_FILES if (folder / name).is_file()]
    try:
        fields = remembered("clip tokenizer", files, lambda: asdict(_read(folder, origin)))
    except (LookupError, TypeError, AttributeError, UnicodeError) as error:
        raise CheckpointError(
            f"{origin} is not a CLIP tokenizer, or is damaged ({error!r}). Download it again."
        ) from error

    def token(saved: dict[str, Any]) -> Token:
        saved = saved | {"ids": tuple(saved["ids"])}
        return Token(**saved)

    fields |= {role: token(fields[role]) for role in ("start", "end", "unknown", "pad")}
    # Two encoders' tokenizers then share these, so that they are pickled only once.
    fields |= {name: sys.intern(fields[name]) for name in ("vocab", "merges")}
    return TokenizerData(**fields | {"added": tuple(map(token, fields["added"]))})


def _read(folder: Path, origin: str) -> TokenizerData:
    def optional(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    config = optional("tokenizer_config.json")
    if whole := optional("tokenizer.json"):
        vocab = whole["model"]["vocab"]
        merges = [m if isinstance(m, str) else " ".join(m) for m in whole["model"]["merges"]]
    elif (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        vocab = read_json(folder / "vocab.json")
        content = read_bytes(folder / "merges.txt")
        refuse_placeholder(folder / "merges.txt", content[:64])
        merges = [m for m in content.decode().splitlines() if m and not m.startswith("#version")]
    else:
        raise CheckpointError(
            f"{origin} holds no tokenizer (vocab.json and merges.txt, or tokenizer.json). Give "
            "--tokenizer a folder or hub id that has tokenizer/ and tokenizer_2/ in it."
        )
    if not isinstance(vocab, dict):
        raise TypeError("its vocabulary is not BPE's")
    if not merges or not all(merge.replace(" ", "") in vocab for merge in merges):
        raise CheckpointError(f"{origin} is damaged: its merges do not fit its vocabulary. Download it again.")

    entries = {text: {"id": id_} for text, id_ in optional("added_tokens.json").items()}
    entries |= {entry["content"]: entry for entry in whole.get("added_tokens", ())}
    for id_, entry in config.get("added_tokens_decoder", {}).items():
        entries[entry["content"]] = {**entry, "id": int(id_)}
    if "added_tokens_decoder" not in config:
        config |= optional("special_tokens_map.json")
    roles, listed = [], set(entries)
    for role, default in _ROLES.items():
        entry = config.get(role) or config.get("eos_token" if default == END else role) or default
        if isinstance(entry, str):
            entry = {"content": entry, "normalized": False}
        # If several roles share a token, the last role decides how it is matched, as in transformers.
        if entry["content"] not in listed:
            entries[entry["content"]] = {**entry, "id": vocab[entry["content"]]}
        roles.append(entry["content"])

    tokens = _tokens(entries)
    start, end, unknown, pad = (tokens[text] for text in roles)
    return TokenizerData(
        vocab=json.dumps(vocab),
        merges="\n".join(merges),
        added=tuple(sorted(tokens.values(), key=lambda token: token.ids)),
        start=start,
        end=end,
        unknown=unknown,
        pad=pad,
        size=1 + max(*vocab.values(), *(entry["id"] for entry in entries.values())),
        foreign=json.dumps(whole) if whole and whole["model"].get("end_of_word_suffix") != "</w>" else None,
    )


def _tokens(entries: dict[str, dict[str, Any]]) -> dict[str, Token]:
    """As in diffusers, `name` also stands for `name_1`, `name_2` and so on, where those exist."""
    tokens, further = {}, set()
    for text, entry in entries.items():
        ids = [entry["id"]]
        while (following := f"{text}_{len(ids)}") in entries:
            ids.append(entries[following]["id"])
            further.add(following)
        flags = entry.get("normalized", True), entry.get("single_word", False)
        tokens[text] = Token(text, tuple(ids), *flags)
    return {text: token for text, token in tokens.items() if text not in further}


def write_tokenizer(data: TokenizerData, folder: Path) -> None:
    """Write a folder that both `read_tokenizer` and transformers read."""
    roles = dict(zip(_ROLES, (data.start, data.end, data.unknown, data.pad), strict=True))
    added = {
        str(id_): {
            "content": f"{token.text}_{index}" if index else token.text,
            "normalized": token.normalized,
            "single_word": token.single_word,
            "special": token in roles.values(),
        }
        for token in data.added
        for index, id_ in enumerate(token.ids)
    }
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast" if data.foreign else "CLIPTokenizer",
        "model_max_length": ROWS,
        "added_tokens_decoder": added,
        **{role: token.text for role, token in roles.items()},
    }
    folder.mkdir(parents=True, exist_ok=True)
    if data.foreign:
        (folder / "tokenizer.json").write_text(data.foreign, encoding="utf-8")
    (folder / "vocab.json").write_text(data.vocab, encoding="utf-8")
    (folder / "merges.txt").write_text(f"#version: 0.2\n{data.merges}\n", encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


@functools.lru_cache(maxsize=4)
def fingerprint(tokenizers: tuple[TokenizerData, ...]) -> str:
    """A hash of what decides the ids, however the files were saved. Stores record it, so it must never change."""
    vocabularies = {text: digest(json.loads(text)) for text in {data.vocab for data in tokenizers}}

    def facts(data: TokenizerData) -> list[object]:
        roles = (data.start, data.end, data.unknown, data.pad)
        added = [(t.text, t.ids, t.normalized, t.single_word) for t in data.added if t not in roles]
        foreign = data.foreign and json.loads(data.foreign)
        return [vocabularies[data.vocab], data.merges, [(t.text, t.ids) for t in roles], sorted(added), foreign]

    return digest([facts(data) for data in tokenizers])
