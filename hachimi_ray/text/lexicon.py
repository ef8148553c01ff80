"""Fast CLIP tokenization through a cache of words.

No CLIP token spans a space, so a prompt's ids are the concatenated ids of its words. Each distinct word
therefore goes through the tokenizer once, and the rest is dictionary look-ups and numpy.
"""

from array import array
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, compress, repeat, zip_longest

import numpy as np

from hachimi_ray.errors import InputError
from hachimi_ray.text.clip_tokenizer import ClipTokenizer, TokenizerData

_MOST_BYTES = 64 << 20
_BYTES_PER_WORD = 150  # Python's overhead for one entry
_GAP = -1  # pads the column of a tokenizer that gives a word fewer ids
_UNKNOWN = b"?"  # marks a cache miss: no real entry has this length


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
        """For each of `texts`, the character offset at which token number `index` starts."""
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
        return _bounds(_lengths(self.words) + 1)


class Lexicon:
    """The words seen so far, each with its ids as the bytes of int32 [length, towers]."""

    def __init__(self, tokenizers: Sequence[TokenizerData]) -> None:
        self._tokenizers = [ClipTokenizer(data) for data in tokenizers]
        self._by_word = all(map(_stops_at_spaces, tokenizers))
        self._may_differ = [_divergence(data, tokenizers[-1]) for data in tokenizers[:-1]]
        self._known: dict[str, bytes] = {}
        self._bytes = 0

    def tokenize(self, texts: Sequence[str]) -> Words:
        if not self._by_word or not texts:
            words, bounds = list(texts), np.arange(len(texts) + 1)
        else:
            words = " ".join(texts).split(" ")
            spaces = np.fromiter(map(str.count, texts, repeat(" ")), np.int64, len(texts))
            bounds = _bounds(spaces + 1)
        entries, sizes = self._look_up(words)
        table = np.frombuffer(b"".join(entries), np.int32).reshape(-1, len(self._tokenizers))
        rows = _bounds(sizes) // (table.itemsize * table.shape[1])
        towers = []
        for column in table.T:
            gaps = np.flatnonzero(column == _GAP)
            word_bounds = rows - np.searchsorted(gaps, rows) if len(gaps) else rows
            towers.append(Tokenized(np.delete(column, gaps), word_bounds[bounds], word_bounds))
        return Words(words, bounds, towers, self._tokenizers)

    def _look_up(self, words: list[str]) -> tuple[list[bytes], np.ndarray]:
        if self._bytes > _MOST_BYTES:
            # Replaced and not cleared, since another thread may be reading it.
            self._known, self._bytes = {}, 0
        known = self._known
        entries = list(map(known.get, words, repeat(_UNKNOWN)))
        sizes = _lengths(entries)
        if missed := np.flatnonzero(sizes == len(_UNKNOWN)).tolist():
            new = list({words[index] for index in missed})
            encoded = self._encode(new)
            known.update(zip(new, encoded, strict=True))
            self._bytes += sum(map(len, new)) + sum(map(len, encoded)) + _BYTES_PER_WORD * len(new)
            for index in missed:
                entries[index] = known[words[index]]
            sizes[missed] = [len(entries[index]) for index in missed]
        return entries, sizes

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
        columns = []
        for tokenizer, may_differ in zip(self._tokenizers[:-1], self._may_differ, strict=True):
            # Most words get the same ids from every tokenizer, so only the others are tokenized again.
            differing = list(compress(range(len(words)), map(may_differ, words, last)))
            column = list(last)
            for i, ids in zip(differing, tokenizer.encode([words[i] for i in differing]), strict=True):
                column[i] = ids
            columns.append(column)
        return [
            array("i", chain.from_iterable(zip_longest(*word, fillvalue=_GAP))).tobytes()
            for word in zip(*columns, last, strict=True)
        ]


@lru_cache(maxsize=8)
def lexicon_for(tokenizers: tuple[TokenizerData, ...]) -> Lexicon:
    """One per process, so that later tasks reuse the built tokenizers and the cached words."""
    return Lexicon(tokenizers)


def _stops_at_spaces(data: TokenizerData) -> bool:
    return not data.foreign and not any(char.isspace() for token in data.added for char in token.text)


def _divergence(first: TokenizerData, last: TokenizerData) -> Callable[[str, list[int]], bool]:
    """Returns a test that says, from a word and its ids in `last`, whether `first` might give it other ids.

    With the same BPE, the two differ only where an added token of just one of them matches
    ("!" in SDXL). A match in `last` shows in its ids, and one in `first` in the word's text.
    """
    only_first, only_last = set(first.added) - set(last.added), set(last.added) - set(first.added)
    alike = all(getattr(first, part) == getattr(last, part) for part in ("vocab", "merges", "unknown", "foreign"))
    if not alike or any(token.normalized for token in only_first) or any(token.single_word for token in only_last):
        return lambda word, ids: True
    telling = {token.ids[0] for token in only_last}
    return lambda word, ids: not telling.isdisjoint(ids) or any(token.text in word for token in only_first)


def _lengths(items: Sequence[Sized]) -> np.ndarray:
    return np.fromiter(map(len, items), np.int64, len(items))


def _bounds(lengths: np.ndarray) -> np.ndarray:
    bounds = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=bounds[1:])
    return bounds
