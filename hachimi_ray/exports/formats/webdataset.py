"""WebDataset tars: one per input tar, with the same keys in the same order."""

import functools
import io
import itertools
import posixpath
import re
import tarfile
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from hachimi_ray.errors import InputError
from hachimi_ray.exports.plan import ExportPlan, Output, Stored, inside, refuse_repeats, stays_inside
from hachimi_ray.location import Location
from hachimi_ray.store.read.rows import Place, Row

SUFFIX = ".tar"
TAR_ROWS = 10_000  # rows per tar for other kinds of source, as in img2dataset


class _Sample(NamedTuple):
    key: str
    id: str
    prompt: str
    places: list[Place]


def plan(stored: Stored, out: Location, max_tokens: int | None) -> ExportPlan:
    join, stems, outputs = inside(out), _stems(stored), {}
    for number, rows in itertools.groupby(stored.rows, key=lambda row: row.source):
        source = stored.manifest.sources[number]
        for part, samples in _tars(stored, list(rows), max_tokens, is_tar=source.kind == "webdataset"):
            file = join(stems[number] + part + SUFFIX)
            if file in outputs:
                raise InputError(f"{source.name} and another source would both become {file}. Rename one of them.")
            places = [place for sample in samples for place in sample.places]
            digest = stored.digest(places, *(f"{s.key}\0{s.id}\0{s.prompt}\0{len(s.places)}" for s in samples))
            outputs[file] = Output(file, digest, places, functools.partial(_write, stored, samples))
    settings = (
        "Read them with webdataset.WebDataset(urls, shardshuffle=False).decode(). A sample has text_embeds.npy, "
        "pooled_text_embeds.npy, prompt.txt and id.txt.\n"
        "They hold no images: pair each tar with the input of the same name by __key__, before shuffling samples."
    )

    def digests(version: Stored, max_tokens: int | None) -> list[str]:
        return [output.digest for output in plan(version, out, max_tokens).outputs]

    return ExportPlan([out], list(outputs.values()), SUFFIX, _read_stamp, settings, digests, nested=True)


def _stems(stored: Stored) -> list[str]:
    """Each source's name without its extension, with as many parent folders as are needed to make it unique."""
    paths = ["/" + source.name.rpartition("://")[2].strip("/") for source in stored.manifest.sources]
    names = [posixpath.basename(path) for path in paths]
    if len(set(names)) < len(names):
        top = posixpath.commonpath([posixpath.dirname(path) for path in paths])
        names = [posixpath.relpath(path, top) for path in paths]
    return [re.sub(r"\.\w+(\.(gz|bz2|xz|zst))?$", "", name) for name in names]


def _tars(
    stored: Stored, rows: list[Row], max_tokens: int | None, *, is_tar: bool
) -> Iterator[tuple[str, list[_Sample]]]:
    # A reader takes a member's name up to its first dot for the key.
    unfit = [row.id for row in rows if not stays_inside(row.id.removeprefix("./")) or "." in posixpath.basename(row.id)]
    if is_tar:
        refuse_repeats(rows, "Rename one of the samples in its tar.")
        if unfit:
            raise InputError(f"The key {unfit[0]!r} is not a plain relative path. Rename that sample in its tar.")
    by_id = not unfit and len({row.id for row in rows}) == len(rows)
    samples = [
        _Sample(row.id if by_id else f"{row.number:09d}", row.id, row.prompts[0], stored.places(row, max_tokens))
        for row in rows
    ]
    if is_tar or len(samples) <= TAR_ROWS:
        yield "", samples
    else:
        for start in range(0, len(samples), TAR_ROWS):
            yield f"-{start // TAR_ROWS:05d}", samples[start : start + TAR_ROWS]


def _npy(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def _write(stored: Stored, samples: list[_Sample], stream: IO[bytes], stamp: str) -> None:
    with tarfile.open(fileobj=stream, mode="w", format=tarfile.PAX_FORMAT, pax_headers={"comment": stamp}) as tar:
        for sample in samples:
            text, pooled = stored.read(sample.places)
            members = {
                "id.txt": sample.id.encode(),
                "prompt.txt": sample.prompt.encode(),
                "text_embeds.npy": _npy(text),
                "pooled_text_embeds.npy": _npy(pooled),
            }
            for extension, data in members.items():
                member = tarfile.TarInfo(f"{sample.key}.{extension}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


def _read_stamp(file: pa.NativeFile) -> str | None:
    end = 2 * tarfile.BLOCKSIZE
    if file.size() < end or any(file.read_at(end, file.size() - end)):  # the file is truncated
        return None
    file.seek(0)
    with tarfile.open(fileobj=file, mode="r:") as tar:
        return tar.pax_headers.get("comment")
