"""The arguments for musubi-tuner's config. It has no setting that changes the encoding."""

from collections.abc import Mapping
from typing import Any

from hachimi_ray.batch.cache.arguments import Arguments, existing_path, find_family, refuse_other_values, setting
from hachimi_ray.errors import InputError
from hachimi_ray.exports.formats.musubi import ARCHITECTURES, next_step, require_cache_folder
from hachimi_ray.options import InputOptions, ModelOptions
from hachimi_ray.prompts.formats.configs import Config
from hachimi_ray.store.record import Recipe

_ENCODERS = ("t5", "text_encoder")  # its options for the encoder's file
# The families that an encoder's file does not tell.
_NETWORKS = {"lora_zimage": "z-image", "lora_flux_2": "flux2-klein", "lora_krea2": "krea2"}


def derive(config: Config, given: Mapping[str, Any], reading: InputOptions, last: Recipe | None) -> Arguments:
    file, options = config.files[0], dict(given)
    for dataset in config.subsets:
        require_cache_folder(config.files[-1], dataset.number, dataset.cache_directory)
    if "model" not in options:
        named = [(name, path) for name in _ENCODERS for path in setting(config, name, str)]
        if not named:
            raise InputError(
                f"{file} names no text encoder. Pass --model with the file that you give musubi-tuner as --t5 or "
                "--text_encoder."
            )
        options["model"] = existing_path(config, *named[0], ", or pass --model")
    for module in setting(config, "network_module", str):
        options.setdefault("family", _NETWORKS.get(module.rpartition(".")[2]))
    family, _ = find_family(ModelOptions(**options), ARCHITECTURES, "musubi-tuner")
    architecture = ARCHITECTURES[family.name][0]
    if architecture.control_is_encoded and any(dataset.has_control for dataset in config.subsets):
        raise InputError(
            f"{config.files[-1]} has control images or several targets, so it is for {family.title}'s Edit or Layered "
            f"model, whose caches are not supported. Run {architecture.script}_cache_text_encoder_outputs.py for it."
        )
    fixed = {"max_length": architecture.max_length, "dialect": "plain", "layer": family.slots[0].layer}
    refuse_other_values(options, fixed, "musubi-tuner's")
    options["max_length"] = None if architecture.max_length == family.max_length else architecture.max_length
    return Arguments(ModelOptions(**options), family, notes=[next_step(family.name)])
