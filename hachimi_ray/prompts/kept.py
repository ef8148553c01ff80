"""The columns that `--keep-column` carries. A batch of rows holds them as the fields of one struct column, `kept`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.errors import InputError
from hachimi_ray.families.family import LENGTHS, POOLED, TEXT
from hachimi_ray.options import InputOptions

# The names that a `Store` item or batch, `read_store` or the Parquet export uses for something else in any family.
RESERVED = ("id", "prompt", TEXT, POOLED, LENGTHS, "windows", "image_path", "prompt_embeds", "pooled_prompt_embeds")
RENAMED = "original_{}"

# Text that converts to each type without loss, most specific first. "007" and a number of 20 digits stay text.
_LITERALS = {
    pa.bool_(): "(?i:true|false)",
    pa.int64(): "0|-?[1-9][0-9]{0,17}",
    pa.float64(): r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?",
}


class KeptError(InputError):
    """A column's values can't be stored. The message does not name the input yet."""


def kept_names(options: InputOptions) -> dict[str, str]:
    """By its name in the store, the name that the user gave for each kept column."""
    names: dict[str, str] = {}
    for given in options.keep_column:
        name = RENAMED.format(given) if given in RESERVED else given
        if names.setdefault(name, given) != given:
            raise InputError(
                f"--keep-column {names[name]} and --keep-column {given} would both be named {name!r}. Leave one out."
            )
    return names


def from_arrays(columns: Mapping[str, pa.Array]) -> pa.StructArray:
    return pa.StructArray.from_arrays([_plain(array) for array in columns.values()], list(columns))


def _plain(array: pa.Array) -> pa.Array:
    """Drop what only describes an encoding, or needs another library to be read."""
    if pa.types.is_dictionary(array.type):
        return _plain(array.dictionary_decode())
    if isinstance(array, pa.ExtensionArray):
        return _plain(array.storage)
    if array.type in (pa.large_string(), pa.string_view()):
        return array.cast(pa.string())
    return array.cast(pa.binary()) if array.type in (pa.large_binary(), pa.binary_view()) else array


def from_values(rows: Sequence[Mapping[str, Any] | None]) -> pa.StructArray | None:
    """Build the column from Python values. Returns None if no row has any."""
    names = next(filter(None, rows), None)
    return from_arrays({name: _array(name, [row and row[name] for row in rows]) for name in names}) if names else None


def _array(name: str, values: list[Any]) -> pa.Array:
    # pandas writes NaN for a missing value of any type.
    values = [None if isinstance(value, float) and math.isnan(value) else value for value in values]
    kinds = set(map(type, values)) - {type(None)}
    try:
        if bool in kinds and len(kinds) > 1:  # Arrow would turn them into numbers
            raise TypeError("only some of them are true or false")
        is_hash = kinds == {int} and max(value or 0 for value in values) >= 1 << 63
        return pa.array(values, pa.uint64() if is_hash else None)
    except UnicodeEncodeError:
        raise
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise mixed_values(name, error) from None


def mixed_values(name: str, error: Exception) -> KeptError:
    return KeptError(
        f"the values of the kept column {name!r} don't fit one type ({str(error)[:200]}). "
        "Give them one type, or leave out that --keep-column."
    )


def join_batches(batches: Sequence[pa.RecordBatch]) -> pa.Table:
    """Batches that were built from Python values may differ in their kept types, such as null and then int64."""
    tables = [pa.table(batch) for batch in batches]
    if all(table.schema == tables[0].schema for table in tables):
        return pa.concat_tables(tables)
    columns = {}
    for name in next(table["kept"].type for table in tables if "kept" in table.column_names).names:
        pieces = [pc.struct_field(b["kept"], [name]) if "kept" in b.schema.names else pa.nulls(len(b)) for b in batches]
        try:
            type = common_type([piece.type for piece in pieces])
            columns[name] = pa.concat_arrays([piece.cast(type) for piece in pieces])
        except pa.ArrowException as error:
            raise mixed_values(name, error) from None
    rows = pa.concat_tables(table.select([name for name in table.column_names if name != "kept"]) for table in tables)
    return rows.append_column("kept", from_arrays(columns))


def common_type(types: Sequence[pa.DataType]) -> pa.DataType:
    """The narrowest type that holds values of all these types. Raises an ArrowException if there is none."""
    if pa.uint64() in types and all(pa.types.is_integer(type) or pa.types.is_null(type) for type in types):
        return pa.uint64()  # Arrow would choose int64, which half of all hashes exceed
    return pa.unify_schemas([pa.schema({"": type}) for type in types], promote_options="permissive").types[0]


def literal_type(cells: pa.ChunkedArray) -> pa.DataType:
    """The type that all of these CSV cells spell."""
    if cells.null_count == len(cells):
        return pa.null()
    spelled = (
        type for type, pattern in _LITERALS.items() if pc.all(pc.match_substring_regex(cells, f"^({pattern})$")).as_py()
    )
    return next(spelled, pa.string())
