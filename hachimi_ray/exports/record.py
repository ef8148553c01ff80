"""The exports that were made from a store, which `hachimi update` refreshes."""

import dataclasses
import logging
import shlex
from dataclasses import dataclass

from hachimi_ray.checkpoint.memo import digest
from hachimi_ray.location import Location
from hachimi_ray.store.commands import command_file, list_commands, read_command, write_command
from hachimi_ray.store.manifest import Manifest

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

    def file(self, root: Location) -> Location:
        """A later export of the same format to the same folder replaces it."""
        return command_file(root, f"export-{self.format}-{digest(self.out)[:12]}")

    @property
    def is_inside(self) -> bool:
        return (self.out or "").startswith("./")

    def folder(self, root: Location) -> str | None:
        return f"{root}/{self.out[2:]}" if self.out and self.is_inside else self.out

    def command(self, root: Location) -> str:
        flags = {"--format": self.format, "--out": self.folder(root), "--max-tokens": self.max_tokens}
        words = (word for flag, value in flags.items() if value for word in (flag, str(value)))
        return shlex.join(["hachimi", "export", str(root), *words])


def record_export(
    root: Location, manifest: Manifest, format: str, out: Location | None, max_tokens: int | None, address: str | None
) -> None:
    name = None if out is None else str(out)
    if name and name.startswith(f"{root}/"):
        name = "." + name.removeprefix(str(root))
    has_settings = bool(out and out.has_settings)
    record = ExportRecord(format, name, has_settings, max_tokens, address, str(root), manifest.store_id)
    try:
        write_command(record.file(root), dataclasses.asdict(record))
    except OSError as error:  # an export needs only to read the store
        log.warning("This export can't be recorded in the store (%s), so `hachimi update` will not refresh it.", error)


def recorded_exports(root: Location) -> list[ExportRecord]:
    records = []
    for file in list_commands(root, "export-"):
        if record := read_command(file, ExportRecord):
            records.append(record)
        else:
            log.warning("%s is damaged, so its export is not refreshed. Run that export again.", file)
    return records
