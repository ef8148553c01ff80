"""CLIP's windows: a start token, up to 75 prompt tokens, an end token and padding.

In all dialects but plain, "!" is ordinary text for both encoders.
"""

import copy
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from hachimi_ray.text.clip_tokenizer import ROWS, WINDOW_TOKENS, Token, TokenizerData
from hachimi_ray.text.dialects.dialect import Dialect, Loaded, Loras, Piece, Span
from hachimi_ray.text.lexicon import Words, lexicon_for
from hachimi_ray.text.windows import Windower, Windows


class ClipWindower(Windower):
    """Tokenizes prompts for each CLIP encoder, and gives every encoder the same number of windows."""

    def __init__(self, tokenizers: Sequence[TokenizerData], max_windows: int = 1) -> None:
        empty = [data.start.ids + data.end.ids + data.pad.ids * WINDOW_TOKENS for data in tokenizers]
        super().__init__(np.array(empty, np.int32))
        self.tokenizers = tuple(tokenizers)
        self.max_windows = max_windows

    def fault(self, encoder: int, ids: Sequence[int]) -> str | None:
        if len(ids) != ROWS:
            return f"has {len(ids)} ids, but a window has {ROWS}, with its padding"
        # The first row is computed in advance for the start token, and the pooled vector is taken at the end token.
        (start, end), size = self.empty[encoder, :2].tolist(), self.tokenizers[encoder].size
        if max(ids) >= size:
            return f"has the id {max(ids)}, but the highest in this encoder's vocabulary is {size - 1}"
        if ids[0] != start:
            return f"must begin with the start token, {start}"
        return None if end in ids else f"has no end token, {end}"

    def cut(self, prompts: list[str], seconds: list[str] | None) -> Windows:
        """As in diffusers, the second prompts go to the last encoder, unless it is the only one."""
        if len(self.tokenizers) == 1:
            seconds = None
        lexicon = lexicon_for(self.tokenizers)
        sources = [lexicon.tokenize(prompts)] * len(self.tokenizers)
        if seconds is not None:
            sources[-1] = lexicon.tokenize(seconds)
        towers = [source.towers[index] for index, source in enumerate(sources)]
        lengths = np.stack([np.diff(tower.bounds) for tower in towers])  # [towers, B]
        tokens = lengths.max(axis=0)
        counts = np.clip(-(-tokens // WINDOW_TOKENS), 1, self.max_windows)

        prompt = np.repeat(np.arange(len(prompts)), counts)  # [W]
        window = np.arange(len(prompt))
        skipped = (window - (np.cumsum(counts) - counts)[prompt]) * WINDOW_TOKENS  # [W]
        ids = np.empty((len(prompt), *self.empty.shape), np.int32)
        for index, tower in enumerate(towers):
            start, end, pad = self.empty[index, :3]
            held = np.clip(lengths[index, prompt] - skipped, 0, WINDOW_TOKENS)  # [W]
            shift = tower.bounds[prompt] + skipped - (np.cumsum(held) - held)
            kept = tower.ids[np.repeat(shift, held) + np.arange(held.sum())]
            rows = ids[:, index]
            rows[:] = pad
            rows[:, 0] = start
            rows[:, 1:-1][np.arange(WINDOW_TOKENS) < held[:, None]] = kept
            rows[window, held + 1] = end
        cut = self._cut_offsets(prompts, seconds, sources, lengths)
        return Windows(ids, counts.astype(np.int32), tokens.astype(np.int32), cut)

    def _cut_offsets(
        self, prompts: list[str], seconds: list[str] | None, sources: list[Words], lengths: np.ndarray
    ) -> np.ndarray:
        limit = self.max_windows * WINDOW_TOKENS
        cut = np.full(len(prompts), -1, np.int32)
        for index, source in enumerate(sources):
            over = np.flatnonzero(lengths[index] > limit)
            if not len(over):
                continue
            offsets = source.offsets(index, over, limit)
            if source is not sources[0] and seconds is not None:  # an offset in a second prompt means nothing here
                for row, prompt in enumerate(over):
                    if seconds[prompt] != prompts[prompt]:
                        offsets[row] = len(prompts[prompt])
            cut[over] = np.where(cut[over] < 0, offsets, np.minimum(cut[over], offsets))
        return cut


class RepairingWindower(ClipWindower):
    """For a dialect without weights: the text is repaired, and then cut as plain text is."""

    def __init__(self, tokenizers: Sequence[TokenizerData], dialect: Dialect, max_windows: int) -> None:
        super().__init__([_matching(data, _embeddings(data)) for data in tokenizers], max_windows)
        self.dialect, self._repair = dialect, dialect.repair or str

    def cut(self, prompts: list[str], seconds: list[str] | None) -> Windows:
        repaired = list(map(self._repair, prompts))
        windows = super().cut(repaired, seconds and list(map(self._repair, seconds)))
        for row in np.flatnonzero(windows.truncated):
            windows.cut[row] = _offset_in(prompts[row], repaired[row], int(windows.cut[row]))
        return windows


class _Tokens(NamedTuple):
    """One prompt's tokens for one encoder."""

    ids: list[int]
    weights: list[float]
    lengths: list[int]  # of its windows
    cut: int


class WeightingWindower(ClipWindower):
    """For a dialect with weights. Each encoder is cut on its own, and empty windows fill up the shorter one."""

    def __init__(
        self,
        tokenizers: Mapping[str, TokenizerData],
        widths: Sequence[int],
        dialect: Dialect,
        max_windows: int,
        loras: Loras,
    ) -> None:
        assert dialect.syntax
        # The dialect decides where a word triggers an embedding. Tokens such as <s0><s1> come from other trainers and
        # are no words, so they are matched anywhere.
        super().__init__([_matching(data, _bracketed(data)) for data in tokenizers.values()], max_windows)
        self.dialect, self.weighting, self._syntax = dialect, dialect.weighting(widths), dialect.syntax
        self._repairs = [name in (dialect.repaired_encoders or tokenizers) for name in tokenizers]
        self._embeddings = [{t.text.lower(): list(t.ids) for t in _embeddings(data)} for data in tokenizers.values()]
        self.loaded = Loaded(dict(loras), sorted(set.intersection(*map(set, self._embeddings))))

    def for_negatives(self) -> Self:
        negative = copy.copy(self)
        negative.loaded = self.loaded._replace(loras=None)
        return negative

    def cut(self, prompts: list[str], seconds: list[str] | None) -> Windows:
        """As in the plain dialect, the second prompts go to the last encoder, unless it is the only one."""
        sources = [prompts] * len(self.tokenizers)
        parsed = [[self._syntax.pieces(prompt, self.loaded) for prompt in prompts]] * len(sources)
        if seconds is not None and len(sources) > 1:
            sources[-1], parsed[-1] = seconds, [self._syntax.pieces(second, self.loaded) for second in seconds]
        by_prompt = list(zip(*map(self._tokenize, itertools.count(), sources, parsed), strict=True))

        counts = [min(self.max_windows, max(len(each.lengths) for each in tokens)) for tokens in by_prompt]
        ids = np.tile(self.empty, (sum(counts), 1, 1))
        weights = np.ones(ids.shape, np.float32)
        cut, first = np.full(len(prompts), -1, np.int32), 0
        for row, (tokens, count) in enumerate(zip(by_prompt, counts, strict=True)):
            for index, each in enumerate(tokens):
                self._fill(ids[first : first + count, index], weights[first : first + count, index], each)
                if each.cut >= 0:  # an offset in a second prompt means nothing in the first
                    offset = each.cut if sources[index][row] == prompts[row] else len(prompts[row])
                    cut[row] = offset if cut[row] < 0 else min(cut[row], offset)
            first += count
        totals = np.array([max(len(each.ids) for each in tokens) for tokens in by_prompt], np.int32)
        return Windows(ids, np.array(counts, np.int32), totals, cut, weights if (weights != 1).any() else None)

    @staticmethod
    def _fill(ids: np.ndarray, weights: np.ndarray, tokens: _Tokens) -> None:
        """Write one encoder's tokens into copies of its empty window [windows, 77]."""
        start, end = 0, ids[0, 1]
        for window, length in enumerate(tokens.lengths[: len(ids)]):
            ids[window, 1 : length + 2] = [*tokens.ids[start : start + length], end]
            weights[window, 1 : length + 1] = tokens.weights[start : start + length]
            start += length

    def _tokenize(self, index: int, prompts: list[str], parsed: list[list[Piece]]) -> Iterator[_Tokens]:
        """The tokens of each prompt for encoder number `index`."""
        lexicon, repair = lexicon_for(self.tokenizers), (self._repairs[index] and self.dialect.repair) or str
        names = list(self._embeddings[index]) if self._syntax.bare_embeddings else []
        (*_, comma), *spellings = _id_lists(lexicon.tokenize([",", *map(repair, names)]), index)
        triggers = _by_first_id(spellings, [self._embeddings[index][name] for name in names])
        texts = [repair(piece.text) if piece.kind == "text" else "" for pieces in parsed for piece in pieces]
        words = lexicon.tokenize(texts)
        spelled = enumerate(_id_lists(words, index))
        for prompt, pieces in zip(prompts, parsed, strict=True):
            spans: list[Span] = []
            weights: list[float] = []
            starts = []  # of each piece: its number in `texts`, and the number of tokens before it
            for piece, (number, ids) in zip(pieces, spelled, strict=False):
                starts.append((number, len(weights)))
                if piece.kind == "embedding":
                    ids = self._embeddings[index][piece.text]
                for span in _with_triggers(Span(ids, piece.kind), triggers):
                    spans.append(span)
                    weights += [piece.weight] * len(span.ids)
            lengths = self._syntax.split(spans, WINDOW_TOKENS, comma)
            cut = -1
            if len(lengths) > self.max_windows:
                cut = _cut_offset(prompt, texts, words, index, starts, sum(lengths[: self.max_windows]))
            yield _Tokens([id_ for span in spans for id_ in span.ids], weights, lengths, cut)


def clip_windower(
    tokenizers: Mapping[str, TokenizerData], widths: Sequence[int], dialect: Dialect, max_windows: int, loras: Loras
) -> ClipWindower:
    """The windower for these encoders in any dialect."""
    if dialect.syntax:
        return WeightingWindower(tokenizers, widths, dialect, max_windows, loras)
    if dialect.repair:
        return RepairingWindower(list(tokenizers.values()), dialect, max_windows)
    windower = ClipWindower(list(tokenizers.values()), max_windows)
    windower.dialect = dialect
    return windower


def _embeddings(data: TokenizerData) -> list[Token]:
    return [token for token in data.added if token not in (data.start, data.end, data.unknown, data.pad)]


def _bracketed(data: TokenizerData) -> list[Token]:
    return [token for token in _embeddings(data) if token.text.startswith("<") and token.text.endswith(">")]


def _matching(data: TokenizerData, embeddings: Sequence[Token]) -> TokenizerData:
    """A tokenizer that matches only the markers and these embeddings whole, and so not "!", which bigG pads with."""
    end = dataclasses.replace(data.end, normalized=False)  # as CLIP-L's tokenizer has it: only in lower case
    return dataclasses.replace(data, added=(data.start, end, *embeddings))


def _id_lists(words: Words, index: int) -> list[list[int]]:
    ids, bounds = words.towers[index].ids.tolist(), words.towers[index].bounds.tolist()
    return [ids[start:stop] for start, stop in itertools.pairwise(bounds)]


_Triggers = dict[int, list[tuple[list[int], list[int]]]]  # the ids that spell a name, and its embedding's ids


def _by_first_id(spellings: list[list[int]], embeddings: list[list[int]]) -> _Triggers:
    triggers: _Triggers = {}
    for spelling, ids in sorted(zip(spellings, embeddings, strict=True), key=lambda pair: -len(pair[0])):
        if spelling:
            triggers.setdefault(spelling[0], []).append((spelling, ids))
    return triggers


def _with_triggers(span: Span, triggers: _Triggers) -> Iterator[Span]:
    """Replace the ids that spell an embedding's name by the embedding. The longest name wins."""
    start = 0
    for position, id_ in enumerate(span.ids if triggers else ()):
        for spelling, ids in triggers.get(id_, ()):
            if position >= start and span.ids[position : position + len(spelling)] == spelling:
                yield Span(span.ids[start:position])
                yield Span(ids, "embedding")
                start = position + len(spelling)
    yield Span(span.ids[start:], span.kind)


def _cut_offset(
    prompt: str, texts: list[str], words: Words, index: int, starts: list[tuple[int, int]], kept: int
) -> int:
    """Where in the prompt the token after the first `kept` comes from."""
    number, before = max(start for start in starts if start[1] <= kept)
    bounds, earlier = words.towers[index].bounds, "".join(texts[starts[0][0] : number])
    # An embedding has no text, or other tokens than its name.
    token = min(kept - before, int(bounds[number + 1] - bounds[number]) - 1)
    within = int(words.offsets(index, np.array([number]), token)[0]) if token >= 0 else 0
    return _offset_in(prompt, earlier + texts[number] + " ", len(earlier) + within)


def _offset_in(prompt: str, rewritten: str, offset: int) -> int:
    """Map an offset in the tokenized text back to the prompt. Parsing and repairing change words, but keep spaces."""
    if offset >= len(rewritten):
        return len(prompt)
    before = rewritten[:offset].split(" ")
    *earlier, rest = prompt.split(" ", len(before) - 1)
    within = min(len(before[-1]), len(rest.partition(" ")[0]))
    return sum(map(len, earlier)) + len(earlier) + within
