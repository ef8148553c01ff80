"""Noticing prompt syntax that some tools interpret and that a dialect takes as plain text."""

import re
from collections.abc import Iterable

# Anchored at the colon, so that the search is linear however many brackets a prompt holds.
_WEIGHT = re.compile(r": {0,3}[-+]?(?:\d{1,3}(?:\.\d{0,6})?|\.\d{1,6}) {0,3}\)")
_DOUBLE_BRACKETS = re.compile(r"\(\([^()\0]+\)\)")
_BREAK = re.compile(r"\bBREAK\b")
_NETWORK = re.compile(r"<(?:lora|lyco|hypernet):", re.IGNORECASE)
_REACH = 200


def weighting_notice(prompts: Iterable[str | None]) -> str | None:
    """What to tell the user of the plain dialect if any prompt holds ComfyUI's or A1111's syntax."""
    text = joined(prompts)
    found = _syntax_notice(text)
    notices = [found and f"{found} To interpret it, use --dialect comfyui or --dialect a1111.", lora_notice(text)]
    return " ".join(filter(None, notices)) or None


def unsupported_syntax_notice(prompts: Iterable[str | None]) -> str | None:
    """The same for a model that has no dialect with weights."""
    text = joined(prompts)
    return " ".join(filter(None, [_syntax_notice(text), lora_notice(text)])) or None


def _syntax_notice(text: str) -> str | None:
    forms = {
        "weights such as (red:1.3)": has_weight(text),
        "((double brackets))": "((" in text and _DOUBLE_BRACKETS.search(text),
        "BREAK": has_break(text),
        "embedding:name": "embedding:" in text,
        "escaped brackets": "\\" in text and any(f"\\{bracket}" in text for bracket in "()[]"),
    }
    found = ", ".join(form for form, is_present in forms.items() if is_present)
    return f"Prompt syntax is encoded as plain text, as in diffusers (found: {found})." if found else None


def joined(prompts: Iterable[str | None]) -> str:
    """The prompts as one text for the functions below, which is much faster to search than each of them."""
    return "\0".join(filter(None, prompts))


def has_weight(text: str) -> bool:
    return any(_closes_a_weight(text, found.start()) for found in _WEIGHT.finditer(text))


def has_break(text: str) -> bool:
    return "BREAK" in text and bool(_BREAK.search(text))


def lora_notice(text: str) -> str | None:
    if _NETWORK.search(text):
        return "A tag such as <lora:name:1> is encoded as plain text and loads nothing: use --lora FILE[:SCALE]."
    return None


def _closes_a_weight(text: str, colon: int) -> bool:
    before = text[max(0, colon - _REACH) : colon].rpartition("\0")[2]
    _, bracket, inside = before.replace("\\(", "").rpartition("(")
    # "(16:9)" and "(10:30)" are a ratio and a time, and "\(" is a bracket that was escaped.
    return bool(bracket) and any(map(str.isalpha, inside))
