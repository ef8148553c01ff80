"""The dialect of kohya's sd-scripts: brackets are text, and text is repaired as transformers 4 repairs it."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace

from hachimi_ray.text.dialects.dialect import Dialect, fix_text, needs_no_repair, or_empty
from hachimi_ray.text.syntax import has_weight, joined, lora_notice

_MARKER = re.compile(r"(<\|(?:start|end)oftext\|>)")
_UNKNOWN = "\U000f0000"  # for private use, and so in no vocabulary


def repair(text: str) -> str:
    if needs_no_repair(text) and "<|" not in text:
        return text
    # The markers are split off first. Python lowers a final sigma differently from the tokenizers library.
    return "".join(fix_text(part).lower() for part in _MARKER.split(text))


def _t5_text(text: str) -> str:
    """Within a text, U+0085 is an unknown character in transformers 4 and a space in 5. Nothing else differs."""
    body = text.rstrip()
    return body.replace("\x85", _UNKNOWN) + text[len(body) :]


def differs_from_plain(caption: str, encoders: Sequence[str] = ("clip_l", "clip_g")) -> bool:
    """Whether kohya gives this caption other token ids than the plain dialect does, in a family with these encoders."""
    if "!" in caption and "clip_g" in encoders:  # only bigG's tokenizer pads with it
        return True
    if len(_MARKER.findall(caption.lower())) > len(_MARKER.findall(caption)):
        return True
    if needs_no_repair(caption):
        return False
    plain = "".join(map(str.lower, unicodedata.normalize("NFC", caption)))
    return repair(caption).split() != re.findall(r"[\S\x1c-\x1f]+", plain)  # Python counts those four as spaces


def _notice(prompts: Iterable[str | None]) -> str | None:
    text = joined(prompts)
    weights = "Weights such as (red:1.3) are encoded as plain text, as kohya does without --weighted_captions."
    return " ".join(filter(None, [weights if has_weight(text) else None, lora_notice(text)])) or None


KOHYA = Dialect("kohya", _notice, repair=repair, t5_text=_t5_text)
BASIC_KOHYA = replace(KOHYA, negative=or_empty)  # as BASIC_PLAIN
