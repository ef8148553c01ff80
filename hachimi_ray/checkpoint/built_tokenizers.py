"""Tokenizers that are not yet a folder that transformers reads: those inside an encoder's file, and SentencePiece's.

Each is written to the cache folder once. It gives the ids and the fingerprint of the model's own tokenizer.json.
"""

import json
import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from hachimi_ray.cache import cache_dir
from hachimi_ray.checkpoint.formats.files import TensorFile
from hachimi_ray.checkpoint.formats.folder_layout import SENTENCEPIECE
from hachimi_ray.checkpoint.keys import KeyTable
from hachimi_ray.errors import CheckpointError
from hachimi_ray.hashing import digest, file_state

_TENSOR = "spiece_model"  # in ComfyUI's umT5 files
_GGUF = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _BYTE = 1, 2, 3, 6  # the types of tokens, in SentencePiece and GGUF alike
_T5_SPECIAL = ("<pad>", "</s>", "<s>", "<unk>")
_SENTINELS = {"t5": 100, "umt5": 300}  # transformers appends this many to SentencePiece's tokens
_SENTINEL = re.compile(r"<extra_id_\d+>")
_FILLER = re.compile(r"\[PAD\d+\]")  # llama.cpp's name for a spare row of the token table
_FOLDER_FORMAT = 1  # raise it when a folder must hold something else, so that the cached ones are replaced


def built_folder(name: str, question: object, sources: Iterable[Path], write: Callable[[Path], None]) -> Path:
    """A folder that `write` fills once for each `question` and state of `sources`. `name` is for messages."""
    key = digest([_FOLDER_FORMAT, question, sorted(map(file_state, sources))])
    try:
        folder = cache_dir() / "tokenizers" / key
        if not folder.exists():
            folder.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                (partial := Path(scratch, key)).mkdir()
                write(partial)
                try:
                    partial.rename(folder)
                except OSError:
                    if not folder.exists():  # or another process was first
                        raise
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(
            f"Can't save {name} in the cache: {error}. Set HACHIMIMT_CACHE to a writable folder with room."
        ) from error
    except Exception as error:  # three libraries raise many types of error here
        raise CheckpointError(f"{name} is damaged ({error!r}). Name another with --tokenizer.") from error
    return folder


def tokenizer_source(table: KeyTable) -> TensorFile | None:
    """The file that holds this language model's tokenizer, if one does."""
    if table.architecture == "clip" or not table.files:
        return None
    if table.architecture == "t5" and (key := _tensor_key(table)):
        return table.files[key]
    model, first = table.metadata.get(_GGUF + "model"), next(iter(table.files.values()))
    if table.architecture == "t5":
        return first if model == "t5" else None
    return first if (model, table.metadata.get(_GGUF + "pre")) == ("gpt2", "qwen2") else None


def _tensor_key(table: KeyTable) -> str | None:
    """In a whole checkpoint it is outside the encoder's own prefix, as in `text_encoders.spiece_model`."""
    found = [key for key in table.files if key.endswith(_TENSOR) and table.prefix.startswith(key[: -len(_TENSOR)])]
    return max(found, key=len, default=None)


def embedded_sentencepiece(table: KeyTable) -> bytes | None:
    """The SentencePiece model in a T5's or umT5's files, if they hold one."""
    if table.architecture != "t5" or not (file := tokenizer_source(table)):
        return None
    return bytes(file.content(key)) if (key := _tensor_key(table)) else _sentencepiece_of(file.vocabulary())


def write_embedded(table: KeyTable, kind: str, vocab: int, folder: Path) -> None:
    if model := embedded_sentencepiece(table):
        write_sentencepiece(model, kind, vocab, folder)
    elif file := tokenizer_source(table):
        _write_qwen(file.vocabulary(), folder)


def write_sentencepiece(content: bytes, kind: str, vocab: int, folder: Path) -> None:
    """`vocab` is the number of rows in the encoder's token table."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto
    from tokenizers import Tokenizer, models, normalizers

    model = ModelProto.FromString(content)
    own = [piece for piece in model.pieces if not _SENTINEL.fullmatch(piece.piece)]
    count = _SENTINELS[kind] if len(own) + _SENTINELS[kind] <= vocab else 0
    sentinels = [f"<extra_id_{n}>" for n in reversed(range(count))]
    pieces = [*((piece.piece, piece.score) for piece in own), *((text, 0.0) for text in sentinels)]
    tokenizer = Tokenizer(models.Unigram(pieces, [piece.type for piece in own].index(_UNKNOWN), byte_fallback=False))
    if characters := model.normalizer_spec.precompiled_charsmap:
        tokenizer.normalizer = normalizers.Precompiled(characters)
    tokenizer.add_special_tokens([text for text in _T5_SPECIAL if tokenizer.token_to_id(text) is not None] + sentinels)
    if kind == "umt5":  # its published tokenizer.json was loaded and saved again, which changes scores' last digits
        tokenizer = Tokenizer.from_str(tokenizer.to_str())
    (folder / SENTENCEPIECE).write_bytes(content)
    _save(tokenizer, {"tokenizer_class": "T5Tokenizer", "extra_ids": count}, folder)


def _sentencepiece_of(metadata: dict[str, Any]) -> bytes:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model, types = ModelProto(), metadata[_GGUF + "token_type"]
    for text, score, kind in zip(metadata[_GGUF + "tokens"], metadata[_GGUF + "scores"], types, strict=True):
        if not _FILLER.fullmatch(text):
            model.pieces.add(piece=text, score=score, type=kind)
    model.trainer_spec.byte_fallback = _BYTE in types
    model.normalizer_spec.precompiled_charsmap = bytes(metadata.get(_GGUF + "precompiled_charsmap", b""))
    model.normalizer_spec.add_dummy_prefix = metadata.get(_GGUF + "add_space_prefix", True)
    model.normalizer_spec.remove_extra_whitespaces = metadata.get(_GGUF + "remove_extra_whitespaces", True)
    return model.SerializeToString()


def _write_qwen(metadata: dict[str, Any], folder: Path) -> None:
    """The file's own padding token is ignored. Some publishers change it, and a diffusion model may read its rows."""
    from tokenizers import AddedToken, Tokenizer, models

    listed = zip(metadata[_GGUF + "tokens"], metadata[_GGUF + "token_type"], strict=True)
    tokens = [(text, kind) for text, kind in listed if not _FILLER.fullmatch(text)]
    size = 1 + max(n for n, (_, kind) in enumerate(tokens) if kind == _NORMAL)  # the added tokens follow
    merges = [tuple(merge.split(" ")) for merge in metadata[_GGUF + "merges"]]
    tokenizer = Tokenizer(models.BPE({text: n for n, (text, _) in enumerate(tokens[:size])}, merges))
    tokenizer.add_tokens(
        [AddedToken(text, normalized=False, special=kind == _CONTROL) for text, kind in tokens if kind != _NORMAL]
    )
    _save(
        tokenizer,
        {"tokenizer_class": "Qwen2Tokenizer", "chat_template": metadata.get("tokenizer.chat_template")},
        folder,
    )


def _save(tokenizer: Any, config: dict[str, Any], folder: Path) -> None:
    """transformers takes the vocabulary from these files, and the rest from its class."""
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8")
