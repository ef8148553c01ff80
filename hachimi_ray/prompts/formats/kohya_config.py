"""Parsing kohya's dataset config. A subset inherits its dataset's settings, and a dataset those of `[general]`."""

import dataclasses
import difflib
import json
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location, is_uri, locate, redact
from hachimi_ray.prompts.image_paths import is_relative, joined
from hachimi_ray.prompts.kohya_variants import CaptionSettings
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import printable
from hachimi_ray.prompts.streams import BOM, text_chunks

_MAX_BYTES = 16 << 20

_PATHS = ("image_dir", "metadata_file")
# The keys that decide which captions there are, with their types. They can be inherited.
_INHERITED: dict[str, Any] = {
    **{field.name: field.type for field in dataclasses.fields(CaptionSettings)},
    **{"caption_extension": str, "class_tokens": str, "num_repeats": int, "cache_info": bool},
    **{"caption_dropout_rate": float, "caption_dropout_every_n_epochs": int},
}
_OF_SUBSET = _INHERITED | dict.fromkeys((*_PATHS, "conditioning_data_dir"), str)
_NOT_FOR_CAPTIONS = (
    *("color_aug", "face_crop_aug_range", "flip_aug", "random_crop", "alpha_mask"),
    *("resize_interpolation", "resolution"),
    *("enable_bucket", "bucket_no_upscale", "bucket_reso_steps", "max_bucket_reso", "min_bucket_reso", "batch_size"),
    *("is_reg", "network_multiplier", "validation_seed", "validation_split", "custom_attributes", "token_warmup_min"),
)
_TYPE_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


@dataclass(frozen=True)
class Subset:
    """The fields have kohya's names and defaults. Paths are as the config spells them."""

    number: int  # its position in the config, from 1
    captions: CaptionSettings
    image_dir: str | None = None
    metadata_file: str | None = None
    caption_extension: str = ".caption"
    names_extension: bool = False  # if not, the user may be giving one on kohya's command line
    class_tokens: str | None = None
    num_repeats: int = 1
    cache_info: bool = False
    caption_dropout_rate: float = 0.0
    caption_dropout_every_n_epochs: int = 0

    @property
    def path(self) -> str:
        """Where its captions are."""
        return self.metadata_file or self.image_dir or ""

    def as_record(self, base_dir: str | None) -> dict[str, Any]:
        """The form that a store's manifest has it in."""
        values = dataclasses.asdict(self)
        del values["names_extension"]
        paths = {name: values[name] and joined(base_dir or "", values[name]) for name in _PATHS}
        return values.pop("captions") | values | paths


def is_json_config(start: str) -> bool:
    """Whether a JSON file that starts with this text is a dataset config, which kohya also accepts as JSON."""
    return bool(re.match(rf'{BOM}?\s*\{{\s*"(general|datasets)"\s*:.*"subsets"\s*:', start, re.DOTALL | re.IGNORECASE))


def read_subsets(config: Location, encoding: str, notices: Notices) -> list[Subset]:
    """The subsets that kohya trains on."""
    document = _table(_parse(config, encoding), config, "the file")
    if "datasets" not in document:
        raise _not_a_dataset_config(config, document)
    _settings(document, {}, config, "the top level", notices, lists=("general", "datasets"))
    general = _settings(
        _table(document.get("general", {}), config, "general"), _INHERITED, config, "[general]", notices
    )
    subsets, number = [], 0
    for position, dataset in enumerate(_tables(document, "datasets", config), 1):
        inherited = general | _settings(dataset, _INHERITED, config, f"dataset {position}", notices, lists=("subsets",))
        seen = set()
        for table in _tables(dataset, "subsets", config):
            number += 1
            subset = _subset(number, inherited | _settings(table, _OF_SUBSET, config, f"subset {number}", notices))
            if not subset.path:
                raise InputError(f"{config}: subset {number} has no image_dir or metadata_file. Give it one.")
            if subset.num_repeats < 1 or subset.path in seen:
                reason = "its num_repeats is below 1" if subset.num_repeats < 1 else "its dataset already has that path"
                notices.say(f"left out subset {number} ({redact(subset.path)}), as kohya does, because {reason}.")
                continue
            seen.add(subset.path)
            subsets.append(subset)
    return subsets


def _parse(config: Location, encoding: str) -> Any:
    text = ""
    for chunk in text_chunks(config, encoding):
        if len(text := text + chunk) > _MAX_BYTES:
            raise InputError(f"{config} is over {_MAX_BYTES >> 20} MB, which is too large for a dataset config.")
    text = text.removeprefix(BOM)
    language, parse = ("JSON", json.loads) if is_json_config(text) else ("TOML", tomllib.loads)
    try:
        return parse(text)
    except (ValueError, RecursionError) as error:
        hint = " Write a Windows path in single quotes, or with forward slashes." if "\\" in text else ""
        hint = " If it is UTF-16, save it as UTF-8." if "\0" in text else hint
        raise InputError(f"{config} is not valid {language}: {error}.{hint}") from None


