"""`hachimi update`: `extract` with the arguments that the store has recorded, on its inputs as they are now."""

import dataclasses
import logging
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from hachimi_ray.batch.context import open_run, store_location
from hachimi_ray.batch.run import Caller, Summary, run_steps
from hachimi_ray.batch.steps.read import Input, file_input, is_own_file, with_input_defaults
from hachimi_ray.errors import ChangedInputError, InputError, StoreError
from hachimi_ray.exports.plan import examples
from hachimi_ray.location import Location, locate
from hachimi_ray.options import DEFAULTS, InputOptions, ModelOptions, Options, RunOptions, flag_name
from hachimi_ray.prompts.listing import expand_ranges, is_pattern, matches
from hachimi_ray.prompts.sources import Source, check_options, sources_at
from hachimi_ray.store.manifest import IN_MEMORY, Manifest, read_manifest
from hachimi_ray.store.record import InputGroup, Recipe, describe_copied_input, group_with, make_recipe, read_recipe

logger = logging.getLogger(__name__)

O = TypeVar("O", bound=Options)  # noqa: E741


def update_store(store: str | os.PathLike[str], changes: Mapping[str, Any], **caller: Any) -> Summary:
    """`changes` holds options of `extract`, which replace the recorded ones. `caller` has the fields of `Caller`."""
    started, asked = time.monotonic(), Caller(**caller)
    if not os.fspath(store):
        raise InputError("The store's name is empty. Give the folder that was the --out of `hachimi extract`.")
    root = store_location(store)
    manifest = read_manifest(root, writing=True)
    if all(source.kind in IN_MEMORY for source in manifest.sources):
        raise StoreError(
            f"{root} was made from a Python list or a Ray Dataset, which can't be read again. Call `extract()` again."
        )
    if problem := describe_copied_input(root):
        raise InputError(problem)
    changes = {name: DEFAULTS[name] for name in _options(RunOptions, {}, changes).without} | dict(changes)
    if not (last := read_recipe(root, manifest)):
        raise StoreError(
            f"{root} has no record of its last run, which is usual for a store from the first release. Run "
            "`hachimi extract` once with its inputs and options: only what the store lacks is encoded."
        )
    secret = ["base_dir" for group in last.groups if group["options"].get("base_dir") in group["with_settings"]]
    if missing := [flag_name(name) for name in (*last.withheld, *secret[:1]) if name not in changes]:
        raise StoreError(
            f"{root} does not record {' and '.join(missing)}, because a URI's credentials and settings are never "
            "stored. Pass the same value as before."
        )
    model, options = _options(ModelOptions, last.model, changes), _options(RunOptions, last.run, changes)
    if options.address and "address" not in changes and options.address != "local":
        logger.info(f"The last run had --address {options.address}. To run on this machine, pass `--without address`.")
    inputs, groups = _find_inputs(root, manifest, last, changes)
    recipe = make_recipe(root, groups, last.appended or options.append, model, options)
    if gone := _rows_to_keep(root, manifest, last, inputs):
        if options.overwrite:
            raise StoreError(
                f"--overwrite needs all of the store's inputs. {_drop(root, recipe, gone, overwrite=True)}"
            )
        # A list has no later state to differ from. A file may have been deleted on purpose, or moved and edited.
        files = [each.name for each in manifest.sources if each.name in gone and each.kind not in IN_MEMORY]
        if files and not options.append:
            raise StoreError(
                f"{root} holds rows of inputs that are gone, so they may be stale: {examples(files)}. To keep those "
                f"rows as they are, add --append. {_drop(root, recipe, gone)} {_if_moved(root, recipe)}"
            )
        logger.info(f"The rows of {examples(gone)} stay as they are.")
        options = dataclasses.replace(options, append=True)
    # Each input is read with its own recorded options, so none is left out.
    explicit = {*changes, *last.model, *(field.name for field in dataclasses.fields(InputOptions))}
    with open_run(
        root, model, _options(InputOptions, groups[-1]["options"], changes), options, started, asked.in_process
    ) as run:
        if run.base.version != manifest.version:
            raise StoreError(f"Another run has just changed {root}. Run the same command again.")
        recipe = make_recipe(root, groups, recipe.appended, run.model, options)
        try:
            return run_steps(run, inputs, recipe, explicit, None, asked)
        except ChangedInputError as error:
            if not gone:
                raise
            raise StoreError(
                f"{error.name} has changed, and {root} can't take up an edit while it keeps the rows of inputs that "
                f"can't be read again. {_drop(root, recipe, gone)}"
            ) from None


