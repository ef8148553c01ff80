"""Parsing kohya's training config and dataset config.

A subset inherits its dataset's settings, a dataset those of `[general]`, and that those of the training config.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location, redact
from hachimi_ray.options import MOST_WINDOWS
from hachimi_ray.prompts.formats.config_file import Table, base_dir_hint, note_unknown, resolve, table, tables, typed
from hachimi_ray.prompts.image_paths import joined
from hachimi_ray.prompts.kohya_variants import CaptionSettings
from hachimi_ray.prompts.listing import folders_in
from hachimi_ray.prompts.notices import Notices

WINDOW_TOKENS = 75
DATA_PATHS = ("train_data_dir", "reg_data_dir", "in_json")  # a training config's, which count without a dataset_config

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
# The keys of a training config that bear on its captions or their embeddings.
_OF_TRAINING = {
    **_INHERITED,
    **dict.fromkeys((*DATA_PATHS, "dataset_config", "dataset_class", "conditioning_data_dir"), str),
    **dict.fromkeys(("pretrained_model_name_or_path", "model_type", "clip_l", "clip_g", "t5xxl", "qwen3"), str),
    **dict.fromkeys(("tokenizer_cache_dir", "t5_tokenizer_path", "caption_extention"), str),
    **dict.fromkeys(("max_token_length", "t5xxl_max_token_length", "t5_max_token_length"), int),
    **dict.fromkeys(("qwen3_max_token_length", "clip_skip", "dataset_repeats"), int),
    **dict.fromkeys(("apply_t5_attn_mask", "apply_lg_attn_mask"), bool),
}
_RENAMED = {"caption_extention": "caption_extension", "dataset_repeats": "num_repeats"}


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


def training_settings(document: Table, file: Location) -> Table:
    """The settings of a file for kohya's --config_file, whose sections mean nothing. A dataset config has none."""
    settings: Table = {}
    for key, value in document.items():
        settings |= value if isinstance(value, dict) else {key: value}
    # A GUI leaves an empty field as "", which kohya can use only for the extension.
    settings = {key: value for key, value in settings.items() if value != "" or key == "caption_extension"}
    names_data = not settings.keys().isdisjoint(("dataset_config", "train_data_dir", "in_json"))
    datasets = table(document, file, "the file").get("datasets")
    if isinstance(datasets, list) or (datasets is not None and not names_data):
        return {}
    if file.name.lower().endswith(".json"):  # a GUI's own keys only look like kohya's
        raise InputError(
            f"{file} has no list of datasets, so it is not a dataset config. If it is a preset of kohya's GUI, name "
            "the .toml file that the GUI writes into its output folder when it prints the training command."
        )
    for key in settings.keys() - _OF_TRAINING.keys():
        if key.lower() in _OF_TRAINING:
            raise InputError(f"{file} has {key!r}, which kohya ignores. Write it as {key.lower()}, or remove it.")
    typed(settings, _OF_TRAINING, file, "the training config")
    if "dataset_class" in settings:
        raise InputError(f"{file} has a dataset_class, whose captions only its code knows. Name their files instead.")
    if not names_data:
        raise InputError(
            f"{file} has no [[datasets]], dataset_config or train_data_dir, so it is not a config of kohya's "
            "sd-scripts or musubi-tuner that names a dataset. If the trainer's command line names one, add it there."
        )
    tokens = settings.get("max_token_length", WINDOW_TOKENS)
    if tokens not in range(WINDOW_TOKENS, WINDOW_TOKENS * MOST_WINDOWS + 1, WINDOW_TOKENS):
        raise InputError(f"{file}: max_token_length takes 75, 150 or 225, not {tokens}.")
    return settings


