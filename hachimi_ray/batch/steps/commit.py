"""Turning a finished plan into tables and the store's next manifest."""

import dataclasses
import datetime
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.batch.steps.catalog import Catalog, StoredKeys
from hachimi_ray.batch.steps.plan import Plan
from hachimi_ray.batch.steps.read import Part
from hachimi_ray.cluster.tasks import Mapper
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import Manifest, TableFile, write_manifest
from hachimi_ray.store.tables import INDEX, PLACE, SKIPPED, write_table
from hachimi_ray.store.write.base_version import Head


def commit(
    root: Location,
    plan: Plan,
    catalog: Catalog,
    head: Head,
    facts: dict[str, Any],  # the manifest's fields that don't come from the plan
    run: Mapper,
    check_lock: Callable[[], None],
) -> Manifest:
    """Returns the new manifest, or the head's own if nothing changed."""
    written = run(functools.partial(_write_index, root, plan), range(len(plan.parts) - 1))
    empty = plan.places(len(plan.parts) - 1).select(["shard", "offset"]).to_pylist()[0]
    used = np.concatenate([[empty["shard"]], *(shards for _, _, shards in written)])
    shards = catalog.shards.drop_columns("used")
    shards = shards.append_column("used", pa.array(np.isin(shards["shard"].to_numpy(), used)))
    facts = facts | {
        "empty": empty,
        "index": [index for index, _, _ in written if index],
        "skipped": facts["skipped"] + [skipped for _, skipped, _ in written if skipped],
        "counts": facts["counts"] | {"bytes": pc.sum(shards.filter(shards["used"])["size"]).as_py()},
    }
    previous = None if head.damaged or catalog.new else head.manifest
    # A format 1 store, which names no tokenizers, is left as it is until something else changes.
    same_tokenizers = previous and previous.tokenizers in (None, facts["tokenizers"])
    if previous and same_tokenizers and _content(previous) == _content(dataclasses.replace(previous, **facts)):
        return previous
    manifest = Manifest(
        version=head.version + 1,
        store_id=head.store_id,
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        keys=run(functools.partial(_write_keys, root, catalog.keys), range(plan.buckets)),
        shards=write_table(root, "keys", shards),
        **facts,
    )
    check_lock()
    write_manifest(root, manifest)
    return manifest


def _content(manifest: Manifest) -> tuple[object, ...]:
    """What readers see. A file that was only touched, or a model that was only moved, is no change."""
    sources = [dataclasses.replace(source, stamp="") for source in manifest.sources]
    settings = (manifest.encoder.identity, manifest.max_windows, manifest.storage)
    return settings, sources, manifest.index, manifest.skipped, manifest.empty


def _write_keys(root: Location, stored: StoredKeys, bucket: int) -> TableFile:
    return write_table(root, "keys", stored.read(bucket))


def _write_index(root: Location, plan: Plan, number: int) -> tuple[TableFile | None, TableFile | None, np.ndarray]:
    """One part's index file, its skipped records, and the shards that it points to."""
    part, places, skipped = plan.parts[number], plan.places(number), None
    if part.skipped:
        table = plan.scratch.get(f"skipped-{part.name}")
        table = table.append_column("source", pa.array(np.full(len(table), part.source)))
        skipped = write_table(root, "skipped", table.select(SKIPPED.names).cast(SKIPPED))
    index = write_table(root, "index", _index(plan, part, places)) if part.rows else None
    return index, skipped, pc.unique(places["shard"]).to_numpy()


def _index(plan: Plan, part: Part, places: pa.Table) -> pa.Table:
    rows, shape = plan.scratch.get(f"rows-{part.name}"), plan.scratch.get(f"shape-{part.name}")
    variants = _offsets(pc.list_value_length(rows["prompts"]))
    flat = pa.StructArray.from_arrays([places[field.name].combine_chunks() for field in PLACE], fields=list(PLACE))
    numbers = pa.array(np.arange(part.first_row, part.first_row + part.rows)).cast(pa.string())
    columns = {
        "id": pc.coalesce(rows["id"], numbers),
        "source": np.full(part.rows, part.source),
        "source_row": rows["source_row"],
        "prompts": rows["prompts"],
        "prompts_2": rows["prompts_2"],
        "tokens": pa.ListArray.from_arrays(variants, shape["tokens"].combine_chunks()),
        "cut": pa.ListArray.from_arrays(variants, shape["cut"].combine_chunks()),
        "truncated": np.maximum.reduceat(shape["cut"].to_numpy(), variants[:-1]) >= 0,
        "places": pa.ListArray.from_arrays(variants, pa.ListArray.from_arrays(_offsets(shape["windows"]), flat)),
    }
    return pa.table(columns).cast(INDEX)


def _offsets(lengths: pa.ChunkedArray) -> np.ndarray:
    return np.concatenate([[0], lengths.to_numpy().cumsum()]).astype(np.int32)
