"""One safetensors file a row: fp16 `text_embeds` [1, 77n, D] and `pooled_text_embeds` [1, P]."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections import Counter
from typing import IO, TYPE_CHECKING
from urllib.parse import quote

import pyarrow as pa
import safetensors.numpy

from hachimi_ray.errors import InputError
from hachimi_ray.exports.plan import ExportPlan, Output, Stored, inside, stays_inside
from hachimi_ray.exports.writer import carry_out
from hachimi_ray.location import Location
from hachimi_ray.safetensors_header import Header, decode_header
from hachimi_ray.store.read.rows import Place

if TYPE_CHECKING:
    from hachimi_ray.store.read.dataset import Store

SUFFIX = ".safetensors"


def plan(stored: Stored, out: Location, max_tokens: int | None) -> ExportPlan:
    stored.refuse_repeats(stored.rows)
    join = inside(out)
    outputs = [_output(stored, join(_name(row.id)), stored.places(row, max_tokens)) for row in stored.rows]
    for file, count in Counter(output.file for output in outputs).most_common(1):
        if count > 1:
            raise InputError(f"An id and its percent-encoded form would both become {file}. Change one of them.")
    settings = (
        f"Load a row with safetensors.torch.load_file(<id> + {SUFFIX!r}). In diffusers, text_embeds is "
        "`prompt_embeds` and pooled_text_embeds is `pooled_prompt_embeds`."
    )
    return ExportPlan([out], outputs, SUFFIX, _read_stamp, settings, Stored.row_digests, nested=True)


def write_numbered(store: Store | str | os.PathLike[str], out_dir: str | os.PathLike[str], pad_width: int) -> int:
    """Write 00000.safetensors and so on, one a row, over any of those names. Returns their number.

    Higher numbers, which an earlier and longer list left, are removed if they hold embeddings and nothing else.
    """
    stored = Stored(Location(store)) if isinstance(store, str | os.PathLike) else Stored(store._root, store.version)
    out = Location(out_dir)

    def name(number: int) -> str:
        return f"{number:0{pad_width}d}{SUFFIX}"

    outputs = [_output(stored, out / name(row.number), row.places[0]) for row in stored.rows]
    # Other stores' files and our own others are left: only the numbered names are this function's.
    numbered = ExportPlan([out], outputs, SUFFIX, _read_stamp, "", Stored.row_digests, swept=False)
    carry_out(numbered, stored, overwrite=True, keep_current=True)
    for file in (out / info.base_name for info in out.list()):
        number = re.match("[0-9]+", file.name)
        if number and int(number[0]) >= len(outputs) and file.name == name(int(number[0])) and _is_embedding(file):
            file.delete()
    return len(outputs)


def _name(id: str) -> str:
    """Ids such as URLs and absolute paths become one percent-encoded name."""
    return (id if stays_inside(id) else quote(id, safe="")) + SUFFIX


def _output(stored: Stored, file: Location, places: list[Place]) -> Output:
    return Output(file, stored.digest(places), places, functools.partial(_write, stored, places))


def _write(stored: Stored, places: list[Place], stream: IO[bytes], stamp: str) -> None:
    text, pooled = stored.windows.read(places)
    tensors = {"text_embeds": text[None], "pooled_text_embeds": pooled[None]}
    stream.write(safetensors.numpy.save(tensors, {"hachimi": stamp}))


def _header(file: pa.NativeFile) -> Header:
    """Empty unless this is a whole safetensors file with a header as short as an embedding's."""
    start = file.read(4096)
    with contextlib.suppress(ValueError):
        if (header := decode_header(start)).file_size == file.size():
            return header
    return Header({}, {}, 0)


def _read_stamp(file: pa.NativeFile) -> str | None:
    return _header(file).metadata.get("hachimi")


def _is_embedding(file: Location) -> bool:
    return file.use(_header).tensors.keys() == {"text_embeds", "pooled_text_embeds"}