def implied_datasets(settings: Table, file: Location, base_dir: str | None, notices: Notices) -> Table:
    """The dataset config that kohya makes for a training config without one."""
    subsets: list[Table] = []
    # A script that trains a network takes conditioning_data_dir as masks, and those for a ControlNet as its hints.
    is_controlnet = "conditioning_data_dir" in settings and not any(
        map(settings.get, ("masked_loss", "network_module"))
    )
    if "in_json" in settings or is_controlnet:
        names = {"train_data_dir": "image_dir", "in_json": "metadata_file"}
        subsets = [{name: settings[key] for key, name in names.items() if key in settings}]
    for key in () if subsets else filter(settings.get, ("train_data_dir", "reg_data_dir")):
        folder = resolve(file, base_dir, path := settings[key])
        for name in folders_in(folder):
            repeats, _, tokens = name.partition("_")
            if repeats.strip().isdecimal():
                image_dir = joined(path, name)
                subsets.append({"image_dir": image_dir, "num_repeats": int(repeats), "class_tokens": tokens})
            else:
                notices.count("as in kohya, left out folders whose names start with no number", name, warning=True)
        problem = f"the {key} {folder}, which does not exist{base_dir_hint(path)}"
        if not subsets:
            hint = ", which has no folders such as 10_name. kohya reads only those: move the images into one"
            raise InputError(f"{file} has {f'the {key} {folder}{hint}' if folder.exists() else problem}.")
        if not folder.exists():
            notices.warn(f"as in kohya, left out {problem}.")
    return {"datasets": [{"subsets": subsets}]}


def read_subsets(document: Table, training: Table, config: Location, notices: Notices) -> list[Subset]:
    """The subsets that kohya trains on. `training` has the settings of the training config, if there is one."""
    if "datasets" not in document:
        raise InputError(f"{config} has no [[datasets]], so it is not a dataset config.")
    _settings(document, {}, config, "the top level", notices, lists=("general", "datasets"))
    general = {key: value for key, value in training.items() if key in _INHERITED}
    general |= {name: training[key] for key, name in _RENAMED.items() if key in training}
    general |= _settings(
        table(document.get("general", {}), config, "general"), _INHERITED, config, "[general]", notices
    )
    subsets, number = [], 0
    for position, dataset in enumerate(tables(document, "datasets", config), 1):
        inherited = general | _settings(dataset, _INHERITED, config, f"dataset {position}", notices, lists=("subsets",))
        seen = set()
        for values in tables(dataset, "subsets", config):
            number += 1
            subset = _subset(number, inherited | _settings(values, _OF_SUBSET, config, f"subset {number}", notices))
            if not subset.path:
                raise InputError(f"{config}: subset {number} has no image_dir or metadata_file. Give it one.")
            if subset.num_repeats < 1 or subset.path in seen:
                reason = "its num_repeats is below 1" if subset.num_repeats < 1 else "its dataset already has that path"
                notices.say(f"left out subset {number} ({redact(subset.path)}), as kohya does, because {reason}.")
                continue
            seen.add(subset.path)
            subsets.append(subset)
    return subsets


def _settings(
    values: Table, types: Table, config: Location, where: str, notices: Notices, lists: tuple[str, ...] = ()
) -> Table:
    """The table's values for the keys in `types`. A setting that is misspelt or misplaced is an error."""
    for key in values:
        if key in _OF_SUBSET and key not in types:
            place = "[general] or [[datasets.subsets]]" if key in _INHERITED else "[[datasets.subsets]]"
            raise InputError(f"{config}: {key} in {where} has no effect. Put it under {place}.")
        if key not in (*types, *lists, *_NOT_FOR_CAPTIONS):
            note_unknown(key, types, "sd-scripts", config, where, notices)
    if values.get("caption_separator") == "":
        raise InputError(f"{config}: caption_separator in {where} is empty. Remove it to use a comma.")
    return typed(values, types, config, where)


def _subset(number: int, values: dict[str, Any]) -> Subset:
    own = {field.name: values[field.name] for field in dataclasses.fields(Subset) if field.name in values}
    if extension := own.get("caption_extension"):
        own["caption_extension"] = "." + extension.removeprefix(".")
    own["names_extension"] = "caption_extension" in values
    if "conditioning_data_dir" in values:  # kohya's ControlNet datasets don't use them
        own.pop("class_tokens", None)
    return Subset(number, CaptionSettings.of(values), **own)
