"""Runs `extract` and then `export` for a trainer's config, in a store that follows that config."""

import dataclasses
import logging
import os
import posixpath
from collections.abc import Mapping
from typing import Any

from hachimi_ray.batch.cache import kohya, musubi
from hachimi_ray.batch.context import store_location
from hachimi_ray.batch.run import Caller, Refreshed, Summary, run_extract
from hachimi_ray.errors import DamageError, InputError, StoreError
from hachimi_ray.exports.export import export
from hachimi_ray.exports.plan import examples
from hachimi_ray.location import Location, is_uri
from hachimi_ray.options import DEFAULTS, InputOptions, ModelOptions, RunOptions, fill, non_default
from hachimi_ray.prompts.formats.configs import read_config
from hachimi_ray.store.manifest import list_versions, read_manifest
from hachimi_ray.store.record import Recipe, export_records, is_made_by_cache, read_recipe, record_cache

logger = logging.getLogger(__name__)

_TRAINERS = {"kohya": kohya, "musubi": musubi}


def run_cache(
    path: str | os.PathLike[str], out: str | os.PathLike[str] | None, typed: Mapping[str, Any], **caller: Any
) -> Summary:
    """`typed` holds the options of `extract` that the user gave. `caller` has the fields of `Caller`."""
    _, reading, options = fill(typed, ModelOptions, InputOptions, RunOptions)
    file = _config_file(path)
    config = read_config(file, reading)
    store = _beside(os.fspath(path), ".hachimi") if out is None else os.fspath(out)
    root = store_location(store)
    last, follows = _last_run(root, file, overwrite=options.overwrite)
    given = {name: value for name, value in typed.items() if name in vars(ModelOptions())}
    if last and not config.settings and "model" not in given and set(last.withheld) <= typed.keys():
        given = {"model": last.model.get("model"), **non_default(last.model), **given}
    derived = _TRAINERS[config.trainer].derive(config, given, reading, last)
    model, reading = derived.model, dataclasses.replace(reading, variants=derived.variants)
    if derived.needs_launcher:  # it gets a store of its own, because this one has no variants and refreshes the caches
        raise kohya.launcher_error(config, derived, reading, _beside(store, "-variants.hachimi"))

    def extract(**changes: Any) -> Summary:
        # The config and the command line say everything, so an option that they leave out is meant to be.
        explicit = DEFAULTS.keys() - {"address"} if follows else typed.keys()
        run = dataclasses.replace(options, without=("append",), **changes)
        return run_extract([path], store, model, reading, run, explicit=explicit, **caller)

    summary = dataclasses.replace(extract(overwrite=follows, no_exports=True), length_flag=derived.length_setting)
    if options.dry_run:
        return dataclasses.replace(summary, exports=[Refreshed(config.trainer, None, "due")])
    if follows:
        record_cache(root, file)
    with Caller(**caller).export_progress() as progress:
        result, plan = export(root, config.trainer, max_tokens=derived.max_tokens, replace=True, progress=progress)
    counts = result.written, result.unchanged, result.removed, result.bytes
    exports = [Refreshed(config.trainer, examples(plan.folders), "refreshed", *counts)]
    if len(export_records(root)) > 1:  # the user's other exports are refreshed as by any run, which replaces less
        exports += [each for each in extract().exports if (each.format, each.out) != (config.trainer, None)]
    for note in derived.notes:
        logger.info(note)
    return dataclasses.replace(summary, exports=exports)


def _config_file(path: str | os.PathLike[str]) -> Location:
    if not os.fspath(path):
        raise InputError("The config's name is empty. Name the file that you give the trainer.")
    if not (file := Location(path)).info().is_file:
        problem = "is a folder" if file.exists() else "does not exist"
        raise InputError(
            f"{file} {problem}. Name the file that you give the trainer as --config_file or --dataset_config. "
            "Without one, use `hachimi extract` and `hachimi export`."
        )
    return file


def _beside(name: str, ending: str) -> str:
    """The path with another ending. A URI keeps its settings."""
    path, mark, settings = name.partition("?") if is_uri(name) else (name, "", "")
    return posixpath.splitext(path.rstrip("/"))[0] + ending + mark + settings


def _last_run(root: Location, config: Location, *, overwrite: bool) -> tuple[Recipe | None, bool]:
    """The store's last run, and whether this one may replace its encoder and its rows.

    A store that `extract` made has other uses, so it is only brought up to date, and only if it holds this config.
    """
    if not list_versions(root):
        return None, True
    try:
        last = read_recipe(root, read_manifest(root, writing=True))
    except DamageError:
        if overwrite:
            return None, True
        raise StoreError(f"The record of {root} is damaged. Pass --overwrite, which keeps its embeddings.") from None
    if last and is_made_by_cache(root, last):
        return last, True
    if overwrite:
        return None, True
    if last and last.inputs == [str(config)] and not last.appended:
        return last, False
    raise StoreError(
        f"{root} holds the rows of other inputs than {config}, which this command would drop. Choose another --out, "
        "or pass --overwrite to replace them."
    )
