"""Opening a checkpoint: fetching it, choosing its family, and checking its encoders, tokenizers and adapters."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from hachimi_ray.checkpoint.adapters.inversion import add_tokens, open_inversions, unloaded_bundles
from hachimi_ray.checkpoint.adapters.lora import in_merge_order, place_lora
from hachimi_ray.checkpoint.adapters.lora_file import lora_scales, open_lora_option
from hachimi_ray.checkpoint.checkpoint import Checkpoint
from hachimi_ray.checkpoint.configs import RANDOM_MARK, LanguageConfig, TowerConfig
from hachimi_ray.checkpoint.fetch.hub import Snapshot
from hachimi_ray.checkpoint.fetch.locate import Fetched, fetch_file_option, fetch_model
from hachimi_ray.checkpoint.fingerprints import identity_of, weights_hash
from hachimi_ray.checkpoint.formats.files import read_json
from hachimi_ray.checkpoint.formats.folder_layout import QUANTIZED_FORMAT, QUANTIZED_INDEX
from hachimi_ray.checkpoint.keys import KeyTable
from hachimi_ray.checkpoint.matching import choose_family, default_length, find_encoders, refuse_other_size
from hachimi_ray.checkpoint.scan import scan
from hachimi_ray.checkpoint.stored import StoredEncoder
from hachimi_ray.checkpoint.tokenizers import id_tokenizer, tokenizer_folders, tokenizer_for, tokenizer_objections
from hachimi_ray.errors import CheckpointError, InputError
from hachimi_ray.families.family import KINDS, Family
from hachimi_ray.families.registry import DEFAULT_FAMILY, FAMILIES, family_named, unrecorded_family
from hachimi_ray.options import DEFAULT_MODEL, ModelOptions, flag_name

_NEUTRAL = {"backend": "torch", "max_windows": 1}  # values that suit every family


def open_checkpoint(
    options: ModelOptions, snapshots: Sequence[Snapshot] = (), family: Family | None = None
) -> Checkpoint:
    """Fetch and check the model. Once its fingerprint is cached, this does not import torch.

    A worker passes the `snapshots` and the `family` that the driver found, so that it gets the same
    files from the hub and reads them in the same way. With a `family`, it is not asked whether that way is right.
    """
    if options.model == DEFAULT_MODEL and not _suits_default_model(options):
        raise InputError(
            f"The default model is {DEFAULT_FAMILY.title}. With --family, or with an --encoder-file of another "
            "family, also name a file or folder as --model."
        )
    model = fetch_model(options.model, "--model", snapshots, vet=partial(_vet_index, options, family))
    try:
        if (model.path / QUANTIZED_INDEX).exists():
            return _open_quantized(model, options, is_decided=family is not None)
        return _open(model, options, snapshots, family)
    except PermissionError as error:
        raise CheckpointError(f"Can't read {error.filename}: permission denied.") from error


def _suits_default_model(options: ModelOptions) -> bool:
    files = (scan(fetch_file_option(text, "--encoder-file")) for text in options.encoder_file)
    is_named = options.family in (None, DEFAULT_FAMILY.name)
    return is_named and all(file.kinds <= set(DEFAULT_FAMILY.encoders) for file in files)


def _vet_index(options: ModelOptions, family: Family | None, model: Fetched) -> None:
    """Refuse what the index of a model on the hub already rules out, before its weights are downloaded."""
    _refuse_options(model, options, family or choose_family(scan(model), options))


def _refuse_options(model: Fetched, options: ModelOptions, family: Family) -> None:
    family.dialect(options.dialect)
    towers = [slot for slot in family.slots if slot.is_clip]
    has_meaning = {
        "layer": any(slot.layer for slot in towers),
        "embedding": bool(towers),
        "max_length": bool(family.language),
        "max_windows": not family.language,
        "backend": not family.language,
        **{name: name in family.mask_options for each in FAMILIES.values() for name in each.mask_options},
    }
    for name, applies in has_meaning.items():
        value, flag = getattr(options, name), flag_name(name)
        if not applies and value not in (getattr(ModelOptions, name), _NEUTRAL.get(name)):
            raise InputError(f"{flag} does not apply to {model.name}, a {family.name} model. Leave {flag} out.")
    if family.longest and (options.max_length or 0) > family.longest:
        raise InputError(f"{family.title} takes at most {family.longest} tokens. Lower --max-length.")


def _open(model: Fetched, options: ModelOptions, snapshots: Sequence[Snapshot], decided: Family | None) -> Checkpoint:
    contents = scan(model)
    family = (decided or choose_family(contents, options)).with_masks(options)
    _refuse_options(model, options, family)
    found = find_encoders(family, contents, options.encoder_file)
    if not decided:
        refuse_other_size(family, contents, found, options.encoder_file)
    found = [each.at_layer(options.layer if each.slot.is_clip else None, "--layer") for each in found]

    towers = [encoder.config for encoder in found if isinstance(encoder.config, TowerConfig)]
    inversions = tuple(open_inversions(options.embedding, family, towers))
    targets = tuple(encoder.lora_target for encoder in found)
    given = tuple(open_lora_option(spec, family, targets) for spec in options.lora)
    loras = tuple(in_merge_order([place_lora(*each, targets) for each in given]))
    # Why the embeddings would not be what the user means, each with the fix.
    objections = [opened.objection for opened, _ in given if opened.objection]
    objections += unloaded_bundles([opened.file for opened, scale in given if scale], inversions)

    folders = list(tokenizer_folders(family, found, model, options.tokenizer, snapshots))
    encoders, max_length = [], options.max_length or default_length(family, contents, options)
    for bare, folder in zip(found, folders, strict=True):
        encoder = replace(bare, tokenizer=tokenizer_for(bare, folder), tokenizer_folder=folder.path, loras=loras)
        objections += tokenizer_objections(encoder, model, folder, is_chosen=bool(options.tokenizer))
        if isinstance(config := encoder.config, TowerConfig):
            tokenizer = add_tokens(encoder.tokenizer, config, inversions)
            encoder = replace(encoder, tokenizer=tokenizer, inversions=inversions)
        encoders.append(encoder)
    _require_room(encoders[-1], max_length)
    if objections and not decided:
        raise CheckpointError(objections[0])
    for_ids, its_folder = id_tokenizer(family, model, options.tokenizer, snapshots) or (None, None)

    return Checkpoint(
        family=family,
        source=model.path,
        encoders=tuple(encoders),
        identity=identity_of(family, encoders, [weights_hash(encoder) for encoder in encoders], for_ids),
        max_length=max_length,
        id_tokenizer=for_ids,
        id_tokenizer_folder=its_folder.path if its_folder else None,
        random_weights=any(RANDOM_MARK in file.metadata for each in encoders for file in each.table.files.values()),
        snapshots=tuple(
            dict.fromkeys(each.snapshot for each in (model, *folders, its_folder) if each and each.snapshot)
        ),
        lora_scales=lora_scales(options.lora),
        given_loras=given,
    )


def _require_room(encoder: StoredEncoder, max_length: int) -> None:
    if not encoder.slot.is_clip and (overhead := encoder.tokenizer.overhead(encoder.slot.template)) >= max_length:
        raise InputError(f"--max-length must be above {overhead}, which this model's prompt template takes.")


def _open_quantized(model: Fetched, options: ModelOptions, is_decided: bool) -> Checkpoint:
    """`encoder/quantize/folder.py` describes the folder, and reads its weights."""
    index = read_json(model.path / QUANTIZED_INDEX)
    try:
        if index["format_version"] > QUANTIZED_FORMAT:
            raise CheckpointError(f"{model.name} was quantized by a later version. Upgrade hachimi-ray.")
        described = index["encoders" if "family" in index else "towers"]
        family = family_named(index["family"]) if "family" in index else unrecorded_family(len(described))
        family = family.with_masks(options)
        configs = [
            (TowerConfig if slot.is_clip else LanguageConfig)(**each)
            for slot, each in zip(family.slots, described, strict=True)
        ]
        layer, parts, random_weights = index["layer"], index["identity_parts"], index["random_weights"]
        max_length = (options.max_length or index["max_length"]) if family.language else 0
    except CheckpointError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{model.name}/{QUANTIZED_INDEX} is damaged. Run `hachimi quantize` again.") from error
    if options.family not in (None, family.name, family.refines):
        raise InputError(f"{model.name} is a {family.name} model, not {options.family}. Leave --family out.")
    _refuse_options(model, options, family)
    # A store passes its default layer.
    has_other_layer = options.layer not in (None, layer, family.slots[0].layer if is_decided else None)
    for name in ("lora", "embedding", "tokenizer", "encoder_file", *["layer"] * has_other_layer):
        if getattr(options, name):
            flag = flag_name(name)
            raise CheckpointError(
                f"{model.name} is quantized, so {flag} can no longer change it. Give {flag} to `hachimi quantize`."
            )
    encoders = []
    for slot, config in zip(family.slots, configs, strict=True):
        chosen = replace(slot, layer=layer) if slot.is_clip else slot
        encoder = StoredEncoder(chosen, config, KeyTable(KINDS[slot.kind].architecture), model.name)
        folder = model / slot.folder("tokenizer")
        encoders.append(replace(encoder, tokenizer=tokenizer_for(encoder, folder), tokenizer_folder=folder.path))
    _require_room(encoders[-1], max_length)
    for_ids, its_folder = id_tokenizer(family, model, None, ()) or (None, None)
    # A mask changes no weight, so it can still be chosen.
    identity, of_masks = identity_of(family, encoders, (), for_ids), (*family.mask_options, "padding")
    parts = {name: value for name, value in parts.items() if name not in of_masks}
    parts |= {name: value for name, value in identity.parts.items() if name in of_masks}
    return Checkpoint(
        family=family,
        source=model.path,
        encoders=tuple(encoders),
        identity=identity._replace(parts=parts),
        max_length=max_length,
        id_tokenizer=for_ids,
        id_tokenizer_folder=its_folder.path if its_folder else None,
        random_weights=random_weights,
        quantized=model.path,
        snapshots=(model.snapshot,) if model.snapshot else (),
    )
