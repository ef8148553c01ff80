"""What a store records of the commands that made it, so that `hachimi update` can repeat them.

A run's inputs and options are its *recipe*, which is committed with the manifest. Each export has a file in
`commands/`, which is rewritten in place. So has the last run of an earlier release's store, and so has `hachimi cache`.
No row depends on them.
"""

import contextlib
import dataclasses
import itertools
import json
import logging
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from hachimi_ray.errors import InputError
from hachimi_ray.hashing import digest
from hachimi_ray.location import Location, is_uri, locate, redact
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions, as_flags, non_default
from hachimi_ray.prompts.listing import expand_ranges, matches
from hachimi_ray.store.manifest import IN_MEMORY, REPAIR, Manifest, list_versions, read_manifest

logger = logging.getLogger(__name__)

ONE_OFF = ("append", "overwrite", "dry_run", "verify", "no_exports", "without")  # the run options that apply only once
_PLACEMENT = ("batch_size", "actors", "gpus_per_actor", "address")  # they change no row, so alone they add no version


class InputGroup(TypedDict):
    """Inputs that are read with the same options. Each `--append` may add a group."""

    inputs: list[str]  # absolute paths, patterns and URIs
    with_settings: list[str]  # the inputs, and the --base-dir, whose credentials or connection settings are left out
    options: dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    """Options are recorded by their fields."""

    groups: list[InputGroup]
    appended: bool  # if so, the rows of an input that is gone stay in the store
    model: dict[str, Any]
    withheld: list[str]  # the options that are left out, because they held a URI with credentials or settings
    run: dict[str, Any]
    store: str  # where it was at the time

    @property
    def inputs(self) -> list[str]:
        return [name for group in self.groups for name in group["inputs"]]

    def commands(self, root: Location, renamed: Mapping[str, str | None] = {}, *, overwrite: bool = False) -> str:
        """A line for the shell that makes the store again. `renamed` replaces some paths, or with None drops them."""
        used = dict.fromkeys(name for group in self.groups for name in non_default(group["options"]))
        lines: list[str] = []
        for group in self.groups:
            options = non_default(group["options"])
            options |= {"base_dir": renamed[options["base_dir"]]} if options.get("base_dir") in renamed else {}
            options["without"] = [name for name in used if name not in options]
            options |= {"append": True} if lines else {"overwrite": overwrite}
            if inputs := [path for name in group["inputs"] if (path := renamed.get(name, name))]:
                flags = as_flags(self.model | self.run | options)
                lines.append(shlex.join(["hachimi", "extract", *inputs, f"--out={root}", *flags]))
        return " --no-exports && ".join(lines)


def recorded_run(root: Location, manifest: Manifest) -> dict[str, Any] | None:
    """The inputs and options of the run that made this version, or None if it was one of the first release."""
    if manifest.recipe:
        return manifest.recipe
    fields = _read_command(_command_file(root, "extract"))
    is_current = fields and (fields["version"], fields["store_id"]) == (manifest.version, manifest.store_id)
    return fields if is_current else None


def read_recipe(root: Location, manifest: Manifest) -> Recipe | None:
    fields = recorded_run(root, manifest)
    return Recipe(**{field.name: fields[field.name] for field in dataclasses.fields(Recipe)}) if fields else None


def last_groups(root: Location, manifest: Manifest) -> list[InputGroup]:
    """The inputs of this version. A manifest without a record tells the files, but not their patterns."""
    if recipe := read_recipe(root, manifest):
        return recipe.groups
    return [
        InputGroup(inputs=[each.name], with_settings=[each.name] * each.has_settings, options=each.options)
        for each in manifest.sources
        if each.rows and each.kind not in IN_MEMORY
    ]


def repeats_an_input(root: Location, manifest: Manifest, recipe: Recipe) -> bool:
    """Whether `recipe` names a path or pattern that the run of this version named, whatever that matches now."""
    return any(set(group["inputs"]) & set(recipe.inputs) for group in last_groups(root, manifest))


def repair_advice(root: Location, manifest: Manifest) -> str:
    """The start of a sentence that says how to repair a damaged table or shard of the current version."""
    can_be_read_again = all(source.stamp for source in manifest.sources)  # unlike a list or Dataset
    if not (can_be_read_again and recorded_run(root, manifest)):
        return REPAIR
    command = shlex.join(["hachimi", "update", str(root), "--verify"])
    return f"Run `{command}`, or `hachimi extract --verify` with the store's inputs and options,"


def flattened(given: Sequence[Any]) -> list[Any]:
    """The inputs of `extract`, with the paths of each list of `Path` objects. Any other list holds prompts."""

    def holds_paths(item: Any) -> bool:
        return isinstance(item, list | tuple) and bool(item) and all(isinstance(each, os.PathLike) for each in item)

    return [each for item in given for each in (item if holds_paths(item) else [item])]