def _options(kind: type[O], recorded: Mapping[str, Any], changes: Mapping[str, Any]) -> O:
    names = {field.name for field in dataclasses.fields(kind)}
    if unknown := sorted(recorded.keys() - names):
        raise StoreError(f"The store's last run had {flag_name(unknown[0])}, which this release lacks. Upgrade it.")
    return kind(**{**recorded, **{name: value for name, value in changes.items() if name in names}})


def _rows_to_keep(root: Location, manifest: Manifest, recipe: Recipe, inputs: list[Input]) -> list[str]:
    """The sources whose rows can't be read again. Only `--append` keeps them."""
    found = {each.name for each in inputs}

    def is_gone(name: str) -> bool:
        return recipe.appended and name not in found and not (locate(name, [root]) or Location(name)).exists()

    return [each.name for each in manifest.sources if each.rows and (each.kind in IN_MEMORY or is_gone(each.name))]


def _drop(root: Location, recipe: Recipe, gone: list[str], *, overwrite: bool = False) -> str:
    absent = [name for name in recipe.inputs if not any(_existing(locate(name, [root]) or Location(name)))]
    command = recipe.commands(root, dict.fromkeys(absent), overwrite=overwrite)
    return f"To drop the rows of {examples(gone)} and read the others again, run `{command}`."


def _existing(location: Location) -> Iterator[Location]:
    return filter(matches, expand_ranges(location) or [location])


def _find_inputs(
    root: Location, manifest: Manifest, recipe: Recipe, changes: Mapping[str, Any]
) -> tuple[list[Input], list[InputGroup]]:
    """The inputs that the recorded paths and patterns give today, and the groups to record in turn."""
    known = {source.name: (number, source) for number, source in enumerate(manifest.sources)}
    inputs: dict[str, Input] = {}
    groups: list[InputGroup] = []
    for group in recipe.groups:
        reading = _options(InputOptions, group["options"], changes)
        sources: list[tuple[Source, InputOptions]] = []
        for location in _locations(root, recipe, group):
            options = reading
            if str(location) in known and not reading.base_dir:  # the configs of one run may each have their own
                options = dataclasses.replace(reading, base_dir=known[str(location)][1].options.get("base_dir"))
            if not is_own_file(root, str(location)):
                sources += [(source, options) for source in sources_at(location, options)]
        if sources and any(field.name in changes for field in dataclasses.fields(InputOptions)):
            check_options([source for source, _ in sources], reading)
        found = [file_input(*each) for each in sources]
        for each in found:
            # --append does not add a file again that it finds through a link.
            is_local = recipe.appended and each.location and each.location.is_local and each.name not in known
            inputs.setdefault(os.path.realpath(each.name or "") if is_local else each.name or "", each)
        groups.append(group_with(group, with_input_defaults(found, reading)))
    if not inputs:
        raise InputError(f"None of the inputs of {root} is where it was. {_if_moved(root, recipe)}")
    if not recipe.appended:
        return list(inputs.values()), groups
    # Appended rows keep their order, and new inputs come last.
    return sorted(inputs.values(), key=lambda each: known.get(each.name or "", [len(known)])[0]), groups


def _locations(root: Location, recipe: Recipe, group: InputGroup) -> Iterator[Location]:
    for name in group["inputs"]:
        if not (location := locate(name, [root])) and name in group["with_settings"]:
            raise InputError(
                f"The input {name} was given with credentials or settings, which are never stored. "
                f"Add them to its URI in `{recipe.commands(root)}`."
            )
        location = location or Location(name)
        if recipe.appended:
            yield from _existing(location)
        elif not is_pattern(location) and not location.exists():
            raise InputError(f"The input {name} is gone. {_if_moved(root, recipe)}")
        else:
            yield location


def _if_moved(root: Location, recipe: Recipe) -> str:
    return f"After a move, put the new path in `{recipe.commands(root)}`."
