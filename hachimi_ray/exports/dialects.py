"""Warns when a trainer's cache gets other tokens than the trainer would make of the same caption."""

import logging
import re

from hachimi_ray.exports.plan import Tally
from hachimi_ray.exports.stored import Stored
from hachimi_ray.text.dialects.kohya import differs_from_plain

log = logging.getLogger(__name__)

_SYNTAX = re.compile(r"[()[\]]|\bBREAK\b|<lora:|embedding:")


def warn_of_repaired_text(stored: Stored, *, has_clip_g: bool) -> None:
    """For a family whose CLIP encoders have only the plain dialect. Only bigG's tokenizer treats "!" specially."""
    captions = ((row.id, row.prompts[0] if has_clip_g else row.prompts[0].replace("!", ".")) for row in stored.rows)
    if differing := Tally(id for id, caption in captions if differs_from_plain(caption)):
        log.warning(
            "kohya would give CLIP other tokens for %s caption(s) than diffusers does, which this store follows: %s. "
            "The two differ in %scurly quotes, HTML entities and full-width letters. T5's tokens are the same. "
            "To match both, take those characters out of the captions and run `hachimi update`.",
            f"{len(differing):,}",
            differing,
            "exclamation marks, " * has_clip_g,
        )


def warn_of_another_dialect(stored: Stored, trainer: str, own: str, *, every_variant: bool = False) -> None:
    """`own` is the dialect in which the trainer reads captions, either "kohya" or "plain"."""
    if (dialect := stored.manifest.dialect) == own:
        return

    def differs(caption: str, windows: int) -> bool:
        # A dialect with weights also takes brackets and BREAK out of the text, and ends its windows at other places.
        has_syntax = stored.manifest.has_weights and (windows > 1 or bool(_SYNTAX.search(caption)))
        return has_syntax or differs_from_plain(caption)

    exported = slice(None if every_variant else 1)
    if differing := Tally(
        row.id for row in stored.rows if any(map(differs, row.prompts[exported], map(len, row.places)))
    ):
        log.warning(
            "%s would tokenize %s caption(s) differently from this store, whose dialect is %s: %s. "
            "To match it, extract with --dialect %s, which encodes only those captions again.",
            trainer,
            f"{len(differing):,}",
            dialect,
            differing,
            own,
        )
