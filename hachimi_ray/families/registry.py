"""The table of families, and finding the family of a checkpoint, a store or a reply."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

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
from hachimi_ray.options import DEFAULT_MODEL, FAMILY_NAMES, ModelOptions, flag_name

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
    files from the hub and reads them in the same way. With a `family`, it is not asked whether that way is right.
    """
    from hachimi_ray.checkpoint.fetch.locate import fetch_model  # not in the light distribution

    if options.model == DEFAULT_MODEL and (options.encoder_file or options.family not in (None, SDXL.name)):
        raise InputError(
            "The default model is SDXL. With --family or --encoder-file, also name a file or folder as --model."
        )
    is_decided = family is not None
    model = fetch_model(options.model, "--model", snapshots, vet=functools.partial(_vet_index, options, family))
    try:
        family = family or _family_of(model, options)
        _refuse_unsupported(model, options, family)
        if family.vet and not is_decided:
            family.vet(model, options.encoder_file)
        checkpoint = family.open(model, options, snapshots)
    except PermissionError as error:
        raise CheckpointError(f"Can't read {error.filename}: permission denied.") from error
    if checkpoint.objections and not is_decided:
        raise CheckpointError(checkpoint.objections[0])
    parts = checkpoint.identity_parts | ({"family": family.name} if recorded_name(family) else {})
    return dataclasses.replace(checkpoint, family=family.name, identity_parts=parts)


def _family_of(model: Fetched, options: ModelOptions) -> Family:
    """--family chooses where the files don't tell, and is refused if they say that they are of another family."""
    from hachimi_ray.checkpoint.matching import encoders_in, is_collection
    from hachimi_ray.checkpoint.formats.marks import unsupported_model

    if title := unsupported_model(model.path, model.name):
        raise CheckpointError(
            f"{model.name} is a {title} model, which is not supported: it reads prompts differently from every "
            f"family that is. Those are {', '.join(FAMILY_NAMES)}."
        )
    found = next((each for each in FAMILIES.values() if each.recognizes(model)), None)
    if options.family:
        if found and options.family == (recorded_name(found) or SDXL.name):
            return found
        if found and not is_collection(model):
            raise InputError(f"{model.name} is a {found.name} model, not {options.family}. Leave --family out.")
        return FAMILIES[options.family]
    if not found or (found is SDXL and is_collection(model)):
        kinds = set(encoders_in(model))
        if kinds - set(SDXL.encoders) or (options.encoder_file and not found):
            _ask_for_family(model, options, kinds, may_be_sdxl=bool(found))
    return found or SDXL  # its reader explains what the files are, or what is wrong with them


def _ask_for_family(model: Fetched, options: ModelOptions, kinds: set[str], *, may_be_sdxl: bool) -> NoReturn:
    """Offers the families that have all their encoders among these kinds, or else those that could use them."""
    others, families = kinds - set(SDXL.encoders), [each for each in FAMILIES.values() if recorded_name(each)]
    whole = [each for each in families if {*each.encoders} <= kinds and not options.encoder_file]
    offered = [SDXL] * may_be_sdxl + (whole or [each for each in families if not others or others & {*each.encoders}])
    if whole and len(offered) == 1 and offered[0].vet:  # don't offer what would then be refused
        offered[0].vet(model, options.encoder_file)
    held = f"holds {' and '.join(sorted(TITLES[kind] for kind in kinds))}, and " if kinds else ""
    raise InputError(
        f"{model.name} {held}does not say which kind of model it is for. "
        f"Pass --family: {' or '.join(each.name for each in offered)}."
    )


def _vet_index(options: ModelOptions, family: Family | None, model: Fetched) -> None:
    """Refuse what the index of a model on the hub already rules out, before its weights are downloaded."""
    from hachimi_ray.checkpoint.formats.folder import read_model_index

    if (family := family or _family_of(model, options)) in (SDXL, REFINER):
        read_model_index(model.path, model.name)
    else:
        _refuse_unsupported(model, options, family)


def _refuse_unsupported(model: Fetched, options: ModelOptions, family: Family) -> None:
    family.check_dialect(options.dialect)
    for name in FAMILY_OPTIONS:
        value, flag = getattr(options, name), flag_name(name)
        if value not in (getattr(ModelOptions, name), _NEUTRAL.get(name)) and name not in family.options:
            raise InputError(f"{flag} does not apply to {model.name}, a {family.name} model. Leave {flag} out.")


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
