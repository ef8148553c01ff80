"""Telling the user that prompts were cut."""

from hachimi_ray.text.clip_tokenizer import WINDOW_TOKENS

CLIP_ALONE = f"for CLIP alone, which always stops at {WINDOW_TOKENS} tokens"


def truncation_notice(truncated: int, clip_truncated: int, max_tokens: int, option: str) -> str | None:
    """`clip_truncated` counts those of the truncated prompts that only a CLIP encoder beside a language model cut."""
    sentences = []
    if others := truncated - clip_truncated:
        sentences.append(f"{others:,} prompt(s) were cut at {max_tokens} tokens. Raise {option} to keep more.")
    if clip_truncated:
        sentences.append(f"{clip_truncated:,} prompt(s) were cut {CLIP_ALONE}.")
    return " ".join(sentences) or None
