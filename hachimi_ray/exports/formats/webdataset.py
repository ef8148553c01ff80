"""WebDataset tars: one per input tar, with the same keys in the same order."""

import io
import posixpath
import re
import tarfile
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from hachimi_ray.errors import InputError
from hachimi_ray.exports.disk_dict import DiskDict
from hachimi_ray.exports.plan import ExportPlan, are_distinct, inside, refuse_repeats, stays_inside
from hachimi_ray.exports.view import Output, StoreView
from hachimi_ray.location import Location
from hachimi_ray.store.read.rows import Place, Row

FAMILIES = None
SUFFIX = ".tar"
TAR_ROWS, TAR_BYTES = 10_000, 4 << 30  # for other kinds of source; img2dataset writes as many rows per tar


class _Sample(NamedTuple):
    key: str
    row: Row
    places: list[Place]


class _Tar(NamedTuple):
    rows: range
    by_id: bool  # whether the keys are ids, or row numbers
    max_tokens: int | None


def plan(stored: StoreView, out: Location, max_tokens: int | None) -> ExportPlan:
    join, stems, outputs = inside(out), _stems(stored), DiskDict[Output]()
    for number, source in enumerate(stored.manifest.sources):
        for part, tar in _tars(stored, number, max_tokens) if source.rows else ():
            file, samples = join(stems[number] + part + SUFFIX), list(_samples(stored, tar))
            places = [place for sample in samples for place in sample.places]
            texts = (f"{s.key}\0{s.row.id}\0{s.row.prompts[0]}\0{len(s.places)}" for s in samples)
            if outputs.add(file, stored.output(file, places, *texts, rows=(s.row for s in samples), content=tar)):
                raise InputError(f"{source.name} and another source would both become {file}. Rename one of them.")
    arrays = "".join(f"{name}.npy, " for name in stored.layout.outputs)
    settings = (
        "Read them with webdataset.WebDataset(urls, shardshuffle=False).decode(). "
        f"A sample has {arrays}prompt.txt and id.txt.\n"
        "They hold no images: pair each tar with the input of the same name by __key__, before shuffling samples."
    )
    return ExportPlan([out], outputs, _write, SUFFIX, _read_label, settings, nested=True)


def _stems(stored: StoreView) -> list[str]:
    """Each source's name without its extension, with as many parent folders as are needed to make it unique."""
    paths = ["/" + source.name.rpartition("://")[2].strip("/") for source in stored.manifest.sources]
    names = [posixpath.basename(path) for path in paths]
    if len(set(names)) < len(names):
        top = posixpath.commonpath([posixpath.dirname(path) for path in paths])
        names = [posixpath.relpath(path, top) for path in paths]
    return [re.sub(r"\.\w+(\.(gz|bz2|xz|zst))?$", "", name) for name in names]


def _tars(stored: StoreView, number: int, max_tokens: int | None) -> Iterator[tuple[str, _Tar]]:
    """The tars of source `number`, each with what its name adds to the source's."""

    def ids() -> Iterator[str]:
        return (id.as_py() for batch in stored.source_batches(number, ["id"]) for id in batch["id"])

    rows, is_tar = range(*stored.first_rows[number : number + 2]), stored.manifest.sources[number].kind == "webdataset"
    # A reader takes a member's name up to its first dot for the key.
    unfit = next((id for id in ids() if not stays_inside(id.removeprefix("./")) or "." in posixpath.basename(id)), None)
    if is_tar:
        refuse_repeats(stored.rows.between(rows.start, rows.stop), "Rename one of the samples in its tar.")
        if unfit is not None:
            raise InputError(f"The key {unfit!r} is not a plain relative path. Rename that sample in its tar.")
    by_id = is_tar or (unfit is None and are_distinct(ids()))
    count = stored.rows_per_file(TAR_ROWS, TAR_BYTES)
    if is_tar or len(rows) <= count:
        yield "", _Tar(rows, by_id, max_tokens)
    else:
        for start in range(0, len(rows), count):
            yield f"-{start // count:05d}", _Tar(rows[start : start + count], by_id, max_tokens)


def _samples(stored: StoreView, tar: _Tar) -> Iterator[_Sample]:
    for row in stored.rows.between(tar.rows.start, tar.rows.stop):
        key = row.id if tar.by_id else f"{row.number:09d}"
        yield _Sample(key, row, stored.places(row, tar.max_tokens))


def _npy(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def _write(stored: StoreView, content: _Tar, stream: IO[bytes], label: str) -> None:
    with tarfile.open(fileobj=stream, mode="w", format=tarfile.PAX_FORMAT, pax_headers={"comment": label}) as tar:
        for sample in _samples(stored, content):
            outputs = stored.windows.read(sample.places)
            members = {"id.txt": sample.row.id.encode(), "prompt.txt": sample.row.prompts[0].encode()}
            members |= {f"{name}.npy": _npy(outputs[name]) for name in stored.layout.outputs}
            for extension, data in members.items():
                member = tarfile.TarInfo(f"{sample.key}.{extension}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


def _read_label(file: pa.NativeFile) -> str | None:
    end = 2 * tarfile.BLOCKSIZE
    if file.size() < end or any(file.read_at(end, file.size() - end)):  # the file is truncated
        return None
    file.seek(0)
    with tarfile.open(fileobj=file, mode="r:") as tar:
        return tar.pax_headers.get("comment")
