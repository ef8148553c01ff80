"""A run's working files: what one step of planning hands to the next.

They are Arrow files in the store, which every node can reach and which outlives any of them. A file
has numbered sections, so that a step reads only its own range of each.
"""

import contextlib
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pyarrow as pa

from hachimi_ray.location import Location
from hachimi_ray.store.unfinished import SCRATCH


@dataclass(frozen=True)
class Scratch:
    folder: Location

    @property
    def marker(self) -> Location:
        """Exists from the start, so a node that can't see it does not share the store."""
        return self.folder / "marker"

    def put(self, name: str, sections: Sequence[pa.Table]) -> None:
        sink, schema = pa.BufferOutputStream(), sections[0].schema
        with pa.ipc.new_file(sink, schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
            for section in sections:
                writer.write_batch(pa.record_batch([column.combine_chunks() for column in section.columns], schema))
        (self.folder / name).write(sink.getvalue(), durable=False)

    def get(self, name: str, section: int = 0) -> pa.Table:
        return pa.table((self.folder / name).use(lambda file: pa.ipc.open_file(file).get_batch(section)))

    def gather(self, names: Sequence[str], section: int) -> list[pa.Table]:
        """The same section of many files, with object storage's delays overlapped."""
        with ThreadPoolExecutor(32) as threads:
            return list((map if self.folder.is_local else threads.map)(lambda name: self.get(name, section), names))


@contextlib.contextmanager
def open_scratch(root: Location) -> Iterator[Scratch]:
    """For the holder of the store's lock: it clears what dead runs left."""
    (root / SCRATCH).delete_folder()
    scratch = Scratch(root / SCRATCH / uuid.uuid4().hex)
    try:
        scratch.marker.write(b"", durable=False)
        yield scratch
    finally:
        with contextlib.suppress(OSError):  # the next run clears it
            scratch.folder.delete_folder()
            if not (root / SCRATCH).list(recursive=True):  # a run that took over the lease has files here
                (root / SCRATCH).delete_folder()
