"""What the trainers' configs have in common: their syntax, their typed settings, and where their paths lead."""

import difflib
import json
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location, is_uri, locate, redact
from hachimi_ray.prompts.image_paths import is_relative, joined
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import printable
from hachimi_ray.prompts.streams import BOM, text_chunks

Table = dict[str, Any]

_MAX_BYTES = 16 << 20
_TYPE_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_JSON_CONFIG = re.compile(
    rf'{BOM}?\s*\{{\s*(?:"(?:general|datasets)"\s*:.*"(?:subsets|(?:image|video)_(?:directory|jsonl_file))"'
    r'|"job"\s*:.*"process"|[^{]*"train_data_dir")\s*:',
    re.DOTALL | re.IGNORECASE,
)


def is_json_config(start: str) -> bool:
    """Whether a JSON file that starts with this text is a trainer's config, and not a table of prompts."""
    return bool(_JSON_CONFIG.match(start))


def is_yaml(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def parse(file: Location, encoding: str) -> Table:
    """The keys are as the file spells them."""
    text = ""
    for chunk in text_chunks(file, encoding):
        if len(text := text + chunk) > _MAX_BYTES:
            raise InputError(f"{file} is over {_MAX_BYTES >> 20} MB, which is too large for a trainer's config.")
    text = text.removeprefix(BOM)
    language = "YAML" if is_yaml(file.name) else "JSON" if text.lstrip().startswith("{") else "TOML"
    parsers: dict[str, Callable[[str], Any]] = {"YAML": _from_yaml, "JSON": json.loads, "TOML": tomllib.loads}
    try:
        document = parsers[language](text)
    except (ValueError, RecursionError) as error:
        hint = " Write a Windows path in single quotes, or with forward slashes." if "\\" in text else ""
        hint = " If it is UTF-16, save it as UTF-8." if "\0" in text else hint
        raise InputError(f"{file} is not valid {language}: {error}.{hint}") from None
    if not isinstance(document, dict):
        raise InputError(
            f"{file} is {language}, but not a trainer's config. Name a file of prompts or a folder of images."
        )
    return document


def _from_yaml(text: str) -> Any:
    import yaml  # it is slow to import, and rarely needed

    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:  # its whole message quotes the line, which may hold a secret
        mark = getattr(error, "problem_mark", None)
        raise ValueError(f"see line {mark.line + 1}" if mark else "it holds a control character") from None


def table(value: Any, file: Location, name: str) -> Table:
    """A table of a dataset config, with its keys in lower case."""
    if not isinstance(value, dict):
        raise InputError(f"{file}: {name} must be a table of settings, under a heading such as [general].")
    return {str(key).lower(): each for key, each in value.items()}


def tables(parent: Table, key: str, file: Location) -> Iterator[Table]:
    if not (isinstance(found := parent.get(key), list) and found):
        heading = "[[datasets]]" if key == "datasets" else "[[datasets.subsets]]"
        raise InputError(f"{file} needs a list of {key}. Put each under the heading {heading}, with double brackets.")
    return (table(each, file, f"each of the {key}") for each in found)


def typed(values: Table, types: Mapping[str, Any], file: Location, where: str) -> Table:
    """The values of the keys in `types`, each of which must have its type."""
    found = {key: value for key, value in values.items() if key in types}
    for key, value in found.items():
        if type(value) is not types[key] and (type(value), types[key]) != (int, float):
            shown = "" if is_uri(repr(value)) else f", not {value!r}"
            raise InputError(f"{file}: {key} in {where} takes {_TYPE_NAMES[types[key]]}{shown}.")
        if isinstance(value, str) and ("\0" in value or printable(value) != value):
            raise InputError(f"{file}: {key} in {where} must be valid Unicode text without NUL characters.")
    return found


def note_unknown(key: str, known: Collection[str], trainer: str, file: Location, where: str, notices: Notices) -> None:
    """A key is an error if it looks like a misspelling of one that matters here. A newer trainer may have others."""
    problem = f"{key!r} in {where}, which is not a setting that {trainer} has there."
    if close := difflib.get_close_matches(key, known, n=1, cutoff=0.85):
        raise InputError(f"{file} has {problem} Did you mean {close[0]}?")
    notices.warn(f"ignored {problem}")


def resolve(config: Location, base_dir: str | None, path: str) -> Location:
    """The location of a path in the config. Without credentials or settings of its own, a URI takes those of
    `base_dir` or of the config, if it is in the same bucket."""
    if redact(path) != path:
        return Location(path)
    base = [Location(base_dir)] if base_dir else []
    whole = joined(str(base[0]) if base else "", path)
    return locate(whole, [*(each for each in base if each.has_settings), config]) or Location(whole)


def choose_base_dir(
    files: Sequence[Location], given: str | None, inputs: Iterable[str | None], outputs: Iterable[str | None] = ()
) -> str | None:
    """The folder that relative paths start from, or None if there are none. A URI keeps its credentials.

    Trainers start from the current folder. That of one of the config's `files` is used only if more of the paths exist
    there. `outputs` need not exist yet, so they only settle a tie.
    """
    groups = [[path for path in paths if path is not None and is_relative(path)] for paths in (inputs, outputs)]
    if not any(groups):
        return None
    if given is not None:
        return given if (folder := Location(given)).has_settings else str(folder)

    def existing(folder: str) -> list[int]:
        return [sum(resolve(files[0], folder, path).exists() for path in paths) for paths in groups]

    return max([str(Location(".")), *(str(file.parent) for file in files)], key=existing)


def base_dir_hint(path: str) -> str:
    return " (--base-dir names the folder that relative paths start from)" * is_relative(path)
