"""Arrow tables: Parquet, Arrow's own files, Hugging Face's `save_to_disk` folders and the blocks of a Ray Dataset."""

import contextlib
import dataclasses
import json
import posixpath
from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hachimi_ray.errors import InputError
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.columns import FAILED_DOWNLOAD, Columns, choose, choose_kept, image_name, quoted_names
from hachimi_ray.prompts.formats.objects import identifier
from hachimi_ray.prompts.kept import from_arrays
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import CAPTIONS, numbered, rows_per_batch, singletons, with_columns
from hachimi_ray.prompts.streams import CHUNK_BYTES, error_text, undecodable

_FILE_MAGIC = b"ARROW1"  # the stream format, which `datasets` writes, has none
_END_MARKERS = (b"\xff" * 4 + bytes(4), bytes(4))  # the second is from before Arrow 0.15

_STRINGS = (pa.string(), pa.large_string(), pa.string_view(), pa.null())
_BINARIES = (pa.binary(), pa.large_binary(), pa.binary_view())
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def read_parquet(location: Location, options: InputOptions, notices: Notices) -> Iterator[pa.RecordBatch]:
    """Only the columns in use are read, so images in the same file cost nothing."""
    with _opened(location, "Parquet") as stream:
        file = pq.ParquetFile(stream, buffer_size=CHUNK_BYTES, pre_buffer=False, page_checksum_verification=True)
        columns = choose_columns(file.schema_arrow, options, notices.source)
        names = [None if i is None else file.schema_arrow.names[i] for i in columns]
        kept = choose_kept(every := file.schema_arrow.names, options, notices.source).values()
        used = list(dict.fromkeys(name for name in (*names, *(every[i] for i in kept)) if name is not None))
        first = 1
        for group in range(file.num_row_groups):
            # This uses the size of all columns: asking for one column's aborts the process on damaged metadata.
            metadata = file.metadata.row_group(group)
            size = rows_per_batch(metadata.num_rows, metadata.total_byte_size)
            for batch in file.iter_batches(size, row_groups=[group], columns=used, use_threads=False):
                positions: list[Any] = [None if name is None else batch.schema.names.index(name) for name in names]
                yield _rows(batch, Columns(*positions), first, options, notices)
                first += len(batch)


def read_ipc(location: Location, options: InputOptions, notices: Notices) -> Iterator[pa.RecordBatch]:
    with _opened(location, "Arrow") as file:
        first = 1
        for batch in _batches(file):
            batch.validate()
            yield from table_rows(pa.table(batch), first, options, notices)
            first += len(batch)


@contextlib.contextmanager
def _opened(location: Location, format: str) -> Iterator[pa.NativeFile]:
    try:
        with location.open() as file:
            yield file
    except MemoryError:  # Arrow's MemoryError is also an ArrowException, but the file is not at fault
        raise
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise InputError(
            f"Can't read {location} as {format}: {error_text(error)}. Is it a whole {format} file?"
        ) from None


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


def choose_columns(schema: pa.Schema, options: InputOptions, source: str) -> Columns:
    names, types = schema.names, [_stored(type) for type in schema.types]
    if len(names) == 1 and options.column is None:
        options = dataclasses.replace(options, column=names[0])
    nested = [i for i, type in enumerate(types) if pa.types.is_nested(type)]
    columns = choose(names, options, source, not_ids=nested)
    for position, flag in ((columns.prompt, "--column"), (columns.prompt_2, "--column-2")):
        if position is not None and not _is_text(_item(types[position])):
            raise InputError(
                f"{source}: the column {names[position]!r} holds {types[position]}, not text. "
                f"Choose another with {flag}. Its columns are: {quoted_names(names)}."
            )
    if columns.id in nested:
        raise InputError(f"{source}: the column {options.id_column!r} is not text or numbers, so it can't be the id.")
    if columns.status is not None and not _is_text(types[columns.status]):
        columns = columns._replace(status=None)
    # A binary column holds the images themselves, which are never read.
    if columns.image is not None and not (
        types[columns.image] in _STRINGS or pa.types.is_integer(types[columns.image])
    ):
        columns = columns._replace(image=None)
    return columns


