"""Compares reading a store with one file per caption and with unchecked reading, and times opening a large store.

The tensors are synthetic, at SDXL's widths: no encoder runs. It takes about a minute and 3 GB of disk.
"""

import contextlib
import dataclasses
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import safetensors.numpy
import safetensors.torch
import torch

from benchmarks.processes import in_fresh_process
from benchmarks.report import print_hardware, print_table
from hachimi_ray import Store
from hachimi_ray.location import Location
from hachimi_ray.store import tables
from hachimi_ray.store.manifest import EncoderRecord, Manifest, SourceRecord, write_manifest
from hachimi_ray.store.shard import ShardReader, list_shards, read_header, shard_file, write_shard
from hachimi_ray.text.clip_tokenizer import ROWS

WIDTHS, POOLED_WIDTH = [768, 1280], 1280
IDENTITY = "0" * 32
SHARD_WINDOWS = 256
PART_ROWS = 100_000
ROUNDS = 3
TURNS = 15  # of checked and unchecked reading, whose difference is small beside the noise of one

Reader = Callable[[int], object]


def caption(row: int) -> str:
    return f"a photograph of the {row}th lighthouse on a rocky coast at dusk, with gulls overhead"


def index_part(rows: np.ndarray) -> pa.Table:
    def one_each(values: object) -> pa.Array:
        return pa.ListArray.from_arrays(np.arange(len(rows) + 1, dtype=np.int32), pa.array(values))

    places = pa.StructArray.from_arrays(np.divmod(rows.astype(np.int32), SHARD_WINDOWS), fields=list(tables.PLACE))
    columns = {
        "id": [f"images/{row:09d}.jpg" for row in rows.tolist()],
        "source": np.zeros_like(rows),
        "source_row": rows + 1,
        "prompts": one_each(list(map(caption, rows.tolist()))),
        "prompts_2": pa.nulls(len(rows)),
        "tokens": one_each(np.full(len(rows), 20)),
        "cut": one_each(np.full(len(rows), -1)),
        "truncated": np.zeros(len(rows), bool),
        "places": one_each(one_each(places)),
    }
    return pa.table(columns).cast(tables.INDEX)


def header_digest(shard: Location) -> str:
    return shard.use(lambda file: read_header(file.read_at).digest)


def commit(root: Location, rows: int, sizes: dict[str, int], storage: str) -> None:
    """An index and a manifest for these shards, in which row n is window n."""
    shards = [
        {"shard": n, "checksum": checksum, "size": size, "windows": SHARD_WINDOWS, "precision": "fp16"}
        | {"storage": storage, "header": header_digest(shard_file(root, IDENTITY, checksum)), "used": True}
        for n, (checksum, size) in enumerate(sizes.items())
    ]
    parts = (index_part(np.arange(start, min(start + PART_ROWS, rows))) for start in range(0, rows, PART_ROWS))
    manifest = Manifest(
        version=1,
        created="",
        encoder=EncoderRecord(IDENTITY, {"layer": -2}, "synthetic", WIDTHS, POOLED_WIDTH, True, "torch"),
        max_windows=1,
        storage=storage,
        sources=[SourceRecord("synthetic", "text", rows, "", "", {})],
        counts={"rows": rows},
        empty={"shard": 0, "offset": 0},
        index=[tables.write_table(root, "index", part) for part in parts],
        keys=[],
        shards=tables.write_table(root, "keys", pa.Table.from_pylist(shards, tables.SHARDS)),
    )
    write_manifest(root, manifest)


def write_all(folder: Path, rows: int) -> None:
    """The same windows as two stores, as kohya's npz files and as one safetensors file each."""
    random, roots = np.random.default_rng(0), {storage: Location(folder / storage) for storage in ("fp16", "int8")}
    block = random.standard_normal((SHARD_WINDOWS, ROWS, sum(WIDTHS)), np.float32).astype(np.float16)
    for name in ("npz", "safetensors"):
        (folder / name).mkdir()
    for start in range(0, rows, SHARD_WINDOWS):
        pooled = random.standard_normal((SHARD_WINDOWS, POOLED_WIDTH)).astype(np.float16)
        keys = random.integers(256, size=(SHARD_WINDOWS, 16), dtype=np.uint8)
        for storage, root in roots.items():
            write_shard(root, IDENTITY, "fp16", storage, keys, {"text_embeds": block, "pooled_text_embeds": pooled})
        for row, (text, vector) in enumerate(zip(block, pooled, strict=True), start):
            first, second = np.split(text, WIDTHS[:1], axis=1)
            np.savez(folder / "npz" / f"{row}.npz", hidden_state1=first, hidden_state2=second, pool2=vector)
            tensors = {"text_embeds": text, "pooled_text_embeds": vector}
            safetensors.numpy.save_file(tensors, folder / "safetensors" / f"{row}.safetensors")
    for storage, root in roots.items():
        commit(root, rows, list_shards(root, IDENTITY), storage)
    os.sync()


