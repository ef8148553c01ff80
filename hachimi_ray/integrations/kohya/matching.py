"""Finds the stored variants of the captions that kohya has read.

Captions are matched by their text and settings, not by their image's path. An edited caption therefore can't get its
old embedding, and the images may be in another folder or on another machine than when the store was made.
"""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from hachimi_ray.errors import InputError
from hachimi_ray.families.registry import FAMILIES
from hachimi_ray.integrations.kohya.feed import TRAINERS
from hachimi_ray.location import Location
from hachimi_ray.prompts.kohya_variants import CaptionSettings, caption_variants
from hachimi_ray.store.manifest import read_manifest
from hachimi_ray.store.read.rows import Place, Row, RowReader
from hachimi_ray.store.read.windows import WindowReader
from hachimi_ray.text.display import shortened

_TRIALS = 16  # variants to make, to see whether a caption varies at all


class Image(NamedTuple):
    name: str
    caption: str  # as kohya read it, before the settings apply
    settings: CaptionSettings


class Match(NamedTuple):
    texts: list[str]  # of the variants
    variants: list[list[Place]]


class StoredCaptions:
    """A store that kohya can train on. It stays at the version that it opened."""

    def __init__(self, path: str) -> None:
        self.root = Location(path)
        self.manifest = manifest = read_manifest(self.root)
        self.family, encoder = manifest.encoder.family_name, manifest.encoder
        if self.family not in TRAINERS:
            titles = ", ".join(FAMILIES[name].title for name in TRAINERS)
            raise InputError(f"The launcher trains {titles}, and this store holds {self.family} embeddings.")
        family = FAMILIES[self.family]
        if (layer := encoder.parts.get("layer", own := family.slots[0].layer)) != own:
            raise InputError(
                f"The store holds layer {layer}, but kohya uses {own}. Extract another store without --layer."
            )
        if len(encoder.layout.widths) < len(family.slots):
            raise InputError(
                "The store was made without T5, which kohya trains with. Extract another with it as --encoder-file."
            )
        if any(source.options.get("column_2") for source in manifest.sources):
            raise InputError("kohya gives both encoders the same caption. Extract another store without --column-2.")
        self._rows = RowReader(self.root, manifest)
        self.windows = WindowReader(self.root, manifest)

    def match(self, images: Sequence[Image], length: int) -> list[Match]:
        """Raises unless every image has a match. `length` is the number of windows that kohya trains on."""
        wanted = [(image.caption, image.settings) for image in images]
        if any(settings.token_warmup_step for _, settings in wanted):
            raise InputError("token_warmup_step changes captions at every step, so they can't be stored. Remove it.")
        found = {key: self._find(*key, length) for key in dict.fromkeys(wanted)}
        if missing := [image for image in images if not found[image.caption, image.settings]]:
            raise self._changed(*missing[0], others=len(missing) - 1)
        return [match for key in wanted if (match := found[key])]

    def verify(self, matches: Sequence[Match], rank: int, ranks: int) -> None:
        """Raises if this process's share of the shards that training will read is damaged."""
        places = (place for match in matches for variant in match.variants for place in variant)
        self.windows.verify(place for place in (self.windows.empty, *places) if place.shard % ranks == rank)

    def update_command(self, *options: str) -> str:
        return shlex.join(["hachimi", "update", str(self.root), *options])

    def _find(self, caption: str, settings: CaptionSettings, length: int) -> Match | None:
        text = caption_variants(caption, settings, 1, 0)[0]
        for row in self._rows.with_prompt(text):
            if row.prompts[0] == text and (chosen := self._variants(row, caption, settings)):
                if any(row.truncated[n] and len(row.places[n]) < length for n in chosen):
                    raise InputError(
                        f"The store cut {shortened(text)!r} short, but kohya's --max_token_length keeps more of it. "
                        f"Run `{self.update_command('--max-windows', str(length))}`."
                    )
                return Match([row.prompts[n] for n in chosen], [row.places[n] for n in chosen])
        return Match([""], [[self.windows.empty]]) if not text and not _varies(caption, settings) else None

    def _variants(self, row: Row, caption: str, settings: CaptionSettings) -> range | None:
        """Which of the row's prompts to train on, or None if they were made from another caption or other settings."""
        source, count = self.manifest.sources[row.source], len(row.prompts)
        asked = source.options.get("variants")
        if source.kind != "kohya":
            # The variants come from `extract`'s own flags. Those of a file's later lines are left out, as in kohya.
            return None if _varies(caption, settings) else range(0, count, count // (asked or 1))
        if count == 1 and asked != 1 and _varies(caption, settings):
            return None
        return (
            range(count) if row.prompts == caption_variants(caption, settings, count, source.options["seed"]) else None
        )

    def _changed(self, image: str, caption: str, settings: CaptionSettings, others: int) -> InputError:
        text = shortened(caption_variants(caption, settings, 1, 0)[0])
        more = f" The same goes for {others:,} more image(s)." if others else ""
        if _varies(caption, settings) and all(source.kind != "kohya" for source in self.manifest.sources):
            return InputError(
                f"kohya is set to shuffle, drop tags or use wildcards for {image!r}, but the store was not made from "
                f"a dataset config.{more} Run `hachimi extract` on kohya's --dataset_config file, or turn those "
                "settings off to train on the variants that the store has."
            )
        return InputError(
            f"The caption of {image!r}, {text!r}, is not in the store: it is new, or its text or its settings have "
            f"changed.{more} Run `{self.update_command()}`. If that does not help, move caption settings from "
            "kohya's command line or --config_file into the dataset config, turn off its cache_info, and extract "
            "without --prefix and --suffix."
        )


def _varies(caption: str, settings: CaptionSettings) -> bool:
    if settings.caption_tag_dropout_rate > 0:  # a low rate may drop nothing in a few trials
        return True
    return settings.varies and len(set(caption_variants(caption, settings, _TRIALS, 0))) > 1
