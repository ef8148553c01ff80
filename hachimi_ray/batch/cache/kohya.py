"""The arguments for kohya's configs. A cache holds what kohya would compute in each step if it had no cache."""

import contextlib
import dataclasses
import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from hachimi_ray.batch.cache.arguments import Arguments, existing_path, find_family, refuse_other_values, setting
from hachimi_ray.checkpoint.fetch.locate import fetch_file_option
from hachimi_ray.checkpoint.formats.files import TensorFile
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.checkpoint.scan import Contents, scan
from hachimi_ray.checkpoint.tokenizers import is_kohya_cache
from hachimi_ray.errors import InputError
from hachimi_ray.exports.formats.kohya import is_schnell
from hachimi_ray.exports.formats.kohya_caches import CACHES, Cache
from hachimi_ray.families.family import Family
from hachimi_ray.location import redact
from hachimi_ray.options import InputOptions, ModelOptions, as_flags, flag_name
from hachimi_ray.prompts.formats.configs import Config
from hachimi_ray.prompts.read import read_source
from hachimi_ray.prompts.sources import sources_at
from hachimi_ray.store.record import Recipe

_MOST_WINDOWS = 3
_MODEL = "pretrained_model_name_or_path"
_TO_DISK, _UNET_ONLY = "cache_text_encoder_outputs_to_disk", "network_train_unet_only"
_VARYING = (
    *("shuffle_caption", "caption_tag_dropout_rate", "token_warmup_step"),
    *("caption_dropout_rate", "caption_dropout_every_n_epochs"),
)


def derive(config: Config, given: Mapping[str, Any], reading: InputOptions, last: Recipe | None) -> Arguments:
    """`given` holds the user's model options, and `last` is the store's last run."""
    options = _with_model(config, given)
    family, contents = find_family(ModelOptions(**options), CACHES, "kohya")
    cache = CACHES[family.name]
    _refuse_training_the_encoders(config, cache)
    stated = cache.stated(config.settings)
    refuse_other_values(given, stated, f"those that {config.files[0]} asks for")
    refuse_other_values(given, {"dialect": "kohya", "layer": family.slots[0].layer}, "kohya's")
    options |= stated | {"dialect": "kohya"}
    if (options.get("max_windows") or 1) > _MOST_WINDOWS:
        raise InputError(
            "kohya reads at most 225 tokens, which are 3 windows. Lower --max-windows or max_token_length."
        )
    if family.unguided_length and not options.get("max_length"):
        # --model may hold only the encoders of the checkpoint that kohya trains.
        trained = [str(config.locate(path)) for path in setting(config, _MODEL, str)]
        options["max_length"] = family.unguided_length if is_schnell(options["model"], *trained) else None
    notes = []
    if contents:  # a quantized folder has its encoders, tokenizers and LoRAs for good
        options["encoder_file"] = _encoder_files(config, family, given, contents)
        options["tokenizer"] = given.get("tokenizer") or _tokenizer_cache(config)
        if merged := list(_merged_loras(config)):
            options["lora"] = [*merged, *given.get("lora", ())]
            notes.append("The caches include the LoRAs of base_weights, which kohya leaves out of its own caches.")
    model, varying = ModelOptions(**options), _varying_settings(config, cache, reading)
    if family.id_tokenizer and not given.get("tokenizer"):
        _refuse_other_tokenizers(config, model, reading)
    # Only the files can tell what kohya's command line has, unless the last run has done without the option too.
    is_open = not (config.settings or given.get(cache.length_option) or varying)
    if is_open and (not last or _had_length(last, cache)):
        _refuse_other_length(config, cache, model)
    if any(each.captions.caption_prefix or each.captions.caption_suffix for each in config.subsets):
        notes.append("The caches include caption_prefix and caption_suffix, which kohya leaves out of its own caches.")
    if flags := _training_flags(config, cache, model, _TO_DISK):
        notes.append(f"Train with {shlex.join(flags)}, and let kohya cache the latents as usual.")
    for name in () if config.settings else cache.masks:
        if not vars(model)[name]:
            notes.append(f"If you train with --{name}, pass {flag_name(name)} here too, or kohya will cache again.")
    max_tokens = cache.length_unit * (model.max_windows or 1) if cache.length_option == "max_windows" else None
    length_setting = cache.length if config.settings else flag_name(cache.length_option)
    is_longest = model.max_windows == _MOST_WINDOWS
    return Arguments(model, family, 1, max_tokens, "" if is_longest else length_setting, varying, notes)