def write_large(folder: Path, rows: int) -> None:
    """A full index and as many shard files as it needs, which are hard links to the small store's few."""
    small, root = Location(folder / "fp16"), Location(folder / "large")
    originals, sizes = list(list_shards(small, IDENTITY).items()), {}
    (folder / "large" / "shards" / IDENTITY).mkdir(parents=True)
    for shard in range(-(-rows // SHARD_WINDOWS)):
        checksum, sizes[f"{shard:032x}"] = originals[shard % len(originals)]
        os.link(shard_file(small, IDENTITY, checksum).path, shard_file(root, IDENTITY, f"{shard:032x}").path)
    commit(root, rows, sizes, "fp16")


def npz_reader(folder: Path) -> Reader:
    def read(row: int) -> object:
        with np.load(folder / f"{row}.npz") as arrays:  # as kohya does; it joins the halves later
            return [arrays[name] for name in ("hidden_state1", "hidden_state2", "pool2")]

    return read


def safetensors_reader(folder: Path) -> Reader:
    # Without the copy, the values would not have been read yet.
    return lambda row: [t.clone() for t in safetensors.torch.load_file(folder / f"{row}.safetensors").values()]


def store_reader(folder: Path) -> Reader:
    return Store(folder).__getitem__


def set_cached(folder: Path, cached: bool) -> None:
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb", buffering=0) as stream:
            if cached:
                while stream.read(1 << 20):
                    pass
            else:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def rate(read: Reader, order: list[int], seconds: float) -> float:
    """Rows per second, over the whole order or until the time is up."""
    start, done = time.perf_counter(), 0
    while done < len(order) and time.perf_counter() - start < seconds:
        read(order[done])
        done += 1
    return done / (time.perf_counter() - start)


def cost_of_checking(folder: Path, cached: bool, rows: int, seconds: float) -> list[str]:
    """The median rates with and without the windows' checksums, and the median and range of each turn's ratio."""
    random, turns = np.random.default_rng(0), []
    for turn in range(TURNS if cached else ROUNDS):
        order, rates = random.permutation(rows).tolist(), {}
        for checked in (True, False) if turn % 2 else (False, True):
            set_cached(folder, cached)
            with contextlib.nullcontext() if checked else mock.patch.object(ShardReader, "_matches", lambda *_: True):
                rates[checked] = rate(store_reader(folder), order, seconds)
        turns.append((rates[True], rates[False], rates[True] / rates[False]))
    with_check, without, ratios = zip(*turns, strict=True)
    share = f"{statistics.median(ratios):.0%} ({min(ratios):.0%} to {max(ratios):.0%} in {len(turns)} turns)"
    return [f"{statistics.median(with_check):,.0f}", f"{statistics.median(without):,.0f}", share]


@dataclasses.dataclass
class Opening:
    opened: float
    first_row: float
    first_id: float
    next_id: float


def time_opening(folder: Path) -> Opening:
    marks = [time.perf_counter()]
    store = Store(folder)
    for step in (
        lambda: len(store),
        lambda: store[len(store) // 2],
        lambda: store.by_id(f"images/{len(store) - 1:09d}.jpg"),
        lambda: store.by_id(f"images/{len(store) // 3:09d}.jpg"),
    ):
        step()
        marks.append(time.perf_counter())
    return Opening(*np.diff(marks).tolist())


def run(*, size: str = "full", scratch: Path) -> None:
    rows, large_rows, seconds = (2048, 1_000_000, 2.0) if size == "full" else (256, 20_000, 0.2)
    torch.set_num_threads(1)  # as in a DataLoader worker
    print_hardware("Data: synthetic tensors at SDXL's widths; no weights")
    random = np.random.default_rng(0)
    write_all(scratch, rows)
    write_large(scratch, large_rows)
    readers = {
        "one npz per caption": (npz_reader, scratch / "npz"),
        "one safetensors file per caption": (safetensors_reader, scratch / "safetensors"),
        "`Store`": (store_reader, scratch / "fp16"),
        "`Store`, int8 storage": (store_reader, scratch / "int8"),
    }
    rates: dict[tuple[str, bool], list[float]] = {}
    for _ in range(ROUNDS):
        order = random.permutation(rows).tolist()
        for name, (make, where) in readers.items():
            for cached in (False, True):
                set_cached(where, cached)
                rates.setdefault((name, cached), []).append(rate(make(where), order, seconds))
    median = {key: statistics.median(values) for key, values in rates.items()}

    def cell(value: float, cached: bool) -> str:
        return f"{value:,.0f} ({value / median['one npz per caption', cached]:.1f}x)"

    table = [[name, *(cell(median[name, cached], cached) for cached in (True, False))] for name in readers]
    large, order = Store(scratch / "large"), random.permutation(large_rows).tolist()
    for row in range(0, large_rows, SHARD_WINDOWS):  # open each file once, as happens early in an epoch
        large[row]
    shards = -(-large_rows // SHARD_WINDOWS)
    name = f"`Store` of {large_rows:,} rows in {shards:,} hard-linked shards, warmed up"
    table.append([name, cell(rate(large.__getitem__, order, seconds), True), ""])
    print(f"Shuffled reads of {rows:,} rows in one thread, rows per second, median of {ROUNDS}:\n")
    print_table(["Layout", "In the page cache", "From the disk"], table)

    print("`Store` against itself with the check of each window patched out, in rows per second:\n")
    table = [
        [storage, source, *cost_of_checking(scratch / storage, cached, rows, seconds)]
        for storage in ("fp16", "int8")
        for source, cached in (("page cache", True), ("disk", False))
    ]
    print_table(["Storage", "Read from", "Checked", "Unchecked", "Share that is kept"], table)

    opening = in_fresh_process(time_opening, scratch / "large")
    print(f"A store of {large_rows:,} rows in a fresh process, excluding imports, in milliseconds:\n")
    times = [f"{1000 * value:,.1f}" for value in dataclasses.astuple(opening)]
    print_table(["Open", "First row", "First look-up by id", "Next look-up"], [times])
