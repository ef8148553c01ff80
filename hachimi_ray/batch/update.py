"""`hachimi update`: repeats a store's last run on its inputs as they are now."""

import dataclasses
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from hachimi_ray.batch.context import open_run, store_location
from hachimi_ray.batch.older_store import guess_recipe, require_same_tokenizer
from hachimi_ray.batch.recipe import InputGroup, Inputs, Recipe, describe_copied_input, read_recipe
from hachimi_ray.batch.run import Summary, run_steps
from hachimi_ray.batch.stage.pool import OnProgress
from hachimi_ray.batch.steps.read import Input, file_input, with_input_defaults
from hachimi_ray.errors import InputError, StoreError
from hachimi_ray.exports.plan import examples
from hachimi_ray.exports.stored import IN_MEMORY, reachable_sources
from hachimi_ray.location import Location, locate
from hachimi_ray.options import InputOptions, ModelOptions, Options, RunOptions, flag_name
from hachimi_ray.prompts.listing import STORE_FILE, expand_ranges, is_pattern, matches
from hachimi_ray.prompts.sources import Source, check_options, sources_at
from hachimi_ray.store.manifest import Manifest, read_manifest

logger = logging.getLogger(__name__)

O = TypeVar("O", bound=Options)  # noqa: E741


class Updated(NamedTuple):
    root: Location
    store_id: str  # before the run
    summary: Summary


def update_store(
    store: str | os.PathLike[str],
    changes: Mapping[str, Any],
    *,
    on_progress: OnProgress = lambda done, total: None,
    edits_in_process: bool = False,
) -> Updated:
    """`changes` holds options of `extract`, which replace the recorded ones."""
    started = time.monotonic()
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
    recorded = read_recipe(root, manifest)
    recipe = recorded or guess_recipe(root, manifest, changes)
    if missing := [flag_name(name) for name in recipe.withheld if name not in changes]:
        raise StoreError(
            f"{root} does not record {' and '.join(missing)}, because a URI's credentials and settings are never "
            "stored. Pass the same value as before."
        )
    model, options = _options(ModelOptions, recipe.model, changes), _options(RunOptions, recipe.run, changes)
    if not recorded and "tokenizer" not in changes:
        require_same_tokenizer(root, manifest, model)
    if options.address and "address" not in changes and options.address != "local":
        logger.info(f"The last run had --address {options.address}. To run on this machine, pass --address local.")
    if _must_keep_rows(root, manifest, recipe):
        if options.overwrite:
            raise StoreError("--overwrite needs all of the store's inputs. Run `hachimi extract` on those that remain.")
        options = dataclasses.replace(options, append=True)
    inputs, groups = _find_inputs(root, manifest, recipe, model, changes)
    with open_run(root, model, InputOptions(**groups[-1]["options"]), options, started) as run:
        if run.base.version != manifest.version:
            raise StoreError(f"Another run has just changed {root}. Run `hachimi update` again.")
        again = Inputs(groups, recipe.appended or bool(changes.get("append")))
        return Updated(root, manifest.store_id, run_steps(run, inputs, again, None, on_progress, edits_in_process))


def _options(kind: type[O], recorded: Mapping[str, Any], changes: Mapping[str, Any]) -> O:
    names = {field.name for field in dataclasses.fields(kind)}
    if unknown := sorted(recorded.keys() - names):
        raise StoreError(f"The store's last run had {flag_name(unknown[0])}, which this release lacks. Upgrade it.")
    return kind(**{**recorded, **{name: value for name, value in changes.items() if name in names}})


def _must_keep_rows(root: Location, manifest: Manifest, recipe: Recipe) -> bool:
    """Whether the store has rows that can't be read again but should stay, which only `--append` achieves."""
    present = reachable_sources(manifest, [root]) if recipe.appended else None
    kept = [
        source.name
        for number, source in enumerate(manifest.sources)
        if source.rows and (source.kind in IN_MEMORY or (present is not None and number not in present))
    ]
    if kept:
        logger.warning(
            f"These inputs can't be read again, so their rows stay as they are: {examples(kept)}. As with --append, "
            "this run can add new inputs, but stops at one that was edited."
        )
    return bool(kept)


def _find_inputs(
    root: Location, manifest: Manifest, recipe: Recipe, model: ModelOptions, changes: Mapping[str, Any]
) -> tuple[list[Input], list[InputGroup]]:
    """The inputs that the recorded paths and patterns give today, and the groups to record in turn."""
    known = {source.name: (number, source) for number, source in enumerate(manifest.sources)}
    own = re.compile(f"{re.escape(str(root))}/(?:{STORE_FILE})")  # a shell pattern may have matched these
    inputs: dict[str, Input] = {}
    groups: list[InputGroup] = []
    for group in recipe.groups:
        reading = _options(InputOptions, group["options"], changes)
        sources: list[tuple[Source, InputOptions]] = []
        for location in _locations(root, group, skip_missing=recipe.appended):
            options = reading
            if str(location) in known and not reading.base_dir:  # the configs of one run may each have their own
                options = dataclasses.replace(reading, base_dir=known[str(location)][1].options.get("base_dir"))
            if not own.fullmatch(str(location)):
                sources += [(source, options) for source in sources_at(location, options)]
        if sources and any(field.name in changes for field in dataclasses.fields(InputOptions)):
            check_options([source for source, _ in sources], reading)
        found = [file_input(*each) for each in sources]
        for each in found:
            # --append does not add a file again that it finds through a link.
            is_local = recipe.appended and each.location and each.location.is_local and each.name not in known
            inputs.setdefault(os.path.realpath(each.name or "") if is_local else each.name or "", each)
        groups.append({**group, "options": dataclasses.asdict(with_input_defaults(found, reading))})
    if not inputs:
        raise InputError(f"None of the inputs of {root} is where it was. Run `hachimi extract` on them once.")
    if not recipe.appended:
        return list(inputs.values()), groups
    # Appended rows keep their order, and new inputs come last.
    return sorted(inputs.values(), key=lambda each: known.get(each.name or "", [len(known)])[0]), groups


def _locations(root: Location, group: InputGroup, *, skip_missing: bool) -> Iterator[Location]:
    for name in group["inputs"]:
        location = locate(name, [root]) or (None if name in group["with_settings"] else Location(name))
        if skip_missing:
            yield from filter(matches, expand_ranges(location) or [location]) if location else ()
        elif not location:
            raise InputError(
                f"The input {name} was given with credentials or settings, which are never stored. "
                "Run `hachimi extract` with its full URI."
            )
        elif not is_pattern(location) and not location.exists():
            raise InputError(f"The input {name} is gone. If it has moved, run `hachimi extract` on it there once.")
        else:
            yield location
