"""Resolves a path, a URI or a hub id to local files."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from hachimi_ray.checkpoint.fetch.hub import FILE_SCHEME, Snapshot, fetch_from_hub, fetch_hub_file, fetch_snapshot
from hachimi_ray.checkpoint.formats.folder_layout import WEIGHT_SUFFIXES
from hachimi_ray.errors import CheckpointError

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(@\S+)?", re.ASCII)


@dataclass(frozen=True)
class Fetched:
    path: Path
    name: str  # for messages: where it came from, without credentials
    snapshot: Snapshot | None = None  # if it came from the hub
    left_out: tuple[str, ...] = ()  # the loose weight files of a remote folder that were not fetched

    def __truediv__(self, part: str) -> "Fetched":
        return Fetched(self.path / part, f"{self.name.rstrip('/')}/{part}".rstrip("/"), self.snapshot)


def fetch_model(
    text: str,
    flag: str,
    snapshots: Sequence[Snapshot] = (),
    *,
    tokenizers_only: bool = False,
    vet: Callable[[Fetched], None] = lambda model: None,
) -> Fetched:
    """`vet` sees a hub model once its index has arrived, and may raise to save the download of its weights."""
    for snapshot in snapshots:
        if (snapshot.name, snapshot.tokenizers_only) == (text, tokenizers_only):
            return Fetched(fetch_snapshot(snapshot), text, snapshot, snapshot.left_out)
    _refuse_web_address(text, flag)
    if text.startswith(FILE_SCHEME):
        return Fetched(fetch_hub_file(text, encoders_only=True), text)
    if "://" in text:
        # Imported here, so that local models need no pyarrow.
        from hachimi_ray.checkpoint.fetch.object_storage import fetch_checkpoint
        from hachimi_ray.location import Location

        where = Location(text)
        if not where.is_local:
            copy, left_out = fetch_checkpoint(where, tokenizers_only=tokenizers_only)
            return Fetched(copy, str(where), left_out=left_out)
        text = where.path
    if os.path.exists(path := os.path.expanduser(text)):
        return Fetched(Path(path).absolute(), text)
    if _HUB_ID.fullmatch(text) and not text.endswith(WEIGHT_SUFFIXES):
        folder, snapshot = fetch_from_hub(text, tokenizers_only, lambda folder: vet(Fetched(folder, text)))
        return Fetched(folder, text, snapshot, snapshot.left_out)
    raise CheckpointError(
        f"{flag} {text} does not exist. Give a path, a URI such as s3://bucket/key, or a hub id (owner/name)."
    )


def fetch_file_option(text: str, flag: str) -> Fetched:
    """For an option that names one file: a path or a URI."""
    _refuse_web_address(text, flag)
    if text.startswith(FILE_SCHEME):
        return Fetched(fetch_hub_file(text, encoders_only=False), text)
    if "://" in text:
        from hachimi_ray.checkpoint.fetch.object_storage import fetch_file
        from hachimi_ray.location import Location

        where = Location(text)
        if not where.is_local:
            return Fetched(fetch_file(where), str(where))
        text = where.path
    if os.path.isdir(path := os.path.expanduser(text)):
        raise CheckpointError(f"{flag} {text} is a folder. Name the .safetensors file in it.")
    if not os.path.exists(path):
        raise CheckpointError(
            f"{flag} {text} does not exist. Give a path, s3://bucket/key or {FILE_SCHEME}owner/name/file."
        )
    return Fetched(Path(path).absolute(), text)


def _refuse_web_address(text: str, flag: str) -> None:
    if text.lower().startswith(("http://", "https://")):
        raise CheckpointError(f"{flag} does not accept a web address. Download the file and give its path.")
