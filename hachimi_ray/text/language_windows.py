"""The windows of a family that has a language model. A prompt is always one window."""

import bisect
from collections.abc import Sequence

import numpy as np

from hachimi_ray.errors import InputError
from hachimi_ray.text.clip_tokenizer import ROWS, WINDOW_TOKENS
from hachimi_ray.text.clip_windows import ClipWindower
from hachimi_ray.text.dialects.dialect import Dialect
from hachimi_ray.text.language import LanguageTokenizer, Template
from hachimi_ray.text.windows import ABSENT, MASKED, Windower, Windows


def window_shape(
    clip_encoders: int, template: Template, max_length: int, has_token_ids: bool = False
) -> tuple[int, int]:
    """[encoders, length], which has room for the encoder that takes the most ids."""
    return clip_encoders + has_token_ids + 1, max(ROWS * bool(clip_encoders), template.dropped + max_length)


class LanguageWindower(Windower):
    """A window has a row of ids for each CLIP encoder, and then one for the language model. ABSENT fills them up.

    In a family whose diffusion model also takes token ids, those are the row before the language model's.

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
        masks_clip: bool = False,
        id_tokenizer: LanguageTokenizer | None = None,
    ) -> None:
        """`clip` has a windower for each CLIP encoder. `second_prompt` is the position of prompt_2's encoder."""
        self._masks_clip, self._id_tokenizer = masks_clip, id_tokenizer
        self._clip, self.dialect = clip, dialect
        self._language, self._template, self._second_prompt = language, template, second_prompt
        self.trimmed = template.padding == "ignored"
        self._length = template.dropped + max_length
        self._shape = window_shape(len(clip), template, max_length, id_tokenizer is not None)
        self._overhead = language.overhead(template) + template.dropped if language else 0
        self._after = language.encode([template.after])[0] if language and template.keeps_after else []
        super().__init__(self.cut([""], None).ids[0])

    def fault(self, encoder: int, ids: Sequence[int]) -> str | None:
        if encoder < len(self._clip):
            return self._clip[encoder].fault(0, ids)
        if not ids:  # a language model that has no ids does not run
            return None if self._clip or (self.empty[encoder] == ABSENT).all() else "is empty"
        tokenizer = self._language if encoder == self._shape[0] - 1 else self._id_tokenizer
        if len(ids) > self._length:
            return f"has {len(ids)} ids, but --max-length allows {self._length}"
        if tokenizer is None:
            return None
        if max(ids) >= tokenizer.size:
            return f"has the id {max(ids)}, but the highest in this encoder's vocabulary is {tokenizer.size - 1}"
        # The rows of the template's start are computed in advance.
        start = tokenizer.prefix(self._template) if tokenizer is self._language else ()
        own = sum(id_ >= 0 for id_ in ids) - max(len(start), self._template.dropped)
        if tuple(ids[: len(start)]) != start or own < 1:
            return "must begin with the ids of the model's template, as /v1/tokenize gives them, and go on after those"
        return None

    def cut(self, prompts: list[str], seconds: list[str] | None) -> Windows:
        if seconds not in (None, prompts) and self._second_prompt is None:
            raise InputError("This model has one text encoder, so it takes no second prompt. Leave that out.")
        texts = [seconds if seconds and n == self._second_prompt else prompts for n in range(self._shape[0])]
        ids = np.full((len(prompts), *self._shape), ABSENT, np.int32)
        counted = []  # each encoder's token counts and cuts
        for n, windower in enumerate(self._clip):
            windows = windower.cut(texts[n], None)
            ids[:, n, :ROWS] = windows.ids[:, 0]
            if self._masks_clip:
                is_padding = np.arange(ROWS) >= np.minimum(windows.tokens, WINDOW_TOKENS)[:, None] + 2
                ids[:, n, :ROWS][is_padding] = MASKED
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
        if self._id_tokenizer:
            self._fill_token_ids(ids[:, -2], prompts, self._id_tokenizer, counted[-1][0], cut)
        clip_alone = np.zeros(len(prompts), bool)
        for _, own_cut in counted[: len(self._clip)]:
            is_first = (own_cut >= 0) & ((cut < 0) | (clip_alone & (own_cut < cut)))
            cut[is_first], clip_alone[is_first] = own_cut[is_first], True
        return Windows(ids, np.ones(len(prompts), np.int32), counted[-1][0], cut, clip_alone=clip_alone)

    def _fill(self, ids: np.ndarray, prompts: list[str], tokenizer: LanguageTokenizer) -> tuple[np.ndarray, np.ndarray]:
        """As in diffusers, a long text keeps its end token, but in most families loses the end of its template."""
        template, end = self._template, [] if tokenizer.end is None else [tokenizer.end]
        cleaned = map(template.clean, prompts) if template.clean else prompts
        texts = [template.before + text + template.after for text in cleaned]
        if not self.trimmed:
            ids[:] = tokenizer.pad if template.attends_to_padding else MASKED
        room = self._length - len(end)
        tokens, cut = np.empty(len(prompts), np.int32), np.full(len(prompts), -1, np.int32)
        for row, own in enumerate(tokenizer.encode(texts)):
            stop = room - len(self._after)
            kept = (own if len(own) <= room else own[:stop] + self._after) + end
            ids[row, : len(kept)] = kept
            ids[row, len(kept) : len(kept) + template.kept_padding] = MASKED
            tokens[row] = len(own) + len(end) - self._overhead
            if len(own) > room:
                cut[row] = self._position(prompts[row], tokenizer.offset(texts[row], stop) - len(template.before))
        return tokens, cut

    def _fill_token_ids(
        self, ids: np.ndarray, prompts: list[str], tokenizer: LanguageTokenizer, tokens: np.ndarray, cut: np.ndarray
    ) -> None:
        """Where this tokenizer loses text, `tokens` and `cut` are changed to cover it too."""
        texts = list(map(self.dialect.t5_text, prompts)) if self.dialect.t5_text else prompts
        room = ids.shape[1] - 1
        for row, own in enumerate(tokenizer.encode(texts)):
            kept = [*own[:room], tokenizer.end]
            ids[row, : len(kept)] = kept
            if len(own) > room:
                tokens[row], offset = max(tokens[row], len(own) + 1), tokenizer.offset(texts[row], room)
                cut[row] = offset if cut[row] < 0 else min(offset, cut[row])

    def _position(self, prompt: str, offset: int) -> int:
        """Where in the prompt the character is that has this offset in the cleaned text."""
        if (clean := self._template.clean) is None:
            return min(offset, len(prompt))
        return bisect.bisect_right(range(1, len(prompt) + 1), offset, key=lambda stop: len(clean(prompt[:stop])))
