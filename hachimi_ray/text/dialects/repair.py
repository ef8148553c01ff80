"""Cleaning up text with ftfy, as transformers 4 and open_clip do before they tokenize."""

import html

# ftfy repeats its fixes until nothing changes, which takes quadratic time on text such as "&amp;amp;amp;". A line
# that is longer than this is therefore repaired in parts.
_MOST_CHARS = 4096


def needs_no_repair(text: str) -> bool:
    """A quick test that most captions pass. ftfy takes longer than all the rest of tokenizing."""
    return text.isascii() and text.isprintable() and "&" not in text


def fix_text(text: str) -> str:
    """Repair mojibake, straighten quotes, narrow full-width letters and decode HTML entities."""
    import ftfy  # reading a store does not need it

    return ftfy.fix_text(text, max_decode_length=_MOST_CHARS)


def clean_for_wan(prompt: str) -> str:
    """Wan was trained on text that ftfy had repaired. diffusers skips that step if ftfy is not installed."""
    if not needs_no_repair(prompt):
        prompt = html.unescape(html.unescape(fix_text(prompt)))
    return " ".join(prompt.split())
