"""Tokenizing by look-up.

No CLIP token spans a space, so a prompt's ids are its words' ids in a row. Each distinct word
therefore goes through the tokenizer once, and the rest is dictionary look-ups and numpy.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, repeat, zip_longest

import numpy as np

from hachimi_ray.checkpoint.tokenizer import TokenizerData
from hachimi_ray.errors import InputError
from hachimi_ray.text.clip import ClipTokenizer

_MOST_BYTES = 64 << 20
_BYTES_A_WORD = 150  # what Python spends on an entry beside its contents
_GAP = -1


@dataclass(frozen=True)
class Tokenized:
    """One tower's ids for several texts."""

    ids: np.ndarray  # [N], text after text
    bounds: np.ndarray  # [texts + 1], into ids
    word_bounds: np.ndarray  # [words + 1], into ids


@dataclass
class Words:
    """Several texts as words, and their ids in each tower."""

    words: list[str]
    bounds: np.ndarray  # [texts + 1], into words
    towers: list[Tokenized]
    tokenizers: Sequence[ClipTokenizer]

    def offsets(self, tower: int, texts: np.ndarray, index: int) -> np.ndarray:
        """For each of `texts`, the character at which its id number `index` starts."""
        tokens = self.towers[tower]
        places = tokens.bounds[texts] + index
        words = np.searchsorted(tokens.word_bounds, places, side="right") - 1
        offsets = self._word_starts[words] - self._word_starts[self.bounds[texts]]
        within = places - tokens.word_bounds[words]
        for row in np.flatnonzero(within):
            offsets[row] += self.tokenizers[tower].offset(self.words[words[row]], int(within[row]))
        return offsets

    @cached_property
    def _word_starts(self) -> np.ndarray:
        return _bounds(np.fromiter(map(len, self.words), np.int64, len(self.words)) + 1)


class Lexicon:
    """The words seen so far, each with its ids as the bytes of int32 [length, towers]."""

    def __init__(self, tokenizers: Sequence[TokenizerData]) -> None:
        self._tokenizers = [ClipTokenizer(data) for data in tokenizers]
        self._by_word = all(map(_stops_at_spaces, tokenizers))
        self._own_ids = _own_ids(tokenizers[0], tokenizers[-1])
        self._known: dict[str, bytes] = {}
        self._bytes = 0

    def tokenize(self, texts: Sequence[str]) -> Words:
        if not self._by_word or not texts:
            words, bounds = list(texts), np.arange(len(texts) + 1)
        else:
            words = " ".join(texts).split(" ")
            spaces = np.fromiter(map(str.count, texts, repeat(" ")), np.int64, len(texts))
            bounds = _bounds(spaces + 1)
        entries = self._look_up(words)
        table = np.frombuffer(b"".join(entries), np.int32).reshape(-1, len(self._tokenizers))
        rows = _bounds(np.fromiter(map(len, entries), np.int64, len(entries)))
        rows //= table.itemsize * table.shape[1]
        towers = []
        for column in table.T:
            gaps = np.flatnonzero(column == _GAP)
            word_bounds = rows - np.searchsorted(gaps, rows) if len(gaps) else rows
            towers.append(Tokenized(np.delete(column, gaps), word_bounds[bounds], word_bounds))
        return Words(words, bounds, towers, self._tokenizers)

    def _look_up(self, words: list[str]) -> list[bytes]:
        if self._bytes > _MOST_BYTES:
            # Replaced and not cleared, since another thread may be reading it.
            self._known, self._bytes = {}, 0
        known = self._known
        if new := list(set(words).difference(known)):
            entries = self._encode(new)
            known.update(zip(new, entries, strict=True))
            self._bytes += sum(map(len, chain(new, entries))) + _BYTES_A_WORD * len(new)
        return list(map(known.__getitem__, words))

    def _encode(self, words: list[str]) -> list[bytes]:
        try:
            "".join(words).encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"A prompt holds {error.object[error.start]!a}, half of a surrogate pair, which "
                "is not text. Remove it, or repair the character it was cut from."
            ) from error
        last = self._tokenizers[-1].encode(words)
        if len(self._tokenizers) == 1:
            return [array("i", ids).tobytes() for ids in last]
        own = self._own_ids
        differing = [i for i, ids in enumerate(last) if own is None or not own.isdisjoint(ids)]
        first = list(last)
        again = self._tokenizers[0].encode([words[i] for i in differing])
        for i, ids in zip(differing, again, strict=True):
            first[i] = ids
        return [
            array("i", chain.from_iterable(zip_longest(*pair, fillvalue=_GAP))).tobytes()
            for pair in zip(first, last, strict=True)
        ]


@lru_cache(maxsize=4)
def lexicon_for(tokenizers: tuple[TokenizerData, ...]) -> Lexicon:
    """One a process, so that each task finds the tokenizers built and the words known."""
    return Lexicon(tokenizers)


def _stops_at_spaces(data: TokenizerData) -> bool:
    return not data.foreign and not any(char.isspace() for token in data.added for char in token.text)


def _own_ids(first: TokenizerData, last: TokenizerData) -> set[int] | None:
    """The ids without which `last`'s result is `first`'s too; None if nothing can be said.

    With the same BPE and only further added tokens ("!" in SDXL), the two part ways only where
    one of those tokens matched.
    """
    further = set(last.added) - set(first.added)
    alike = all(getattr(first, part) == getattr(last, part) for part in ("vocab", "merges", "unknown", "foreign"))
    if not alike or not set(first.added) <= set(last.added) or any(t.single_word for t in further):
        return None
    return {token.ids[0] for token in further}


def _bounds(lengths: np.ndarray) -> np.ndarray:
    bounds = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=bounds[1:])
    return bounds
