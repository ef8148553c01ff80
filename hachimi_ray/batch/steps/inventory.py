"""Finds what a store holds now: the shards that its manifest lists, and any that a run has written since."""

import functools
import logging
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.batch.context import Run
from hachimi_ray.batch.scratch import UNLISTED_KEYS, Piece, Scratch, fixed_width, shuffle, to_buckets
from hachimi_ray.batch.steps.tokenize import Tokens
from hachimi_ray.errors import StoreError
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import Manifest, TableFile
from hachimi_ray.store.shard import PRECISIONS, STORAGES, list_shards, read_header, read_rows, shard_file
from hachimi_ray.store.tables import KEYS, SHARDS, bucket_of, read_keys, read_table
from hachimi_ray.store.verify import checksum_problem, size_problem

logger = logging.getLogger(__name__)

_SHARDS_PER_TASK = 256
# Typical relative errors, in thousandths. They are used only to choose among the copies of a window.
_ERRORS = {"precision": {"fp32": 0, "fp16": 2, "bf16": 12}, "storage": {"fp16": 0, "int8": 5}}


@dataclass(frozen=True)
class StoredKeys:
    """Where a bucket's task finds the stored keys. It is small enough to send to every task."""

    root: Location
    scratch: Scratch
    tables: list[TableFile]
    recent: list[TableFile]
    unlisted: list[list[Piece]]  # of UNLISTED_KEYS, by the run's buckets
    intact: np.ndarray  # the numbers of the shards that can be used

    def read(self, bucket: int, buckets: int, only: pa.ChunkedArray | None = None) -> pa.Table:
        """One of `buckets`, which must be at least the run's number. `only` limits the keys read from tables."""
        count, pieces = len(self.tables), [KEYS.empty_table()]
        owners = None if only is None else bucket_of(only, count)
        for number in range(bucket * count // buckets, -(-(bucket + 1) * count // buckets)):
            some = None if only is None else only.filter(owners == number)
            if some is None or len(some):
                pieces.append(read_keys(self.root, self.tables[number], some))
        pieces += [read_keys(self.root, table, only) for table in self.recent]
        pieces.append(self.scratch.gather(UNLISTED_KEYS, share_of(self.unlisted, bucket, buckets)).select(KEYS.names))
        keys = pa.concat_tables(piece.filter(bucket_of(piece["key"], buckets) == bucket) for piece in pieces)
        return keys.filter(pc.is_in(keys["shard"], pa.array(self.intact)))


def share_of(by_bucket: list[list[Piece]], bucket: int, buckets: int) -> list[Piece]:
    """The pieces that hold the keys of one of `buckets`, which may be more than the pieces were divided into."""
    return by_bucket[bucket * len(by_bucket) // buckets]


@dataclass(frozen=True)
class Inventory:
    listed: Manifest | None  # the version whose tables were used, if any
    shards: pa.Table  # the intact shards
    new: int  # how many of them that version does not list
    lost: list[str]  # the shard files that it uses and that are missing or have the wrong size
    keys: StoredKeys


def error_ranks(shards: pa.Table, precision: str, storage: str) -> np.ndarray:
    """Each shard's typical error, indexed by shard number. It is -1 if the shard is less precise than requested."""
    allowed = {
        "precision": PRECISIONS[0 if precision == "auto" else PRECISIONS.index(precision) :],
        "storage": STORAGES[STORAGES.index(storage) :],
    }
    numbers = shards["shard"].to_numpy()
    total = np.zeros(len(numbers))
    for column, names in allowed.items():
        errors = pa.array([_ERRORS[column][name] for name in names])
        total += errors.take(pc.index_in(shards[column], pa.array(names))).to_numpy()  # NaN if not allowed
    ranks = np.full(numbers.max(initial=0) + 1, -1, np.int8)
    ranks[numbers] = np.nan_to_num(total, nan=-1)
    return ranks


def are_whole(shards: pa.Table, sizes: dict[str, int]) -> pa.Array:
    """Which rows of a shard table have a file of the right size. Their files are removed from `sizes`."""
    expected = zip(shards["checksum"].to_pylist(), shards["size"].to_pylist(), strict=True)
    return pa.array([sizes.pop(checksum, None) == size for checksum, size in expected], pa.bool_())


def scan_shards(
    run: Run, identity: str, listed: Manifest | None, tokens: Tokens, ignore: Collection[str] = ()
) -> Inventory:
    """List the encoder's shard folder once, and read the keys of each shard that `listed` does not include."""
    root, scratch, buckets = run.root, run.scratch, len(tokens.wanted)
    sizes = {checksum: size for checksum, size in list_shards(root, identity).items() if checksum not in ignore}
    known = read_table(root, listed.shards) if listed else SHARDS.empty_table()
    whole = are_whole(known, sizes)
    lost = known.filter(pc.and_not(known["used"], whole))["checksum"].to_pylist()
    unlisted = list(enumerate(sizes.items(), start=int(known["shard"].to_numpy().max(initial=-1)) + 1))
    groups = [unlisted[start : start + _SHARDS_PER_TASK] for start in range(0, len(unlisted), _SHARDS_PER_TASK)]
    found = tokens.mapper(functools.partial(_read_unlisted, root, identity, scratch, buckets), groups)
    shards = pa.concat_tables([known.filter(whole), *(table for table, _ in found)], promote_options="default")
    pieces = shuffle(tokens.mapper, scratch, UNLISTED_KEYS, [piece for _, piece in found], buckets)
    tables = (listed.keys, listed.recent_keys) if listed else ([], [])
    keys = StoredKeys(root, scratch, *tables, pieces, shards["shard"].to_numpy())
    lost_files = [str(shard_file(root, identity, name)) for name in lost]
    return Inventory(listed, shards, sum(len(table) for table, _ in found), lost_files, keys)


def _read_unlisted(
    root: Location, identity: str, scratch: Scratch, buckets: int, group: list[tuple[int, tuple[str, int]]]
) -> tuple[pa.Table, Piece]:
    def read(checksum: str, size: int, file: pa.NativeFile) -> tuple[dict[str, object], np.ndarray] | None:
        read_at = shard_file(root, identity, checksum).ranged_reader(file)
        try:
            header = read_header(read_at)
        except StoreError:  # the shard has a later format, unless its version number is what was damaged
            if checksum_problem(shard_file(root, identity, checksum)):
                return None
            raise
        except ValueError:  # truncated or overwritten
            return None
        if header.identity != identity or size_problem(header.size, size):
            return None
        description = {
            "size": size,
            "windows": header.windows,
            "precision": header.precision,
            "storage": header.storage,
            "header": header.digest,
        }
        return description, read_rows(read_at, header, "keys", 0, header.windows)

    rows, pieces = [], [KEYS.empty_table()]
    for number, (checksum, size) in group:
        if shard := shard_file(root, identity, checksum).use(functools.partial(read, checksum, size)):
            description, keys = shard
            rows.append({"shard": number, "checksum": checksum, **description, "used": False})
            places = np.full(len(keys), number), np.arange(len(keys))
            pieces.append(pa.table([fixed_width(keys), *places, np.zeros(len(keys), bool)], KEYS))
    (piece,) = scratch.put(UNLISTED_KEYS, group[0][0], [to_buckets(pa.concat_tables(pieces), buckets)])
    return pa.Table.from_pylist(rows, SHARDS), piece


def discard_corrupt(run: Run, identity: str, listed: Manifest | None) -> tuple[Manifest | None, set[str]]:
    """Verify the checksums of this encoder's files. Returns `listed` if its tables are intact, and shards to ignore.

    A corrupt shard is deleted, so that nothing reads it or later mistakes it for the work of a crashed run.
    A dry run only ignores it.
    """
    root, delete = run.root, not run.options.dry_run
    mapper = run.session.mapper(shards=listed.shards.rows if listed else 0)
    checksums = list(list_shards(root, identity))
    groups = [checksums[start : start + 16] for start in range(0, len(checksums), 16)]
    corrupt = {checksum for group in mapper(functools.partial(_corrupt, root, identity), groups) for checksum in group}
    for checksum in sorted(corrupt):
        file = shard_file(root, identity, checksum)
        logger.warning(f"{file} does not match its checksum. Its windows will be encoded again.")
        if delete:
            file.delete()
    if listed and any(
        checksum_problem(root / table.path) for table in (*listed.keys, *listed.recent_keys, listed.shards)
    ):
        logger.warning(f"The key tables of {root} are damaged, and will be rebuilt from its shards.")
        listed = None
    return listed, set() if delete else corrupt


def _corrupt(root: Location, identity: str, checksums: list[str]) -> list[str]:
    return [checksum for checksum in checksums if checksum_problem(shard_file(root, identity, checksum))]
