"""A store's recipe: the inputs and options that `hachimi update` runs again. Options are recorded by their fields."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from hachimi_ray.exports.stored import IN_MEMORY
from hachimi_ray.location import Location, is_uri
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions
from hachimi_ray.prompts.listing import expand_ranges, matches
from hachimi_ray.store.commands import command_file, read_command, write_command
from hachimi_ray.store.manifest import Manifest

ONE_OFF = ("append", "overwrite", "dry_run", "verify", "no_exports")  # the run options that apply only once


class InputGroup(TypedDict):
    """Inputs that are read with the same options. Each `--append` may add a group."""

    inputs: list[str]  # absolute paths, patterns and URIs
    with_settings: list[str]  # those that were given with credentials or connection settings, which are left out
    options: dict[str, Any]


class Inputs(NamedTuple):
    groups: list[InputGroup]
    appended: bool  # if so, the rows of an input that is gone stay in the store


@dataclass(frozen=True)
class Recipe:
    groups: list[InputGroup]
    appended: bool
    model: dict[str, Any]
    withheld: list[str]  # the model options that are left out, because they held a URI with credentials or settings
    run: dict[str, Any]
    version: int  # of the store after that run
    store_id: str
    store: str  # where it was at the time


def read_recipe(root: Location, manifest: Manifest) -> Recipe | None:
    """Returns None if the run that made this version left no record, as those of earlier releases did not."""
    recipe = read_command(command_file(root, "extract"), Recipe)
    return recipe if recipe and (recipe.version, recipe.store_id) == (manifest.version, manifest.store_id) else None


def write_recipe(root: Location, manifest: Manifest, inputs: Inputs, model: ModelOptions, run: RunOptions) -> None:
    fields = dataclasses.asdict(model)
    withheld = [name for name, value in fields.items() if _may_be_secret(value)]
    recipe = Recipe(
        groups=inputs.groups,
        appended=inputs.appended,
        model={name: value for name, value in fields.items() if name not in withheld},
        withheld=withheld,
        run={name: value for name, value in dataclasses.asdict(run).items() if name not in ONE_OFF},
        version=manifest.version,
        store_id=manifest.store_id,
        store=str(root),
    )
    write_command(command_file(root, "extract"), dataclasses.asdict(recipe))


def describe_copied_input(root: Location) -> str | None:
    """Notices a store that was copied or moved together with an input, and still refers to the original.

    Edits to the input that is now beside the store would otherwise go unseen.
    """
    recipe = read_command(command_file(root, "extract"), Recipe) if root.is_local else None
    if not recipe or is_uri(recipe.store) or recipe.store == str(root):
        return None
    for name in (name for group in recipe.groups for name in group["inputs"] if not is_uri(name)):
        copy = Location(os.path.normpath(os.path.join(root.path, os.path.relpath(name, recipe.store))))
        if os.path.realpath(copy.path) != os.path.realpath(name) and any(map(matches, expand_ranges(copy) or [copy])):
            return (
                f"{root} was copied or moved from {recipe.store}. Its input is still {name}, and not {copy}. "
                "Run `hachimi extract` once on the one that you mean, with the same options as before."
            )
    return None


def _may_be_secret(value: object) -> bool:
    texts = map(str, value if isinstance(value, tuple) else [value])
    return any(is_uri(text) and ("@" in text or "?" in text) for text in texts)


def groups_after(
    root: Location, kept: Manifest | None, given: Sequence[Any], options: InputOptions
) -> list[InputGroup]:
    """The inputs of a store once a run has read `given`. `kept` is the version that it appends to, if any."""
    items = (each for item in given for each in (item if _holds_paths(item) else [item]))
    locations = [Location(item) for item in items if isinstance(item, str | os.PathLike)]
    new = InputGroup(
        inputs=list(map(str, locations)),
        with_settings=[str(location) for location in locations if location.has_settings],
        options={name: list(value) if isinstance(value, tuple) else value for name, value in vars(options).items()},
    )
    recipe = read_recipe(root, kept) if kept else None
    return _merged([*(recipe.groups if recipe else groups_of_sources(kept) if kept else []), new])


def _holds_paths(item: object) -> bool:
    """Any other list holds prompts."""
    return isinstance(item, list | tuple) and all(isinstance(each, os.PathLike) for each in item)


def groups_of_sources(manifest: Manifest) -> list[InputGroup]:
    """What a manifest tells: the files that were read, but not the patterns and folders that they were found by."""
    return _merged(
        [
            InputGroup(inputs=[each.name], with_settings=[each.name] * each.has_settings, options=each.options)
            for each in manifest.sources
            if each.rows and each.kind not in IN_MEMORY
        ]
    )


def _merged(groups: list[InputGroup]) -> list[InputGroup]:
    """Joins neighbours that have the same options, so that a daily `--append` of one pattern adds nothing."""
    merged = []
    for options, same in itertools.groupby((group for group in groups if group["inputs"]), lambda g: g["options"]):
        inputs: dict[str, None] = {}
        with_settings: dict[str, None] = {}
        for group in same:
            inputs |= dict.fromkeys(group["inputs"])
            with_settings |= dict.fromkeys(group["with_settings"])
        merged.append(InputGroup(inputs=list(inputs), with_settings=list(with_settings), options=options))
    return merged
