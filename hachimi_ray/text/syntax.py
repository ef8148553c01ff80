"""Noticing prompt syntax that other tools interpret and that is plain text here."""

import re
from collections.abc import Iterable

# Anchored at the colon, so that the search is linear however many brackets a prompt holds.
_WEIGHT = re.compile(r": {0,3}[-+]?(?:\d{1,3}(?:\.\d{0,6})?|\.\d{1,6}) {0,3}\)")
_NETWORK = re.compile(r"<(?:lora|lyco|hypernet):", re.IGNORECASE)
_REACH = 200


def weighting_notice(prompts: Iterable[str | None]) -> str | None:
    """What to tell the user if any prompt holds `(red:1.3)` or `<lora:`."""
    text = "\0".join(filter(None, prompts))
    notices = []
    if any(_closes_a_weight(text, found.start()) for found in _WEIGHT.finditer(text)):
        notices.append(
            "Weights such as (red:1.3) are encoded as plain text, as in diffusers: brackets add no emphasis."
        )
    if _NETWORK.search(text):
        notices.append(
            "A tag such as <lora:name:1> is encoded as plain text and loads nothing: use --lora FILE[:SCALE]."
        )
    return " ".join(notices) or None


def _closes_a_weight(text: str, colon: int) -> bool:
    before = text[max(0, colon - _REACH) : colon].rpartition("\0")[2]
    _, bracket, inside = before.replace("\\(", "").rpartition("(")
    # "(16:9)" and "(10:30)" are a ratio and a time, and "\(" is a bracket that was escaped.
    return bool(bracket) and any(map(str.isalpha, inside))
