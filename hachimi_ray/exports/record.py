"""The exports that were made from a store, which each later run refreshes."""

import dataclasses
import logging
import os
import shlex
from dataclasses import dataclass

from hachimi_ray.checkpoint.memo import digest
from hachimi_ray.errors import InputError
from hachimi_ray.location import Location, locate, redact
from hachimi_ray.store.commands import command_file, list_commands, read_command, write_command
from hachimi_ray.store.manifest import Manifest, list_versions

log = logging.getLogger(__name__)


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
        return command_file(root, f"export-{self.format}-{digest(self.out)[:12]}")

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
        write_command(record.file(root), dataclasses.asdict(record))
    except OSError as error:  # an export needs only to read the store
        log.warning("This export can't be recorded in the store (%s), so later runs will not refresh it.", error)


def export_records(root: Location) -> dict[Location, ExportRecord | None]:
    """What each file of a record holds, or None if it is damaged."""

    def read(file: Location) -> ExportRecord | None:
        fields, known = read_command(file), ExportRecord.__dataclass_fields__
        return ExportRecord(**{name: value for name, value in fields.items() if name in known}) if fields else None

    return {file: read(file) for file in list_commands(root, "export-")}


def recorded_exports(root: Location) -> list[ExportRecord]:
    return [record for record in export_records(root).values() if record]
