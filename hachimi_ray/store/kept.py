"""The kept columns of a store: the index's `kept` struct, whose types the manifest records."""

import base64
import json
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.store.manifest import Manifest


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
