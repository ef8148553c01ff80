"""The key tables, which say where each window is stored. They are sorted, so that a few keys can be found quickly."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hachimi_ray.location import Location
from hachimi_ray.store.manifest import TableFile
from hachimi_ray.store.tables import KEYS, read_table, use_table, write_table

GROUP_KEYS = 2048  # in a row group, which is the least that a search reads


def prefixes(keys: pa.ChunkedArray) -> np.ndarray:
    """The first 8 bytes of each key, as numbers that sort as the keys do."""
    array = keys.combine_chunks()
    words = np.frombuffer(array.buffers()[1] or b"", ">u8", 2 * len(array), 16 * array.offset)
    return words[::2].astype(np.uint64)


def bucket_of(keys: pa.ChunkedArray, buckets: int) -> np.ndarray:
    return (prefixes(keys) >> 32).astype(np.int64) * buckets >> 32


def write_keys(root: Location, keys: pa.Table) -> TableFile:
    """Of several rows with the same place, the last is written."""
    places = keys["shard"].to_numpy().astype(np.int64) << 32 | keys["offset"].to_numpy()
    last = len(keys) - 1 - np.unique(places[::-1], return_index=True)[1]
    order = last[np.argsort(prefixes(keys["key"])[last], kind="stable")]
    return write_table(root, "keys", keys.select(KEYS.names).take(order), row_group=GROUP_KEYS)


def read_keys(root: Location, table: TableFile, only: pa.ChunkedArray | None = None) -> pa.Table:
    """All rows of a key table, or those with the keys in `only`."""
    if only is None or len(only) * GROUP_KEYS >= table.rows:
        found = read_table(root, table)
    else:
        wanted = np.sort(prefixes(only))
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
