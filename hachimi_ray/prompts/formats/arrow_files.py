"""Arrow's own files, and the folders of them that Hugging Face's `save_to_disk` writes."""

import json
import posixpath
from collections.abc import Collection, Iterator

import pyarrow as pa

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.formats import arrow
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.streams import error_text

_FILE_MAGIC = b"ARROW1"  # the stream format, which `datasets` writes, has none
_END_MARKERS = (b"\xff" * 4 + bytes(4), bytes(4))  # the second is from before Arrow 0.15


def read(location: Location, options: InputOptions, notices: Notices) -> Iterator[pa.RecordBatch]:
    try:
        with location.open() as file:
            first = 1
            for batch in _batches(file):
                batch.validate()
                yield from arrow.read(pa.table(batch), first, options, notices)
                first += len(batch)
    except MemoryError:  # Arrow's MemoryError is also an ArrowException, but the file is not at fault
        raise
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise InputError(f"Can't read {location} as Arrow: {error_text(error)}. Is it a whole Arrow file?") from None


def _batches(file: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    is_stream = file.read(len(_FILE_MAGIC)) != _FILE_MAGIC
    file.seek(0)
    if not is_stream:
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
        return
    stream, end = pa.ipc.open_stream(file), file.tell()
    for batch in stream:
        end = file.tell()
        yield batch
    # A stream need not have an end marker, so Arrow accepts a file that is cut between two batches.
    file.seek(end)
    if (rest := file.read(len(_END_MARKERS[0]) + 1)) not in _END_MARKERS:
        is_longer = rest.startswith(_END_MARKERS)
        raise pa.ArrowInvalid(
            "more follows its end marker" if is_longer else "it has no end marker, so rows may be lost"
        )


def data_files(folder: Location, files: Collection[str], arrows: list[str]) -> list[str]:
    """The Arrow files that hold a folder's rows. `datasets` also leaves the results of `map` and `filter` there."""
    by_parent: dict[str, list[str]] = {}
    for path in arrows:
        by_parent.setdefault(posixpath.dirname(path), []).append(path)
    for parent, name in map(posixpath.split, files):  # a split may have lost all of its Arrow files
        if name == "state.json" and posixpath.join(posixpath.dirname(parent), "dataset_dict.json") in files:
            by_parent.setdefault(parent, [])
    chosen = []
    for parent, paths in by_parent.items():
        if (state := posixpath.join(parent, "state.json")) in files:
            chosen += [posixpath.join(parent, name) for name in _listed(folder / state)]
        else:
            chosen += [path for path in paths if not posixpath.basename(path).startswith("cache-")]
    if missing := [path for path in chosen if path not in files]:
        raise InputError(f"{folder / missing[0]} is listed in state.json, but is missing. Copy the dataset again.")
    return chosen


def _listed(state: Location) -> list[str]:
    try:
        values = json.loads(state.read())
        names = [str(each["filename"]) for each in values["_data_files"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{state} does not list the dataset's files. Name its .arrow files instead.") from None
    if values.get("_indices_data_files"):
        raise InputError(f"{state.parent} uses only some rows of its files. Save it again with a newer `datasets`.")
    return names
