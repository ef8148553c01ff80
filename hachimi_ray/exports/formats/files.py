"""One safetensors file per row, with `text_embeds` [1, L, D] and the family's other outputs."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING
from urllib.parse import quote

import pyarrow as pa
import safetensors.numpy

from hachimi_ray.errors import InputError
from hachimi_ray.exports.disk_dict import DiskDict
from hachimi_ray.exports.plan import (
    ExportPlan,
    are_distinct,
    inside,
    is_too_long,
    read_safetensors_header,
    refuse_repeats,
    stays_inside,
)
from hachimi_ray.exports.sync import carry_out, find_changes
from hachimi_ray.exports.view import DIFFUSERS_NAMES, TABLES, Output, StoreView
from hachimi_ray.families.family import POOLED, TEXT, TOKEN_IDS
from hachimi_ray.location import Location
from hachimi_ray.prompts.image_paths import is_image
from hachimi_ray.store.manifest import IN_MEMORY
from hachimi_ray.store.read.rows import Place, Row
from hachimi_ray.workers import in_threads

if TYPE_CHECKING:
    from hachimi_ray.store.read.dataset import Store

log = logging.getLogger(__name__)

FAMILIES = None
SUFFIX = ".safetensors"


def plan(stored: StoreView, out: Location, max_tokens: int | None) -> ExportPlan:
    join, numbered, outputs = inside(out), not _ids_can_name_files(stored), DiskDict[Output]()
    if numbered:
        refuse_repeats(_rows(stored, numbered))
    for row in _rows(stored, numbered):
        file = join(_name(row.id))
        if outputs.add(file, stored.output(file, stored.places(row, max_tokens), rows=[row])):
            raise InputError(f"An id and its percent-encoded form would both become {file}. Change one of them.")
    if numbered:
        log.warning(
            "An image has several rows, or its path is too long for a file name, so the files of rows whose id is "
            "an image are named by row number. To name them by id, extract with an --id-column that is unique."
        )
    stem = "<row number>" if numbered else "<id>"
    names = " and ".join(f"{name} is `{DIFFUSERS_NAMES[name]}`" for name in stored.layout.outputs)
    settings = f"Load a row with safetensors.torch.load_file({stem} + {SUFFIX!r}). In diffusers, {names}."
    return ExportPlan([out], outputs, _write, SUFFIX, _read_label, settings, nested=True)


def _ids_can_name_files(stored: StoreView) -> bool:
    def ids() -> Iterator[str]:
        return (id for table in stored.rows.tables(["id"]) for id in table["id"].to_pylist())

    # Percent-encoding turns a character into at most 12 bytes, so short ids need no closer look.
    return not any(len(id) > 20 and is_too_long(_name(id)) for id in ids()) and are_distinct(ids())


def _rows(stored: StoreView, numbered: bool) -> Iterator[Row]:
    """With `numbered`, a row whose id was taken from a table's image column has its row number instead."""
    for row in stored.rows:
        source = stored.manifest.sources[row.source]
        by_default = (
            stored.manifest.image_ids and source.kind in (*TABLES, *IN_MEMORY) and not source.options["id_column"]
        )
        yield row._replace(id=str(row.number)) if numbered and by_default and is_image(row.id) else row


def write_numbered(store: Store | str | os.PathLike[str], out_dir: str | os.PathLike[str], pad_width: int) -> int:
    """Writes 00000.safetensors and so on, one per row, replacing embeddings of those names. Returns the row count.

    Files with higher numbers, left by an earlier and longer list, are removed if they hold only embeddings.
    """
    stored = (
        StoreView(Location(store)) if isinstance(store, str | os.PathLike) else StoreView(store._root, store.version)
    )
    out, outputs, count = Location(out_dir), DiskDict[Output](), len(stored.rows)
    refuse_other_numbered_files(out_dir, pad_width, count)
    for row in stored.rows:
        file = out / _numbered_name(row.number, pad_width)
        outputs[file] = stored.output(file, row.places[0], rows=[row])
    # This function owns only the numbered names. Other exported files stay, even those of this store.
    numbered = ExportPlan([out], outputs, _write, SUFFIX, _read_label, "", removes_old=False)
    changes = find_changes(numbered, stored, in_threads, overwrite=True, keep_current=True)
    carry_out(changes, numbered, stored, in_threads)
    for number, file in _numbered_entries(out, pad_width):
        if number >= count and _is_embedding(file):
            file.delete()
    return count


def other_numbered_files(out_dir: str | os.PathLike[str], pad_width: int) -> dict[int, Location]:
    """By number, whatever has a name that `write_numbered` uses and is not a file of embeddings."""
    return {number: file for number, file in _numbered_entries(Location(out_dir), pad_width) if not _is_embedding(file)}


def refuse_other_numbered_files(out_dir: str | os.PathLike[str], pad_width: int, count: int) -> None:
    others = other_numbered_files(out_dir, pad_width)
    if others and (first := min(others)) < count:
        raise InputError(
            f"{others[first]} is not a file of embeddings, and would be replaced. Move it, or choose another --out_dir."
        )


def _numbered_name(number: int, pad_width: int) -> str:
    return f"{number:0{pad_width}d}{SUFFIX}"


def _numbered_entries(out: Location, pad_width: int) -> Iterator[tuple[int, Location]]:
    """Folders and broken links are among them, which `Location.list` leaves out."""
    names = os.listdir(out.path) if out.is_local and os.path.isdir(out.path) else [i.base_name for i in out.list()]
    for name in names:
        if (digits := re.match("[0-9]+", name)) and name == _numbered_name(int(digits[0]), pad_width):
            yield int(digits[0]), out / name


def _name(id: str) -> str:
    """Ids such as URLs and absolute paths become one percent-encoded name."""
    return (id if stays_inside(id) else quote(id, safe="")) + SUFFIX


def _write(stored: StoreView, places: list[Place], stream: IO[bytes], label: str) -> None:
    tensors = {name: output[None] for name, output in stored.windows.read(places).items()}
    stream.write(safetensors.numpy.save(tensors, {"hachimi": label}))


def _read_label(file: pa.NativeFile) -> str | None:
    return read_safetensors_header(file).metadata.get("hachimi")


def _is_embedding(file: Location) -> bool:
    try:
        return file.use(read_safetensors_header).tensors.keys() in ({TEXT}, {TEXT, POOLED}, {TEXT, TOKEN_IDS})
    except OSError:
        return False