def _not_a_dataset_config(config: Location, document: dict[str, Any]) -> InputError:
    sections = [document, *(value for value in document.values() if isinstance(value, dict))]
    for key in ("dataset_config", "train_data_dir"):
        if path := next((section[key] for section in sections if section.get(key)), None):
            return InputError(f"{config} is kohya's training config. Name its {key} instead: {redact(str(path))}")
    return InputError(f"{config} has no [[datasets]], so it is not a dataset config of kohya's sd-scripts.")


def _table(value: Any, config: Location, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{config}: {name} must be a table of settings, under a heading such as [general].")
    return {key.lower(): each for key, each in value.items()}


def _tables(parent: dict[str, Any], key: str, config: Location) -> Iterator[dict[str, Any]]:
    if not (isinstance(tables := parent.get(key), list) and tables):
        heading = "[[datasets]]" if key == "datasets" else "[[datasets.subsets]]"
        raise InputError(f"{config} needs a list of {key}. Put each under the heading {heading}, with double brackets.")
    return (_table(table, config, f"each of the {key}") for table in tables)


def _settings(
    table: dict[str, Any],
    types: dict[str, Any],
    config: Location,
    where: str,
    notices: Notices,
    lists: tuple[str, ...] = (),
) -> dict[str, Any]:
    """The table's values for the keys in `types`. A setting that is misspelt or misplaced is an error."""
    for key, value in table.items():
        if key in types:
            if type(value) is not types[key] and (type(value), types[key]) != (int, float):
                found = "" if is_uri(repr(value)) else f", not {value!r}"
                raise InputError(f"{config}: {key} in {where} takes {_TYPE_NAMES[types[key]]}{found}.")
            if isinstance(value, str) and ("\0" in value or printable(value) != value):
                raise InputError(f"{config}: {key} in {where} must be valid Unicode text without NUL characters.")
            if key == "caption_separator" and not value:
                raise InputError(f"{config}: caption_separator in {where} is empty. Remove it to use a comma.")
        elif key in _OF_SUBSET:
            place = "[general] or [[datasets.subsets]]" if key in _INHERITED else "[[datasets.subsets]]"
            raise InputError(f"{config}: {key} in {where} has no effect. Put it under {place}.")
        elif key not in (*lists, *_NOT_FOR_CAPTIONS):
            problem = f"{key!r} in {where}, which is not a setting that sd-scripts has there."
            if close := difflib.get_close_matches(key, types, n=1, cutoff=0.85):
                raise InputError(f"{config} has {problem} Did you mean {close[0]}?")
            notices.warn(f"ignored {problem}")
    return {key: value for key, value in table.items() if key in types}


def _subset(number: int, values: dict[str, Any]) -> Subset:
    own = {field.name: values[field.name] for field in dataclasses.fields(Subset) if field.name in values}
    if extension := own.get("caption_extension"):
        own["caption_extension"] = "." + extension.removeprefix(".")
    own["names_extension"] = "caption_extension" in values
    if "conditioning_data_dir" in values:  # kohya's ControlNet datasets don't use them
        own.pop("class_tokens", None)
    return Subset(number, CaptionSettings.of(values), **own)


def resolve(config: Location, base_dir: str | None, path: str) -> Location:
    """The location of a path in the config. Without credentials or settings of its own, a URI takes those of
    `base_dir` or of the config, if it is in the same bucket."""
    if redact(path) != path:
        return Location(path)
    base = [Location(base_dir)] if base_dir else []
    whole = joined(str(base[0]) if base else "", path)
    return locate(whole, [*(each for each in base if each.has_settings), config]) or Location(whole)


def choose_base_dir(config: Location, subsets: list[Subset], given: str | None) -> str | None:
    """The folder that relative paths start from, or None if the config has none. A URI keeps its credentials.

    kohya starts from the current folder. The config's own folder is used only if more of the paths exist there.
    """
    paths = (path for subset in subsets for path in (subset.image_dir, subset.metadata_file) if path is not None)
    relative = [path for path in paths if is_relative(path)]
    if not relative:
        return None
    if given is not None:
        return given if (folder := Location(given)).has_settings else str(folder)
    folders = [str(Location(".")), str(config.parent)]
    return max(folders, key=lambda folder: sum(resolve(config, folder, path).exists() for path in relative))
