"""The files in `commands/`: a record of each export, and in an earlier release's store also one of its last run.

No row depends on them, and they are rewritten in place.
"""

import contextlib
import json
import shlex
from typing import Any

from hachimi_ray.checkpoint.memo import digest
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import REPAIR, Manifest


def command_file(root: Location, name: str) -> Location:
    return root / "commands" / f"{name}.json"


def list_commands(root: Location, prefix: str) -> list[Location]:
    names = (info.base_name for info in (root / "commands").list())
    return [root / "commands" / name for name in names if name.startswith(prefix) and name.endswith(".json")]


def write_command(file: Location, fields: dict[str, Any]) -> None:
    if read_command(file) != fields:
        file.publish(json.dumps(fields | {"checksum": digest(fields)}, indent=1).encode())


def read_command(file: Location) -> dict[str, Any] | None:
    """Returns None if the file is missing or damaged."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        fields: dict[str, Any] = json.loads(file.read())
        if fields.pop("checksum") == digest(fields):
            return fields
    return None


def recorded_run(root: Location, manifest: Manifest) -> dict[str, Any] | None:
    """The inputs and options of the run that made this version, or None if it left no record."""
    if manifest.recipe:
        return manifest.recipe
    fields = read_command(command_file(root, "extract"))
    is_current = fields and (fields["version"], fields["store_id"]) == (manifest.version, manifest.store_id)
    return fields if is_current else None


def repair_advice(root: Location, manifest: Manifest) -> str:
    """The start of a sentence that says how to repair a damaged table or shard of the current version."""
    can_be_read_again = all(source.stamp for source in manifest.sources)  # unlike a list or Dataset
    if not (can_be_read_again and recorded_run(root, manifest)):
        return REPAIR
    command = shlex.join(["hachimi", "update", str(root), "--verify"])
    return f"Run `{command}`, or `hachimi extract --verify` with the store's inputs and options,"
