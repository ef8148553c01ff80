"""The texts that kohya's sd-scripts makes of a caption during training, except for caption dropout.

The launcher calls this in the trainer's environment, so it needs only xxhash and runs on Python 3.10.
"""

import dataclasses
import random
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import xxhash

_WILDCARD = re.compile(r"\{([^}]+)\}")
# Stand-ins for escaped braces. They are lone surrogates, which no valid caption holds.
_OPEN, _CLOSE = "\ud800", "\ud801"

_Draw = Callable[[], float]


@dataclass(frozen=True)
class CaptionSettings:
    """The settings of a subset that change its captions, under kohya's names."""

    caption_prefix: str = ""
    caption_suffix: str = ""
    caption_separator: str = ","
    keep_tokens: int = 0
    keep_tokens_separator: str = ""
    secondary_separator: str = ""
    enable_wildcard: bool = False
    shuffle_caption: bool = False
    caption_tag_dropout_rate: float = 0.0
    token_warmup_step: float = 0.0

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "CaptionSettings":
        """Other keys are ignored, and None stands for the default."""
        return cls(**{f.name: values[f.name] for f in dataclasses.fields(cls) if values.get(f.name) is not None})

    @property
    def varies(self) -> bool:
        return self.enable_wildcard or self.shuffle_caption or self.caption_tag_dropout_rate > 0


def caption_variants(caption: str, settings: CaptionSettings, count: int, seed: int) -> list[str]:
    """`count` texts that kohya could train on. A higher count keeps the earlier ones.

    The first has the first line and the first choice of each wildcard, and none of its tags are shuffled or dropped.
    """
    if caption.startswith("\ufeff"):  # kohya keeps a file's byte order mark, which its tokenizer then drops
        caption = caption[1:].lstrip()
    # Of random's methods, only random() promises the same numbers in every version of Python.
    draw = random.Random(xxhash.xxh3_64_intdigest(f"{seed}\0{caption}".encode(errors="replace"))).random
    lines = _with_affixes(caption, settings).split("\n")
    choose, made = _chooser(draw), []
    for number in range(count):
        text = _expanded(lines, choose) if settings.enable_wildcard else lines[0]
        if settings.shuffle_caption or settings.caption_tag_dropout_rate > 0 or settings.token_warmup_step > 0:
            head, loose, tail = _tags(text, settings)
            if number and settings.shuffle_caption:
                loose.sort(key=lambda _: draw())
            if number and settings.caption_tag_dropout_rate > 0:
                loose = [tag for tag in loose if draw() >= settings.caption_tag_dropout_rate]
            text = ", ".join(head + loose + tail)
        if settings.secondary_separator:
            text = text.replace(settings.secondary_separator, settings.caption_separator)
        made.append(text)
    return made


def variants_needed(caption: str, settings: CaptionSettings) -> int:
    """How many variants are enough for every line and every choice of each wildcard to occur."""
    if not settings.enable_wildcard:
        return 1
    lines = _with_affixes(caption, settings).split("\n")
    most = 1

    def count(wildcard: object, choices: list[str]) -> str:
        nonlocal most
        most = max(most, len(choices))
        return choices[0]

    for line in lines:
        _expanded([line], count)
    return len(lines) * most


def _with_affixes(caption: str, settings: CaptionSettings) -> str:
    """kohya adds them before it picks a line, so only the first line has the prefix and only the last the suffix."""
    before, after = settings.caption_prefix, settings.caption_suffix
    return (before and f"{before} ") + caption + (after and f" {after}")


def _chooser(draw: _Draw) -> Callable[[object, list[str]], str]:
    """Each wildcard goes through all of its choices before it repeats one, so that a few variants cover them evenly."""
    left: dict[object, list[str]] = {}

    def choose(wildcard: object, choices: list[str]) -> str:
        if wildcard not in left:
            left[wildcard] = sorted(choices[1:], key=lambda _: draw())
            return choices[0]
        left[wildcard] = left[wildcard] or sorted(choices, key=lambda _: draw())
        return left[wildcard].pop()

    return choose


def _expanded(lines: list[str], choose: Callable[[object, list[str]], str]) -> str:
    line = choose(None, lines).replace("{{", _OPEN).replace("}}", _CLOSE)
    # No wildcard starts after the last closing brace, and searching there would take quadratic time.
    end = line.rfind("}") + 1
    text = _WILDCARD.sub(lambda found: choose((line, found.start()), found[1].split("|")), line[:end]) + line[end:]
    return text.replace(_OPEN, "{").replace(_CLOSE, "}")


def _tags(text: str, settings: CaptionSettings) -> tuple[list[str], list[str], list[str]]:
    """The tags that stay at the start, those that may be shuffled or dropped, and those that stay at the end."""
    separator, fence = settings.caption_separator, settings.keep_tokens_separator
    if fence and fence in text:
        parts = [*text.split(fence, 2), ""][:3]
        head, loose, tail = ([tag for each in part.split(separator) if (tag := each.strip())] for part in parts)
        return head, loose, tail
    tags, kept = [tag.strip() for tag in text.strip().split(separator)], max(settings.keep_tokens, 0)
    return tags[:kept], tags[kept:], []
