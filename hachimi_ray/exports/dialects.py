"""Refuses a trainer's cache that would hold other tokens than the trainer makes of the same caption."""

import logging
import re

from hachimi_ray.errors import InputError
from hachimi_ray.exports.plan import Tally
from hachimi_ray.exports.view import Stored, command
from hachimi_ray.families.registry import family_named
from hachimi_ray.location import Location
from hachimi_ray.text.dialects.kohya import differs_from_plain

log = logging.getLogger(__name__)

_SYNTAX = re.compile(r"[()[\]]|\bBREAK\b|<lora:|embedding:")
# By format, the trainer and the dialect in which it reads captions. musubi-tuner's families have only one dialect.
_TRAINERS = {
    "kohya": ("kohya", "kohya"),
    "ai-toolkit": ("ai-toolkit", "plain"),
    "simpletuner": ("SimpleTuner", "plain"),
}


def check_dialect(stored: Stored, format: str, out: Location | None, *, wants_weights: bool) -> None:
    """With `wants_weights`, the user has chosen to train on the prompt weights of the store's dialect."""
    dialect, has_weights = stored.manifest.dialect, stored.manifest.has_weights
    trainer, own = _TRAINERS.get(format, (format, dialect))
    if dialect == own:
        return
    encoders = family_named(stored.family).encoders

    def differs(caption: str, windows: int) -> bool:
        # A dialect with weights also takes brackets and BREAK out of the text, and ends its windows at other places.
        has_syntax = has_weights and (windows > 1 or bool(_SYNTAX.search(caption)))
        return has_syntax or differs_from_plain(caption, encoders)

    exported = slice(None if format == "simpletuner" else 1)
    rows = (row for row in stored.rows if any(map(differs, row.prompts[exported], map(len, row.places))))
    if not (differing := Tally(row.id for row in rows)):
        return
    if wants_weights:
        log.info("%s caption(s) are exported as --dialect %s reads them.", f"{len(differing):,}", dialect)
        return
    keep = command("export", stored.root, format=format, out=out, as_stored=True)
    other = f" To train on the store's prompt weights instead, run {keep}."
    raise InputError(
        f"{trainer} would tokenize {len(differing):,} caption(s) differently from this store, whose dialect is "
        f"{dialect}: {differing}. {stored.repair(dialect=own)}, which encodes only those captions, and export "
        f"again. If the store's other uses need its dialect, give {trainer} a store of its own.{other * has_weights}"
    )
