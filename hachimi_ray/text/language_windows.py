"""The windows of a family that has a language model. A prompt is always one window."""

import bisect
from collections.abc import Sequence

import numpy as np

from hachimi_ray.errors import InputError
from hachimi_ray.text.clip_tokenizer import ROWS
from hachimi_ray.text.clip_windows import ClipWindower
from hachimi_ray.text.dialects.dialect import Dialect
from hachimi_ray.text.language import LanguageTokenizer, Template
from hachimi_ray.text.windows import ABSENT, Windower, Windows


def window_shape(clip_encoders: int, template: Template, max_length: int) -> tuple[int, int]:
    """[encoders, length], which has room for the encoder that takes the most ids."""
    return clip_encoders + 1, max(ROWS * bool(clip_encoders), template.dropped + max_length)


class LanguageWindower(Windower):
    """A window has a row of ids for each CLIP encoder, and then one for the language model. ABSENT fills them up.

    Token counts are the language model's. So is the place of a cut, unless only a CLIP encoder lost text.
    """

    def __init__(
        self,
        clip: Sequence[ClipWindower],
        language: LanguageTokenizer | None,
        template: Template,
        max_length: int,
        second_prompt: int | None,
        dialect: Dialect,
    ) -> None:
        """`clip` has a windower for each CLIP encoder. `second_prompt` is the position of prompt_2's encoder."""
        self._clip, self.dialect = clip, dialect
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
        for (_, cut), own in zip(counted, texts, strict=False):
            for row in np.flatnonzero(cut >= 0):
                if own[row] != prompts[row]:  # an offset in a second prompt means nothing in the first
                    cut[row] = len(prompts[row])
        cut = counted[-1][1] if self._language else np.full(len(prompts), -1, np.int32)
        clip_alone = np.zeros(len(prompts), bool)
        for _, own_cut in counted[: len(self._clip)]:
            is_first = (own_cut >= 0) & ((cut < 0) | (clip_alone & (own_cut < cut)))
            cut[is_first], clip_alone[is_first] = own_cut[is_first], True
        return Windows(ids, np.ones(len(prompts), np.int32), counted[-1][0], cut, clip_alone=clip_alone)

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
