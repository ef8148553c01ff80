"""How a prompt is presented to a language model, which is T5 or Qwen."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Template:
    before: str = ""
    after: str = ""
    dropped: int = 0  # the number of leading tokens whose rows are no part of the output
    clean: Callable[[str], str] | None = None
    # If the model attends to its padding, the padding changes every row and must be computed and stored.
    attends_to_padding: bool = False
