"""CLIP's windows: a start token, up to 75 prompt tokens, an end token and padding."""

from collections.abc import Sequence

import numpy as np

from hachimi_ray.text.clip_tokenizer import WINDOW_TOKENS, TokenizerData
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