def _rows(
    batch: pa.RecordBatch, columns: Columns, first: int, options: InputOptions, notices: Notices
) -> pa.RecordBatch:
    prompts, prompts_2, ids, status, images = (None if i is None else batch.column(i) for i in columns)
    if columns.image is not None:
        name = batch.schema.names[columns.image]
        images = pa.array(
            [image_name(value, name) for value in _ids(images, options.encoding, {}).to_pylist()], "string"
        )
    kept = {name: batch.column(i) for name, i in choose_kept(batch.schema.names, options, notices.source).items()}
    errors: dict[int, str] = {}
    batch = numbered(
        first,
        _captions(prompts, options.encoding, errors),
        prompts_2=None if prompts_2 is None else _captions(prompts_2, options.encoding, errors),
        ids=None if ids is None else _ids(ids, options.encoding, errors),
        images=images,
    )
    if kept:
        batch = batch.append_column("kept", from_arrays(kept))
    if errors:
        batch = with_columns(batch, error=pa.array(map(errors.get, range(len(batch))), pa.string()))
    if status is not None:
        failed = pc.starts_with(_plain(status).cast(pa.binary()), "fail").fill_null(False)
        if failed.true_count:
            notices.count(FAILED_DOWNLOAD, f"row {first + pc.index(failed, True).as_py()}", failed.true_count)
            batch = batch.filter(pc.invert(failed))
    return batch


def table_rows(table: pa.Table, first: int, options: InputOptions, notices: Notices) -> Iterator[pa.RecordBatch]:
    columns = choose_columns(table.schema, options, notices.source)
    kept = choose_kept(table.column_names, options, notices.source).values()
    size = sum(table.column(i).nbytes for i in (*columns, *kept) if i is not None)
    for batch in table.to_batches(rows_per_batch(len(table), size)):
        yield _rows(batch, columns, first, options, notices)
        first += len(batch)


def _stored(type: pa.DataType) -> pa.DataType:
    return type.value_type if pa.types.is_dictionary(type) else type


def _item(type: pa.DataType) -> pa.DataType:
    return _stored(type.value_type) if isinstance(type, _LISTS) else type


def _is_text(type: pa.DataType) -> bool:
    return type in _STRINGS or type in _BINARIES or pa.types.is_fixed_size_binary(type)


def _plain(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def _captions(array: pa.Array, encoding: str, errors: dict[int, str]) -> pa.Array:
    array = _plain(array)
    if not isinstance(array.type, _LISTS):
        return singletons(_text(array, encoding, errors))
    lengths = pc.list_value_length(array).fill_null(0).cast(pa.int32())
    offsets = pa.concat_arrays([pa.array([0], pa.int32()), pc.cumulative_sum(lengths)])
    item_errors: dict[int, str] = {}
    items = _text(_plain(array.flatten()), encoding, item_errors)
    if item_errors:
        starts = offsets.to_numpy()
        errors.update({int(starts.searchsorted(item, "right")) - 1: error for item, error in item_errors.items()})
    return pa.ListArray.from_arrays(offsets, items, CAPTIONS, mask=array.is_null())


def _text(array: pa.Array, encoding: str, errors: dict[int, str]) -> pa.Array:
    if array.type in _STRINGS:
        try:
            array.validate(full=True)  # the Parquet reader does not check that strings are UTF-8
            return array.cast(pa.string())
        except pa.ArrowInvalid:
            pass
    texts: list[Any] = array.cast(pa.large_binary()).to_pylist()
    for row, data in enumerate(texts):
        try:
            texts[row] = data if data is None else data.decode(encoding)
        except UnicodeError as error:
            texts[row], errors[row] = None, undecodable(error, encoding)
    return pa.array(texts, pa.string())


def _ids(array: pa.Array, encoding: str, errors: dict[int, str]) -> pa.Array:
    array = _plain(array)
    if pa.types.is_integer(array.type):
        return array.cast(pa.string())
    if pa.types.is_fixed_size_binary(array.type):  # a hash or a UUID
        return pa.array([data and data.hex() for data in array.to_pylist()], pa.string())
    if not _is_text(array.type):
        return pa.array(map(identifier, array.to_pylist()), pa.string())
    ids = _text(array, encoding, errors)
    return pc.if_else(pc.equal(ids, ""), None, ids)