def input_group(given: Sequence[Any], options: InputOptions) -> InputGroup:
    """The paths among the inputs of `extract`."""
    locations = [Location(item) for item in flattened(given) if isinstance(item, str | os.PathLike)]
    with_settings = [str(location) for location in locations if location.has_settings]
    return group_with(InputGroup(inputs=list(map(str, locations)), with_settings=with_settings, options={}), options)


def group_with(group: InputGroup, options: InputOptions) -> InputGroup:
    fields = _as_json(options) | {"base_dir": (folder := options.base_dir and redact(options.base_dir))}
    secret = [folder] if folder and folder != options.base_dir else []
    return InputGroup(inputs=group["inputs"], with_settings=group["with_settings"] + secret, options=fields)


def make_recipe(
    root: Location, groups: list[InputGroup], appended: bool, model: ModelOptions, run: RunOptions
) -> Recipe:
    withheld = [name for name, value in (vars(model) | vars(run)).items() if _holds_secret(value)]

    def recorded(options: ModelOptions | RunOptions) -> dict[str, Any]:
        return {name: value for name, value in _as_json(options).items() if name not in (*withheld, *ONE_OFF)}

    return Recipe(_merged(groups), appended, recorded(model), withheld, recorded(run), str(root))


def is_recorded(root: Location, manifest: Manifest, recipe: Recipe) -> bool:
    """Whether `hachimi update` would already repeat this run, so that a run that changes no row need not commit."""
    if not recipe.groups:
        return True
    old = read_recipe(root, manifest)
    if not old or old.inputs != recipe.inputs or _copied_inputs(root, old):
        return False
    pairs = zip(_options_by_input(old), _options_by_input(recipe), strict=True)
    if not all(has_same_options(*pair) for pair in pairs):
        return False
    # After an --append that adds nothing, `update` loses no row if it stops at every input that is gone.
    is_harmless = recipe.appended and {source.name for source in manifest.sources} <= set(recipe.inputs)
    return _decisive_options(old) == _decisive_options(recipe) and (old.appended == recipe.appended or is_harmless)


def _decisive_options(recipe: Recipe) -> dict[str, Any]:
    options = non_default(recipe.model | recipe.run) | dict.fromkeys(recipe.withheld)
    return {name: value for name, value in options.items() if name not in _PLACEMENT}


