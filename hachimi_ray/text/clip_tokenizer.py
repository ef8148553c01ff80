"""CLIP's tokenizer, with the same normalization and splitting as in transformers 5."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from hachimi_ray.errors import CheckpointError

if TYPE_CHECKING:  # reading a store needs this module's constants, but not the library
    from tokenizers import Tokenizer
    from tokenizers.models import BPE

ROWS = 77  # the length of a CLIP window
WINDOW_TOKENS = ROWS - 2  # the prompt tokens between its start and end tokens

_PIECES = r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"


@dataclass(frozen=True)
class Token:
    """Text that is matched whole, before BPE. A textual inversion can stand for several ids."""

    text: str
    ids: tuple[int, ...]
    normalized: bool = True
    single_word: bool = False


@dataclass(frozen=True)
class TokenizerData:
    """A tokenizer as plain data, which is cheap to pickle."""

    vocab: str = field(repr=False)  # a JSON object: text pickles far faster than a dict
    merges: str = field(repr=False)  # one pair per line
    added: tuple[Token, ...]
    start: Token
    end: Token
    unknown: Token
    pad: Token
    size: int  # one more than the highest id
    foreign: str | None = field(default=None, repr=False)  # the tokenizer.json, if it is not a CLIP tokenizer


class ClipTokenizer:
    """Returns ids without the start and end tokens. The underlying tokenizer is built on first use."""

    def __init__(self, data: TokenizerData) -> None:
        self.data = data

    def encode(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        tokenizer, stands_for = self._built
        encoded = [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        if not stands_for:
            return encoded
        return [[real for id_ in ids for real in stands_for.get(id_, (id_,))] for ids in encoded]

    def offset(self, text: str, index: int) -> int:
        """The character offset in `text` at which token number `index` starts."""
        tokenizer, stands_for = self._built
        (encoding,) = tokenizer.encode_batch([text], add_special_tokens=False)  # `encode` would keep the GIL
        for position, id_ in enumerate(encoding.ids):
            index -= len(stands_for.get(id_, (id_,)))
            if index < 0 and (span := encoding.token_to_chars(position)):
                return span[0]
        return len(text)

    @cached_property
    def _built(self) -> tuple[Tokenizer, dict[int, tuple[int, ...]]]:
        from tokenizers import AddedToken

        tokenizer = _build(self.data)
        added = self.data.added
        tokenizer.add_tokens([AddedToken(t.text, normalized=t.normalized, single_word=t.single_word) for t in added])
        # The library gives each added token one id of its own choosing, which is mapped back to ours.
        given = {tokenizer.token_to_id(token.text): token.ids for token in added}
        return tokenizer, {id_: ids for id_, ids in given.items() if id_ is not None and ids != (id_,)}


def _build(data: TokenizerData) -> Tokenizer:
    from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

    if data.foreign:
        tokenizer = Tokenizer.from_str(data.foreign)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
    tokenizer = Tokenizer(_bpe(data.vocab, data.merges, data.unknown.text))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFC(), normalizers.Replace(Regex(r"\s+"), " "), normalizers.Lowercase()]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PIECES), behavior="removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    return tokenizer


@lru_cache(1)  # the encoders of a model have the same vocabulary, and building it takes 0.1 s
def _bpe(vocab: str, merges: str, unknown: str) -> BPE:
    from tokenizers.models import BPE

    try:
        return BPE(
            json.loads(vocab),
            [line.partition(" ")[::2] for line in merges.splitlines()],
            unk_token=unknown,
            continuing_subword_prefix="",
            end_of_word_suffix="</w>",
        )
    except Exception as error:  # the library raises no more specific exception
        raise CheckpointError(
            f"The tokenizer's merges do not fit its vocabulary ({error}). Download it again."
        ) from error
