"""How a prompt is presented to a language model, which is T5 or Qwen, and its tokenizer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from tokenizers import Tokenizer


@dataclass(frozen=True)
class Template:
    """`padding` says what becomes of the positions after a prompt's last token:

    - ignored: nothing attends to them, and they give no rows beyond the first `kept_padding`.
    - attended: they are tokens like any other, so they change every row and all of them are kept.
    - masked: nothing attends to them, not even they themselves, but all of their rows are computed and kept.
    """

    before: str = ""
    after: str = ""
    dropped: int = 0  # the number of leading tokens whose rows are no part of the output
    clean: Callable[[str], str] | None = None
    padding: Literal["ignored", "attended", "masked"] = "ignored"
    kept_padding: int = 0
    keeps_after: bool = False  # whether a long prompt is cut so that `after` stays

    @property
    def attends_to_padding(self) -> bool:
        return self.padding == "attended"


@dataclass(frozen=True)
class LanguageTokenizer:
    """A tokenizer as plain data, which is cheap to pickle."""

    definition: str = field(repr=False)  # the JSON that the `tokenizers` library reads
    fingerprint: str
    former_fingerprint: str  # as releases recorded it that gave T5's unknown characters id 2, whatever the model's is
    size: int  # one more than the highest id
    pad: int
    end: int | None  # the id that follows every text, as T5's does

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Ids without the end token."""
        return [each.ids for each in _built(self).encode_batch_fast(texts, add_special_tokens=False)]

    def offset(self, text: str, index: int) -> int:
        """The character offset in `text` at which token number `index` starts."""
        (encoding,) = _built(self).encode_batch([text], add_special_tokens=False)  # `encode` would keep the GIL
        return (encoding.token_to_chars(index) or (len(text),))[0]

    def prefix(self, template: Template) -> tuple[int, ...]:
        """The ids that every window starts with. A final line break is left out: it can merge with a prompt's own."""
        return tuple(self.encode([template.before.rstrip("\n")])[0])

    def overhead(self, template: Template) -> int:
        """The number of rows that the empty prompt has."""
        return len(self.encode([template.before + template.after])[0]) + (self.end is not None) - template.dropped

    def __hash__(self) -> int:
        return hash(self.fingerprint)


@functools.lru_cache(4)
def _built(data: LanguageTokenizer) -> Tokenizer:
    from tokenizers import Tokenizer  # reading a store does not need it

    return Tokenizer.from_str(data.definition)