def has_same_options(then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Of two inputs that gave the same rows. Earlier releases recorded `first` where --caption-lines was left out."""
    then, now = ({"variants": 1} | non_default(options) for options in (then, now))
    return then in (now, {"caption_lines": "first"} | now)


def _options_by_input(recipe: Recipe) -> Iterable[dict[str, Any]]:
    return (group["options"] for group in recipe.groups for _ in group["inputs"])


def describe_copied_input(root: Location) -> str | None:
    """Notices a store that was copied or moved together with an input, and still refers to the original.

    Edits to the input that is now beside the store would otherwise go unseen.
    """
    recipe = read_recipe(root, read_manifest(root)) if root.is_local else None
    if not recipe or not (copies := _copied_inputs(root, recipe)):
        return None
    name = next(iter(copies))
    return (
        f"{root} was copied or moved from {recipe.store}. Its input is still {name}, and not {copies[name]}. "
        f"To use the latter, run `{recipe.commands(root, copies)}`. "
        f"To keep the former, run `{recipe.commands(root)}`."
    )


def _copied_inputs(root: Location, recipe: Recipe) -> dict[str, str]:
    """For each input and --base-dir, what is in the same place relative to the store now, if that is another file."""
    if not root.is_local or is_uri(recipe.store) or recipe.store == str(root):
        return {}
    copies: dict[str, str] = {}
    for name in (*recipe.inputs, *filter(None, (group["options"].get("base_dir") for group in recipe.groups))):
        if is_uri(name) or not (copies or name in recipe.inputs):
            continue
        copy = Location(os.path.normpath(os.path.join(root.path, os.path.relpath(name, recipe.store))))
        if os.path.realpath(copy.path) != os.path.realpath(name) and any(map(matches, expand_ranges(copy) or [copy])):
            copies[name] = copy.path
    return copies


def resuming_arguments(given: Sequence[Any], values: Mapping[str, Any]) -> list[str] | None:
    """The arguments of `hachimi extract` that repeat a run with these options, except for --out.

    Returns None if an input exists only in memory, or if a URI contains a secret.
    """
    if not all(isinstance(each, str | os.PathLike) for each in given):
        return None
    arguments = [str(each) if is_uri(str(each)) else str(Location(each)) for each in given] + as_flags(values)
    return None if _holds_secret(tuple(arguments)) else arguments


def _as_json(options: InputOptions | ModelOptions | RunOptions) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in vars(options).items()}


def _holds_secret(value: object) -> bool:
    return any(redact(text) != text for text in map(str, value if isinstance(value, tuple) else [value]))


def _merged(groups: list[InputGroup]) -> list[InputGroup]:
    """Joins neighbours that have the same options, so that a daily `--append` of one pattern adds nothing."""
    merged = []
    for _, run in itertools.groupby((each for each in groups if each["inputs"]), lambda g: non_default(g["options"])):
        same = list(run)
        inputs = dict.fromkeys(name for group in same for name in group["inputs"])
        with_settings = dict.fromkeys(name for group in same for name in group["with_settings"])
        merged.append(InputGroup(inputs=list(inputs), with_settings=list(with_settings), options=same[0]["options"]))
    return merged


@dataclass(frozen=True)
class ExportRecord:
    format: str
    out: str | None  # None means beside the images. A folder in the store is relative, so that it moves along.
    has_settings: bool  # `out` had credentials or connection settings, which are left out
    max_tokens: int | None
    address: str | None
    store: str  # where the store was at the time
    store_id: str
    dialect: str | None = None  # one with weights that the user chose to export, though the trainer reads it as text

    def file(self, root: Location) -> Location:
        """A later export of the same format to the same folder replaces it."""
        return _command_file(root, f"export-{self.format}-{digest(self.out)[:12]}")

    @property
    def is_inside(self) -> bool:
        return (self.out or "").startswith("./")

    def folder(self, root: Location) -> str | None:
        return f"{root}/{self.out[2:]}" if self.out and self.is_inside else self.out

    def locate(self, root: Location) -> Location | None:
        """The folder, with the store's credentials and settings if it is in the same bucket."""
        if (name := self.folder(root)) is None:
            return None
        if not (folder := locate(name, [root])) and self.has_settings:
            raise InputError("Its URI had credentials or settings, which are never stored. Add them to --out.")
        return folder or Location(name)

    def is_of_original(self, root: Location) -> bool:
        """Whether it belongs to another store, which `root` was copied from. If that can't be seen, it may."""
        if self.is_inside or self.store == str(root):
            return False
        if not (earlier := locate(self.store, [root])):
            return True
        is_link = earlier.is_local and root.is_local and os.path.realpath(earlier.path) == os.path.realpath(root.path)
        return not is_link and bool(list_versions(earlier))

    def command(self, root: Location, *, overwrite: bool = False) -> str:
        flags = {"--format": self.format, "--out": self.folder(root), "--max-tokens": self.max_tokens}
        words = (word for flag, value in flags.items() if value for word in (flag, str(value)))
        return shlex.join(["hachimi", "export", str(root), *words, *["--overwrite"] * overwrite])


def record_export(
    root: Location,
    manifest: Manifest,
    format: str,
    out: Location | None,
    max_tokens: int | None,
    address: str | None,
    dialect: str | None = None,
) -> None:
    name = None if out is None else str(out)
    if name and name.startswith(f"{root}/"):
        name = "." + name.removeprefix(str(root))
    has_settings, address = bool(out and out.has_settings), address and redact(address)
    record = ExportRecord(format, name, has_settings, max_tokens, address, str(root), manifest.store_id, dialect)
    try:
        _write_command(record.file(root), dataclasses.asdict(record))
    except OSError as error:  # an export needs only to read the store
        logger.warning("This export can't be recorded in the store (%s), so later runs will not refresh it.", error)


def export_records(root: Location) -> dict[Location, ExportRecord | None]:
    """What each file of a record holds, or None if it is damaged."""

    def read(file: Location) -> ExportRecord | None:
        fields, known = _read_command(file), ExportRecord.__dataclass_fields__
        return ExportRecord(**{name: value for name, value in fields.items() if name in known}) if fields else None

    files = (root / "commands" / info.base_name for info in (root / "commands").list())
    return {file: read(file) for file in files if file.name.startswith("export-") and file.name.endswith(".json")}


def recorded_exports(root: Location) -> list[ExportRecord]:
    return [record for record in export_records(root).values() if record]


def record_cache(root: Location, config: Location) -> None:
    _write_command(_command_file(root, "cache"), {"inputs": [str(config)]})


def is_made_by_cache(root: Location, recipe: Recipe) -> bool:
    """Whether `hachimi cache` made the store, and no other run has given it other inputs since."""
    return _read_command(_command_file(root, "cache")) == {"inputs": recipe.inputs}


def _command_file(root: Location, name: str) -> Location:
    return root / "commands" / f"{name}.json"


def _write_command(file: Location, fields: dict[str, Any]) -> None:
    if _read_command(file) != fields:
        file.publish(json.dumps(fields | {"checksum": digest(fields)}, indent=1).encode())


def _read_command(file: Location) -> dict[str, Any] | None:
    """Returns None if the file is missing or damaged."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        fields: dict[str, Any] = json.loads(file.read())
        if fields.pop("checksum") == digest(fields):
            return fields
    return None
