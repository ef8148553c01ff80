"""The table of families, and finding the family of a checkpoint, a store or a reply."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hachimi_ray.errors import CheckpointError, HachimiError, InputError
from hachimi_ray.families.family import FAMILY_OPTIONS, Family, Layout
from hachimi_ray.families.sdxl import REFINER, SDXL, layout_of
from hachimi_ray.options import ModelOptions, flag_name

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.checkpoint import Checkpoint
    from hachimi_ray.checkpoint.fetch.hub import Snapshot

FAMILIES = {family.name: family for family in (SDXL, REFINER)}


def open_checkpoint(
    options: ModelOptions, snapshots: Sequence[Snapshot] = (), family: Family | None = None
) -> Checkpoint:
    """Fetch and check the model. Once its fingerprint is cached, this does not import torch.

    A worker passes the `snapshots` and the `family` that the driver found, so that it gets the same
    files from the hub and reads them in the same way.
    """
    from hachimi_ray.checkpoint.fetch.locate import fetch_model  # not in the light distribution

    model = fetch_model(options.model, "--model", snapshots)
    try:
        # If no family recognises the files, SDXL's reader explains what they are or what is wrong with them.
        family = family or next((each for each in FAMILIES.values() if each.recognizes(model)), SDXL)
        _refuse_unsupported(options, family)
        checkpoint = family.open(model, options, snapshots)
    except PermissionError as error:
        raise CheckpointError(f"Can't read {error.filename}: permission denied.") from error
    parts = checkpoint.identity_parts | ({"family": family.name} if recorded_name(family) else {})
    return dataclasses.replace(checkpoint, family=family.name, identity_parts=parts)


def _refuse_unsupported(options: ModelOptions, family: Family) -> None:
    family.check_dialect(options.dialect)
    for name in FAMILY_OPTIONS:
        value, flag = getattr(options, name), flag_name(name)
        is_default = value == getattr(ModelOptions, name) or (name, value) == ("backend", "torch")
        if not is_default and name not in family.options:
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
    return {"name": family.name, "ids": list(layout.ids), "tokens": layout.tokens, "outputs": outputs}


def read_family_record(
    record: Mapping[str, Any] | None, widths: Sequence[int], pooled_width: int
) -> tuple[str, Layout]:
    """The name of a store's family, and its layout. A store that names no family is SDXL's or its refiner's."""
    if record is None:
        return (REFINER if len(widths) == len(REFINER.encoders) else SDXL).name, layout_of(widths, pooled_width)
    outputs = {output["name"]: tuple(output["shape"]) for output in record["outputs"]}
    return record["name"], Layout(tuple(record["ids"]), record["tokens"], tuple(widths), outputs)
