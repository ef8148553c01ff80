"""The windows of a family that has a language model. A prompt is always one window."""

import bisect
from collections.abc import Sequence

import numpy as np

from hachimi_ray.errors import InputError
from hachimi_ray.text.clip import ROWS, TokenizerData
from hachimi_ray.text.clip_windows import ClipWindower
from hachimi_ray.text.dialects.plain import PLAIN_ONLY
from hachimi_ray.text.language import LanguageTokenizer
from hachimi_ray.text.template import Template
from hachimi_ray.text.windows import ABSENT, Windower, Windows


def window_shape(clip_encoders: int, template: Template, max_length: int) -> tuple[int, int]:
    """[encoders, length], which has room for the encoder that takes the most ids."""
    return clip_encoders + 1, max(ROWS * bool(clip_encoders), template.dropped + max_length)


class LanguageWindower(Windower):
    """A window has a row of ids for each CLIP encoder, and then one for the language model. ABSENT fills them up.

    Token counts and truncation are the language model's, since a CLIP encoder beside it only ever reads 75 tokens.
    """

    dialect = PLAIN_ONLY

    def __init__(
        self,
        clip: Sequence[TokenizerData],
        language: LanguageTokenizer | None,
        template: Template,
        max_length: int,
        second_prompt: int | None,
    ) -> None:
        """`second_prompt` is the position of the encoder that reads prompt_2."""
        self._clip = [ClipWindower([data]) for data in clip]
        self._language, self._template, self._second_prompt = language, template, second_prompt
        self.trimmed = not template.attends_to_padding
        self._length = template.dropped + max_length
        self._shape = window_shape(len(clip), template, max_length)
        self._overhead = language.overhead(template) + template.dropped if language else 0
        super().__init__(self.cut([""], None).ids[0])

    def cut(self, prompts: list[str], seconds: list[str] | None) -> Windows:
        if seconds not in (None, prompts) and self._second_prompt is None:
            raise InputError("This model has one text encoder, so it takes no second prompt. Leave that out.")
        texts = [seconds if seconds and n == self._second_prompt else prompts for n in range(self._shape[0])]
        ids = np.full((len(prompts), *self._shape), ABSENT, np.int32)
        counted = []  # each encoder's token counts and cuts
        for n, windower in enumerate(self._clip):
            windows = windower.cut(texts[n], None)
            ids[:, n, :ROWS] = windows.ids[:, 0]
            counted.append((windows.tokens, windows.cut))
        if self._language:
            counted.append(self._fill(ids[:, -1, : self._length], texts[-1], self._language))
        else:
            ids[:, -1, : self._length] = 0  # nothing reads these, but the key must depend on the number of rows
        (tokens, cut), last = counted[-1], texts[len(counted) - 1]
        for row in np.flatnonzero(cut >= 0):
            if last[row] != prompts[row]:  # an offset in a second prompt means nothing in the first
                cut[row] = len(prompts[row])
        return Windows(ids, np.ones(len(prompts), np.int32), tokens, cut)

    def _fill(self, ids: np.ndarray, prompts: list[str], tokenizer: LanguageTokenizer) -> tuple[np.ndarray, np.ndarray]:
        """As in diffusers, a long text loses the end of its template, but keeps its end token."""
        template, end = self._template, [] if tokenizer.end is None else [tokenizer.end]
        cleaned = map(template.clean, prompts) if template.clean else prompts
        texts = [template.before + text + template.after for text in cleaned]
        if template.attends_to_padding:
            ids[:] = tokenizer.pad
        room = self._length - len(end)
        tokens, cut = np.empty(len(prompts), np.int32), np.full(len(prompts), -1, np.int32)
        for row, own in enumerate(tokenizer.encode(texts)):
            kept = own[:room] + end
            ids[row, : len(kept)] = kept
            tokens[row] = len(own) + len(end) - self._overhead
            if len(own) > room:
                cut[row] = self._position(prompts[row], tokenizer.offset(texts[row], room) - len(template.before))
        return tokens, cut

    def _position(self, prompt: str, offset: int) -> int:
        """Where in the prompt the character is that has this offset in the cleaned text."""
        if (clean := self._template.clean) is None:
            return min(offset, len(prompt))
        return bisect.bisect_right(range(1, len(prompt) + 1), offset, key=lambda stop: len(clean(prompt[:stop])))
