"""The files in `commands/`, which record the last run and the exports so that `hachimi update` can repeat them.

No row depends on them. Unlike a manifest, they are rewritten even by a run that changes no row.
"""

import contextlib
import dataclasses
import json
from typing import Any, TypeVar

from hachimi_ray.checkpoint.memo import digest
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import Manifest

T = TypeVar("T")


def command_file(root: Location, name: str) -> Location:
    return root / "commands" / f"{name}.json"


def list_commands(root: Location, prefix: str) -> list[Location]:
    names = (info.base_name for info in (root / "commands").list())
    return [root / "commands" / name for name in names if name.startswith(prefix) and name.endswith(".json")]


def write_command(file: Location, fields: dict[str, Any]) -> None:
    fields = json.loads(json.dumps(fields))  # hash it as a reader will see it
    data = json.dumps(fields | {"checksum": digest(fields)}, indent=1).encode()
    with contextlib.suppress(FileNotFoundError):
        if file.read() == data:
            return
    file.publish(data)


def read_command(file: Location, kind: type[T]) -> T | None:
    """The file as a dataclass, ignoring unknown fields. Returns None if it is missing or damaged."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        fields = json.loads(file.read())
        if fields.pop("checksum") == digest(fields):
            return kind(**{field.name: fields[field.name] for field in dataclasses.fields(kind)})  # type: ignore[arg-type]
    return None


def recorded_run(root: Location, manifest: Manifest) -> dict[str, Any] | None:
    """The inputs and options of the run that made this version, or None if it left no record."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        fields = json.loads(command_file(root, "extract").read())
        is_whole = fields.pop("checksum") == digest(fields)
        if is_whole and (fields["version"], fields["store_id"]) == (manifest.version, manifest.store_id):
            return dict(fields)
    return None
