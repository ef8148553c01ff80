"""Arrow tables, which come from the row groups of a Parquet file or the blocks of a Ray Dataset."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.errors import InputError
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.columns import FAILED_DOWNLOAD, Columns, choose, choose_kept, image_name, quoted_names
from hachimi_ray.prompts.formats.objects import identifier
from hachimi_ray.prompts.kept import from_arrays
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import CAPTIONS, numbered, rows_per_batch, singletons, with_columns
from hachimi_ray.prompts.streams import undecodable

_STRINGS = (pa.string(), pa.large_string(), pa.string_view(), pa.null())
_BINARIES = (pa.binary(), pa.large_binary(), pa.binary_view())
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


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


def rows(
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


def read(table: pa.Table, first: int, options: InputOptions, notices: Notices) -> Iterator[pa.RecordBatch]:
    columns = choose_columns(table.schema, options, notices.source)
    kept = choose_kept(table.column_names, options, notices.source).values()
    size = sum(table.column(i).nbytes for i in (*columns, *kept) if i is not None)
    for batch in table.to_batches(rows_per_batch(len(table), size)):
        yield rows(batch, columns, first, options, notices)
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
