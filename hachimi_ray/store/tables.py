"""The store's Parquet tables. Each file is named by the checksum of its content.

The key tables say where each window is stored. They are sorted, so that a few keys can be found quickly.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from hachimi_ray.errors import DamageError, HachimiError
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import NO_REPAIR, REPAIR, TableFile, read_manifest
from hachimi_ray.store.record import repair_advice

T = TypeVar("T")


KEY = pa.binary(16)
PLACE = pa.struct([("shard", pa.int32()), ("offset", pa.int32())])

INDEX = pa.schema(
    [
        ("id", pa.string()),
        ("source", pa.int32()),
        ("source_row", pa.int64()),
        ("prompts", pa.list_(pa.string())),  # by variant
        ("prompts_2", pa.list_(pa.string())),  # null without a second column
        ("tokens", pa.list_(pa.int32())),  # by variant, before truncation
        ("cut", pa.list_(pa.int32())),  # by variant: the character at which the lost text starts, or -1
        ("truncated", pa.bool_()),  # whether any variant lost text
        ("places", pa.list_(pa.list_(PLACE))),  # by variant, then window
    ]
)
# The index has this column too if the store's dialect has weights. By variant, then window: the weights of its ids,
# encoder after encoder, or an empty list if all are 1.
WEIGHTS = pa.field("weights", pa.list_(pa.list_(pa.list_(pa.float32()))))
KEYS = pa.schema([("key", KEY), *PLACE, ("used", pa.bool_())])  # used: whether a row of the index has this key
SHARDS = pa.schema(
    [
        ("shard", pa.int32()),  # ascending, with gaps where shards were lost or removed by `gc`
        ("checksum", pa.string()),  # also the file's stem
        ("size", pa.int64()),
        ("windows", pa.int32()),
        ("precision", pa.string()),
        ("storage", pa.string()),
        ("header", pa.string()),  # the digest of its header; null or absent if an earlier release listed it
        ("used", pa.bool_()),  # whether this version's index or empty window points into it
    ]
)
SKIPPED = pa.schema([("source", pa.int32()), ("source_row", pa.int64()), ("id", pa.string()), ("error", pa.string())])

INDEX_ROW_GROUP = 2048  # small, because reading a random row decodes its whole row group
GROUP_KEYS = 2048  # in a key table's row group, which is the least that a search reads


def write_named(root: Location, folder: str, suffix: str, data: bytes | pa.Buffer) -> str:
    """Write a file that is named by its checksum, unless it already exists. Returns its path in the store."""
    digest = xxhash.xxh3_128_hexdigest(data)
    file = root / folder / (digest + suffix)
    if not file.exists() or xxhash.xxh3_128_hexdigest(file.read()) != digest:
        file.write(data)
    return f"{folder}/{digest}{suffix}"


def write_table(root: Location, folder: str, table: pa.Table, *, row_group: int | None = None) -> TableFile:
    sink = pa.BufferOutputStream()
    pq.write_table(
        table.combine_chunks(),
        sink,
        compression="zstd",
        row_group_size=INDEX_ROW_GROUP if folder == "index" else row_group,
        use_dictionary=folder != "keys",  # keys are distinct, and sorting them scatters their places
        write_page_checksum=True,
    )
    return TableFile(write_named(root, folder, ".parquet", sink.getvalue()), table.num_rows)


def read_table(root: Location, table: TableFile, columns: Sequence[str] | None = None) -> pa.Table:
    return checked_table(root, table).read(columns)


def checked_table(root: Location, table: TableFile) -> pq.ParquetFile:
    """The whole file in memory. Parquet's own checksums cover neither the pages' headers nor the footer."""
    try:
        # Use an Arrow buffer: Arrow's threads need the interpreter to release `bytes`, and abort if it is exiting.
        data = (root / table.path).use(lambda file: file.read_buffer())
    except FileNotFoundError:
        raise damaged_table(root, table, "is missing") from None
    if not table.path.endswith(xxhash.xxh3_128_hexdigest(data) + ".parquet"):
        raise damaged_table(root, table, "does not match its checksum")
    return pq.ParquetFile(pa.BufferReader(data))


def use_table(root: Location, table: TableFile, reader: Callable[[pa.NativeFile], T]) -> T:
    """Read part of a table. The file's checksum can't be checked, so `reader` must verify the pages that it reads."""
    try:
        return (root / table.path).use(reader)
    except FileNotFoundError:
        raise damaged_table(root, table, "is missing") from None
    except (OSError, pa.ArrowException) as error:
        raise damaged_table(root, table, f"can't be read ({str(error).strip()})") from None


def hash_texts(texts: pa.Array) -> np.ndarray:
    """A 64-bit hash of each string in a column."""
    encoded = texts.view(pa.binary()).to_pylist()
    return np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64, len(texts))


def damaged_table(root: Location, table: TableFile, problem: str) -> DamageError:
    advice = f"{REPAIR} to rebuild it."
    with contextlib.suppress(HachimiError):
        current = read_manifest(root)
        advice = f"{repair_advice(root, current)} to rebuild it." if table.path in current.table_paths else NO_REPAIR
    return DamageError(f"{root / table.path} {problem}. {advice}")


def _prefixes(keys: pa.ChunkedArray) -> np.ndarray:
    """The first 8 bytes of each key, as numbers that sort as the keys do."""
    array = keys.combine_chunks()
    words = np.frombuffer(array.buffers()[1] or b"", ">u8", 2 * len(array), 16 * array.offset)
    return words[::2].astype(np.uint64)


def bucket_of(keys: pa.ChunkedArray, buckets: int) -> np.ndarray:
    return (_prefixes(keys) >> 32).astype(np.int64) * buckets >> 32


def write_keys(root: Location, keys: pa.Table) -> TableFile:
    """Of several rows with the same place, the last is written."""
    places = keys["shard"].to_numpy().astype(np.int64) << 32 | keys["offset"].to_numpy()
    last = len(keys) - 1 - np.unique(places[::-1], return_index=True)[1]
    order = last[np.argsort(_prefixes(keys["key"])[last], kind="stable")]
    return write_table(root, "keys", keys.select(KEYS.names).take(order), row_group=GROUP_KEYS)


def read_keys(root: Location, table: TableFile, only: pa.ChunkedArray | None = None) -> pa.Table:
    """All rows of a key table, or those with the keys in `only`."""
    if only is None or len(only) * GROUP_KEYS >= table.rows:
        found = read_table(root, table)
    else:
        wanted = np.sort(_prefixes(only))
        found = use_table(root, table, lambda file: _read_groups(file, wanted, remote=not root.is_local))
    if "used" not in found.column_names:  # format 1
        found = found.append_column("used", pa.repeat(True, len(found)))
    return found if only is None else found.filter(pc.is_in(found["key"], only))


def _read_groups(file: pa.NativeFile, wanted: np.ndarray, *, remote: bool) -> pa.Table:
    """The row groups that may hold a key with one of the `wanted` prefixes."""
    parquet = pq.ParquetFile(file, pre_buffer=remote, page_checksum_verification=True)
    footer = parquet.metadata
    ranges = (footer.row_group(group).column(0).statistics for group in range(footer.num_row_groups))
    ends = np.frombuffer(b"".join(each.min[:8] + each.max[:8] for each in ranges), ">u8").astype(np.uint64)
    groups = np.flatnonzero(wanted.searchsorted(ends[::2]) < wanted.searchsorted(ends[1::2], "right"))
    return parquet.read_row_groups(groups.tolist(), use_threads=False)


class WeightRanges(NamedTuple):
    """The rows that have a weight other than 1, with the lowest and highest weight in any of their variants."""

    rows: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray


def weight_ranges(column: pa.ChunkedArray) -> WeightRanges:
    values, bounds = column.combine_chunks(), np.arange(len(column) + 1)
    while pa.types.is_list(values.type):  # down through the variants and windows
        values, bounds = values.values, values.offsets.to_numpy()[bounds]
    rows, weights = np.flatnonzero(np.diff(bounds)), values.to_numpy()[: bounds[-1]]
    return WeightRanges(rows, np.minimum.reduceat(weights, bounds[rows]), np.maximum.reduceat(weights, bounds[rows]))
