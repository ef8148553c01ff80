"""The kept columns of a store: the index's `kept` struct, and the one type per column that the manifest records."""

import base64
import json
import logging
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hachimi_ray.errors import InputError
from hachimi_ray.prompts.kept import common_type, literal_type
from hachimi_ray.store.manifest import WITHOUT_APPEND, Manifest

logger = logging.getLogger(__name__)


def kept_schema(manifest: Manifest) -> pa.Schema:
    """A field is nullable only if some row has a null in it."""
    if manifest.kept_schema is None:
        return pa.schema([])
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(manifest.kept_schema)))


def schema_text(schema: pa.Schema) -> str | None:
    return base64.b64encode(schema.serialize()).decode() if schema else None


def kept_values(rows: pa.Table, schema: pa.Schema) -> pa.StructArray:
    """The `kept` column of these rows in the store's types, with nulls for the fields that it lacks."""
    present = rows["kept"].type.names if "kept" in rows.column_names else []
    fields = [
        pc.struct_field(rows["kept"], present.index(field.name)).combine_chunks().cast(field.type)
        if field.name in present and not pa.types.is_null(field.type)
        else pa.nulls(len(rows), field.type)
        for field in schema
    ]
    return pa.StructArray.from_arrays(fields, schema.names)


def kept_columns(rows: Sequence[pa.StructScalar | None]) -> dict[str, pa.Array]:
    """Join some rows' kept values into columns. The rows of a store without kept columns are all None."""
    if rows[0] is None:
        return {}
    joined = pa.array(rows, rows[0].type)
    return dict(zip(joined.type.names, joined.flatten(), strict=True))


def as_text(values: object) -> str:
    """Text to hash kept values by. Unlike their Arrow buffers, it is equal whenever the values are."""
    return json.dumps(values, default=str)


class KeptType(NamedTuple):
    """What one kept column holds in some rows."""

    type: pa.DataType
    has_nulls: bool
    is_inferred: bool = False  # the values are still text, and can stay text if other rows need that
    has_long_integers: bool = False  # a float would round them


def types_of(rows: pa.Table, *, infer: bool = False) -> dict[str, KeptType]:
    if "kept" not in rows.column_names:
        return {}
    columns = zip(rows["kept"].type.names, rows["kept"].flatten(), strict=True)
    return {name: _type_of(values, infer) for name, values in columns}


def _type_of(values: pa.ChunkedArray, infer: bool) -> KeptType:
    type = literal_type(values) if infer else values.type
    extremes = pc.min_max(values.cast(type)).as_py().values() if pa.types.is_integer(type) else ()
    return KeptType(type, values.null_count > 0, infer, any(abs(value or 0) > 1 << 53 for value in extremes))


def choose_types(parts: Sequence[tuple[str, dict[str, KeptType]]], *, appending: bool) -> pa.Schema:
    """`parts` has the name of the source and the result of `types_of` for each part that has rows."""
    fields = []
    for name in dict.fromkeys(name for _, types in parts for name in types):
        found: dict[KeptType, str] = {}
        for source, types in parts:
            if name in types:
                found.setdefault(types[name], source)
        if lacking := next((source for source, types in parts if name not in types), None):
            logger.warning(f"The kept column {name!r} is null in the rows of {lacking}, which were read without it.")
        type = _storable(name, _common(name, found, appending))
        fields.append(pa.field(name, type, nullable=bool(lacking) or any(each.has_nulls for each in found)))
    return pa.schema(fields)


def _common(name: str, found: dict[KeptType, str], appending: bool) -> pa.DataType:
    as_text = [pa.string() if each.is_inferred else each.type for each in found]
    for types in ([each.type for each in found], as_text):
        try:
            type = common_type(types)
        except pa.ArrowException:
            continue
        would_round = pa.types.is_floating(type) and any(each.has_long_integers for each in found)
        if not would_round:
            return type
    sources = {each.type: source for each, source in found.items() if not pa.types.is_null(each.type)}
    holds = " and ".join(f"{type} in {source}" for type, source in sources.items())
    as_csv = f" If the earlier inputs are CSV files, run {WITHOUT_APPEND}." if appending else ""
    raise InputError(
        f"The kept column {name!r} holds {holds}. Give it one type in all inputs, or leave out that --keep-column."
        + as_csv
    )


def _storable(name: str, type: pa.DataType) -> pa.DataType:
    """The type as it comes back from Parquet, which has no timestamps in seconds, for example."""
    sink = pa.BufferOutputStream()
    try:
        pq.write_table(pa.table({name: pa.nulls(0, type)}), sink)
    except pa.ArrowException:
        raise InputError(
            f"The kept column {name!r} holds {type}, which Parquet can't store. Leave out that --keep-column."
        ) from None
    return pq.read_schema(pa.BufferReader(sink.getvalue())).types[0]
