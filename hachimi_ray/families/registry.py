"""The table of families, and finding the family of a checkpoint, a store or a reply."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hachimi_ray.checkpoint.blueprint import TITLES
from hachimi_ray.errors import CheckpointError, HachimiError, InputError
from hachimi_ray.families.family import FAMILY_OPTIONS, Family, Layout
from hachimi_ray.families.flux1 import FLUX1
from hachimi_ray.families.qwen_image import QWEN_IMAGE
from hachimi_ray.families.sd3 import SD3
from hachimi_ray.families.sd15 import SD15
from hachimi_ray.families.sdxl import REFINER, SDXL, layout_of
from hachimi_ray.families.wan import WAN
from hachimi_ray.families.z_image import Z_IMAGE
from hachimi_ray.options import DEFAULT_MODEL, ModelOptions, flag_name

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.checkpoint import Checkpoint
    from hachimi_ray.checkpoint.fetch.hub import Snapshot
    from hachimi_ray.checkpoint.fetch.locate import Fetched

FAMILIES = {family.name: family for family in (SDXL, REFINER, SD15, SD3, FLUX1, WAN, Z_IMAGE, QWEN_IMAGE)}

_NEUTRAL = {"backend": "torch", "max_windows": 1}  # values of FAMILY_OPTIONS that suit every family
_OPTIONAL_FIELDS = ("max_length", "trimmed", "dtype")  # of a layout, which a record has only if they are set


def open_checkpoint(
    options: ModelOptions, snapshots: Sequence[Snapshot] = (), family: Family | None = None
) -> Checkpoint:
    """Fetch and check the model. Once its fingerprint is cached, this does not import torch.

    A worker passes the `snapshots` and the `family` that the driver found, so that it gets the same
    files from the hub and reads them in the same way.
    """
    from hachimi_ray.checkpoint.fetch.locate import fetch_model  # not in the light distribution

    if options.model == DEFAULT_MODEL and (options.encoder_file or options.family not in (None, SDXL.name)):
        raise InputError(
            "The default model is SDXL. With --family or --encoder-file, also name a file or folder as --model."
        )
    model = fetch_model(options.model, "--model", snapshots, vet=functools.partial(_vet_index, options))
    try:
        family = family or _family_of(model, options)
        _refuse_unsupported(options, family)
        checkpoint = family.open(model, options, snapshots)
    except PermissionError as error:
        raise CheckpointError(f"Can't read {error.filename}: permission denied.") from error
    parts = checkpoint.identity_parts | ({"family": family.name} if recorded_name(family) else {})
    return dataclasses.replace(checkpoint, family=family.name, identity_parts=parts)


def _family_of(model: Fetched, options: ModelOptions) -> Family:
    """--family chooses where the files don't tell, and is refused if they say that they are of another family."""
    from hachimi_ray.checkpoint.encoders.find import encoders_in, is_collection
    from hachimi_ray.checkpoint.notices import warn_once

    found = next((each for each in FAMILIES.values() if each.recognizes(model)), None)
    if options.family and options.family != (found and (recorded_name(found) or SDXL.name)):
        if found and not is_collection(model):
            raise InputError(f"{model.name} is a {found.name} model, not {options.family}. Leave --family out.")
        return FAMILIES[options.family]
    if found is SDXL and not options.family and is_collection(model) and "t5" in encoders_in(model):
        warn_once(f"{model.name} is read as SDXL, so its T5 is not used. Pass --family to choose sdxl, sd3 or flux1.")
    if not found and not options.family:
        kinds = set(encoders_in(model))
        if (others := kinds - set(SDXL.encoders)) or options.encoder_file:
            names = [
                each.name
                for each in FAMILIES.values()
                if recorded_name(each) and (not others or others & {*each.encoders})
            ]
            held = f"holds {' and '.join(sorted(TITLES[kind] for kind in kinds))}, and " if kinds else ""
            message = f"{model.name} {held}does not say which kind of model it is for."
            raise InputError(f"{message} Pass --family: {' or '.join(names)}.")
    return found or SDXL  # its reader explains what the files are, or what is wrong with them


def _vet_index(options: ModelOptions, model: Fetched) -> None:
    """Refuse what the index of a model on the hub already rules out, before its weights are downloaded."""
    from hachimi_ray.checkpoint.formats.folder import read_model_index

    if (family := _family_of(model, options)) in (SDXL, REFINER):
        read_model_index(model.path, model.name)
    else:
        _refuse_unsupported(options, family)


def _refuse_unsupported(options: ModelOptions, family: Family) -> None:
    family.check_dialect(options.dialect)
    for name in FAMILY_OPTIONS:
        value, flag = getattr(options, name), flag_name(name)
        if value not in (getattr(ModelOptions, name), _NEUTRAL.get(name)) and name not in family.options:
            raise InputError(f"{flag} does not apply to {options.model}, a {family.name} model. Leave {flag} out.")


def family_named(name: str | None, *, refiner: bool = False) -> Family:
    """The family with this name, where None means SDXL. With `refiner`, the family of its refiner."""
    if (name := name or SDXL.name) not in FAMILIES:
        raise HachimiError(f"This release does not know the model family {name!r}. Upgrade hachimi-ray.")
    if refiner and name not in (SDXL.name, REFINER.name):
        raise InputError(f"A {name} model has no refiner. Leave refiner=True out.")
    return REFINER if refiner else FAMILIES[name]


def recorded_name(family: Family) -> str | None:
    """The name in identities, stores and replies. SDXL and its refiner have none: their formats predate families."""
    return None if family.name in (SDXL.name, REFINER.name) else family.name


def family_record(family: Family, layout: Layout) -> dict[str, Any] | None:
    """What a manifest says about the family, as JSON. It is enough to read the store without knowing the family."""
    if not recorded_name(family):
        return None
    outputs = [{"name": name, "shape": list(shape)} for name, shape in layout.outputs.items()]
    optional = {name: value for name in _OPTIONAL_FIELDS if (value := getattr(layout, name)) != getattr(Layout, name)}
    return {"name": family.name, "ids": list(layout.ids), "tokens": layout.tokens, "outputs": outputs} | optional


def read_family_record(
    record: Mapping[str, Any] | None, widths: Sequence[int], pooled_width: int
) -> tuple[str, Layout]:
    """The name of a store's family, and its layout. A store that names no family is SDXL's or its refiner's."""
    if record is None:
        return (REFINER if len(widths) == len(REFINER.encoders) else SDXL).name, layout_of(widths, pooled_width)
    outputs = {output["name"]: tuple(output["shape"]) for output in record["outputs"]}
    optional = {name: record[name] for name in _OPTIONAL_FIELDS if name in record}
    return record["name"], Layout(tuple(record["ids"]), record["tokens"], tuple(widths), outputs, **optional)
