"""Updating a store that has no record of its last run, from what its manifest tells."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.batch.recipe import Recipe, groups_of_sources
from hachimi_ray.batch.scratch import fixed_width
from hachimi_ray.errors import StoreError
from hachimi_ray.families.registry import family_named, open_checkpoint
from hachimi_ray.location import Location
from hachimi_ray.options import ModelOptions, flag_name
from hachimi_ray.store.manifest import Manifest
from hachimi_ray.store.tables import read_table
from hachimi_ray.text.windows import window_keys

logger = logging.getLogger(__name__)

_CHECKED_ROWS = 20_000


def guess_recipe(root: Location, manifest: Manifest, changes: Mapping[str, Any]) -> Recipe:
    """Says what is not known, and raises if the run can't do without it. `changes` are the options that were given."""
    encoder = manifest.encoder
    older = f"{root} has no record of its last run, which is usual for a store from an earlier release."
    if unknown := [
        flag_name(name) for name in ("lora", "embedding") if encoder.parts.get(name) and name not in changes
    ]:
        raise StoreError(
            f"{older} It was made with {' and '.join(unknown)}, but does not say with which files. "
            "Pass the same values to `hachimi update` once."
        )
    logger.warning(
        f"{older} Its input files, input options and model are known. These are not: any pattern or folder that the "
        "files were found by, --tokenizer, --precision, --batch-size, --max-error, where the run took place, and the "
        "exports. Options take their defaults unless you pass them. To add files, run `hachimi extract` once."
    )
    model: dict[str, Any] = {"model": encoder.model, "max_windows": manifest.max_windows, "dialect": manifest.dialect}
    model |= {"layer": encoder.parts["layer"]} if "layer" in encoder.parts else {}
    model |= {"family": encoder.family_name, "max_length": encoder.layout.max_length or None} if encoder.family else {}
    if encoder.method and not _is_quantized_folder(ModelOptions(**model), changes):
        model |= {"quantize": (encoder.fidelity or {}).get("requested", encoder.method), "backend": encoder.backend}
    # Whether there was an --append is unknown. Assuming so keeps the rows of an input that is gone.
    appended = len(manifest.sources) > 1
    return Recipe(groups_of_sources(manifest), appended, model, [], {}, manifest.version, manifest.store_id, str(root))


def _is_quantized_folder(model: ModelOptions, changes: Mapping[str, Any]) -> bool:
    given = {name: changes[name] for name in ("model", "tokenizer") if name in changes}
    return bool(open_checkpoint(dataclasses.replace(model, **given)).quantized)


def require_same_tokenizer(root: Location, manifest: Manifest, model: ModelOptions) -> None:
    """A forgotten --tokenizer would otherwise change every embedding."""
    checkpoint = open_checkpoint(model)
    if manifest.tokenizers:
        is_same = manifest.tokenizers == checkpoint.tokenizer_fingerprint
    else:  # format 1 has no fingerprint, but the same tokenizer gives keys that the store has
        rows = read_table(root, manifest.index[0], ["prompts", "prompts_2"]).slice(0, _CHECKED_ROWS).to_pylist()
        prompts = [row["prompts"][0] for row in rows]
        seconds = [(row["prompts_2"] or row["prompts"])[0] for row in rows]
        windower = family_named(checkpoint.family).windower_for(checkpoint, manifest.dialect, manifest.max_windows)
        keys: pa.Array = fixed_width(window_keys(windower(prompts, seconds).ids))
        for table in manifest.keys:
            keys = keys.filter(pc.invert(pc.is_in(keys, read_table(root, table, ["key"])["key"].combine_chunks())))
        is_same = not len(keys)
    if not is_same:
        raise StoreError(
            f"{root} was made with another tokenizer than that of {model.model}, and does not say with which. "
            "Pass the same --tokenizer to `hachimi update` once."
        )