def _with_model(config: Config, given: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(given)
    if "model" not in options:
        if not (path := config.settings.get(_MODEL)):
            raise InputError(
                f"{config.files[0]} names no checkpoint. Pass --model with the one that you give kohya as --{_MODEL}, "
                "and --encoder-file with each file that you give it as --clip_l, --clip_g, --t5xxl or --qwen3."
            )
        options["model"] = existing_path(config, _MODEL, path, ", or pass --model")
    if config.settings.get("model_type") == "chroma":
        options.setdefault("family", "chroma")
    return options


def _encoder_files(config: Config, family: Family, given: Mapping[str, Any], model: Contents) -> list[str]:
    """The user's files, and the config's for the other encoders."""
    cache, files = CACHES[family.name], list(given.get("encoder_file", ()))
    settled = {kind for file in files for kind in scan(fetch_file_option(file, "--encoder-file")).kinds}
    # Given clip_l, SD3's script for fine-tuning does not look in the checkpoint.
    if model.model.path.is_file() and ("network_module" in config.settings or "clip_l" not in config.settings):
        settled |= model.kinds.intersection(cache.prefers_own)
    for slot in family.slots:
        if slot.kind in settled or not (name := cache.encoders.get(slot.kind)):
            continue
        is_held = slot.kind in model.kinds or slot.folder() in model.folders
        if not (path := config.settings.get(name)):
            if slot.optional and not is_held:
                raise InputError(
                    f"kohya always trains {family.title} with {slot.title}, which {model.model.name} lacks. Pass "
                    f"--encoder-file with the file that you give kohya as --{name}."
                )
        # With --model, the config may be that of another machine.
        elif not (is_held and "model" in given) or config.locate(path).exists():
            path = existing_path(config, name, path, ", or pass the file as --encoder-file")
            files.append(str(min(Path(path).glob("*.safetensors"), default=path)))  # qwen3 may be a folder
    return files


def _tokenizer_cache(config: Config) -> str | None:
    """kohya fills that folder from the hub when it first runs, and until then the hub has the same tokenizers."""
    folder = config.locate(path) if (path := config.settings.get("tokenizer_cache_dir")) else None
    return folder.path if folder and folder.is_local and is_kohya_cache(Path(folder.path)) else None


def _refuse_other_tokenizers(config: Config, model: ModelOptions, reading: InputOptions) -> None:
    """Anima's script can take each of its two tokenizers from a folder. Those are nearly always the usual ones."""
    for name in ("qwen3", "t5_tokenizer_path"):
        if not ((path := config.settings.get(name)) and os.path.isdir(folder := config.locate(path).path)):
            continue
        checkpoint = open_checkpoint(model)
        ours = checkpoint.tokenizers[-1] if name == "qwen3" else checkpoint.id_tokenizer
        captions = [prompts[0] for prompts in _prompts(config, reading)]
        with contextlib.suppress(Exception):  # the library raises nothing more specific
            theirs = Tokenizer.from_file(os.path.join(folder, "tokenizer.json"))
            theirs.no_padding()
            theirs.no_truncation()
            ids = [each.ids for each in theirs.encode_batch(captions, add_special_tokens=False)]
            if ours and ids == ours.encode(captions):
                continue
        raise InputError(
            f"{config.files[0]} has the {name} {folder}, whose tokenizer.json is missing or is not the usual one. Pass "
            "--tokenizer with a folder that holds Qwen3's tokenizer as tokenizer/ and T5's as t5_tokenizer/."
        )


def _prompts(config: Config, reading: InputOptions) -> Iterator[list[str]]:
    """The variants of each caption."""
    (source,) = sources_at(config.files[0], reading)
    for batch in read_source(source, reading, quiet=True):
        yield from filter(None, batch["prompts"].to_pylist())


def _merged_loras(config: Config) -> Iterator[str]:
    """Those that kohya merges into the model before it trains, if they change a text encoder."""
    scales = iter(setting(config, "base_weights_multiplier", float))
    for path in setting(config, "base_weights", str):
        path, scale = existing_path(config, "base_weights", path, ""), next(scales, 1.0)
        file = fetch_file_option(path, "base_weights")
        if scale and any(key.startswith("lora_te") for key in TensorFile(file.path, file.name).shapes):
            yield f"{path}:{scale}"


def _refuse_training_the_encoders(config: Config, cache: Cache) -> None:
    """Neither a cache nor the launcher can follow an encoder that changes, or weights that kohya applies itself."""

    def is_on(name: str) -> bool:
        return any(setting(config, name, bool))

    is_lora, trains = "network_module" in config.settings, "trains a text encoder, whose outputs then can't be cached"
    if is_on("weighted_captions"):
        problem = "has weighted_captions, and kohya's own way of weighting is not supported. Turn it off"
    elif is_on("train_t5xxl") or "train_t5xxl=True" in setting(config, "network_args", str):
        problem = f"{trains}. Remove train_t5xxl"
    elif is_lora and not (cache.partial or is_on(_UNET_ONLY)):
        problem = f"{trains}. Set {_UNET_ONLY} = true in it"
    elif not is_lora and is_on("train_text_encoder") and not (cache.partial and is_on("use_t5xxl_cache_only")):
        problem = f"{trains}. Turn off train_text_encoder"
    else:
        return
    raise InputError(f"{config.files[0]} {problem}, or train without a cache.")


def _varying_settings(config: Config, cache: Cache, reading: InputOptions) -> list[str]:
    """The settings that change a caption from one step to the next, which one file per image can't hold."""
    found = {
        name: None
        for subset in config.subsets
        for name, value in (vars(subset) | vars(subset.captions)).items()
        if name in _VARYING and value > 0 and not (name == "caption_dropout_rate" and cache.holds_dropout)
    }
    if "token_warmup_step" in found:
        raise InputError(
            f"{config.files[0]} has token_warmup_step, which changes every caption at every step. Remove it, or train "
            "without a cache."
        )
    has_wildcards = any(subset.captions.enable_wildcard for subset in config.subsets)
    if not found and has_wildcards and any(len(set(prompts)) > 1 for prompts in _prompts(config, reading)):
        return ["enable_wildcard"]
    return list(found)


def _had_length(last: Recipe, cache: Cache) -> bool:
    """Whether the user chose the last run's length, and not its checkpoint."""
    return bool(last.model.get(cache.length_option)) and not is_schnell(last.model.get("model", ""))


def _refuse_other_length(config: Config, cache: Cache, model: ModelOptions) -> None:
    """kohya is probably still run with the length of the caches that are there, and would not notice another."""
    folders = (config.locate(subset.image_dir) for subset in config.subsets if subset.image_dir)
    files = (each / info.base_name for each in folders for info in each.list() if info.base_name.endswith(cache.suffix))
    if not (file := next(files, None)) or not (before := cache.length_of(file)):
        return
    if before != (length := open_checkpoint(model).max_length or cache.default_length):
        flag, unit = flag_name(cache.length_option), cache.length_unit
        raise InputError(
            f"{file} is for {before} tokens, and a dataset config does not say which --{cache.length} you train with. "
            f"Pass `{flag} {before // unit}` to keep {before}, or `{flag} {length // unit}` to change to {length}."
        )


def _training_flags(config: Config, cache: Cache, model: ModelOptions, *switches: str) -> list[str]:
    """The flags that kohya needs with these embeddings, and that the config does not have."""
    needs_unet_only = not cache.partial and not config.settings  # a training config has been checked
    on = (*switches, *[_UNET_ONLY] * needs_unet_only, *cache.needs, *filter(vars(model).get, cache.masks))
    flags = [f"--{name}" for name in dict.fromkeys(on) if not config.settings.get(name)]
    tokens = (vars(model)[cache.length_option] or 0) * cache.length_unit
    if tokens > cache.length_unit and cache.length not in config.settings:
        flags += [f"--{cache.length}", str(tokens)]
    return flags


def launcher_error(config: Config, arguments: Arguments, reading: InputOptions, store: str) -> InputError:
    """Says how to train with the settings that `arguments.needs_launcher` names."""
    file, model, cache = config.files[0], arguments.model, CACHES[arguments.family.name]
    problem = f"{file} has {' and '.join(arguments.needs_launcher)}, but kohya's cache holds one caption per image."
    if not cache.has_launcher:
        return InputError(f"{problem} Turn that off, or train without a cache.")
    values = vars(model) | vars(dataclasses.replace(reading, variants=None))
    extract = ["hachimi", "extract", str(file), "--out", redact(store), *map(redact, as_flags(values))]
    is_lora = not config.settings or "network_module" in config.settings
    script = f"{cache.name}_train{'_network' * is_lora}.py"
    train = ["accelerate", "launch", "-m", "hachimi_ray.integrations.kohya", redact(store), script]
    train += ["--config_file" if config.settings else "--dataset_config", str(file)]
    train += _training_flags(config, cache, model, *[_UNET_ONLY] * is_lora)
    trains_clip = config.settings and is_lora and not config.settings.get(_UNET_ONLY)
    loss = ", which does not train CLIP as this config does" if trains_clip else ""
    return InputError(
        f"{problem} Turn that off, or store variants of the captions and train through the launcher{loss}:\n"
        f"  {shlex.join(extract)}\n  {shlex.join(train)}\n"
        f"Run the second command in kohya's environment{'' if config.settings else ', with your other options'}, "
        "after installing hachimi-ray-light there: see docs/kohya.md."
    )
